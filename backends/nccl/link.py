"""One NCCL communicator, through `cupy.cuda.nccl`."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import cupy
from cupy.cuda import nccl

from commlib.arrays import runtime_named
from commlib.errors import BackendUnavailable
from commlib.protocol import Job, Span

from .. import nccl_settings
from ..nccl_members import LocalMembers

if not getattr(nccl, "available", False):
    raise ImportError("CuPy cannot find the NCCL library")

_ITEM_BYTES = {
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}


def _code(name: str) -> int:
    return int(getattr(nccl, f"NCCL_{name.upper()}"))


_BYTE = _code("uint8")


class NcclLink:
    dtypes = frozenset(_ITEM_BYTES)

    def __init__(self, size: int, token: bytes, rank: int, device: int) -> None:
        self._size, self._rank, self._device = size, rank, cupy.cuda.Device(device)
        self._device.use()
        self._members = LocalMembers()
        with nccl_settings.network(), self._members.meeting(token, rank, size):
            self._comm = nccl.NcclCommunicator(size, token, rank)
        self.leave, self.forsake = self._members.leave, self._members.forsake
        self._ending = threading.Lock()
        self._ended = False

    def _live(self) -> Any:
        if self._ended:  # another thread may be freeing it
            raise RuntimeError("the communicator was aborted")
        return self._comm

    def exchange(
        self, sends: Sequence[tuple[int, Span]], receives: Sequence[tuple[int, Span]], stream: int
    ) -> None:
        comm = self._live()
        nccl.groupStart()
        try:
            for peer, span in sends:
                comm.send(span.pointer, span.nbytes, _BYTE, peer, stream)
            for peer, span in receives:
                comm.recv(span.pointer, span.nbytes, _BYTE, peer, stream)
        finally:
            nccl.groupEnd()

    def reduce(
        self, data: Span, into: Span, dtype: str, op: str, root: int | None, stream: int
    ) -> None:
        count = data.nbytes // _ITEM_BYTES[dtype]
        arguments = (data.pointer, into.pointer, count, _code(dtype), _code(op))
        if root is None:
            self._live().allReduce(*arguments, stream)
        else:
            self._live().reduce(*arguments, root, stream)

    def reduce_scatter(self, data: Span, into: Span, dtype: str, op: str, stream: int) -> None:
        count = into.nbytes // _ITEM_BYTES[dtype]
        self._live().reduceScatter(
            data.pointer, into.pointer, count, _code(dtype), _code(op), stream
        )

    def broadcast(self, data: Span, root: int, stream: int) -> None:
        self._live().broadcast(data.pointer, data.pointer, data.nbytes, _BYTE, root, stream)

    def all_gather(self, blocks: Span, stream: int) -> None:
        nbytes = blocks.nbytes // self._size
        own = blocks.pointer + self._rank * nbytes
        self._live().allGather(own, blocks.pointer, nbytes, _BYTE, stream)

    def check(self) -> None:
        if not self._ended:
            self._comm.check_async_error()

    def _end(self, how: str) -> None:
        # Left to garbage collection, this would block wherever that happened to run.
        with self._ending:
            if not self._ended:
                self._ended = True
                self._device.use()
                getattr(self._comm, how)()

    def close(self) -> None:
        self._end("destroy")
        self._members.forget()

    def abort(self) -> None:
        self._members.forget()
        self._end("abort")


class CupyNccl:
    runtime = "cupy"
    has_collectives = True
    obstacle = staticmethod(nccl_settings.obstacle)

    def __init__(self, job: Job) -> None:
        if not runtime_named("cupy").count():
            raise BackendUnavailable("backend 'nccl' needs a GPU, and CuPy sees none")
        self.rank = job.rank
        self._job = job

    def bind(self, device: int, shared: bool) -> None:
        self._device = device
        nccl_settings.configure(self._job, shared)

    def facts(self) -> dict[str, str]:
        return nccl_settings.facts(nccl.get_version())

    def new_token(self) -> bytes:
        with nccl_settings.network():
            return bytes(nccl.get_unique_id())

    def open_link(self, members: Sequence[int], token: bytes) -> NcclLink:
        return NcclLink(len(members), token, members.index(self.rank), self._device)
