"""GPU transfers through torch's own NCCL."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from commlib.arrays import runtime_named
from commlib.protocol import Job, Span

from .. import nccl_settings
from .rendezvous import Meeting, dist
from .waiters import FOREVER

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
# A group reads these when it is made. Left alone, torch would answer an NCCL error by ending the
# process, and `wait` might hold the host.
_GROUP_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "25",  # after an error, torch holds its lock 4x as long
}
_setting = threading.Lock()


@contextmanager
def _group_settings() -> Iterator[None]:
    """The trainer's own groups must not inherit them."""
    with _setting:
        before = {name: os.environ[name] for name in _GROUP_SETTINGS if name in os.environ}
        os.environ.update(_GROUP_SETTINGS)
        try:
            yield
        finally:
            for name in _GROUP_SETTINGS.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def reduce_options(op: str, root: int | None) -> Any:
    options = dist.AllreduceOptions() if root is None else dist.ReduceOptions()
    options.reduceOp, options.timeout = getattr(dist.ReduceOp, _OPS[op]), FOREVER
    if root is not None:
        options.rootRank = root
    return options


class TorchNcclLink:
    dtypes = frozenset(
        ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
    )

    def __init__(self, group: Any, device: int) -> None:
        self._group, self._device = group, device
        self._runtime = runtime_named("torch")

    def _tensor(self, span: Span, dtype: str = "uint8") -> Any:
        return self._runtime.alias(span).view(getattr(torch, dtype))

    def _on(self, stream: int) -> AbstractContextManager[object]:
        """torch's stream for the group waits for the current one, and `wait` does the reverse."""
        return self._runtime.using(self._device, stream)

    def exchange(
        self, sends: Sequence[tuple[int, Span]], receives: Sequence[tuple[int, Span]], stream: int
    ) -> None:
        group = self._group
        with self._on(stream):
            group._start_coalescing()
            try:
                for peer, span in sends:
                    group.send([self._tensor(span)], peer, 0)
                for peer, span in receives:
                    group.recv([self._tensor(span)], peer, 0)
            finally:
                work = group._end_coalescing()
            work.wait()

    def reduce(
        self, data: Span, into: Span, dtype: str, op: str, root: int | None, stream: int
    ) -> None:
        with self._on(stream):
            tensor = self._tensor(into, dtype)
            if data.pointer != into.pointer:
                tensor.copy_(self._tensor(data, dtype))
            call = self._group.allreduce if root is None else self._group.reduce
            call([tensor], reduce_options(op, root)).wait()

    def reduce_scatter(self, data: Span, into: Span, dtype: str, op: str, stream: int) -> None:
        options = dist.ReduceScatterOptions()
        options.reduceOp = getattr(dist.ReduceOp, _OPS[op])
        with self._on(stream):
            tensors = self._tensor(into, dtype), self._tensor(data, dtype)
            self._group._reduce_scatter_base(*tensors, options).wait()

    def broadcast(self, data: Span, root: int, stream: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        with self._on(stream):
            self._group.broadcast([self._tensor(data)], options).wait()

    def all_gather(self, blocks: Span, stream: int) -> None:
        with self._on(stream):
            whole = self._tensor(blocks)
            own = whole.chunk(self._group.size())[self._group.rank()]
            self._group._allgather_base(whole, own).wait()

    def check(self) -> None:
        error = self._group.get_error()
        if error.name != "SUCCESS":
            raise RuntimeError(f"NCCL reports {error.name}")

    def close(self) -> None:
        self._runtime.bind(self._device)
        self._group.shutdown()

    def abort(self) -> None:
        self._runtime.bind(self._device)
        self._group.abort()


class TorchNccl:
    runtime = "torch"
    has_collectives = True

    def __init__(self, meeting: Meeting, job: Job) -> None:
        self._meeting, self._job = meeting, job

    def bind(self, device: int, shared: bool) -> None:
        self._device = device
        nccl_settings.configure(self._job, shared)

    def new_token(self) -> bytes:
        return os.urandom(16)

    def open_link(self, members: Sequence[int], token: bytes) -> TorchNcclLink:
        meeting, options = self._meeting, dist.ProcessGroupNCCL.Options()
        options._timeout = FOREVER  # commlib keeps the deadlines; torch's would end the process
        options.is_high_priority_stream = True  # from a pool that users' streams seldom share
        options.group_name = f"commlib-{token.hex()}"
        store = dist.PrefixStore(token.hex(), meeting.store)
        torch.cuda.set_device(self._device)
        with _group_settings():
            group = dist.ProcessGroupNCCL(store, members.index(meeting.rank), len(members), options)
        group.eager_connect_single_device(torch.device("cuda", self._device))
        return TorchNcclLink(group, self._device)


def transport(meeting: Meeting, job: Job) -> TorchNccl | None:
    usable = dist.is_nccl_available() and torch.cuda.is_available()
    return TorchNccl(meeting, job) if usable else None
