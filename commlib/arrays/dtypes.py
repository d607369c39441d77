"""The dtypes that can travel, by the names that every framework agrees on."""

from __future__ import annotations

import re
import sys
from importlib import import_module
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from commlib.errors import UnsupportedType

Array = NDArray[Any]
DType = np.dtype[Any]
BYTE = np.dtype(np.uint8)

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


class _ByName(dict[str, DType]):
    """ml_dtypes can take a second to import, so that waits until one of its dtypes is needed."""

    def __missing__(self, name: str) -> DType:
        if name not in EXTENDED:
            raise KeyError(name)
        import ml_dtypes

        dtype: DType = np.dtype(getattr(ml_dtypes, name))
        self[name], NAMES[dtype] = dtype, name
        return dtype

    def __contains__(self, name: object) -> bool:
        return name in NUMERIC


class _Names(dict[DType, str]):
    """`get` is the quick look-up, and may not know an extended dtype yet."""

    def __missing__(self, dtype: DType) -> str:
        if dtype not in self:
            raise KeyError(dtype)
        return dtype.name

    def __contains__(self, dtype: Any) -> bool:
        if self.get(dtype) is not None:
            return True
        name = getattr(dtype, "name", None)
        return name in EXTENDED and bool(BY_NAME[name] == dtype)


BY_NAME = _ByName({name: np.dtype(name) for name in STANDARD})
NAMES = _Names({dtype: name for name, dtype in BY_NAME.items()})


def may_need_extended() -> bool:
    return any(name in sys.modules for name in ("torch", "cupy", "ml_dtypes"))


def load_extended() -> None:
    """Imports ml_dtypes now, so that no deadline pays for the second that this can take."""
    import_module("ml_dtypes")


# Fixed-width text and times, which only NumPy holds.
_NUMPY_ONLY = re.compile(r"[SU][1-9][0-9]{0,7}|[Mm]8(\[[0-9]{0,6}[A-Za-z]{1,2}\])?")


MAX_NAME = 1 << 16  # bytes


class _Structure(msgspec.Struct):
    """A structured dtype's name is this, as JSON."""

    fields: list[tuple[str, str | _Structure, list[int], int]]  # name, dtype, shape, offset
    itemsize: int


def _structure(dtype: DType) -> _Structure:
    fields = []
    for name in dtype.names or ():
        assert dtype.fields is not None
        part, offset, *title = dtype.fields[name]
        if title:
            raise UnsupportedType("a structured array whose fields have titles")
        kind = name_of(part.base) if part.base.names is None else _structure(part.base)
        fields.append((name, kind, list(part.shape), offset))
    return _Structure(fields, dtype.itemsize)


def _structured(structure: _Structure) -> DType:
    names, kinds, shapes, offsets = zip(*structure.fields)
    parts = [_plain(kind) if isinstance(kind, str) else _structured(kind) for kind in kinds]
    formats = list(zip(parts, map(tuple, shapes)))
    return np.dtype(
        {"names": names, "formats": formats, "offsets": offsets, "itemsize": structure.itemsize}
    )


def name_of(dtype: DType) -> str:
    if dtype in NAMES:
        return NAMES[dtype]
    if dtype.names and dtype.itemsize:
        name = msgspec.json.encode(_structure(dtype))
        if len(name) > MAX_NAME:
            raise UnsupportedType(f"an array whose dtype takes over {MAX_NAME:,} bytes to describe")
        return name.decode()
    if not dtype.isnative:
        return name_of(dtype.newbyteorder("="))
    if _NUMPY_ONLY.fullmatch(dtype.str[1:]):
        return dtype.str[1:]
    raise UnsupportedType(f"an array of dtype {dtype}, which has no portable bytes")


def _plain(name: str) -> DType:
    if name in NUMERIC:
        return BY_NAME[name]
    if not _NUMPY_ONLY.fullmatch(name):
        raise TypeError(f"unknown dtype {name[:40]!r}")
    return np.dtype(name)


def dtype_named(name: str) -> DType:
    """Raises TypeError, ValueError or msgspec's error for a name that `name_of` never gives."""
    if not name.startswith("{"):
        return _plain(name)
    dtype = _structured(msgspec.json.decode(name, type=_Structure))
    if not dtype.itemsize:
        raise TypeError("a structured dtype has no bytes")
    return dtype


def readable(name: str) -> str:
    return str(dtype_named(name)) if name.startswith("{") else name


def as_bytes(array: Array) -> Array:
    """The array's bytes in C order: a view if it is contiguous, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
