"""Sorts one dimension's indices into *classes*, by which sources hold them.

Nothing here grows with the length of a slice. Where sources hold every nth index, the indices are
renumbered by their remainder first, so that each such source holds consecutive *positions*. The
positions are then cut into *intervals* wherever a source's run starts or ends.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import lcm
from typing import NamedTuple

import numpy as np

from commlib.arrays.dtypes import Array
from commlib.reshard import runs
from commlib.reshard.runs import Runs

_FEW, _LONG = 8, 4096  # so few runs, or runs so long, move as views and not by lists of indices


class _Stretches(NamedTuple):
    """Runs of a part, each within one interval. Positions rise by `steps`, places by `strides`."""

    intervals: Array
    positions: Array
    counts: Array
    steps: Array
    places: Array  # in the part
    strides: Array

    def only(self, which: Array) -> _Stretches:
        return _Stretches(*[column[which] for column in self])

    @property
    def in_part(self) -> Runs:
        """Their places in the part."""
        return runs.joined(self.places, self.counts, self.strides)


class Share(NamedTuple):
    """Indices of one class that a part has."""

    label: int
    places: Runs  # in that part
    length: int
    stretches: _Stretches
    sources: dict[Runs, Runs]  # their places in each source, as far as those have been needed


def _period(held: Runs, length: int) -> int:
    """Gives the common multiple of the sources' steps that leaves the fewest runs."""
    _, counts, steps = runs.columns(held)
    steps = np.abs(steps)

    def runs_left(period: int) -> int:
        return int(np.where(period % steps, counts, np.minimum(period // steps, counts)).sum())

    period = 1
    for step in dict.fromkeys(steps[np.argsort(-counts, kind="stable")].tolist()):
        if period < (longer := lcm(period, step)) <= length:
            period = min(period, longer, key=runs_left)
    return period


def _distinct(values: Array) -> Array:
    """Does what `np.unique` does, but by sorting, which is several times as fast as its hashing."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) > 0]


def _bounds(sources: Iterable[tuple[Array, ...]], end: int) -> Array:
    """Gives the positions at which some source's run starts or ends, from the sources' strands."""
    edges = [np.array([0, end])]
    for positions, counts, *_ in sources:
        edges += [positions, positions + counts]
    return _distinct(np.concatenate(edges))


class Axis:
    def __init__(self, length: int, held: frozenset[Runs]) -> None:
        self._period = _period(b"".join(sorted(held)), length)
        self._rows = length // self._period + 1
        strands = {each: self._strands(each, True) for each in sorted(held)}
        self._bounds = _bounds(strands.values(), self._period * self._rows)
        self._labels = np.zeros(len(self._bounds) - 1, np.int64)  # 0 where no source holds it
        self._held: dict[Runs, _Stretches] = {}  # each by rising interval
        # For a source that holds an index again: those places, and where it held each before.
        self.repeats: dict[Runs, tuple[Runs, Runs]] = {}
        used = 1
        for each in list(strands):
            stretches = self._stretches(*strands.pop(each))
            stretches = stretches.only(np.argsort(stretches.intervals, kind="stable"))
            self._held[each] = stretches
            if len(before := np.flatnonzero(np.diff(stretches.intervals) == 0)):
                again, earlier = stretches.only(before + 1), stretches.only(before)
                self.repeats[each] = again.in_part, earlier.in_part
            old, which = np.unique(self._labels[stretches.intervals], return_inverse=True)
            self._labels[stretches.intervals] = used + which
            used += len(old)
        self._classes = {
            each: _distinct(self._labels[stretches.intervals]).tolist()
            for each, stretches in self._held.items()
        }
        self._shares: dict[Runs, list[Share]] = {}
        self._whole_classes: dict[int, Share] = {}

    def _strands(self, indices: Runs, is_held: bool) -> tuple[Array, ...]:
        """Splits a part's runs by remainder, into the last five columns of `_Stretches`.

        A source's positions must be consecutive, so a run that misfits the period falls apart.
        """
        starts, counts, steps = runs.columns(indices)
        ways = self._period // np.gcd(self._period, steps)
        if is_held:
            ways = np.where(self._period % steps, counts, ways)
        run, turn = runs.numbered(np.minimum(ways, counts))
        strides, steps, places = ways[run], steps[run], (np.cumsum(counts) - counts)[run] + turn
        counts = -((turn - counts[run]) // strides)
        back = np.where(steps < 0, (counts - 1) * strides, 0)  # a falling run is read from its end
        rows, remainders = np.divmod(starts[run] + (turn + back) * steps, self._period)
        rises = np.where(counts > 1, np.abs(steps) * strides // self._period, 1)
        return (
            remainders * self._rows + rows,
            counts,
            rises,
            places + back,
            strides * np.sign(steps),
        )

    def _stretches(self, *strands: Array) -> _Stretches:
        positions, counts, steps, places, strides = strands
        firsts = np.searchsorted(self._bounds, positions, "right") - 1
        ends = np.searchsorted(self._bounds, positions + (counts - 1) * steps, "right")
        strand, intervals = runs.numbered(ends - firsts)
        intervals += firsts[strand]
        positions, steps, strides = positions[strand], steps[strand], strides[strand]
        skipped = np.maximum(-((positions - self._bounds[intervals]) // steps), 0)
        counts = np.minimum(-((positions - self._bounds[intervals + 1]) // steps), counts[strand])
        places = places[strand] + skipped * strides
        stretches = _Stretches(
            intervals, positions + skipped * steps, counts - skipped, steps, places, strides
        )
        return stretches.only(counts > skipped)

    def _grouped(self, stretches: _Stretches, groups: Array) -> list[Share]:
        order = np.argsort(groups, kind="stable")
        shares = []
        for which in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            own = stretches.only(which)
            label = int(self._labels[own.intervals[0]])
            shares.append(Share(label, own.in_part, int(own.counts.sum()), own, {}))
        return shares

    def classes_in(self, held: Runs) -> list[int]:
        return self._classes[held]  # type: ignore[no-any-return]

    def shares_of(self, wanted: Runs) -> list[Share]:
        """Splits a target's indices so that each share is of one class."""
        if wanted not in self._shares:
            stretches = self._stretches(*self._strands(wanted, False))
            labels = self._labels[stretches.intervals]
            _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
            apart = (sizes[which] <= _FEW) | (stretches.counts >= _LONG)
            groups = np.where(apart, np.arange(-len(labels), 0), labels)
            self._shares[wanted] = self._grouped(stretches, groups)
        return self._shares[wanted]

    def whole_class(self, label: int) -> Share:
        if not self._whole_classes:
            positions, counts = self._bounds[:-1], np.diff(self._bounds)
            ones = np.ones_like(counts)
            every = _Stretches(np.arange(len(counts)), positions, counts, ones, positions, ones)
            self._whole_classes = {each.label: each for each in self._grouped(every, self._labels)}
        return self._whole_classes[label]

    def first_index(self, share: Share) -> int:
        remainder, row = divmod(int(share.stretches.positions[0]), self._rows)
        return row * self._period + remainder

    def within(self, share: Share, held: Runs) -> Runs:
        """Gives the places, in a source, of the share's indices."""
        if held not in share.sources:
            own, theirs = share.stretches, self._held[held]
            found = np.searchsorted(theirs.intervals, own.intervals)
            strides = theirs.strides[found]
            places = theirs.places[found] + (own.positions - theirs.positions[found]) * strides
            share.sources[held] = runs.joined(places, own.counts, own.steps * strides)
        return share.sources[held]
