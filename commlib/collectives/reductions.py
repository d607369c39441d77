"""all_reduce, reduce and reduce_scatter. A tree's small arrays are fused into buckets."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from commlib.arrays.adapter import show
from commlib.arrays.dtypes import BY_NAME, Array, as_bytes
from commlib.arrays.runtime import Event
from commlib.collectives.agreement import Notes, Signature, agree
from commlib.collectives.algorithms import blocks, split_counts
from commlib.collectives.arithmetic import (
    Method,
    check_meaning,
    checked_op,
    native_method,
    number_kind,
    reduce_numbers,
)
from commlib.collectives.buckets import GpuBucket, HostBucket
from commlib.collectives.native import device_collectives
from commlib.collectives.task import Shared, Steps, Task
from commlib.errors import UsageError
from commlib.gpu.destination import GpuDestination, destination_for
from commlib.gpu.hooks import gpu_of, ordered_streams
from commlib.gpu.packing import adapter_of, download, enter_streams
from commlib.runtime.view import integer
from commlib.wire.frames import FREE_HEADER_BYTES
from commlib.wire.layout import Layout, new_layout, new_leaf
from commlib.wire.outline import paths, statics
from commlib.wire.scalars import decode_scalars, encode
from commlib.wire.sharing import crossed
from commlib.wire.tree import REDUCE, flatten

_ALONE_FROM = 1 << 20  # copying an array this large costs more than a call of its own
_BUCKET_BYTES = 16 << 20
_CACHED_PLANS, _CACHED_HEADER_BYTES = 32, 1 << 20
_NO_OVERLAPS = bytes(16)  # a note is a digest, and then the rank's numbers


class _Plan:
    """A tree's buckets. They follow sorted paths, so the order of a dict's keys does not matter."""

    def __init__(self, layout: Layout, call: str, op: str, on_link: frozenset[str] | None) -> None:
        self.buckets: list[tuple[list[int], Method | None]] = []  # None: on the host
        self.empty: list[int] = []
        self.scalars: list[tuple[str, int]] = []
        self.lines = [call]
        first_paths: dict[int, str] = {}
        frameworks: dict[str, int] = {}
        filling: dict[tuple[str, int | None], tuple[list[int], int]] = {}
        for path, leaf in sorted(paths(layout.outline().tree, "obj")):
            if leaf < 0:
                self.scalars.append((path, ~leaf))
                continue
            if first_paths.setdefault(leaf, path) != path:
                self.lines.append(f"{path}\ttied to {first_paths[leaf]}")
                continue
            framework, dtype, _, on_gpu = spec = layout.leaves[leaf].spec
            check_meaning(dtype, op, path)
            method = native_method(dtype, op, on_link, True) if on_gpu and on_link else None
            # One framework fuses a GPU bucket, but ranks need not all use the same one.
            side = frameworks.setdefault(framework, len(frameworks)) if method else None
            where = " on a GPU" + (f" (framework {side})" if side else "" if method else ", staged")
            self.lines.append(f"{path}\t{show(spec)}{where * on_gpu}")
            size = layout.leaves[leaf].nbytes
            members, total = filling.get((dtype, side), ([], _BUCKET_BYTES))
            if not size:
                self.empty.append(leaf)
                continue
            if size >= _ALONE_FROM or total + size > _BUCKET_BYTES:
                members, total = [], 0
                self.buckets.append((members, method))
            members.append(leaf)
            if size < _ALONE_FROM:
                filling[dtype, side] = (members, total + size)
        for path, static in sorted(statics(layout.outline().tree, "obj")):
            self.lines.append(f"the static fields {static} in {path}")
        self.signature = Signature(*self.lines)


def _plan(
    shared: Shared, layout: Layout, call: str, op: str, on_link: frozenset[str] | None
) -> _Plan:
    """Keeps a group's latest plans, and always the very latest, however large its tree."""
    plans, key = shared.plans, (layout.header(), call, op, on_link)
    plan: _Plan | None = plans.pop(key, None)
    if plan is None:
        plan = _Plan(layout, call, op, on_link)
        held = len(key[0]) + sum(len(other[0]) for other in plans)
        while plans and (len(plans) >= _CACHED_PLANS or held > _CACHED_HEADER_BYTES):
            oldest = next(iter(plans))
            held -= len(oldest[0])
            del plans[oldest]
    plans[key] = plan
    return plan


