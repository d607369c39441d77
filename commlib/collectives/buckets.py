"""One flat run of values to reduce on the host."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from commlib._kernel import Operation, Run
from commlib.arrays.dtypes import BY_NAME, Array
from commlib.arrays.memory import allocate, memory_of, pieces
from commlib.collectives import algorithms
from commlib.collectives.arithmetic import UFUNCS, Method, arithmetic, host_work, native_method
from commlib.collectives.native import host_collectives
from commlib.collectives.task import Steps, Task
from commlib.protocol import MAX_TRANSFER


def _converted(values: Array, dtype: str) -> Array:
    if values.dtype == BY_NAME[dtype] and values.flags.aligned:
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

    def _room_for(self, data: Array) -> Array:
        """Chooses where the result of these values goes first."""
        if data is not self._data or self._private:
            self._reduced = data
        elif self._target is None or not self._target.flags.aligned:
            self._reduced = allocate(data.shape, data.dtype)
        else:
            self._reduced = self._target
        return self._reduced

    def rider(self) -> Run:
        """Gives the values as a run that rides on the agreement."""
        work = host_work(self._dtype)
        data = _converted(self._data, work)
        return Run(data, self._room_for(data), arithmetic(UFUNCS[self._op], work))

    def reduce(self, task: Task, root: int | None) -> Steps[list[Operation]]:
        """Gives the native operations that are still running."""
        data, method = yield from self._widened(task)
        into, native = self._room_for(data), task.group.host
        if data is not into and np.may_share_memory(data, into):
            if data.ctypes.data != into.ctypes.data:
                into[...] = data
            data = into
        flights: list[Operation] = []
        if native and method:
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
            how = arithmetic(UFUNCS[method.op if method else self._op], data.dtype.name)
            yield from Run(data[done:], into[done:], how).reduce(task, root)
        return flights

    def reduce_scatter(self, task: Task, counts: Sequence[int]) -> Steps[None]:
        data, method = yield from self._widened(task)
        into = self._target
        if into is None or into.dtype != data.dtype or not into.flags.aligned:
            into = allocate((counts[task.rank],), data.dtype)
        self._reduced = into
        if (native := task.group.host) and method and 0 < data.nbytes <= MAX_TRANSFER:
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
