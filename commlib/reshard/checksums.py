"""A checksum of every byte of an array, which comes out the same on the host and on a GPU.

The bytes are first *folded*: each block of 4 KiB becomes the sum of its 32-bit words, each times a
random 64-bit key. Two different blocks have the same sum once in 2**33 at most. Only the sums, and
the bytes after the last whole block, leave a GPU and go through CRC-32.
"""

from __future__ import annotations

import zlib
from hashlib import shake_128
from typing import Any

import numpy as np

from commlib.arrays.dtypes import Array, as_bytes
from commlib.arrays.runtime import Runtime

_WORDS = 1024  # in a block
_BLOCK_BYTES = 4 * _WORDS
_KEYS = np.frombuffer(shake_128(b"commlib").digest(8 * _WORDS), np.int64)


def checksum(values: Array, start: int = 0) -> int:
    if values.dtype.names is not None:
        for field in values.dtype.names:  # as the bytes between fields mean nothing
            start = checksum(values[field], start)
        return start
    data = as_bytes(values)
    if end := len(data) - len(data) % _BLOCK_BYTES:
        blocks = data[:end].view(np.int32).reshape(-1, _WORDS)
        start = zlib.crc32(np.einsum("ij,j->i", blocks, _KEYS).data, start)
    return zlib.crc32(data[end:].data, start)


class GpuFolder:
    """Folds arrays on the current GPU and stream. Keep it until that work is done."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._pinned = runtime, runtime.pinned(_KEYS.nbytes)
        self._pinned[:] = as_bytes(_KEYS)
        runtime.upload(self._pinned, keys := runtime.empty(_KEYS.nbytes))
        self._keys = runtime.typed(keys, "int64", _KEYS.shape)

    def folded(self, values: Any) -> Any:
        """Gives the bytes whose CRC-32 is the array's `checksum`, in new GPU memory."""
        runtime, data = self._runtime, self._runtime.flat(values)
        count = len(data) // _BLOCK_BYTES
        end = count * _BLOCK_BYTES
        if not count:
            return runtime.joined([data])
        aligned = runtime.joined([data[:end]])
        sums = (runtime.typed(aligned, "int32", (count, _WORDS)) * self._keys).sum(axis=1)
        return runtime.joined([runtime.flat(sums), data[end:]])
