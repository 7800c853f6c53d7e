"""nixl_pair.py ADDRESS [TARGET]: without TARGET, prints one and serves until stdin closes."""
import hashlib
import os
import sys

import numpy
from nixl_cu12 import nixl_agent, nixl_agent_config

SIZE = 4 << 20

name, *target = sys.argv[1:]
agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
buffer = numpy.zeros(SIZE, numpy.uint8)
agent.register_memory([(buffer.ctypes.data, SIZE, 0, "")], "DRAM")


def transfer(operation, peer, remote):
    ends = [agent.get_xfer_descs([(at, SIZE, 0)], "DRAM") for at in (buffer.ctypes.data, remote)]
    handle = agent.initialize_xfer(operation, *ends, peer)
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    assert state == "DONE", state
    agent.release_xfer_handle(handle)


if target:
    metadata, remote = target[0].split("/")
    peer = agent.add_remote_agent(bytes.fromhex(metadata))
    data = os.urandom(SIZE)
    buffer[:] = numpy.frombuffer(data, numpy.uint8)
    transfer("WRITE", peer, int(remote))
    buffer[:] = 0
    transfer("READ", peer, int(remote))
    assert buffer.tobytes() == data
else:
    print(f"target {agent.get_agent_metadata().hex()}/{buffer.ctypes.data}", flush=True)
    sys.stdin.read()
print("holds", hashlib.sha256(buffer).hexdigest(), flush=True)
# The wheel's libnl crashes in its destructors, with or without rfx.
os._exit(0)
