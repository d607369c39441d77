"""GPU pointers straight into MPI, where the library says that it takes them.

MPI knows no streams, so commlib's launching thread waits for the stream and then for MPI.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from mpi4py import MPI

from commlib.arrays import runtime_named
from commlib.protocol import MAX_TRANSFER, Span


def is_cuda_aware() -> bool:
    """MPICH and Open MPI both answer this, but mpi4py does not pass it on."""
    library = ctypes.CDLL(MPI.__file__)
    query = getattr(library, "MPIX_Query_cuda_support", None)
    if query is None or query() != 1:
        return False
    # Open MPI 4 answers for its build, even where its settings have turned the support off.
    try:
        return ctypes.c_bool.in_dll(library, "opal_cuda_support").value
    except ValueError:  # another library
        return True


class CudaAwareMpi:
    """Both the `DeviceTransport` and its one link."""

    has_collectives = False
    starts_cold = False  # and a warm-up would crash an MPI that is not as CUDA-aware as it says

    def __init__(self, comm: MPI.Intracomm, runtime: str) -> None:
        self.runtime = runtime
        self._comm = comm
        self._aborted = False

    def bind(self, device: int, shared: bool) -> None:
        self._device = device

    def new_token(self) -> bytes:
        return b""

    def open_link(self, members: Sequence[int], token: bytes) -> CudaAwareMpi:
        return self

    def exchange(
        self, sends: Sequence[tuple[int, Span]], receives: Sequence[tuple[int, Span]], stream: int
    ) -> None:
        self._await(runtime_named(self.runtime).record(self._device, stream).done)
        requests = [
            post(MPI.buffer.fromaddress(span.pointer + start, nbytes), peer, 0)
            for post, transfers in ((self._comm.Irecv, receives), (self._comm.Isend, sends))
            for peer, span in transfers
            for start in range(0, span.nbytes, MAX_TRANSFER)
            for nbytes in [min(MAX_TRANSFER, span.nbytes - start)]
        ]
        self._await(lambda: MPI.Request.Testall(requests))

    def _await(self, done: Callable[[], bool]) -> None:
        start = time.monotonic()
        while not done():
            if self._aborted:
                raise RuntimeError("the communicator was aborted")
            time.sleep(min((time.monotonic() - start) / 64, 0.001))

    def check(self) -> None:
        """MPI reports its errors in `exchange`."""

    def close(self) -> None:
        """The backend frees the communicator."""

    def abort(self) -> None:
        self._aborted = True


def transport(comm: MPI.Intracomm) -> CudaAwareMpi | None:
    if is_cuda_aware():
        for name in ("cupy", "torch"):
            if find_spec(name) and runtime_named(name).count():
                return CudaAwareMpi(comm, name)
    return None
