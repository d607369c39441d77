"""MPI's own non-blocking collectives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from commlib.errors import CommError

# MPI libraries get narrow and unsigned integers wrong: some saturate, some compare them as signed.
_TYPES = {"int32": MPI.INT32_T, "int64": MPI.INT64_T, "float32": MPI.FLOAT, "float64": MPI.DOUBLE}
_OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
_TRIAL_LENGTH = 1 << 18  # so that even a large group's pieces are copied as large messages are


class Request(MPI.Request):
    """A `Transfer` whose `done` is MPI's `Test` itself, with no Python in between."""

    __slots__ = ()
    done = MPI.Request.Test


class MpiCollectives:
    dtypes = frozenset(_TYPES)

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        # If the kernel refuses MPICH a copy, a message fails, but a collective reports success.
        ones = np.ones(_TRIAL_LENGTH, np.int32)
        comm.Iallreduce(MPI.IN_PLACE, ones).Wait()
        if (ones != comm.size).any():
            raise CommError(
                "this MPI library gave a wrong sum in a trial. MPICH does that where the kernel "
                "refuses process_vm_readv: set MPIR_CVAR_CH4_CMA_ENABLE=0"
            )

    def reduce(
        self, data: memoryview, into: memoryview, dtype: str, op: str, root: int | None
    ) -> Request:
        comm, kind = self._comm, _TYPES[dtype]
        source = MPI.IN_PLACE if data is into else [data, kind]
        if root is None:
            return Request(comm.Iallreduce(source, [into, kind], _OPS[op]))
        if root == comm.rank:
            return Request(comm.Ireduce(source, [into, kind], _OPS[op], root))
        return Request(comm.Ireduce([data, kind], None, _OPS[op], root))

    def reduce_scatter(
        self, data: memoryview, into: memoryview, sizes: Sequence[int], dtype: str, op: str
    ) -> Request:
        kind = _TYPES[dtype]
        counts = [size // kind.size for size in sizes]
        return Request(self._comm.Ireduce_scatter([data, kind], [into, kind], counts, _OPS[op]))

    def broadcast(self, data: memoryview, root: int) -> Request:
        return Request(self._comm.Ibcast([data, MPI.BYTE], root))

    def all_gather(self, blocks: memoryview, sizes: Sequence[int]) -> Request:
        return Request(self._comm.Iallgatherv(MPI.IN_PLACE, [blocks, list(sizes), MPI.BYTE]))

    def all_to_all(
        self, data: memoryview, sizes: Sequence[int], into: memoryview, into_sizes: Sequence[int]
    ) -> Request:
        source, target = [data, list(sizes), MPI.BYTE], [into, list(into_sizes), MPI.BYTE]
        return Request(self._comm.Ialltoallv(source, target))

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._comm.Free()
