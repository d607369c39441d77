"""One flat run of values to reduce, on the host or on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from commlib.arrays.dtypes import BY_NAME, Array
from commlib.arrays.memory import allocate
from commlib.arrays.runtime import Runtime
from commlib.collectives import algorithms
from commlib.collectives.arithmetic import UFUNCS, Method, host_work, native_method
from commlib.collectives.native import host_collectives
from commlib.collectives.task import Steps, Task
from commlib.primitives import memory_of
from commlib.protocol import MAX_TRANSFER, DeviceCollectives, Span
from commlib.runtime.operation import Operation
from commlib.runtime.transport import pieces


def _converted(values: Array, dtype: str) -> Array:
    if values.dtype == BY_NAME[dtype]:
        return values
    with np.errstate(all="ignore"):
        return values.astype(BY_NAME[dtype])


class HostBucket:
    """`data` is changed only if it is `private`. The result goes to `target` if there is one."""

    def __init__(
        self, data: Array, dtype: str, op: str, private: bool, target: Array | None = None
    ) -> None:
        self._data, self._dtype, self._op = data, dtype, op
        self._private, self._target = private, target

    def _widened(self, task: Task) -> Steps[tuple[Array, Method | None]]:
        native = yield from host_collectives(task)
        method = native and native_method(self._dtype, self._op, native.dtypes, on_gpu=False)
        work = method.work if method else host_work(self._dtype)
        return _converted(self._data, work), method or None

    def reduce(self, task: Task, root: int | None) -> Steps[list[Operation]]:
        """Gives the native operations that are still running."""
        data, method = yield from self._widened(task)
        if data is not self._data or self._private:
            into = data
        elif self._target is None:
            into = allocate(data.shape, data.dtype)
        else:
            into = self._target
            if np.may_share_memory(data, into):
                if data.ctypes.data != into.ctypes.data:
                    into[...] = data
                data = into
        self._reduced = into
        flights: list[Operation] = []
        if (native := task.shared.host) and method:
            if data is not into and getattr(native, "in_place", False):
                into[...] = data
                data = into
            for source, target in zip(pieces(memory_of(data)), pieces(memory_of(into))):
                source = target if data is into else source
                start = partial(native.reduce, source, target, method.wire, method.op, root)
                if (flight := task.native(start, len(source))) is None:
                    break
                flights.append(flight)
        done = len(flights) * MAX_TRANSFER // data.itemsize
        if done < len(data):
            ufunc = UFUNCS[method.op if method else self._op]
            if root is None:
                yield from algorithms.all_reduce(task, data[done:], into[done:], ufunc)
            else:
                yield from algorithms.reduce(task, data[done:], into[done:], ufunc, root)
        return flights

    def reduce_scatter(self, task: Task, counts: Sequence[int]) -> Steps[None]:
        data, method = yield from self._widened(task)
        self._reduced = into = allocate((counts[task.rank],), data.dtype)
        if (native := task.shared.host) and method and 0 < data.nbytes <= MAX_TRANSFER:
            sizes = [count * data.itemsize for count in counts]
            buffers = memory_of(data), memory_of(into)
            start = partial(native.reduce_scatter, *buffers, sizes, method.wire, method.op)
            if flight := task.native(start, data.nbytes):
                yield [flight]
                return
        ufunc = UFUNCS[method.op if method else self._op]
        yield from algorithms.reduce_scatter(task, data, into, counts, ufunc)

    def result(self, size: int) -> Array:
        values = self._reduced
        if self._op == "mean":
            with np.errstate(all="ignore"):
                values /= size
        if self._target is None or values is self._target:
            return _converted(values, self._dtype)
        self._target[...] = _converted(values, self._dtype)
        return self._target


class GpuBucket:
    """Make it, and take its result, with the caller's stream current."""

    def __init__(
        self,
        runtime: Runtime,
        arrays: list[Any],
        dtype: str,
        op: str,
        method: Method,
        target: Span | None = None,
    ) -> None:
        self.runtime, self._dtype, self._op, self._method = runtime, dtype, op, method
        self._arrays = arrays  # which may be JAX's copies, that nothing else keeps alive
        xp, flats = runtime.xp, [runtime.flat(array) for array in arrays]
        flat = runtime.joined(flats) if len(flats) > 1 else flats[0]
        self._count = len(flat) // BY_NAME[dtype].itemsize
        values = runtime.typed(flat, dtype, (self._count,))
        if method.work != dtype:
            values = runtime.astype(values, method.work)
        if method.nan_flags:
            flags = runtime.astype(xp.isnan(values), method.work)
            values = xp.concatenate([values, flags if op == "max" else -flags])
        self._data = runtime.span(runtime.flat(values))
        self._converted = method.work != dtype or method.nan_flags
        self._target = target
        if self._converted or len(flats) > 1:
            self._into = self._data
        elif target and 0 < abs(target.pointer - self._data.pointer) < target.nbytes:
            runtime.assign(runtime.alias(target), runtime.joined(flats))  # NCCL allows no shift
            self._into = self._data = target
        else:
            self._into = target or runtime.span(runtime.empty(self._data.nbytes))
        self._kept = slice(0, self._count)

    def reduce(self, link: DeviceCollectives, root: int | None, stream: int) -> None:
        link.reduce(self._data, self._into, self._method.wire, self._method.op, root, stream)

    def reduce_scatter(
        self, link: DeviceCollectives, counts: Sequence[int], rank: int, stream: int
    ) -> None:
        start = sum(counts[:rank])
        self._kept = slice(start, start + counts[rank])
        if len(set(counts)) > 1 or self._method.nan_flags:  # NCCL scatters equal blocks only
            self.reduce(link, None, stream)
            return
        nbytes = self._data.nbytes // len(counts)
        block = self._into.part(rank * nbytes, nbytes)
        link.reduce_scatter(self._data, block, self._method.wire, self._method.op, stream)

    def result(self, size: int) -> Any:
        """The reduced values, flat, in the original dtype."""
        runtime, method = self.runtime, self._method
        count = self._count * (1 + method.nan_flags)
        reduced = runtime.typed(runtime.alias(self._into), method.work, (count,))
        values = reduced[self._kept]
        if method.nan_flags:
            flags = reduced[self._count :][self._kept]
            values = runtime.xp.where(runtime.astype(flags, "bool"), float("nan"), values)
        if self._op == "mean":
            values /= size
        if self._converted:
            values = runtime.astype(values, self._dtype)
            if self._target is not None:
                runtime.assign(runtime.alias(self._target), runtime.flat(values))
        return values
