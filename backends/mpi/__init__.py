"""MPI, through mpi4py. Importing `mpi4py.MPI` starts MPI, so that waits until `start`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from commlib.errors import BackendUnavailable, CommError, ConfigError
from commlib.protocol import Job, P2PBackend

# Ranks of one host share memory, yet MPI libraries would listen on every network interface.
_LOOPBACK_ONLY = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "OMPI_MCA_btl": "^tcp,openib"}


@contextmanager
def _defaults(variables: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def world(job: Job) -> Any:
    """Starts MPI, and gives COMM_WORLD if that is the world that the launcher describes."""
    if job.world_size > 1 and job.launcher in ("torchrun", "threads"):
        raise ConfigError(f"backend 'mpi' needs mpirun or srun, but ranks come from {job.launcher}")
    try:
        mpi: Any = sys.modules.get("mpi4py.MPI")
        if mpi is None or not mpi.Is_initialized():
            with job.watchdog("starting MPI"), _defaults(_LOOPBACK_ONLY if job.one_host else {}):
                mpi = import_module("mpi4py.MPI")
                if not mpi.Is_initialized():
                    mpi.Init_thread()
    except (ImportError, RuntimeError) as error:
        raise BackendUnavailable(
            f"MPI cannot start here ({str(error).splitlines()[0]}). Install commlib's mpi extra, "
            "and an MPI library: your system's, or `pip install mpich`"
        ) from error
    size = mpi.COMM_WORLD.Get_size()
    if job.launcher != "none" and size != job.world_size:
        library = mpi.Get_library_version().splitlines()[0].strip("\0")
        raise ConfigError(
            f"{job.launcher} started {job.world_size} ranks, but the MPI library sees {size}. "
            f"mpi4py uses the MPI build {' '.join(library.split())!r}, which does not match this "
            "launcher; use that build's own mpirun"
        )
    return mpi.COMM_WORLD


def start(job: Job) -> P2PBackend:
    parent = job.group if job.wrapping else world(job)
    from mpi4py import MPI

    from .transport import MpiBackend

    try:
        return MpiBackend(parent, job)
    except MPI.Exception as error:
        # A non-blocking duplication does not say why it failed.
        raise CommError(
            f"rank {job.rank}: MPI could not make a communicator. Too many communicators may be "
            f"open (MPICH has about 2,000): close those that are done with. MPI says: {error}"
        ) from error
