"""Choosing the launcher that starts local ranks."""

from __future__ import annotations

import sys
from importlib.util import find_spec

from commlib import mpirun, registry
from commlib.errors import BackendUnavailable


def uses_threads(backend: str) -> bool:
    """Whether this backend's ranks are threads of one process, which no launcher can start."""
    registry.check_name(backend, "backend")
    point = registry.installed().get(backend)
    try:
        return point is not None and getattr(point.load(), "ranks_are_threads", False)
    except ImportError as error:
        raise BackendUnavailable(f"backend {backend!r} cannot be imported: {error}") from error


def command(ranks: int, backend: str) -> list[str]:
    """What goes before each rank's own command: mpirun, or torchrun where there is no MPI."""
    try:
        if find_spec("mpi4py") is None:
            raise BackendUnavailable("mpi4py is not installed; install commlib's mpi extra")
        return mpirun.command(ranks)
    except BackendUnavailable as error:
        if backend == "mpi":
            raise
        if find_spec("torch") is None:
            raise BackendUnavailable(
                f"nothing here can start ranks. For torchrun, install commlib's torch extra. "
                f"For mpirun: {error}"
            ) from None
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*torchrun, *loopback, "--no-python"]
