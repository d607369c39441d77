"""Host memory for received arrays.

Faulting in fresh pages costs more than filling them, so the memory of a large array that the user
has dropped is kept for a moment, in case the next step needs the same again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from math import prod
from time import monotonic

import numpy as np

from commlib.arrays.dtypes import Array, DType

_ALIGNMENT = 64  # JAX copies a buffer that is aligned any less
_SMALLEST = 512 << 10  # malloc recycles smaller blocks by itself
_LARGEST = 128 << 20
_KEEP_SECONDS = 1.0

# Appending and popping are atomic, as they must be: any thread's garbage collection may append.
_spare: deque[tuple[Array, float]] = deque(maxlen=3)


class _Loan:
    """The base of an array and all its views. It returns the block when the last one goes."""

    def __init__(self, block: Array, nbytes: int) -> None:
        self._block = block
        self._spare = _spare
        self.__array_interface__ = block[:nbytes].__array_interface__

    def __del__(self, now: Callable[[], float] = monotonic) -> None:
        # At exit the module's names may be gone already.
        self._spare.append((self._block, now()))


def _aligned(nbytes: int) -> Array:
    block = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + nbytes]


def _take(smallest: int, largest: int) -> Array | None:
    """Removes a spare block of such a size, and any that have waited too long."""
    for _ in range(len(_spare)):
        try:
            block, since = _spare.popleft()
        except IndexError:
            break
        if smallest <= len(block) <= largest:
            return block
        if monotonic() - since < _KEEP_SECONDS:
            _spare.append((block, since))
    return None


def allocate(shape: tuple[int, ...], dtype: DType, aligned: bool = False) -> Array:
    nbytes = prod(shape) * dtype.itemsize
    if _SMALLEST <= nbytes <= _LARGEST:
        block = _take(nbytes, nbytes + nbytes // 4)
        if block is None:
            block = _aligned(nbytes + nbytes // 16)  # room for a slightly longer batch next time
        flat = np.asarray(_Loan(block, nbytes))
    elif aligned and nbytes:
        flat = _aligned(nbytes)
    else:
        return np.empty(shape, dtype)
    return flat.view(dtype).reshape(shape)


def trim() -> None:
    _take(1, 0)


def release() -> None:
    _spare.clear()
