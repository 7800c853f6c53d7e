"""Asks RDMA netlink for the devices in each way that a program can send, and prints their names."""
import re
import select
import socket
import struct

NETLINK_RDMA, NETLINK_USERSOCK, GET, DUMP_REQUEST = 20, 2, 5 << 10 | 1, 0x301

request = struct.pack("IHHII", 16, GET, DUMP_REQUEST, 7, 0)
for send in (lambda s: s.send(request), lambda s: s.sendto(request, (0, 0)),
             lambda s: s.sendmsg([request[:6], request[6:]])):
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA) as ours, \
            socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_USERSOCK) as stranger:
        ours.bind((0, 0))
        # Whatever another socket sends, before the request or after it, must not arrive.
        stranger.bind((0, 0))
        stranger.sendto(b"rfx9", ours.getsockname())
        assert send(ours) == len(request)
        assert stranger.connect_ex(ours.getsockname()) == 0
        try:
            stranger.send(b"rfx9")
        except ConnectionRefusedError:
            pass
        answer = b""
        while select.select([ours], [], [], 0)[0]:
            answer += ours.recv(4096)
        print(*(name.decode() for name in re.findall(rb"rfx\d", answer)))
