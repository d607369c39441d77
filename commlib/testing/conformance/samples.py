"""Seeded arrays and trees, which every rank can make alike, and exact comparison."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from commlib.arrays.dtypes import BY_NAME, NUMERIC, Array

DTYPES = [BY_NAME[name] for name in NUMERIC]
MIB = 1 << 20
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "mean": np.add}


def noise(seed: Any, shape: int | tuple[int, ...], dtype: Any = np.uint8) -> Array:
    """Random bits, so NaN payloads and negative zeros turn up too."""
    array = np.empty(shape, dtype)
    bits = np.random.PCG64(seed).random_raw(array.nbytes // 8 + 1).view(np.uint8)[: array.nbytes]
    array.reshape(-1).view(np.uint8)[:] = bits & 1 if array.dtype == bool else bits
    return array


def tree(seed: Any, largest: int = 200_000) -> Any:
    rng = np.random.default_rng(seed)

    def grow(depth: int) -> Any:
        kind = rng.integers(8 if depth < 3 else 5)
        if kind < 4:
            dtype = DTYPES[rng.integers(len(DTYPES))]
            shape = tuple(int(n) for n in rng.integers(0, 5, rng.integers(4)))
            if kind == 0:
                shape = (int(rng.integers(largest)) // dtype.itemsize,)
            return noise(rng.integers(1 << 30), shape, dtype)
        if kind == 4:
            return [None, True, 1, -0.0, "é", b"\0", 2**70, np.float32(1.5)][rng.integers(8)]
        items = [grow(depth + 1) for _ in range(rng.integers(4))]
        return [items, tuple(items), {f"k{i}": item for i, item in enumerate(items)}][kind - 5]

    return grow(0)


def assert_same(got: Any, expected: Any, path: str = "message") -> None:
    """Equal in types, order and bits."""
    assert type(got) is type(expected), f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{path}: {got!r}"
        assert got.tobytes() == expected.tobytes(), f"{path}: {got!r} is not {expected!r}"
    elif isinstance(expected, dict):
        assert_same(list(got), list(expected), f"{path}'s keys")
        for key, value in expected.items():
            assert_same(got[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), f"{path}: {len(got)} items, not {len(expected)}"
        for index, value in enumerate(expected):
            assert_same(got[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert struct.pack("d", got) == struct.pack("d", expected), f"{path}: {got} != {expected}"
    else:
        assert got == expected, f"{path}: {got!r} is not {expected!r}"
