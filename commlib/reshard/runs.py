"""Lists of indices along one dimension, as runs of evenly spaced ones.

They are the bytes of (start, count, step) triples, so that they hash, compare and travel cheaply.
A slice is one run, whatever its step.
"""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

import numpy as np

from commlib.arrays.dtypes import Array

Runs = bytes
Cut = tuple[Runs, ...]  # one for each dimension, which select as `np.ix_` does

_INDEX = np.dtype("<i8")
_RUN = struct.Struct("<3q")


def span(start: int, stop: int, step: int = 1) -> Runs:
    """Gives the indices of `range(start, stop, step)`."""
    count = len(range(start, stop, step))
    return _RUN.pack(start, count, step if count > 1 else 1) if count else b""


def shape_of(cut: Cut) -> tuple[int, ...]:
    return tuple(map(count, cut))


def whole(shape: tuple[int, ...]) -> Cut:
    return tuple([span(0, length) for length in shape])


def single(runs: Runs) -> tuple[int, int, int] | None:
    """Gives the start, count and step if there is exactly one run."""
    return _RUN.unpack(runs) if len(runs) == _RUN.size else None


def columns(runs: Runs) -> tuple[Array, Array, Array]:
    """Gives the starts, the counts and the steps."""
    flat = np.frombuffer(runs, _INDEX)
    return flat[::3], flat[1::3], flat[2::3]


def joined(starts: Array, counts: Array, steps: Array) -> Runs:
    """Merges the runs that follow on each other, and drops the empty ones."""
    if len(starts) == 1:
        start, step = int(starts[0]), int(steps[0])
        return span(start, start + int(counts[0]) * step, step)
    kept = counts > 0
    starts, counts, steps = starts[kept], counts[kept], np.where(counts > 1, steps, 1)[kept]
    if len(starts) > 1:
        gaps = np.diff(starts)
        if counts.max() == 1 and 0 != gaps.min() == gaps.max():
            return _RUN.pack(starts[0], len(starts), gaps[0])
        breaks = (gaps != (counts * steps)[:-1]) | (steps[1:] != steps[:-1])
        firsts = np.flatnonzero(np.append(True, breaks))
        starts, counts, steps = starts[firsts], np.add.reduceat(counts, firsts), steps[firsts]
    return np.array([starts, counts, steps], _INDEX).T.tobytes()


def of_indices(indices: Array) -> Runs:
    ones = np.ones_like(indices)
    return joined(indices, ones, ones)


def numbered(counts: Array) -> tuple[Array, Array]:
    """Lists the items of groups of these sizes: each one's group, and its place in that group."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def indices_of(runs: Runs) -> Array:
    starts, counts, steps = columns(runs)
    groups, indices = numbered(counts)
    indices *= steps[groups]
    indices += starts[groups]
    return indices


def count(runs: Runs) -> int:
    return run[1] if (run := single(runs)) else int(columns(runs)[1].sum())


def window(runs: Runs, start: int, stop: int, step: int = 1) -> Runs:
    """Gives the part `[start:stop:step]` of the list. None of the three may be negative."""
    if (run := single(runs)) is not None:
        own = range(run[0], run[0] + run[1] * run[2], run[2])[start:stop:step]
        return span(own.start, own.stop, own.step)
    starts, counts, steps = columns(runs)
    ends = np.cumsum(counts)
    firsts = np.maximum(ends - counts, start)
    firsts += (start - firsts) % step
    taken = np.maximum(-((firsts - np.minimum(ends, stop)) // step), 0)
    return joined(starts + (firsts - ends + counts) * steps, taken, steps * step)


def concatenated(lists: list[Runs]) -> Runs:
    return joined(*columns(b"".join(lists)))


def picked(runs: Runs, places: Runs) -> Runs:
    """Gives the indices at these places in the list. Each run of places must rise."""
    triples = _RUN.iter_unpack(places)
    return concatenated([window(runs, at, at + n * step, step) for at, n, step in triples])


@lru_cache(4096)
def _slice(run: Runs) -> slice:
    start, count, step = _RUN.unpack(run)
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step)


def _is_slice(runs: Runs, may_reverse: bool) -> bool:
    return len(runs) == _RUN.size and (may_reverse or _slice(runs).step > 0)


def is_view(cut: Cut, may_reverse: bool) -> bool:
    """True if slices select the cut. torch has none that go backwards, hence `may_reverse`."""
    return all(_is_slice(runs, may_reverse) for runs in cut)


def is_stretch(places: Cut, part: Cut) -> bool:
    """True if these places in a part are consecutive when the part is flattened."""
    is_whole = True  # in all the later dimensions
    for own, indices in zip(places[::-1], part[::-1]):
        run = single(own)
        if run is None or run[2] != 1 or (run[1] > 1 and not is_whole):
            return False
        is_whole &= run[1] == count(indices)
    return True


def subscript(cut: Cut, may_reverse: bool) -> tuple[Any, ...]:
    """Gives what selects a cut from an array."""
    slices = [_is_slice(runs, may_reverse) for runs in cut]
    if slices.count(False) > 1:
        return np.ix_(*map(indices_of, cut))
    return (*[_slice(runs) if fits else indices_of(runs) for runs, fits in zip(cut, slices)], ...)