class _Reduction:
    def __init__(self, shared: Shared, obj: Any, call: str, op: str) -> None:
        view = shared.view
        self._view, self._op = view, op
        self._size = view.size
        self._streams = streams = ordered_streams(view)
        self._flat = flat = flatten(obj, "obj", REDUCE)
        direct = enter_streams(flat, streams)
        self._layout = flat.layout(direct)
        nbytes = self._layout.nbytes + max(self._layout.header_bytes - FREE_HEADER_BYTES, 0)
        if nbytes > view.engine.limit:
            raise UsageError(f"obj holds {nbytes:,} bytes, past max_message_bytes")
        link = view.whole.gpu_link
        self._plan = _plan(shared, self._layout, call, op, link.dtypes if direct and link else None)

    def _on_host(self, indices: list[int]) -> list[Array]:
        leaves, arrays, streams = self._flat.leaves, self._flat.arrays, self._streams
        values = [
            download(adapter_of(leaves[i]), arrays[i], streams).view(leaves[i].format.dtype)
            if leaves[i].format.on_gpu
            else adapter_of(leaves[i]).read(arrays[i])
            for i in indices
        ]
        if self._flat.on_gpu and any(leaves[i].format.on_gpu for i in indices):
            streams.keep(arrays, values)
            streams.card.catch_up(streams.record())
        return values


