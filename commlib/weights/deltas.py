"""Encodes the difference between two arrays of bytes exactly, and hashes them.

The arrays are read as unsigned words. A delta lists the gaps between the words that changed, and
the wrapped differences of their bits. Most differences are +1 or -1, so they are zigzag encoded.
Each byte of the gaps and of the differences forms a *plane*, which zstd compresses by itself.
"""

from __future__ import annotations

import threading
from math import gcd

import msgspec
import numpy as np
import xxhash
import zstandard

from commlib.arrays.dtypes import Array, as_bytes

_MOST_CHANGED = 1 / 3  # above this share, encoding takes longer than most links take to send all
_SAMPLES = 256
_GAP = np.dtype("<u4")
_Planes = list[bytes]  # from the lowest byte up, without the top ones that are all zero
_decode = msgspec.msgpack.Decoder(tuple[int, _Planes, _Planes]).decode


class _Codecs(threading.local):
    """zstd's contexts cannot be shared between threads."""

    def __init__(self) -> None:
        # Planes have few repeats, so nearly all of the gain comes from the entropy coder.
        settings = zstandard.ZstdCompressionParameters.from_level(
            1, min_match=7, hash_log=6, write_content_size=False
        )
        self.compress = zstandard.ZstdCompressor(compression_params=settings).compress
        self.reader = zstandard.ZstdDecompressor().stream_reader


_codecs = _Codecs()


def hash_of(values: Array) -> int:
    """Hashes an array's elements in C order. The bytes between a record's fields do not count."""
    if values.dtype.names is not None:
        values = np.array([hash_of(values[field]) for field in values.dtype.names], np.uint64)
    return xxhash.xxh3_64_intdigest(as_bytes(values).data)


def _words(data: Array, itemsize: int) -> Array:
    return data.view(f"<u{gcd(itemsize, 8)}")


def _to_planes(numbers: Array) -> _Planes:
    columns = numbers.view(np.uint8).reshape(-1, numbers.itemsize)
    used = (int(numbers.max()).bit_length() + 7) // 8
    return [_codecs.compress(columns[:, byte].tobytes()) for byte in range(used)]


def _from_planes(planes: _Planes, count: int, dtype: np.dtype[np.generic]) -> Array:
    columns = np.zeros((count, dtype.itemsize), np.uint8)
    for byte, plane in enumerate(planes):
        columns[:, byte] = np.frombuffer(_codecs.reader(plane).read(count), np.uint8)
    return columns.view(dtype).reshape(count)


def encode(old: Array, new: Array, itemsize: int) -> bytes | None:
    """Gives what turns the bytes `old` into `new`, or None if sending `new` whole is cheaper.

    `itemsize` is that of the elements. Equal arrays give an empty delta.
    """
    before, after = _words(old, itemsize), _words(new, itemsize)
    stride = len(after) // _SAMPLES | 1
    sample = before[::stride] != after[::stride]
    if np.count_nonzero(sample) > 1.5 * _MOST_CHANGED * len(sample):
        return None
    places = np.flatnonzero(before != after)
    if not len(places):
        return b""
    if len(places) > _MOST_CHANGED * len(after):
        return None
    gaps = places.astype(_GAP)
    gaps[1:] -= gaps[:-1] + 1
    steps = (after[places] - before[places]).view(f"<i{after.itemsize}")
    zigzag = ((steps << 1) ^ (steps >> (8 * after.itemsize - 1))).view(after.dtype) - 1
    delta = msgspec.msgpack.encode((len(places), _to_planes(gaps), _to_planes(zigzag)))
    return delta if len(delta) < len(new) else None


def apply(data: Array, delta: bytes, itemsize: int) -> bool:
    """Adds a delta to these bytes, in place. False if the delta is malformed."""
    if not delta:
        return True
    words = _words(data, itemsize)
    try:
        count, gap_planes, step_planes = _decode(delta)
        if not 0 < count <= len(words):
            return False
        places = np.cumsum(_from_planes(gap_planes, count, _GAP), dtype=np.int64)
        places += np.arange(count)
        zigzag = _from_planes(step_planes, count, words.dtype) + 1
        words[places] += (zigzag >> 1) ^ -(zigzag & 1)
    except (msgspec.MsgspecError, zstandard.ZstdError, ValueError, IndexError):
        return False
    return True
