"""One flat run of values to reduce on the host."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import errstate

from commlib import primitives
from commlib.arrays.dtypes import BY_NAME, Array
from commlib.arrays.memory import allocate
from commlib.collectives import algorithms
from commlib.collectives.agreement import Notes
from commlib.collectives.arithmetic import UFUNCS, Method, host_work, native_method
from commlib.collectives.native import host_collectives
from commlib.collectives.task import Steps, Task
from commlib.protocol import MAX_TRANSFER
from commlib.runtime.operation import Operation
from commlib.runtime.transport import pieces


def _converted(values: Array, dtype: str) -> Array:
    if values.dtype == BY_NAME[dtype]:
        return values
    with errstate(all="ignore"):
        return values.astype(BY_NAME[dtype])


class Rider:
    """Values so few that they ride on the agreement, at `start` in each rank's note.

    Every rank then reduces them all in the order of the ranks, and so gets the same bits.
    """

    def __init__(self, start: int, nbytes: int, dtype: str, op: str) -> None:
        self.start, self.nbytes = start, nbytes
        self._dtype, self._work = BY_NAME[dtype], BY_NAME[host_work(dtype)]
        self.count = nbytes // self._dtype.itemsize
        self._ufunc, self._is_mean = UFUNCS[op], op == "mean"

    def result(self, notes: Notes, first: int, count: int) -> Array:
        """Reduces `count` of the values, from the one at `first`."""
        start = self.start + first * self._dtype.itemsize
        with errstate(all="ignore"):
            total = self._values(notes[0], start, count)
            for rank in range(1, len(notes)):
                total = self._ufunc(total, self._values(notes[rank], start, count))
            if self._is_mean:
                total = total / len(notes)
            return total if self._work is self._dtype else total.astype(self._dtype)

    def _values(self, note: Any, start: int, count: int) -> Array:
        values = primitives.new_array((count,), self._dtype)
        primitives.copy(values, 0, note, start, primitives.nbytes_of(values))
        return values if self._work is self._dtype else values.astype(self._work)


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
            for source, target in zip(
                pieces(primitives.memory_of(data)), pieces(primitives.memory_of(into))
            ):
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
            buffers = primitives.memory_of(data), primitives.memory_of(into)
            start = partial(native.reduce_scatter, *buffers, sizes, method.wire, method.op)
            if flight := task.native(start, data.nbytes):
                yield [flight]
                return
        ufunc = UFUNCS[method.op if method else self._op]
        yield from algorithms.reduce_scatter(task, data, into, counts, ufunc)

    def result(self, size: int) -> Array:
        values = self._reduced
        if self._op == "mean":
            with errstate(all="ignore"):
                values /= size
        if self._target is None or values is self._target:
            return _converted(values, self._dtype)
        self._target[...] = _converted(values, self._dtype)
        return self._target
