"""One flat run of values to reduce on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from commlib.arrays.dtypes import BY_NAME
from commlib.arrays.runtime import Runtime
from commlib.collectives.arithmetic import Method
from commlib.protocol import DeviceCollectives, Span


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
