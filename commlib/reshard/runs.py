"""Lists of indices along one dimension, as runs of consecutive ones.

They are the bytes of (start, length) pairs, so that they hash, compare and travel cheaply.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from commlib.arrays.dtypes import Array

Runs = bytes
Cut = tuple[Runs, ...]  # one for each dimension, which select as `np.ix_` does

_INDEX = np.dtype("<i8")


def span(start: int, stop: int) -> Runs:
    return np.array([start, stop - start] if stop > start else [], _INDEX).tobytes()


def whole(shape: tuple[int, ...]) -> Cut:
    return tuple([span(0, length) for length in shape])


def pairs(runs: Runs) -> tuple[Array, Array]:
    """Gives the starts and the lengths."""
    flat = np.frombuffer(runs, _INDEX)
    return flat[::2], flat[1::2]


def joined(starts: Array, lengths: Array) -> Runs:
    """Merges the runs that follow on each other."""
    if len(starts) > 1:
        firsts = np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + lengths[:-1]))
        starts, lengths = starts[firsts], np.add.reduceat(lengths, firsts)
    return np.array([starts, lengths], _INDEX).T.tobytes()


def of_indices(indices: Array) -> Runs:
    return joined(indices, np.ones_like(indices))


def of_slice(part: slice, length: int) -> Runs:
    start, stop, step = part.indices(length)
    return span(start, stop) if step == 1 else of_indices(np.arange(start, stop, step))


def expanded(starts: Array, lengths: Array) -> Array:
    ends = np.cumsum(lengths)
    offsets: Array = np.repeat(starts - ends + lengths, lengths)
    return offsets + np.arange(len(offsets))


def count(runs: Runs) -> int:
    return int(pairs(runs)[1].sum())


def window(runs: Runs, start: int, stop: int) -> Runs:
    """Gives the indices from place `start` in the list up to place `stop`."""
    starts, lengths = pairs(runs)
    ends = np.cumsum(lengths)
    firsts, lasts = np.maximum(ends - lengths, start), np.minimum(ends, stop)
    kept = firsts < lasts
    return joined((starts + firsts - ends + lengths)[kept], (lasts - firsts)[kept])


def spread(runs: Runs, most: int) -> Runs:
    """Gives at most that many of the indices, evenly spaced."""
    starts, lengths = pairs(runs)
    ends = np.cumsum(lengths)
    places = np.linspace(0, ends[-1] - 1, min(most, ends[-1])).astype(_INDEX)
    which = np.searchsorted(ends, places, "right")
    return of_indices((starts - ends + lengths)[which] + places)


def _selector(runs: Runs) -> slice | Array:
    starts, lengths = pairs(runs)
    first, last = int(starts[0]), int(starts[-1] + lengths[-1])
    if len(starts) == 1:
        return slice(first, last)
    steps = np.diff(indices := expanded(starts, lengths))
    return (
        slice(first, last, int(steps[0])) if 0 < steps[0] == steps.min() == steps.max() else indices
    )


@lru_cache(1024)
def subscript(cut: Cut) -> tuple[tuple[Any, ...], bool]:
    """Gives what selects a cut from an array, and whether the result is a view."""
    selectors = [_selector(runs) for runs in cut]
    lists = sum([not isinstance(each, slice) for each in selectors])
    if lists > 1:
        return np.ix_(*[expanded(*pairs(runs)) for runs in cut]), False
    return (*selectors, ...), not lists
