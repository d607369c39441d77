"""all_reduce and reduce. A tree's small arrays are fused into buckets."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from commlib._kernel import PlainReduction, Run, plain_reduction
from commlib.arrays.dtypes import Array, as_bytes
from commlib.arrays.memory import allocate, memory_of
from commlib.arrays.runtime import Event
from commlib.collectives import agreement, calls, plans
from commlib.collectives.agreement import Notes, Signature
from commlib.collectives.algorithms import blocks
from commlib.collectives.arithmetic import Method, checked_op, number_kind, reduce_numbers
from commlib.collectives.buckets import HostBucket
from commlib.collectives.gpu_buckets import GpuBucket
from commlib.collectives.native import device_collectives
from commlib.collectives.task import Collective, Steps, Task
from commlib.errors import UsageError
from commlib.gpu import streams as call_streams
from commlib.gpu.destination import GpuDestination, destination_for
from commlib.gpu.hooks import gpu_of
from commlib.gpu.packing import adapter_of, download, enter_streams
from commlib.runtime.requests import Request
from commlib.runtime.view import GroupView
from commlib.trees.flat import REDUCE, Flat
from commlib.trees.packing import host_bytes
from commlib.trees.sharing import crossed
from commlib.wire.scalars import decode_scalars, encode

# A rank's note is a digest of how `out` overlaps itself, and then the rank's numbers. A rank that
# has neither to tell sends no note.
_NO_OVERLAPS = bytes(16)


class Reduction:
    def __init__(self, view: GroupView, obj: Any, call: str, op: str) -> None:
        self.view = view
        self.op = op
        self.streams = call_streams.ordered_streams(view)
        self.flat = Flat(obj, "obj", REDUCE)
        direct = self.flat.on_gpu and enter_streams(self.flat, self.streams)
        self.layout = layout = self.flat.layout(direct)
        if (nbytes := layout.counted_bytes()) > view.engine.limit:
            raise UsageError(f"obj holds {nbytes:,} bytes, past max_message_bytes")
        link = view.whole.gpu_link
        on_link = link.dtypes if direct and link else None
        self.plan = plans.plan_for(view, layout, call, op, on_link)

    def on_host(self, indices: list[int]) -> list[Any]:
        """Gives a contiguous buffer of each of these arrays' values."""
        arrays, buffers, downloads = self.flat.arrays, [], False
        for index in indices:
            leaf = self.flat.leaves[index]
            if leaf.format.on_gpu:
                downloads = True
                buffers.append(download(adapter_of(leaf), arrays[index], self.streams))
            else:
                buffers.append(host_bytes(leaf))
        if downloads:
            self.streams.keep(arrays, buffers)
            self.streams.card.catch_up(self.streams.record())
        return buffers

    def join(self, indices: list[int], into: Array) -> None:
        """Copies these arrays' values back to back."""
        start, memory = 0, memory_of(into)
        for buffer in map(memory_of, self.on_host(indices)):
            memory[start : start + len(buffer)] = buffer
            start += len(buffer)


