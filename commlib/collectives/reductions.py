"""all_reduce, reduce and reduce_scatter. A tree's small arrays are fused into buckets."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from commlib.arrays.adapter import show
from commlib.arrays.dtypes import BY_NAME, Array
from commlib.arrays.runtime import Event
from commlib.collectives.agreement import Signature, agree
from commlib.collectives.algorithms import split_counts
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
from commlib.collectives.task import Steps, Task
from commlib.errors import UsageError
from commlib.messaging.endpoint import Endpoint, integer
from commlib.messaging.landing import Landing, Wanted
from commlib.messaging.parcel import download, enter_streams, gpu_runtime
from commlib.messaging.site import Site
from commlib.wire.header import Layout, layout_of, leaves
from commlib.wire.scalars import decode_scalars, encode
from commlib.wire.tree import Flat

_ALONE_FROM = 1 << 20  # copying an array this large costs more than a call of its own
_BUCKET_BYTES = 16 << 20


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
        for path, leaf in sorted(leaves(layout.tree, "obj")):
            if leaf < 0:
                self.scalars.append((path, ~leaf))
                continue
            if first_paths.setdefault(leaf, path) != path:
                self.lines.append(f"{path} tied to {first_paths[leaf]}")
                continue
            framework, dtype, _, on_gpu = spec = layout.specs[leaf]
            check_meaning(dtype, op, path)
            method = native_method(dtype, op, on_link, True) if on_gpu and on_link else None
            # One framework fuses a GPU bucket, but ranks need not all use the same one.
            side = frameworks.setdefault(framework, len(frameworks)) if method else None
            where = " on a GPU" + (f" (framework {side})" if side else "" if method else ", staged")
            self.lines.append(f"{path} {show(spec)}{where * on_gpu}")
            size = layout.sizes[leaf]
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
        self.signature = Signature(*self.lines)


_plan = lru_cache(32)(_Plan)


class _Reduction:
    def __init__(self, endpoint: Endpoint, obj: Any, call: str, op: str) -> None:
        self._endpoint, self._op = endpoint, op
        self._size = len(endpoint.members)
        self._site = site = endpoint.ordered_site()
        self._flat = flat = Flat(obj)
        direct = any([spec[3] for spec in flat.specs]) and enter_streams(flat, site)  # noqa: C419
        self._layout = flat.layout(direct)
        if self._layout.nbytes > endpoint.engine.limit:
            raise UsageError(f"obj holds {self._layout.nbytes:,} bytes, past max_message_bytes")
        link = endpoint.whole.gpu_link
        self._plan = _plan(self._layout, call, op, link.dtypes if direct and link else None)

    def _on_host(self, indices: list[int]) -> list[Array]:
        adapters, arrays, layout = self._flat.adapters, self._flat.arrays, self._layout
        if not any(on_gpu for _, _, on_gpu in layout.kinds):
            return [adapters[i].read(arrays[i]) for i in indices]
        values = [
            download(adapters[i], arrays[i], self._site).view(layout.dtypes[i])
            if layout.specs[i][3]
            else adapters[i].read(arrays[i])
            for i in indices
        ]
        if any(layout.specs[i][3] for i in indices):
            self._site.keep(arrays, values)
            self._site.gpu.catch_up(self._site.record())
        return values


class Reduce(_Reduction):
    """With no root, an all_reduce."""

    def __init__(
        self,
        endpoint: Endpoint,
        call: str,
        obj: Any,
        op: str,
        root: int | None = None,
        out: Any = None,
        check: bool = True,
    ) -> None:
        op = checked_op(op)
        self._root = endpoint.checked_rank(root, "root") if call == "reduce" else None
        line = f"all_reduce(op={op})" if self._root is None else f"reduce(op={op}, root={root})"
        super().__init__(endpoint, obj, line, op)
        plan, flat, site = self._plan, self._flat, self._site
        self._call, self._check = call, check
        self._signature, self._note = plan.signature, None
        if plan.scalars:
            self._note = encode([flat.scalars[i] for _, i in plan.scalars])
            values = zip(plan.scalars, decode_scalars(self._note, len(plan.scalars)))
            kinds = [f"{path} {number_kind(value, op, path)}" for (path, _), value in values]
            self._signature = Signature(*plan.lines, *kinds)
        if check or plan.scalars or not all(method for _, method in plan.buckets):
            site.refuse_capture(f"{call}, unless it has check=False and GPU arrays only,")
        elif endpoint.gpu_link is None and site.capturing():
            raise UsageError("call all_reduce once on this sub-group before capturing it")
        self._landing = Landing(self._layout, Wanted(out), site)
        self._buckets = [self._bucket(members, method) for members, method in plan.buckets]
        self._detached = call == "iall_reduce"
        self._events: list[Event] = site.record() if self._detached else []

    def _bucket(self, members: list[int], method: Method | None) -> HostBucket | GpuBucket:
        flat, site, first, alone = self._flat, self._site, members[0], len(members) == 1
        dtype = flat.specs[first][1]
        if method is None:
            values = self._on_host(members)
            if not alone:
                return HostBucket(np.concatenate(values, axis=None), dtype, self._op, True)
            target = self._landing.host_target(first).reshape(-1)
            data = np.ascontiguousarray(values[0]).reshape(-1)
            return HostBucket(data, dtype, self._op, False, target)
        adapter = flat.adapters[first]
        runtime = gpu_runtime(adapter, site)
        span = self._landing.gpu_target(first, site, may_allocate=True) if alone else None
        with site.on(runtime, site.gpu.own_device()):
            flats = [runtime.flat(adapter.lower(flat.arrays[i], runtime)) for i in members]
            return GpuBucket(runtime, flats, dtype, self._op, method, span)

    def exchange(self, task: Task) -> Steps[None]:
        if self._check or self._note is not None:
            self._notes = yield from agree(task, self._signature, self._note)
        on_gpu = [bucket for bucket in self._buckets if isinstance(bucket, GpuBucket)]
        if on_gpu:
            link = yield from device_collectives(task)
            site, gpu = self._site, self._site.gpu
            if self._detached and not site.capturing():
                site = site.beside(gpu.stream_beside(link), self._events)
            members, memory = self._endpoint.members, (on_gpu, self._flat)
            with gpu.calling(link, self._call, members, site, memory, task.horizon) as stream:
                for bucket in on_gpu:
                    bucket.reduce(link, self._root, stream)
            self._events = site.record() if site is not self._site else []
        flights = []
        for each in self._buckets:
            if isinstance(each, HostBucket):
                flights += yield from each.reduce(task, self._root)
        yield flights

    def finish(self, site: Site | None) -> Any:
        if self._root not in (None, self._endpoint.rank):
            return None
        layout, landing, plan = self._layout, self._landing, self._plan
        specs, sizes, own = layout.specs, layout.sizes, self._site
        arrays: list[Any] = [None] * len(specs)
        if layout.gpu_sizes:
            self._endpoint.engine.check()
            landing.enter_streams(own)
            for event in self._events:
                own.hold(event)
        reduced: list[Any] = []
        for bucket in self._buckets:
            if isinstance(bucket, HostBucket):
                reduced.append(bucket.result(self._size))
            else:
                with own.on(bucket.runtime, own.gpu.own_device()):
                    runtime = bucket.runtime
                    reduced.append(runtime.span(runtime.flat(bucket.result(self._size))))
        if layout.gpu_sizes:
            own.tie()
        for (members, method), values in zip(plan.buckets, reduced):
            if method is None:
                landing.from_packed(members, values, len(members) == 1, arrays, own)
                continue
            offset = 0
            for i in members:
                arrays[i] = landing.from_gpu(i, values.part(offset, sizes[i]), own)
                offset += sizes[i]
        for i in plan.empty:
            arrays[i] = landing.from_host(i, np.empty(specs[i][2], layout.dtypes[i]), True, own)
        own.keep(self._buckets, reduced)
        if site is not None:  # the waiter's streams may not be the caller's
            site.follow(own)
            for event in own.record():
                site.hold(event)
        self._buckets = []
        return landing.assemble(arrays, self._numbers())

    def _numbers(self) -> list[Any]:
        places = self._plan.scalars
        numbers: list[Any] = [None] * len(places)
        if places:
            by_rank = [decode_scalars(self._notes[r], len(places)) for r in range(self._size)]
            for (_, index), values in zip(places, zip(*by_rank)):
                numbers[index] = reduce_numbers(values, self._op)
        return numbers


class ReduceScatter(_Reduction):
    def __init__(self, endpoint: Endpoint, x: Any, op: str, dim: int) -> None:
        op, dim = checked_op(op), integer(dim, "dim")
        super().__init__(endpoint, x, f"reduce_scatter(op={op})", op)
        flat, site = self._flat, self._site
        if flat.tree != 0:
            raise UsageError(f"reduce_scatter takes one array, not a {type(x).__name__}")
        framework, dtype, shape, on_gpu = flat.specs[0]
        if not -len(shape) <= dim < len(shape):
            raise UsageError(f"x is {show(flat.specs[0])}, which has no dim={dim}")
        site.refuse_capture("reduce_scatter")
        self._dim = dim = dim % len(shape)
        self._signature = Signature(*self._plan.lines, f"dim={dim}")
        lengths, rest = split_counts(shape[dim], self._size), shape[:dim] + shape[dim + 1 :]
        self._counts = [length * prod(rest) for length in lengths]
        self._moved = (lengths[endpoint.rank], *rest)
        method = self._plan.buckets[0][1] if self._plan.buckets else None
        spec = (framework, dtype, (*rest[:dim], self._moved[0], *rest[dim:]), on_gpu)
        self._result = layout_of(encode((0, [spec], method is not None)))
        self._landing = Landing(self._result, Wanted(), site)
        self._bucket: HostBucket | GpuBucket
        if method is None:
            values = np.moveaxis(self._on_host([0])[0].reshape(shape), dim, 0)
            self._bucket = HostBucket(np.ascontiguousarray(values).reshape(-1), dtype, op, False)
        else:
            runtime = gpu_runtime(flat.adapters[0], site)
            with site.on(runtime, site.gpu.own_device()):
                moved = runtime.xp.moveaxis(flat.adapters[0].lower(x, runtime), dim, 0)
                self._bucket = GpuBucket(runtime, [runtime.flat(moved)], dtype, op, method)

    def exchange(self, task: Task) -> Steps[None]:
        yield from agree(task, self._signature)
        bucket, site = self._bucket, self._site
        if isinstance(bucket, HostBucket):
            yield from bucket.reduce_scatter(task, self._counts)
            return
        link = yield from device_collectives(task)
        gpu, members, memory = site.gpu, self._endpoint.members, (bucket, self._flat)
        with gpu.calling(link, "reduce_scatter", members, site, memory, task.horizon) as stream:
            bucket.reduce_scatter(link, self._counts, task.rank, stream)

    def finish(self, site: Site | None) -> Any:
        bucket, own, (_, dtype, shape, _) = self._bucket, self._site, self._result.specs[0]
        if not self._result.nbytes:
            return self._landing.from_host(0, np.empty(shape, BY_NAME[dtype]), True, own)
        if isinstance(bucket, HostBucket):
            values = np.moveaxis(bucket.result(self._size).reshape(self._moved), 0, self._dim)
            return self._landing.from_host(0, np.ascontiguousarray(values), True, own)
        runtime = bucket.runtime
        with own.on(runtime, own.gpu.own_device()):
            block = runtime.xp.moveaxis(
                bucket.result(self._size).reshape(self._moved), 0, self._dim
            )
            span = runtime.span(runtime.flat(block))
        result = self._landing.from_gpu(0, span, own)
        own.keep(bucket, span)
        return result
