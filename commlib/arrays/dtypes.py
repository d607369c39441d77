"""The dtypes that can travel, by the names that every framework agrees on."""

from __future__ import annotations

import re
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from commlib.errors import UnsupportedType

Array = NDArray[Any]
DType = np.dtype[Any]

STANDARD = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
EXTENDED = (
    *("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "float8_e4m3b11fnuz", "float8_e4m3", "float8_e3m4"),
)
# A name's position here is its code on the wire: only append.
NUMERIC = STANDARD + EXTENDED

BY_NAME: dict[str, DType] = {name: np.dtype(name) for name in STANDARD} | {
    name: np.dtype(getattr(ml_dtypes, name)) for name in EXTENDED
}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}

# Fixed-width text and times, which only NumPy holds.
_NUMPY_ONLY = re.compile(r"[SU][1-9][0-9]{0,7}|[Mm]8(\[[0-9]{0,6}[A-Za-z]{1,2}\])?")


def name_of(dtype: DType) -> str:
    name = NAMES.get(dtype)
    if name is not None:
        return name
    if not dtype.isnative and dtype.names is None:
        return name_of(dtype.newbyteorder("="))
    if _NUMPY_ONLY.fullmatch(dtype.str[1:]):
        return dtype.str[1:]
    raise UnsupportedType(f"an array of dtype {dtype}, which has no portable bytes")


def dtype_named(name: str) -> DType:
    """Raises TypeError for a name that `name_of` never gives."""
    dtype = BY_NAME.get(name)
    if dtype is not None:
        return dtype
    if not _NUMPY_ONLY.fullmatch(name):
        raise TypeError(f"unknown dtype {name[:40]!r}")
    return np.dtype(name)


def as_bytes(array: Array) -> Array:
    """The array's bytes in C order: a view if it is contiguous, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
