"""The few steps that Cython cannot make fast from Python: copying bytes, a lock and a clock.

They hold no logic. `primitives.pyx` does the same on the C APIs of Python and NumPy, and a test
holds the two equal. A buffer is bytes, a bytearray, a memoryview or a NumPy array, in C order.
"""

from __future__ import annotations

import threading
from time import monotonic
from typing import Any

import numpy as np

from commlib.arrays.dtypes import Array, DType


def _bytes_of(buffer: Any) -> memoryview:
    if isinstance(buffer, np.ndarray):  # not every dtype has a buffer
        return np.ndarray(buffer.nbytes, np.uint8, buffer).data
    return memoryview(buffer)


def _part(buffer: Any, start: int, nbytes: int) -> memoryview:
    whole = _bytes_of(buffer)
    if start < 0 or nbytes < 0 or start + nbytes > len(whole):
        raise ValueError("a buffer is too short")
    return whole[start : start + nbytes]


def read_word(buffer: Any, start: int) -> int:
    """Reads an unsigned little-endian number of eight bytes."""
    return int.from_bytes(_part(buffer, start, 8), "little")


def write_word(buffer: Any, start: int, value: int) -> None:
    _part(buffer, start, 8)[:] = value.to_bytes(8, "little")


def read_bytes(buffer: Any, start: int, nbytes: int) -> bytes:
    return bytes(_part(buffer, start, nbytes))


def new_buffer(nbytes: int) -> bytearray:
    """Gives a buffer whose contents are undefined."""
    return bytearray(nbytes)


def copy(target: Any, target_start: int, source: Any, source_start: int, nbytes: int) -> None:
    _part(target, target_start, nbytes)[:] = _part(source, source_start, nbytes)


def new_array(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.empty(shape, dtype)


def dtype_of(array: Array) -> DType:
    return array.dtype


def shape_of(array: Array) -> tuple[int, ...]:
    return array.shape


def nbytes_of(array: Array) -> int:
    return array.nbytes


def is_flat(array: Array, dtype: DType, writable: bool) -> bool:
    """True if the array has this very dtype and is in C order, and is writable if it must be."""
    flags = array.flags
    return array.dtype is dtype and flags.c_contiguous and (flags.writeable or not writable)


def clock() -> float:
    return monotonic()


class _PerThread(threading.local):
    value: Any = None


_THREAD = _PerThread()


def thread_value() -> Any:
    return _THREAD.value


def set_thread_value(value: Any) -> None:
    _THREAD.value = value


class Lock:
    """A re-entrant lock, which can say whether this thread holds it."""

    def __init__(self) -> None:
        lock: Any = threading.RLock()
        self.acquire, self.release, self._is_owned = lock.acquire, lock.release, lock._is_owned
