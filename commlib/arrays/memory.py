"""Host memory for received arrays.

Faulting in fresh pages costs more than filling them, so the memory of a large array that the user
has dropped is kept for a moment, in case the next step needs the same again.
"""

from __future__ import annotations

from collections import deque
from math import prod
from sys import getrefcount
from time import monotonic

import numpy as np

from commlib.arrays.dtypes import Array, DType

_ALIGNMENT = 64  # JAX copies a buffer that is aligned any less
_SMALLEST = 512 << 10  # malloc recycles smaller blocks by itself
_LARGEST = 256 << 20
_KEEP_SECONDS = 1.0


class _Block:
    """Every array or view on it refers to `owner`, so its count tells when the last has gone."""

    __slots__ = ("lent", "nbytes", "owner", "start")

    def __init__(self, nbytes: int) -> None:
        self.owner = np.empty(nbytes + _ALIGNMENT, np.uint8)
        self.start = -self.owner.ctypes.data % _ALIGNMENT
        self.nbytes = nbytes
        self.lent = 0.0

    def references(self) -> int:
        return getrefcount(self.owner)


_UNUSED = _Block(0).references()

# The blocks lent last. Popping is atomic, so only one thread at a time looks at each.
_recent: deque[_Block] = deque(maxlen=4)


def _take(smallest: int, largest: int, now: float) -> _Block | None:
    """Removes an unused block of such a size, and any other that has waited too long."""
    for _ in range(len(_recent)):
        try:
            block = _recent.popleft()
        except IndexError:
            break
        if block.references() != _UNUSED:
            block.lent = now
        elif smallest <= block.nbytes <= largest:
            return block
        if now - block.lent < _KEEP_SECONDS:
            _recent.append(block)
    return None


def allocate(shape: tuple[int, ...], dtype: DType, aligned: bool = False) -> Array:
    nbytes = prod(shape) * dtype.itemsize
    if not _SMALLEST <= nbytes <= _LARGEST:
        if not (aligned and nbytes):
            return np.empty(shape, dtype)
        block = _Block(nbytes)
        return np.ndarray(shape, dtype, block.owner, block.start)
    now = monotonic()
    # A new block has room for a slightly longer batch next time.
    block = _take(nbytes, nbytes + nbytes // 4, now) or _Block(nbytes + nbytes // 16)
    array: Array = np.ndarray(shape, dtype, block.owner, block.start)
    block.lent = now
    _recent.append(block)
    return array


def trim() -> None:
    _take(1, 0, monotonic())


def release() -> None:
    _recent.clear()
