"""torch's default group with the backend "commlib", on the ranks of a test."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch.distributed as dist

import commlib.torch_backend  # noqa: F401

# Under the tests' mpirun, the variables choose what carries the bytes.
WAYS = {
    "shared": {},
    "mpi": {"COMMLIB_SHARED_MEMORY": "0"},
    "gloo": {"COMMLIB_SHARED_MEMORY": "0", "COMMLIB_BACKEND": "torch"},
}


def on_ranks(*sizes, **options):
    return pytest.mark.ranks(*sizes, backends=["mpi"], device="cpu", **options)


@contextmanager
def world(comm, way="shared", backend="commlib", seconds=60):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        for name, value in WAYS[way].items():
            patch.setenv(name, value)
        dist.init_process_group(backend, timeout=timedelta(seconds=seconds))
        try:
            yield
            comm.barrier()
        finally:
            dist.destroy_process_group()