class Reduce(_Reduction):
    """With no root, an all_reduce."""

    def __init__(
        self,
        shared: Shared,
        call: str,
        obj: Any,
        op: str,
        root: int | None = None,
        out: Any = None,
        check: bool = True,
    ) -> None:
        op = checked_op(op)
        self._root = shared.view.checked_rank(root, "root") if call == "reduce" else None
        line = f"all_reduce(op={op})" if self._root is None else f"reduce(op={op}, root={root})"
        super().__init__(shared, obj, line, op)
        plan, flat, streams = self._plan, self._flat, self._streams
        self._call, self._check = call, check
        self._signature, numbers = plan.signature, b""
        if plan.scalars:
            numbers = encode([flat.scalars[i] for _, i in plan.scalars])
            values = zip(plan.scalars, decode_scalars(numbers, len(plan.scalars)))
            kinds = [f"{path}\t{number_kind(value, op, path)}" for (path, _), value in values]
            self._signature = Signature(*plan.lines, *kinds)
        if check or plan.scalars or not all(method for _, method in plan.buckets):
            streams.refuse_capture(f"{call}, unless it has check=False and GPU arrays only,")
        elif shared.view.gpu_link is None and streams.capturing():
            raise UsageError("call all_reduce once on this sub-group before capturing it")
        self._destination = destination_for(self._layout, out, streams)
        self.on_gpu = isinstance(self._destination, GpuDestination)
        self._overlaps = _NO_OVERLAPS if out is None else self._protect_inputs()
        self._notes: Notes = {}
        self._note = self._overlaps + numbers if numbers or self._overlaps != _NO_OVERLAPS else None
        self._in_place: dict[int, bool] = {}  # for each array that is a bucket of its own
        self._buckets = [self._bucket(members, method) for members, method in plan.buckets]
        self._detached = call == "iall_reduce"
        self._events: list[Event] = streams.record() if self._detached else []

    def _protect_inputs(self) -> bytes:
        """Keeps results out of memory that has yet to be read. Digests how `out` overlaps."""
        out, flat = self._destination.out, self._flat
        assert out is not None
        if out.sharing is not None:
            described = out.sharing.as_inputs_do(flat)
            return _NO_OVERLAPS if described is None else Signature(described).digest
        # The arrays of the other buckets are copied at the start, and written at the end.
        alone = [members[0] for members, _ in self._plan.buckets if len(members) == 1]
        if len(alone) > 1 and any(out.targets[i].array is not flat.arrays[i] for i in alone):
            for index in crossed(flat, self._layout, out.targets, alone):
                out.targets[index].staged = True
        return _NO_OVERLAPS

    def _check_overlaps(self, reduced: list[Any]) -> None:
        """Raises unless an `out` that overlaps itself can hold the results."""
        destination = self._destination
        if destination.out is None or destination.out.sharing is None:
            return
        notes = [self._notes.get(rank, b"") for rank in range(self._size)] if self._check else []
        own = self._overlaps
        if own != _NO_OVERLAPS and all(note.startswith(own) for note in notes):
            return
        values: dict[int, Array] = {}
        for (members, method), result in zip(self._plan.buckets, reduced):
            if method is None:
                sizes = [self._layout.leaves[index].nbytes for index in members]
                values |= zip(members, blocks(as_bytes(result), sizes))
            else:
                values |= destination.fetched([members], [result])
        destination.out.sharing.check(values, f"rank {self._view.rank}: {self._call}: ")

    def _bucket(self, members: list[int], method: Method | None) -> HostBucket | GpuBucket:
        flat, streams, first, alone = self._flat, self._streams, members[0], len(members) == 1
        dtype = flat.leaves[first].format.name
        if method is None:
            values = self._on_host(members)
            if not alone:
                return HostBucket(np.concatenate(values, axis=None), dtype, self._op, True)
            buffer = self._destination.host_buffer(first)
            self._in_place[first] = type(buffer) is memoryview
            target: Array = np.ndarray(values[0].size, BY_NAME[dtype], buffer)
            data = np.ascontiguousarray(values[0]).reshape(-1)
            return HostBucket(data, dtype, self._op, False, target)
        assert isinstance(self._destination, GpuDestination)
        adapter = adapter_of(flat.leaves[first])
        runtime = streams.runtime_for(adapter)
        span = self._destination.gpu_buffer(first, may_allocate=True) if alone else None
        with streams.on(runtime, streams.card.own_device()):
            arrays = [adapter.lower(flat.arrays[i], runtime) for i in members]
            return GpuBucket(runtime, arrays, dtype, self._op, method, span)

    def exchange(self, task: Task) -> Steps[None]:
        if self._check or self._plan.scalars:
            self._notes = yield from agree(task, self._signature, self._note)
        on_gpu = [bucket for bucket in self._buckets if isinstance(bucket, GpuBucket)]
        if on_gpu:
            link = yield from device_collectives(task)
            streams = self._streams
            if self._detached and not streams.capturing():
                streams = streams.beside(gpu_of(self._view).links.stream_beside(link), self._events)
            with task.calling(link, streams, (on_gpu, self._flat)) as stream:
                for bucket in on_gpu:
                    bucket.reduce(link, self._root, stream)
            self._events = streams.record() if streams is not self._streams else []
        flights = []
        for each in self._buckets:
            if isinstance(each, HostBucket):
                flights += yield from each.reduce(task, self._root)
        yield flights

    def finish(self, waiter: bool) -> Any:
        if self._root not in (None, self._view.rank):
            return None
        layout, destination, plan, own = self._layout, self._destination, self._plan, self._streams
        arrays: list[Any] = [None] * len(layout.leaves)
        if layout.gpu_sizes:
            assert isinstance(destination, GpuDestination)
            self._view.engine.check()
            destination.enter_streams()
            for event in self._events:
                own.hold(event)
        reduced: list[Any] = []
        for bucket in self._buckets:
            if isinstance(bucket, HostBucket):
                reduced.append(bucket.result(self._size))
            else:
                with own.on(bucket.runtime, own.card.own_device()):
                    runtime = bucket.runtime
                    reduced.append(runtime.span(runtime.flat(bucket.result(self._size))))
        if layout.gpu_sizes:
            own.tie()
        self._check_overlaps(reduced)
        for (members, method), values in zip(plan.buckets, reduced):
            if method is not None:
                assert isinstance(destination, GpuDestination)
                destination.from_bundle(arrays, members, values)
            elif len(members) > 1:
                destination.from_packed(arrays, members, values)
            else:
                index = members[0]
                shaped = values.reshape(layout.leaves[index].shape)
                arrays[index] = destination.from_host(index, shaped, self._in_place[index])
        for index in plan.empty:
            leaf = layout.leaves[index]
            arrays[index] = destination.from_host(index, np.empty(leaf.shape, leaf.format.dtype))
        own.keep(self._buckets, reduced)
        if waiter and self.on_gpu:  # the waiter's streams may not be the caller's
            streams = ordered_streams(self._view)
            streams.follow(own)
            for event in own.record():
                streams.hold(event)
        self._buckets = []
        if destination.out is None:
            flat = self._flat
            for index, leaf in enumerate(flat.leaves):
                if not leaf.format.is_numpy:
                    arrays[index] = adapter_of(leaf).beside(arrays[index], flat.arrays[index])
        return destination.assemble(arrays, self._numbers(), self._flat.make())

    def _numbers(self) -> list[Any]:
        places = self._plan.scalars
        numbers: list[Any] = [None] * len(places)
        if places:
            by_rank = [
                decode_scalars(self._notes[rank][len(_NO_OVERLAPS) :], len(places))
                for rank in range(self._size)
            ]
            for (_, index), values in zip(places, zip(*by_rank)):
                numbers[index] = reduce_numbers(values, self._op)
        return numbers


