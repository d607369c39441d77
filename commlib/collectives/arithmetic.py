"""How each dtype and op is reduced, so that every transport gives NumPy's answer."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache, reduce
from math import isnan, prod
from typing import Any, NamedTuple

import numpy as np

from commlib._kernel import Arithmetic
from commlib.arrays.dtypes import BY_NAME, EXTENDED, name_of, readable
from commlib.errors import UnsupportedType, UsageError

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_NARROW_FLOATS = ("float16", *EXTENDED)
# Sums and products wrap around alike in any wider integer, and order is kept.
_WIDER = {
    "bool": ("uint8", "int32"),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), ("int32",)),
    "uint32": ("int64",),
}
_PARTS = {"complex64": "float32", "complex128": "float64"}


@cache
def arithmetic(function: np.ufunc, dtype: str) -> Arithmetic:
    return Arithmetic(function, BY_NAME[dtype])


def checked_op(op: Any) -> str:
    if not isinstance(op, str) or op not in UFUNCS:
        raise UsageError(f"op must be one of {list(UFUNCS)}, not {op!r}")
    return op


def _is_float(dtype: str) -> bool:
    return "float" in dtype


def check_meaning(dtype: str, op: str, path: str) -> None:
    if dtype not in BY_NAME:
        raise UnsupportedType(f"{path} has the dtype {readable(dtype)}, which is not a number's")
    if op == "mean" and not (_is_float(dtype) or dtype in _PARTS):
        raise UsageError(f"{path} is {dtype}, whose mean it cannot hold; convert it to a float")
    if op in ("min", "max") and dtype in _PARTS:
        raise UsageError(f"{path} is {dtype}, and complex numbers have no {op}")
    if op in _BITWISE and (_is_float(dtype) or dtype in _PARTS):
        raise UsageError(f"{path} is {dtype}, but the bitwise {op} takes only integers and bools")


class Method(NamedTuple):
    """How a transport's own reduction does the job."""

    work: str  # the dtype that values are converted to
    wire: str  # the dtype that the transport is told
    op: str
    nan_flags: bool = False  # whether flags that mark each NaN are reduced behind the values


def host_work(dtype: str) -> str:
    return "float32" if dtype in _NARROW_FLOATS else dtype


def native_method(dtype: str, op: str, supported: frozenset[str], on_gpu: bool) -> Method | None:
    """None if the transport cannot give NumPy's answer."""
    if op in _BITWISE:
        return None
    ordering = op in ("min", "max")
    wire_op = "sum" if op == "mean" else op
    if dtype in _PARTS:
        usable = wire_op == "sum" and _PARTS[dtype] in supported
        return Method(dtype, _PARTS[dtype], "sum") if usable else None
    if _is_float(dtype):
        # Transports drop NaN in min and max, or let each rank pick its own zero.
        if (ordering and not on_gpu) or (on_gpu and dtype.startswith("float8")):
            return None
        as_it_is = on_gpu and dtype in supported and op in ("sum", "prod")
        work = dtype if as_it_is else host_work(dtype)
        return Method(work, work, wire_op, ordering) if work in supported else None
    if dtype == "bool":
        wire_op = "max" if op in ("sum", "max") else "min"
    options = (dtype,) * (dtype != "bool") + _WIDER.get(dtype, ())
    return next((Method(work, work, wire_op) for work in options if work in supported), None)


def number_kind(value: Any, op: str, path: str) -> str:
    """What must be equal on all ranks for a scalar leaf. Python's numbers mix freely."""
    if value is None:
        return "None"
    if isinstance(value, np.generic):
        check_meaning(name_of(value.dtype), op, path)
        return f"numpy.{name_of(value.dtype)}"
    if type(value) not in (bool, int, float, complex):
        raise UnsupportedType(f"{path} is a {type(value).__name__}, which cannot be reduced")
    if op in ("min", "max") and type(value) is complex:
        raise UsageError(f"{path} is complex, and complex numbers have no {op}")
    if op == "mean" and isinstance(value, int):
        raise UsageError(f"{path} is an integer, whose mean it cannot hold; convert it to a float")
    if op in _BITWISE and not isinstance(value, int):
        raise UsageError(f"{path} is {value}, but the bitwise {op} takes only integers and bools")
    return "a Python number"


def reduce_numbers(values: Sequence[Any], op: str) -> Any:
    """One scalar from each rank, in rank order, so that every rank computes the same bits."""
    first = values[0]
    if first is None:
        return None
    if isinstance(first, np.generic):
        with np.errstate(all="ignore"):
            work = np.array(values).astype(BY_NAME[host_work(name_of(first.dtype))])
            total = reduce(UFUNCS[op], work)
            return first.dtype.type(total / len(values) if op == "mean" else total)
    if op in _BITWISE:
        return reduce(_BITWISE[op], values)
    if all(type(value) is bool for value in values):
        return any(values) if op in ("sum", "max") else all(values)
    if op in ("min", "max"):
        nans = [value for value in values if type(value) is float and isnan(value)]
        return nans[0] if nans else min(values) if op == "min" else max(values)
    total = prod(values) if op == "prod" else reduce(lambda a, b: a + b, values)
    return total / len(values) if op == "mean" else total
