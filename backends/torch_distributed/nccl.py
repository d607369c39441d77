"""GPU transfers through torch's own NCCL."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from commlib.arrays import runtime_named
from commlib.arrays.dtypes import BY_NAME
from commlib.errors import BackendUnavailable
from commlib.protocol import Job, Span

from .. import nccl_settings
from ..nccl_members import LocalMembers
from .rendezvous import Meeting
from .stores import dist
from .waiters import FOREVER

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
# A group reads these when it is made, and has no options for them.
_GROUP_SETTINGS = {
    # The group then has no watchdog, which would answer an NCCL error by ending the process, or by
    # having the trainer's own groups end it. `Work.wait` would hold the host, so it is not used.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_NAN_CHECK": "0",  # NaN is a value like any other, and the warm-up's are arbitrary
    # With no watchdog to retire them, torch's flight recorder would otherwise keep freed events.
    "TORCH_NCCL_CUDA_EVENT_CACHE": "1",
}
_SUCCESS = 0  # of torch's WorkResult
_WHOLE_LINKS = 2  # those that `init` opens, before any sub-group's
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

    def __init__(self, group: Any, device: int, members: LocalMembers) -> None:
        self._group, self._device, self._members = group, device, members
        self.leave, self.forsake = members.leave, members.forsake
        self._runtime = runtime_named(TorchNccl.runtime)
        self._probe: Any = None  # any of the group's works, through which `check` asks NCCL

    def _tensor(self, span: Span, dtype: str = "uint8") -> Any:
        """The tensor owns nothing, as the probe would hold on to it. commlib keeps the memory."""
        flat = self._runtime.alias(Span(span.pointer, span.nbytes, None))
        return self._runtime.typed(flat, dtype, (span.nbytes // BY_NAME[dtype].itemsize,))

    def _enqueue(self, stream: int, start: Callable[[], Any]) -> None:
        """torch's stream for the group waits for this one, which then waits for the work."""
        with self._runtime.using(self._device, stream):
            work = start()
            work.block_current_stream()
        if self._probe is None and not self._runtime.capturing(self._device, stream):
            self._probe = work

    def exchange(
        self, sends: Sequence[tuple[int, Span]], receives: Sequence[tuple[int, Span]], stream: int
    ) -> None:
        group = self._group

        def start() -> Any:
            group._start_coalescing()
            try:
                for peer, span in sends:
                    group.send([self._tensor(span)], peer, 0)
                for peer, span in receives:
                    group.recv([self._tensor(span)], peer, 0)
            finally:
                work = group._end_coalescing()
            return work

        self._enqueue(stream, start)

    def reduce(
        self, data: Span, into: Span, dtype: str, op: str, root: int | None, stream: int
    ) -> None:
        def start() -> Any:
            tensor = self._tensor(into, dtype)
            if data.pointer != into.pointer:
                self._runtime.assign(tensor, self._tensor(data, dtype))
            call = self._group.allreduce if root is None else self._group.reduce
            return call([tensor], reduce_options(op, root))

        self._enqueue(stream, start)

    def reduce_scatter(self, data: Span, into: Span, dtype: str, op: str, stream: int) -> None:
        options, call = dist.ReduceScatterOptions(), self._group._reduce_scatter_base
        options.reduceOp = getattr(dist.ReduceOp, _OPS[op])
        self._enqueue(
            stream, lambda: call(self._tensor(into, dtype), self._tensor(data, dtype), options)
        )

    def broadcast(self, data: Span, root: int, stream: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._enqueue(stream, lambda: self._group.broadcast([self._tensor(data)], options))

    def all_gather(self, blocks: Span, stream: int) -> None:
        nbytes, call = blocks.nbytes // self._group.size(), self._group._allgather_base
        own = blocks.part(self._group.rank() * nbytes, nbytes)
        self._enqueue(stream, lambda: call(self._tensor(blocks), self._tensor(own)))

    def check(self) -> None:
        """`is_completed` asks NCCL about the whole communicator, even once the work is over.

        The group's own `get_error` is the watchdog's too, and knows nothing of graphs.
        """
        if (probe := self._probe) is not None:
            probe.is_completed()
            if (result := probe.get_future_result()).done() and int(result.value()) != _SUCCESS:
                raise RuntimeError("NCCL reports an error, which torch has logged")

    def close(self) -> None:
        self._runtime.bind(self._device)
        self._group.shutdown()
        self._members.forget()

    def abort(self) -> None:
        self._members.forget()
        self._runtime.bind(self._device)
        self._group.abort()


class TorchNccl:
    runtime = "torch"
    has_collectives = True
    obstacle = staticmethod(nccl_settings.obstacle)

    def __init__(self, meeting: Meeting, job: Job) -> None:
        self._meeting, self._job = meeting, job
        self._opened = 0

    def bind(self, device: int, shared: bool) -> None:
        if not hasattr(dist, "ProcessGroupNCCL"):
            raise BackendUnavailable("this torch has no ProcessGroupNCCL; use backend 'nccl'")
        # A group's send tells the allocator of its tensor, and this one knows only its own blocks.
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            raise BackendUnavailable(
                "backend 'torch' cannot use NCCL with the cudaMallocAsync allocator; use backend "
                "'nccl', or torch's default allocator"
            )
        self._device = device
        nccl_settings.configure(self._job, shared)

    def facts(self) -> dict[str, str]:
        version = dist.ProcessGroupNCCL.get_runtime_nccl_version()
        return nccl_settings.facts(".".join(map(str, version)))

    def new_token(self) -> bytes:
        return os.urandom(16)

    def open_link(self, members: Sequence[int], token: bytes) -> TorchNcclLink:
        meeting, options = self._meeting, dist.ProcessGroupNCCL.Options()
        options._timeout = FOREVER  # commlib keeps the deadlines; torch's would end the process
        # Each priority has a pool of 32 streams, which repeat. Sub-groups draw on the other one,
        # so that however many there are, none shares the stream of messages or of channels.
        options.is_high_priority_stream = self._opened < _WHOLE_LINKS
        self._opened += 1
        options.group_name = f"commlib-{token.hex()}"
        store = dist.PrefixStore(token.hex(), meeting.store)
        runtime_named(self.runtime).bind(self._device)
        seat, near = (members.index(meeting.rank), len(members)), LocalMembers()
        with _group_settings():
            group = dist.ProcessGroupNCCL(store, *seat, options)
        try:
            with nccl_settings.network(), near.meeting(token, *seat):
                group.eager_connect_single_device(torch.device("cuda", self._device))
        except Exception:
            group.abort()  # or torch warns that the program has leaked a group
            raise
        return TorchNcclLink(group, self._device, near)


def transport(meeting: Meeting, job: Job) -> TorchNccl | None:
    return TorchNccl(meeting, job) if torch.cuda.is_available() else None
