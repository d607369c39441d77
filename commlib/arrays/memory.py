"""Host memory for received arrays.

Faulting in fresh pages costs more than filling them, so the memory of a large array that the user
has dropped is kept for a moment, in case the next step needs the same again.
"""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from time import monotonic
from typing import Any

import numpy as np

from commlib.arrays.dtypes import BYTE, Array, DType
from commlib.protocol import MAX_TRANSFER

_ALIGNMENT = 64  # JAX copies a buffer that is aligned any less
_PAGE = 4096
RECYCLED_FROM = 512 << 10  # malloc recycles smaller blocks by itself
_LARGEST = 256 << 20
_MOST_BLOCKS = 4
_KEEP_SECONDS = 1.0


class _Storage(np.ndarray[Any, Any]):
    """NumPy makes each view refer to the last plain array above this, which is the loan."""


class _Block:
    """Memory that is lent to one array at a time. It is free once its last view is gone."""

    def __init__(self, nbytes: int) -> None:
        # Large arrays and packets start early in a page. On AMD's processors, a copy is several
        # times slower if its target lies only a little further in. So these start in mid-page.
        period = _PAGE if nbytes >= RECYCLED_FROM else _ALIGNMENT
        self.storage = _Storage((nbytes + period,), BYTE)
        self.start = (_PAGE // 2 - self.storage.ctypes.data) % period
        self.nbytes = nbytes
        self.used = 0.0
        self.loan: weakref.ref[Array] | None = None

    def lend(self, shape: tuple[int, ...], dtype: DType) -> Array:
        array: Array = np.ndarray(shape, dtype, self.storage, self.start)
        self.loan, self.used = weakref.ref(array), monotonic()
        return array

    def is_free(self) -> bool:
        return self.loan is None or self.loan() is None


_recent: dict[_Block, bool] = {}  # the one lent last comes last


def _take(smallest: int, largest: int) -> _Block | None:
    """Removes a free block of such a size: the latest, as the caches may still hold it."""
    for block in list(_recent)[::-1]:
        # Another thread may take it first, or even lend it and put it back.
        suits = smallest <= block.nbytes <= largest and block.is_free()
        if suits and _recent.pop(block, False) and block.is_free():
            return block
    return None


def allocate(shape: tuple[int, ...], dtype: DType, aligned: bool = False) -> Array:
    nbytes = dtype.itemsize
    for length in shape:
        nbytes *= length
    if not RECYCLED_FROM <= nbytes <= _LARGEST:
        return _Block(nbytes).lend(shape, dtype) if aligned and nbytes else np.empty(shape, dtype)
    block = _take(nbytes, nbytes + nbytes // 4)
    if block is None:
        trim()
        block = _Block(nbytes + nbytes // 16)  # room for a slightly longer batch next time
    array = block.lend(shape, dtype)
    _recent[block] = True
    for old in list(_recent)[:-_MOST_BLOCKS]:
        _recent.pop(old, False)
    return array


def trim() -> None:
    """Frees the blocks that have lain unused for long."""
    now = monotonic()
    for block in list(_recent):
        if not block.is_free():
            block.used = now
        elif now - block.used > _KEEP_SECONDS:
            _recent.pop(block, False)


def release() -> None:
    _recent.clear()


def memory_of(buffer: Array | memoryview) -> memoryview:
    """Gives the bytes of a contiguous array."""
    if isinstance(buffer, memoryview):
        return buffer
    return np.ndarray(buffer.nbytes, BYTE, buffer).data


def pieces(data: memoryview) -> list[memoryview]:
    """Cuts bytes into pieces that any backend can transfer."""
    return [data[start : start + MAX_TRANSFER] for start in range(0, len(data), MAX_TRANSFER)]


def _bounds(memory: memoryview) -> tuple[int, int]:
    start = np.asarray(memory).ctypes.data
    return start, start + len(memory)


class AddressRanges:
    """The addresses of some contiguous buffers, for asking whether another touches any of them."""

    def __init__(self, buffers: Iterable[memoryview]) -> None:
        bounds = sorted(map(_bounds, buffers))
        self._starts = [start for start, _ in bounds]
        self._reach = list(accumulate([end for _, end in bounds], max))

    def overlaps(self, memory: memoryview) -> bool:
        start, end = _bounds(memory)
        before = bisect_right(self._starts, end - 1)
        return before > 0 and self._reach[before - 1] > start
