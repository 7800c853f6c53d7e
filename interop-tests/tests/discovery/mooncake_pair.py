"""mooncake_pair.py ADDRESS [TARGET]: without TARGET, prints one and serves until stdin closes."""
import hashlib
import os
import sys

from mooncake.engine import TransferEngine

SIZE = 4 << 20

address, *target = sys.argv[1:]
engine = TransferEngine()
assert engine.initialize(address, "P2PHANDSHAKE", "rdma", "") == 0
buffer = engine.allocate_managed_buffer(SIZE)
if target:
    session, remote = target[0].split("/")
    data = os.urandom(SIZE)
    engine.write_bytes_to_buffer(buffer, data, SIZE)
    assert engine.transfer_sync_write(session, buffer, int(remote), SIZE) == 0
    engine.write_bytes_to_buffer(buffer, bytes(SIZE), SIZE)
    assert engine.transfer_sync_read(session, buffer, int(remote), SIZE) == 0
    assert engine.read_bytes_from_buffer(buffer, SIZE) == data
else:
    print(f"target {address}:{engine.get_rpc_port()}/{buffer}", flush=True)
    sys.stdin.read()
print("holds", hashlib.sha256(engine.read_bytes_from_buffer(buffer, SIZE)).hexdigest(), flush=True)
