"""Choosing the launcher that starts local ranks."""

from __future__ import annotations

import sys
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path

from commlib.errors import BackendUnavailable, UsageError
from commlib.start import mpirun, registry


class Launcher(StrEnum):
    MPIRUN = "mpirun"
    TORCHRUN = "torchrun"


def uses_threads(backend: str) -> bool:
    """Whether this backend's ranks are threads of one process, which no launcher can start."""
    registry.check_name(backend, "backend")
    point = registry.installed().get(backend)
    try:
        return point is not None and getattr(point.load(), "ranks_are_threads", False)
    except ImportError as error:
        raise BackendUnavailable(f"backend {backend!r} cannot be imported: {error}") from error


def _mpirun(ranks: int) -> list[str]:
    if find_spec("mpi4py") is None:
        raise BackendUnavailable("mpi4py is not installed; install commlib's mpi extra")
    return mpirun.command(ranks)


def _torchrun(ranks: int) -> list[str]:
    if find_spec("torch") is None:
        raise BackendUnavailable("torchrun is not installed; install commlib's torch extra")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    any_port = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*torchrun, *any_port, "--no-python"]


def keep_going(ranks: int, backend: str, launcher: Launcher | None) -> list[str]:
    if launcher is not None or backend == "mpi":
        raise UsageError("--keep-going cannot use MPI or a --launcher, as those end every rank")
    return [sys.executable, "-P", str(Path(__file__).with_name("keep_going.py")), str(ranks)]


def command(ranks: int, backend: str, launcher: Launcher | None = None) -> list[str]:
    """What goes before each rank's own command: mpirun, or torchrun where there is no MPI."""
    if launcher is Launcher.TORCHRUN:
        if backend == "mpi":
            raise UsageError("backend 'mpi' needs mpirun, not torchrun")
        return _torchrun(ranks)
    try:
        return _mpirun(ranks)
    except BackendUnavailable as no_mpi:
        if launcher is Launcher.MPIRUN or backend == "mpi":
            raise
        try:
            return _torchrun(ranks)
        except BackendUnavailable as no_torch:
            raise BackendUnavailable(f"nothing can start ranks: {no_mpi}. Or: {no_torch}") from None
