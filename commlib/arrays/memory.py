"""Host memory for received arrays.

Faulting in fresh pages costs more than filling them, so the memory of a large array that the user
has dropped is kept for a moment, in case the next step needs the same again.
"""

from __future__ import annotations

from contextlib import suppress
from math import prod
from sys import getrefcount
from time import monotonic

import numpy as np

from commlib.arrays.dtypes import Array, DType

_ALIGNMENT = 64  # JAX copies a buffer that is aligned any less
_SMALLEST = 512 << 10  # malloc recycles smaller blocks by itself
_LARGEST = 256 << 20
_MOST_BLOCKS = 4
_KEEP_SECONDS = 1.0


class _Block:
    """Every array or view on it refers to `owner`, so its count tells when the last has gone."""

    __slots__ = ("nbytes", "owner", "start", "used")

    def __init__(self, nbytes: int) -> None:
        self.owner = np.empty(nbytes + _ALIGNMENT, np.uint8)
        self.start = -self.owner.ctypes.data % _ALIGNMENT
        self.nbytes = nbytes
        self.used = 0.0

    def references(self) -> int:
        return getrefcount(self.owner)


_UNUSED = _Block(0).references()

_recent: list[_Block] = []  # the one lent last comes last


def _take(smallest: int, largest: int) -> _Block | None:
    """Removes an unused block of such a size: the latest, as the caches may still hold it."""
    for block in _recent[::-1]:
        if smallest <= block.nbytes <= largest and block.references() == _UNUSED:
            try:
                _recent.remove(block)
            except ValueError:  # another thread was first
                continue
            if block.references() == _UNUSED:  # or that thread has lent it meanwhile
                return block
    return None


def allocate(shape: tuple[int, ...], dtype: DType, aligned: bool = False) -> Array:
    nbytes = prod(shape) * dtype.itemsize
    if not _SMALLEST <= nbytes <= _LARGEST:
        if not (aligned and nbytes):
            return np.empty(shape, dtype)
        block = _Block(nbytes)
        return np.ndarray(shape, dtype, block.owner, block.start)
    spare = _take(nbytes, nbytes + nbytes // 4)
    if spare is None:
        trim()
        spare = _Block(nbytes + nbytes // 16)  # room for a slightly longer batch next time
    array: Array = np.ndarray(shape, dtype, spare.owner, spare.start)
    spare.used = monotonic()
    _recent.append(spare)
    del _recent[:-_MOST_BLOCKS]
    return array


def trim() -> None:
    """Frees the blocks that have lain unused for long."""
    now = monotonic()
    for block in _recent[:]:
        if block.references() != _UNUSED:
            block.used = now
        elif now - block.used > _KEEP_SECONDS:
            with suppress(ValueError):
                _recent.remove(block)


def release() -> None:
    _recent.clear()
