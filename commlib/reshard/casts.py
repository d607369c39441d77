"""Converts floats as the target's framework does, at whichever end moves the fewest bytes.

Frameworks differ on overflow, on subnormal numbers and on rounding twice, and so do their versions.
"""

from __future__ import annotations

from functools import cache
from math import inf
from typing import Any

import numpy as np

from commlib.arrays import adapter_named
from commlib.arrays.dtypes import BY_NAME, EXTENDED, Array, dtype_named
from commlib.reshard.claims import SCALAR, Claim

_ALIKE_EVERYWHERE = {("float32", "bfloat16"), ("float32", "float16")}
_LEAST_FLOAT32, _MOST_FLOAT32 = 2.0**-149, float(np.finfo(np.float32).max)


def is_float(dtype: str) -> bool:
    return dtype.startswith("float") or dtype in EXTENDED


def wire_dtype(source: Claim, target: Claim) -> str:
    """Gives the dtype in which a piece travels. The sender converts to it, the receiver from it."""
    if source.dtype in (target.dtype, SCALAR):
        return target.dtype
    if target.dtype == SCALAR:
        return source.dtype
    size, is_same = BY_NAME[source.dtype].itemsize, source.framework == target.framework
    if (source.dtype, target.dtype) in _ALIKE_EVERYWHERE or (
        is_same and source.on_gpu == target.on_gpu and BY_NAME[target.dtype].itemsize < size
    ):
        return target.dtype
    # torch and CuPy lack some of the 8-bit floats, all of which float32 holds exactly.
    may_lack = size == 1 and not is_same and target.framework.startswith(("torch", "cupy"))
    return "float32" if may_lack else source.dtype


@cache
def widest(source: str, target: str) -> int:
    """Gives the most bytes that an element takes on its way from one dtype to the other."""
    size = dtype_named(source).itemsize
    if target in (source, SCALAR):
        return size
    return max(4 if size == 1 else size, BY_NAME[target].itemsize)


def castable(values: Array, dtype: np.dtype[Any]) -> Array:
    """Widens 8-bit floats, exactly, that ml_dtypes before 0.7 cannot cast straight to `dtype`."""
    return values if np.can_cast(values.dtype, dtype, "unsafe") else values.astype(np.float32)


def on_host(values: Array, dtype: str, framework: str) -> Array:
    """Converts host values with the framework of this name."""
    if framework == "numpy":
        with np.errstate(all="ignore"):
            return castable(values, BY_NAME[dtype]).astype(BY_NAME[dtype])
    adapter = adapter_named(framework)
    array = adapter.wrap(values.copy() if min(values.strides, default=0) < 0 else values)
    runtime = adapter.runtime(None)
    cast = array.astype(BY_NAME[dtype]) if runtime is None else runtime.astype(array, dtype)
    return adapter.read(cast)


def dtypes_for(scalar: object) -> tuple[str, ...]:
    """Lists the dtypes of the 0-d arrays that can take a scalar, as for a count of steps."""
    if isinstance(scalar, np.bool_ | np.number):
        return (scalar.dtype.name,)
    if type(scalar) is int:
        ranges = {
            "int32": range(-(2**31), 2**31),
            "int64": range(-(2**63), 2**63),
            "uint32": range(2**32),
            "float32": range(-(2**24), 2**24),
            "float64": range(-(2**53), 2**53),
        }
        return tuple([dtype for dtype, held in ranges.items() if scalar in held])
    if type(scalar) is float:
        is_held = not 0 < abs(scalar) < inf or _LEAST_FLOAT32 <= abs(scalar) <= _MOST_FLOAT32
        return ("float32", "float64") if is_held else ("float64",)
    return ("bool",) if type(scalar) is bool else ()
