"""reduce_scatter: one array is reduced, and each rank gets a part."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from commlib._kernel import Leaf, Run
from commlib.arrays.adapter import show
from commlib.arrays.dtypes import BY_NAME, Array
from commlib.collectives.agreement import Signature, agree
from commlib.collectives.algorithms import split_counts
from commlib.collectives.arithmetic import checked_op
from commlib.collectives.buckets import HostBucket
from commlib.collectives.gpu_buckets import GpuBucket
from commlib.collectives.native import device_collectives
from commlib.collectives.reductions import Reduction
from commlib.collectives.task import Steps, Task
from commlib.errors import UsageError
from commlib.gpu.destination import GpuDestination, destination_for
from commlib.gpu.packing import adapter_of
from commlib.runtime.view import GroupView, integer
from commlib.trees.layout import Layout


class ReduceScatter(Reduction):
    def __init__(self, view: GroupView, x: Any, op: str, dim: int, out: Any) -> None:
        op, dim = checked_op(op), integer(dim, "dim")
        super().__init__(view, x, "reduce_scatter", op)
        flat, streams = self.flat, self.streams
        if flat.tree != 0:
            raise UsageError(f"reduce_scatter takes one array, not a {type(x).__name__}")
        _, dtype, shape, _ = flat.leaves[0].spec
        if not -len(shape) <= dim < len(shape):
            raise UsageError(f"x is {show(flat.leaves[0].spec)}, which has no dim={dim}")
        streams.refuse_capture("reduce_scatter")
        self._dim = dim = dim % len(shape)
        self._signature = Signature(*self.plan.lines, f"dim={dim}")
        lengths, rest = split_counts(shape[dim], self.view.size), shape[:dim] + shape[dim + 1 :]
        self._counts = [length * prod(rest) for length in lengths]
        self._moved = (lengths[view.rank], *rest)
        method = self.plan.buckets[0][1] if self.plan.buckets else None
        format, part = flat.leaves[0].format, (*rest[:dim], self._moved[0], *rest[dim:])
        self._result = Leaf(format, part, prod(part) * format.itemsize)
        layout = Layout(0, [self._result], method is not None)
        self._destination = destination_for(layout, out, streams)
        self.must_block = flat.on_gpu or isinstance(self._destination, GpuDestination)
        self._riders: list[Run] = []
        self._bucket: HostBucket | GpuBucket
        self._target: Array | None = None  # the memory of `out`, if the result can land there
        if method is None:
            whole: Array = np.ndarray(shape, format.dtype, self.on_host([0])[0])
            values = np.ascontiguousarray(np.moveaxis(whole, dim, 0)).reshape(-1)
            if out is not None and dim == 0 and not self.plan.rides:
                self._target = self._room_in_out(values)
            self._bucket = HostBucket(values, dtype, op, False, self._target)
            self._riders = [self._bucket.rider()] if self.plan.rides else []
        else:
            adapter = adapter_of(flat.leaves[0])
            runtime = streams.runtime_for(adapter)
            with streams.on(runtime, streams.card.own_device()):
                moved = runtime.xp.moveaxis(adapter.lower(flat.arrays[0], runtime), dim, 0)
                self._bucket = GpuBucket(runtime, [moved], dtype, op, method)

    def _room_in_out(self, values: Array) -> Array | None:
        if (
            not self._result.nbytes
            or type(room := self._destination.host_buffer(0)) is not memoryview
        ):
            return None
        target = np.frombuffer(room, values.dtype)
        return None if np.may_share_memory(target, values) else target

    def exchange(self, task: Task) -> Steps[None]:
        yield from agree(task, self._signature, None, self._riders)
        bucket, streams = self._bucket, self.streams
        if self._riders:
            return
        if isinstance(bucket, HostBucket):
            yield from bucket.reduce_scatter(task, self._counts)
        elif isinstance(bucket, GpuBucket):
            link = yield from device_collectives(task)
            with task.calling(link, streams, (bucket, self.flat)) as stream:
                bucket.reduce_scatter(link, self._counts, task.rank, stream)

    def finish(self, waiter: bool) -> Any:
        part = self._part()
        if self._destination.out is not None:
            return self._destination.out.root
        return adapter_of(self.flat.leaves[0]).beside(part, self.flat.arrays[0])

    def _part(self) -> Any:
        bucket, own, (_, dtype, shape, _) = self._bucket, self.streams, self._result.spec
        if not self._result.nbytes:
            return self._destination.from_host(0, np.empty(shape, BY_NAME[dtype]))
        if not isinstance(bucket, GpuBucket):
            rank, counts = self.view.rank, self._counts
            values = bucket.result(self.view.size)
            if self._riders:  # every rank has reduced them all
                values = values[sum(counts[:rank]) :][: counts[rank]].copy()
            values = np.moveaxis(values.reshape(self._moved), 0, self._dim)
            in_place = self._target is not None
            return self._destination.from_host(0, np.ascontiguousarray(values), in_place)
        runtime = bucket.runtime
        with own.on(runtime, own.card.own_device()):
            block = runtime.xp.moveaxis(
                bucket.result(self.view.size).reshape(self._moved), 0, self._dim
            )
            span = runtime.span(runtime.flat(block))
        assert isinstance(self._destination, GpuDestination)
        result = self._destination.from_gpu(0, span)
        own.keep(bucket, span)
        return result
