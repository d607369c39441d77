"""Padding an axis and taking the padding off, in any framework."""

from __future__ import annotations

from typing import Any

from commlib import UsageError
from commlib.sequence.frameworks import checked_dim, cut, extended, whole_number


def pad(x: Any, dim: int, multiple: int, value: complex = 0) -> Any:
    """`x` with `value` appended until `multiple` divides its length; `x` itself if it does."""
    dim, multiple = checked_dim(x, dim), whole_number(multiple, "multiple", least=1)
    return extended(x, dim, x.shape[dim] + -x.shape[dim] % multiple, value)


def unpad(x: Any, dim: int, length: int) -> Any:
    """The first `length` entries along `dim`. For one rank's shard, see `Layout.unpad`."""
    dim, length = checked_dim(x, dim), whole_number(length, "length")
    if length > x.shape[dim]:
        raise UsageError(
            f"x has {x.shape[dim]} entries along dim {dim}, fewer than length={length}"
        )
    return cut(x, dim, 0, length)
