"""MPI, through mpi4py. Importing `mpi4py.MPI` starts MPI, so that waits until `start`."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from commlib.errors import BackendUnavailable, CommError, ConfigError, UsageError
from commlib.protocol import Job, P2PBackend

from ..environment import defaults

# Ranks of one host share memory, yet these libraries would listen on every network interface.
_LOOPBACK_ONLY = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")


def _finalize(mpi: Any) -> None:
    """After an uncaught exception, it would wait for ranks that may never end."""
    if not mpi.Is_finalized() and (hasattr(sys, "ps1") or not hasattr(sys, "last_value")):
        mpi.Finalize()


def _started() -> Any:
    """Starts MPI as the program has configured mpi4py, even if that is not to start on import."""
    mpi: Any = import_module("mpi4py.MPI")
    if not mpi.Is_initialized():
        wishes = import_module("mpi4py").rc
        level = wishes.thread_level if wishes.threads else "single"
        mpi.Init_thread(getattr(mpi, f"THREAD_{level.upper()}"))
        if wishes.finalize is None:  # mpi4py ends only what it has started
            atexit.register(_finalize, mpi)
    return mpi


def started() -> Any:
    try:
        mpi = _started()
    except (ImportError, RuntimeError) as error:
        raise BackendUnavailable(
            f"MPI cannot start here ({str(error).splitlines()[0]}). Install commlib's mpi extra, "
            "and an MPI library: your system's, or `pip install mpich`"
        ) from error
    if mpi.Is_finalized():
        raise UsageError("MPI has been finalized, and cannot start again")
    return mpi


def world(job: Job) -> Any:
    """Starts MPI, and gives COMM_WORLD if that is the world that the launcher describes."""
    copied = "TORCHELASTIC_RUN_ID" not in os.environ and any(map(os.environ.get, _RANKS))
    if job.world_size > 1 and (
        job.launcher == "threads" or (job.launcher == "torchrun" and not copied)
    ):
        raise ConfigError(f"backend 'mpi' needs mpirun or srun, but ranks come from {job.launcher}")
    loaded: Any = sys.modules.get("mpi4py.MPI")
    if loaded is None or not loaded.Is_initialized():
        confined = _LOOPBACK_ONLY if job.one_host and job.launcher != "none" else {}
        with job.watchdog("starting MPI"), defaults(confined):
            started()
    mpi = started()
    size = mpi.COMM_WORLD.Get_size()
    if job.launcher != "none" and size != job.world_size:
        library = mpi.Get_library_version().splitlines()[0].strip("\0")
        fix = "use that build's own mpirun"
        if "SLURM_STEP_ID" in os.environ and job.launcher != "mpirun":
            fix = f"pass --mpi={'pmix' if 'Open MPI' in library else 'pmi2'} to srun, or {fix}"
        raise ConfigError(
            f"{job.launcher} started {job.world_size} ranks, but the MPI library sees {size}. "
            f"mpi4py uses the MPI build {' '.join(library.split())!r}, which does not match this "
            f"launcher; {fix}"
        )
    return mpi.COMM_WORLD


@contextmanager
def _parent(job: Job) -> Iterator[Any]:
    """Gives the MPI communicator of the job's ranks, for as long as it takes to copy it.

    A process group of commlib's backend for torch has none, and lists its ranks in MPI's world.
    """
    if (ranks := getattr(job.group, "mpi_ranks", None)) is None:
        yield job.group if job.wrapping else world(job)
        return
    everyone = started().COMM_WORLD.Get_group()
    chosen = everyone.Incl(ranks)
    members = started().COMM_WORLD.Create_group(chosen)
    try:
        yield members
    finally:
        for handle in (members, chosen, everyone):
            handle.Free()


def start(job: Job) -> P2PBackend:
    with _parent(job) as parent:
        return _start_on(parent, job)


def _start_on(parent: Any, job: Job) -> P2PBackend:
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


start.library = started  # type: ignore[attr-defined]