class ReduceScatter(_Reduction):
    def __init__(self, shared: Shared, x: Any, op: str, dim: int) -> None:
        op, dim = checked_op(op), integer(dim, "dim")
        super().__init__(shared, x, f"reduce_scatter(op={op})", op)
        flat, streams = self._flat, self._streams
        if flat.tree != 0:
            raise UsageError(f"reduce_scatter takes one array, not a {type(x).__name__}")
        _, dtype, shape, _ = flat.leaves[0].spec
        if not -len(shape) <= dim < len(shape):
            raise UsageError(f"x is {show(flat.leaves[0].spec)}, which has no dim={dim}")
        streams.refuse_capture("reduce_scatter")
        self._dim = dim = dim % len(shape)
        self._signature = Signature(*self._plan.lines, f"dim={dim}")
        lengths, rest = split_counts(shape[dim], self._size), shape[:dim] + shape[dim + 1 :]
        self._counts = [length * prod(rest) for length in lengths]
        self._moved = (lengths[shared.view.rank], *rest)
        method = self._plan.buckets[0][1] if self._plan.buckets else None
        format, part = flat.leaves[0].format, (*rest[:dim], self._moved[0], *rest[dim:])
        self._result = new_leaf(format, part, prod(part) * format.itemsize)
        layout = new_layout([self._result], self._layout.encoded_tree, method is not None)
        self._destination = destination_for(layout, None, streams)
        self._bucket: HostBucket | GpuBucket
        if method is None:
            values = np.moveaxis(self._on_host([0])[0].reshape(shape), dim, 0)
            self._bucket = HostBucket(np.ascontiguousarray(values).reshape(-1), dtype, op, False)
        else:
            adapter = adapter_of(flat.leaves[0])
            runtime = streams.runtime_for(adapter)
            with streams.on(runtime, streams.card.own_device()):
                moved = runtime.xp.moveaxis(adapter.lower(flat.arrays[0], runtime), dim, 0)
                self._bucket = GpuBucket(runtime, [moved], dtype, op, method)

    def exchange(self, task: Task) -> Steps[None]:
        yield from agree(task, self._signature)
        bucket, streams = self._bucket, self._streams
        if isinstance(bucket, HostBucket):
            yield from bucket.reduce_scatter(task, self._counts)
            return
        link = yield from device_collectives(task)
        with task.calling(link, streams, (bucket, self._flat)) as stream:
            bucket.reduce_scatter(link, self._counts, task.rank, stream)

    def finish(self, waiter: bool) -> Any:
        return adapter_of(self._flat.leaves[0]).beside(self._part(), self._flat.arrays[0])

    def _part(self) -> Any:
        bucket, own, (_, dtype, shape, _) = self._bucket, self._streams, self._result.spec
        if not self._result.nbytes:
            return self._destination.from_host(0, np.empty(shape, BY_NAME[dtype]))
        if isinstance(bucket, HostBucket):
            values = np.moveaxis(bucket.result(self._size).reshape(self._moved), 0, self._dim)
            return self._destination.from_host(0, np.ascontiguousarray(values))
        runtime = bucket.runtime
        with own.on(runtime, own.card.own_device()):
            block = runtime.xp.moveaxis(
                bucket.result(self._size).reshape(self._moved), 0, self._dim
            )
            span = runtime.span(runtime.flat(block))
        assert isinstance(self._destination, GpuDestination)
        result = self._destination.from_gpu(0, span)
        own.keep(bucket, span)
        return result
