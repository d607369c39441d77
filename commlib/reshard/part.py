"""`Part`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from commlib.errors import UsageError
from commlib.reshard import runs
from commlib.reshard.runs import Cut, Runs


class Part:
    """Tells `reshard` that `array` is the part at `index` of a whole array of `shape`.

    `index` has an int, a slice or a sequence of ints for each leading dimension, as in `np.s_[rows,
    :]`. Sequences select as `np.ix_` does, and an int drops its dimension. `array` may itself be
    sharded, as a DTensor or a JAX array is.

    Raises `UsageError` if `index` does not select an array of `array`'s shape.
    """

    def __init__(self, array: Any, shape: Sequence[int], index: Any) -> None:
        self.array = array
        self._select(shape, index)
        self._check()

    def _select(self, shape: Sequence[int], index: Any) -> None:
        try:
            self.shape = tuple(map(operator.index, shape))
        except TypeError:
            raise UsageError(f"a Part's shape must be a sequence of ints, not {shape!r}") from None
        if min(self.shape, default=0) < 0:
            raise UsageError(f"a Part's shape cannot be negative, as {self.shape} is")
        self.index = index
        selections = list(map(_selection, _entries(index, len(self.shape)), self.shape))
        self._cut = tuple([indices for indices, _ in selections])
        self._dropped = tuple([dim for dim, (_, is_int) in enumerate(selections) if is_int])
        self._selected = tuple([runs.count(each) for each, is_int in selections if not is_int])
        self._given = self.shape, index

    def _check(self) -> None:
        """Raises UsageError unless the array fits the index. Either may have been replaced."""
        if self.shape is not self._given[0] or self.index is not self._given[1]:
            self._select(self.shape, self.index)
        found = getattr(self.array, "shape", None)
        if found is None or tuple(found) != self._selected:
            what = f"a {type(self.array).__name__}" if found is None else f"of {tuple(found)}"
            raise UsageError(
                f"a Part's index selects {self._selected} of {self.shape}, but its array is {what}"
            )

    def _located(self, inner: Cut) -> Cut:
        """Takes a cut of `array`, and gives the same elements as a cut of the whole."""
        places = iter(inner)
        return tuple(
            indices if dim in self._dropped else runs.picked(indices, next(places))
            for dim, indices in enumerate(self._cut)
        )

    def __repr__(self) -> str:
        return f"<commlib.Part {self._selected} of {self.shape}>"


def _entries(index: Any, dimensions: int) -> list[Any]:
    is_several = isinstance(index, tuple) or (
        isinstance(index, list) and any(isinstance(each, slice | list | range) for each in index)
    )
    entries = list(index) if is_several else [index]
    at = next((place for place, each in enumerate(entries) if each is ...), len(entries))
    given = len(entries) - (at < len(entries))
    if given > dimensions:
        raise UsageError(f"a Part's index has {given} entries, but its shape has {dimensions}")
    entries[at : at + 1] = [slice(None)] * (dimensions - given)
    return entries


def _selection(entry: Any, length: int) -> tuple[Runs, bool]:
    """Gives the indices that an entry selects, and whether it is an int."""
    try:
        if isinstance(entry, slice):
            return runs.span(*entry.indices(length)), False
        if isinstance(entry, range) and all(0 <= end < length for end in (*entry[:1], *entry[-1:])):
            return runs.span(entry.start, entry.stop, entry.step), False
        indices = np.asarray(entry)
        if indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError
    except (TypeError, ValueError):
        raise UsageError(
            "a Part's index takes an int, a slice or a sequence of ints for a dimension, "
            f"not {entry!r}"
        ) from None
    if (outside := indices[(indices < -length) | (indices >= length)]).size:
        raise UsageError(f"a Part's index {outside[0]} is outside a dimension of {length}")
    return runs.of_indices(indices.astype(np.int64).ravel() % max(length, 1)), not indices.ndim
