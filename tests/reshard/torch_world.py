"""torch.distributed's own world, on the ranks of a test."""

from contextlib import contextmanager

import torch.distributed as dist

on_torch = {"backends": ["torch"], "device": "cpu"}


@contextmanager
def process_group(comm, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = comm.broadcast(None if comm.rank else f"file://{tmp_path}/store")
    dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.world_size)
    try:
        yield
        comm.barrier()
    finally:
        dist.destroy_process_group()
