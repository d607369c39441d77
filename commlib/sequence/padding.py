"""Padding an axis and taking the padding off, in any framework."""

from __future__ import annotations

from typing import Any

from commlib import UsageError
from commlib.sequence.frameworks import checked_dim, cut, extended, whole_number


def pad(x: Any, dim: int, multiple: int, value: complex = 0) -> Any:
    """Returns the array `x` with `value` appended along `dim`, to a multiple of `multiple`.

    Returns `x` itself if its length is such a multiple already. Raises `UsageError` for a `dim`
    that `x` lacks.
    """
    dim, multiple = checked_dim(x, dim), whole_number(multiple, "multiple", least=1)
    return extended(x, dim, x.shape[dim] + -x.shape[dim] % multiple, value)


def unpad(x: Any, dim: int, length: int) -> Any:
    """Returns the first `length` entries of the array `x` along `dim`.

    Raises `UsageError` if `x` is shorter. For one rank's shard, see `Layout.unpad`.
    """
    dim, length = checked_dim(x, dim), whole_number(length, "length")
    if length > x.shape[dim]:
        raise UsageError(
            f"x has {x.shape[dim]} entries along dim {dim}, fewer than length={length}"
        )
    return cut(x, dim, 0, length)