class Reduce(Reduction):
    """With no root, an all_reduce."""

    def __init__(
        self, view: GroupView, call: str, obj: Any, op: str, root: int | None, out: Any, check: bool
    ) -> None:
        op = checked_op(op)
        self._root = None if call.endswith("all_reduce") else view.checked_rank(root, "root")
        out = out if self._root in (None, view.rank) else None
        super().__init__(
            view, obj, "all_reduce" if self._root is None else f"reduce root={self._root}", op
        )
        plan, streams = self.plan, self.streams
        self._call = call
        self._agrees = check or len(plan.scalars) > 0 or plan.rides
        self._signature = plan.signature
        numbers = self._encode_numbers() if plan.scalars else b""
        if self.flat.on_gpu:
            self._check_capture()
        self._destination = destination_for(self.layout, out, streams)
        self.on_gpu = isinstance(self._destination, GpuDestination)
        self._overlaps = _NO_OVERLAPS if out is None else self._protect_inputs()
        self._notes: Notes = {}
        self._in_place: dict[int, bool] = {}  # for each array that is a bucket of its own
        self._buckets: list[HostBucket | GpuBucket] = []
        self._riders: list[Run] = []
        self._note = self._overlaps + numbers if numbers or self._overlaps != _NO_OVERLAPS else None
        self._fill()
        self._detached = call.startswith("i")
        self._events: list[Event] = streams.record() if self._detached else []

    def _encode_numbers(self) -> bytes:
        places = self.plan.scalars
        numbers = encode([self.flat.scalars[i] for _, i in places])
        values = zip(places, decode_scalars(numbers, len(places)))
        kinds = [f"{path}\t{number_kind(value, self.op, path)}" for (path, _), value in values]
        self._signature = Signature(*self.plan.lines, *kinds)
        return numbers

    def _check_capture(self) -> None:
        if self._agrees or self.plan.has_host_buckets:
            only = "unless it has check=False and GPU arrays only"
            self.streams.refuse_capture(f"{self._call}, {only},")
        elif self.view.gpu_link is None and self.streams.capturing():
            raise UsageError("call all_reduce once on this sub-group before capturing it")

    def _protect_inputs(self) -> bytes:
        """Keeps results out of memory that has yet to be read. Digests how `out` overlaps."""
        out, flat = self._destination.out, self.flat
        assert out is not None
        if out.sharing is not None:
            described = out.sharing.as_inputs_do(flat)
            return _NO_OVERLAPS if described is None else Signature(described).digest
        if len(self.plan.buckets) > 1:
            # The arrays of the other buckets are copied at the start, and written at the end.
            alone = [members[0] for members, _ in self.plan.buckets if len(members) == 1]
            if len(alone) > 1 and any(out.targets[i].array is not flat.arrays[i] for i in alone):
                for index in crossed(flat, self.layout, out.targets, alone):
                    out.targets[index].staged = True
        return _NO_OVERLAPS

    def _check_overlaps(self, reduced: list[Any]) -> None:
        """Raises unless an `out` that overlaps itself can hold the results."""
        destination, own = self._destination, self._overlaps
        assert destination.out is not None and destination.out.sharing is not None
        ranks = range(self.view.size if self._agrees else 0)
        if own != _NO_OVERLAPS and all(self._notes.get(r, b"").startswith(own) for r in ranks):
            return
        values: dict[int, Array] = {}
        for (members, method), result in zip(self.plan.buckets, reduced):
            if method is None:
                sizes = [self.layout.leaves[index].nbytes for index in members]
                values |= zip(members, blocks(as_bytes(result), sizes))
            else:
                values |= destination.fetched([members], [result])
        destination.out.sharing.check(values, f"rank {self.view.rank}: {self._call}: ")

    def _fill(self) -> None:
        """Makes the buckets."""
        for members, method in self.plan.buckets:
            bucket = (
                self._host_bucket(members) if method is None else self._gpu_bucket(members, method)
            )
            self._buckets.append(bucket)
            if self.plan.rides and isinstance(bucket, HostBucket):
                self._riders.append(bucket.rider())

    def _host_bucket(self, members: list[int]) -> HostBucket:
        first = members[0]
        format = self.flat.leaves[first].format
        nbytes = sum([self.flat.leaves[index].nbytes for index in members])
        count = nbytes // format.itemsize
        if len(members) > 1:
            data = allocate((count,), format.dtype)
            self.join(members, data)
            return HostBucket(data, format.name, self.op, True)
        data = np.ndarray(count, format.dtype, self.on_host(members)[0])
        buffer = self._destination.host_buffer(first)
        self._in_place[first] = type(buffer) is memoryview
        return HostBucket(
            data, format.name, self.op, False, np.ndarray(count, format.dtype, buffer)
        )

    def _gpu_bucket(self, members: list[int], method: Method) -> GpuBucket:
        assert isinstance(self._destination, GpuDestination)
        flat, streams, destination = self.flat, self.streams, self._destination
        first = flat.leaves[members[0]]
        adapter = adapter_of(first)
        runtime = streams.runtime_for(adapter)
        span = destination.gpu_buffer(members[0], True) if len(members) == 1 else None
        with streams.on(runtime, streams.card.own_device()):
            arrays = [adapter.lower(flat.arrays[i], runtime) for i in members]
            return GpuBucket(runtime, arrays, first.format.name, self.op, method, span)

    def exchange(self, task: Task) -> Steps[None]:
        if self._agrees:
            self._notes = yield from agreement.agree(
                task, self._signature, self._note, self._riders
            )
        if self.layout.gpu_sizes:
            yield from self._reduce_on_gpu(task)
        if not self.plan.rides:
            flights = []
            for bucket in self._buckets:
                if isinstance(bucket, HostBucket):
                    flights += yield from bucket.reduce(task, self._root)
            yield flights

    def _reduce_on_gpu(self, task: Task) -> Steps[None]:
        on_gpu = [bucket for bucket in self._buckets if isinstance(bucket, GpuBucket)]
        if on_gpu:
            link = yield from device_collectives(task)
            streams = self.streams
            if self._detached and not streams.capturing():
                streams = streams.beside(gpu_of(self.view).links.stream_beside(link), self._events)
            with task.calling(link, streams, (on_gpu, self.flat)) as stream:
                for bucket in on_gpu:
                    bucket.reduce(link, self._root, stream)
            self._events = streams.record() if streams is not self.streams else []

    def finish(self, waiter: bool) -> Any:
        if self._root is not None and self._root != self.view.rank:
            return None
        layout, destination, flat = self.layout, self._destination, self.flat
        reduced = self._results()
        if destination.out is not None and destination.out.sharing is not None:
            self._check_overlaps(reduced)
        arrays: list[Any] = [None] * len(layout.leaves)
        for place, (members, method) in enumerate(self.plan.buckets):
            if method is not None:
                gpu_destination: Any = destination
                gpu_destination.from_bundle(arrays, members, reduced[place])
            elif members[0] in self._in_place:
                index = members[0]
                shaped = reduced[place].reshape(layout.leaves[index].shape)
                arrays[index] = destination.from_host(index, shaped, self._in_place[index])
            else:
                destination.from_packed(arrays, members, reduced[place])
        for index in self.plan.empty:
            leaf = layout.leaves[index]
            arrays[index] = destination.from_host(index, np.empty(leaf.shape, leaf.format.dtype))
        if self.on_gpu:
            self._hand_over(reduced, waiter)
        self._buckets, self._riders = [], []
        if destination.out is None:
            for index, leaf in enumerate(flat.leaves):
                arrays[index] = leaf.adapter.beside(arrays[index], leaf.array)
        return destination.assemble(arrays, self._numbers(), flat.make())

    def _results(self) -> list[Any]:
        own, size = self.streams, self.view.size
        if self.layout.gpu_sizes:
            assert isinstance(self._destination, GpuDestination)
            self.view.engine.check_gpu()
            self._destination.enter_streams()
            for event in self._events:
                own.hold(event)
        reduced: list[Any] = []
        for bucket in self._buckets:
            if isinstance(bucket, HostBucket):
                reduced.append(bucket.result(size))
            else:
                with own.on(bucket.runtime, own.card.own_device()):
                    reduced.append(bucket.runtime.span(bucket.runtime.flat(bucket.result(size))))
        if self.layout.gpu_sizes:
            own.tie()
        return reduced

    def _hand_over(self, reduced: list[Any], waiter: bool) -> None:
        own = self.streams
        own.keep(self._buckets, reduced)
        if waiter:  # its streams may not be the caller's
            streams = call_streams.ordered_streams(self.view)
            streams.follow(own)
            for event in own.record():
                streams.hold(event)

    def _numbers(self) -> list[Any]:
        places = self.plan.scalars
        numbers: list[Any] = [None] * len(places)
        if places:
            by_rank = [
                decode_scalars(self._notes.get(rank, b"")[len(_NO_OVERLAPS) :], len(places))
                for rank in range(self.view.size)
            ]
            for (_, index), values in zip(places, zip(*by_rank)):
                numbers[index] = reduce_numbers(values, self.op)
        return numbers


def _prepared(
    view: GroupView, call: str, obj: Any, op: str, out: Any, check: bool
) -> Collective | PlainReduction:
    plain = plain_reduction(view, obj, op, out, check, view.host is not None)
    return plain or Reduce(view, call, obj, op, None, out, check)


def all_reduce(
    view: GroupView, obj: Any, op: str, out: Any, check: bool, name: Any, timeout: Any
) -> Any:
    """Is the way of a tree that is not plain, has no plan yet, or needs the backend's help."""
    prepare = partial(_prepared, view, "all_reduce", obj, op, out, check)
    return calls.run(view, "all_reduce", prepare, timeout, check, name)


def iall_reduce(view: GroupView, obj: Any, op: str, out: Any, check: bool, name: Any) -> Request:
    prepare = partial(_prepared, view, "iall_reduce", obj, op, out, check)
    return calls.start(view, "iall_reduce", prepare, out is not None, check, name)
