"""The few steps that Cython cannot make fast from Python: copying bytes, a lock and a clock.

They hold no logic. `primitives.pyx` does the same on the C APIs of Python and NumPy, and a test
holds the two equal. A buffer is bytes, a bytearray, a flat memoryview or an array in C order.
"""

from __future__ import annotations

import threading
from itertools import pairwise
from struct import Struct
from time import monotonic
from typing import Any

import numpy as np

from commlib.arrays.dtypes import BYTE, Array, DType

_WORD = Struct("<Q")


def _part(buffer: Any, start: int, nbytes: int) -> memoryview:
    if isinstance(buffer, np.ndarray):  # not every dtype has a buffer
        buffer = np.ndarray(buffer.nbytes, BYTE, buffer)
    if start < 0 or nbytes < 0 or start + nbytes > len(buffer):
        raise ValueError("a buffer is too short")
    return memoryview(buffer)[start : start + nbytes]


def read_word(buffer: Any, start: int) -> int:
    """Reads an unsigned little-endian number of eight bytes. `start` is not negative."""
    word: int = _WORD.unpack_from(buffer, start)[0]
    return word


def write_word(buffer: Any, start: int, value: int) -> None:
    _WORD.pack_into(buffer, start, value)


def read_bytes(buffer: Any, start: int, nbytes: int) -> bytes:
    return bytes(_part(buffer, start, nbytes))


def new_buffer(nbytes: int) -> bytearray:
    """Gives a buffer whose contents are undefined."""
    return bytearray(nbytes)


def copy(target: Any, target_start: int, source: Any, source_start: int, nbytes: int) -> None:
    _part(target, target_start, nbytes)[:] = _part(source, source_start, nbytes)


def new_array(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.empty(shape, dtype)


def memory_of(buffer: Array | memoryview) -> memoryview:
    """Gives an array's bytes, and keeps the array alive. A memoryview stays as it is."""
    return (
        buffer if isinstance(buffer, memoryview) else np.ndarray(buffer.nbytes, BYTE, buffer).data
    )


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


def are_apart(buffers: list[Array | memoryview]) -> bool:
    """True if no two buffers share a byte."""
    arrays = [np.asarray(buffer) for buffer in buffers]
    spans = sorted([(array.ctypes.data, array.nbytes) for array in arrays if array.nbytes])
    return all([start + size <= after for (start, size), (after, _) in pairwise(spans)])


def is_ascii(text: str) -> bool:
    return text.isascii()


clock = monotonic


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
