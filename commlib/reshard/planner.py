"""Plans one array: from what each rank has and wants of it, to the pieces that must move.

Each dimension's indices fall into *classes*, by which sources hold them. A *cell* is a class of
each dimension, so all its elements have the same holders. A target takes each of its cells from one
of those. The work grows with the cells that targets touch, and not with the pairs of ranks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np

from commlib.arrays.dtypes import EXTENDED, Array, dtype_named, readable
from commlib.errors import MismatchError
from commlib.reshard import runs
from commlib.reshard.runs import Cut, Runs

SCALAR = ""  # in place of a dtype
_SAMPLE = 256  # elements of each cell
_Box = tuple[tuple[int, int, int], ...]  # (dimension, start, stop), where it is not whole


class Claim(msgspec.Struct, array_like=True):
    """A part that a rank has or wants. `number` is its place in that rank's own list."""

    path: str
    rank: int
    number: int
    shape: tuple[int, ...]
    dtype: str
    cuts: list[Cut | None]  # by each of a DTensor's rules; None where that misfits this rank
    mesh: str = ""  # the ranks of one DTensor or JAX array agree on this
    ties: tuple[str, ...] = ()  # the other paths that are this very memory
    is_repeat: bool = False  # whether one of those fills all of it


class Piece(msgspec.Struct, array_like=True, gc=False):
    """One rank's end of a transfer. The cut is of its own part."""

    number: int
    cut: Cut
    dtype: str
    nbytes: int


class Plan:
    """What one rank has worked out for all, on the arrays that fall to it."""

    def __init__(self, cast: bool, check: bool, piece_bytes: int) -> None:
        self._cast, self._check, self._piece_bytes = cast, check, piece_bytes
        # By rank and then peer. Both ends list a pair's pieces in the same order.
        self.sends: dict[int, dict[int, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        self.receives: dict[int, dict[int, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        self.samples: dict[int, list[Piece]] = defaultdict(list)
        self.comparisons: list[tuple[str, list[tuple[int, int]]]] = []  # (rank, which sample)
        self._load: dict[int, int] = defaultdict(int)
        self._axis = cache(_Axis)  # a model's layers are cut alike

    def add(self, sources: Sequence[Claim], targets: Sequence[Claim], turn: int = 0) -> None:
        """Raises MismatchError. Among replicas that are equally busy, `turn` picks the first."""
        for target in targets:
            _check_fit(sources, target, self._cast)
        if sources[0].dtype == SCALAR:
            lowest = min(sources, key=lambda source: source.rank)
            for target in targets:
                self._move(lowest, (), target, (), 0)
            return
        held, wanted = _resolved(sources), _resolved(targets)
        axes = [
            self._axis(*[frozenset([cut[dim] for _, cut in each]) for each in (held, wanted)])
            for dim in range(len(sources[0].shape))
        ]
        holders: dict[tuple[int, ...], list[tuple[Claim, Cut]]] = defaultdict(list)
        for source, cut in held[turn % max(len(held), 1) :] + held[: turn % max(len(held), 1)]:
            for cell in product(*map(_Axis.classes_in, axes, cut)):
                holders[cell].append((source, cut))
        for target, cut in wanted:
            self._fill(target, cut, axes, holders)
        if self._check:
            for cell, copies in holders.items():
                self._compare(cell, axes, [each for each in copies if not each[0].mesh])

    def _fill(
        self,
        target: Claim,
        cut: Cut,
        axes: list[_Axis],
        holders: dict[tuple[int, ...], list[tuple[Claim, Cut]]],
    ) -> None:
        itemsize = dtype_named(target.dtype).itemsize
        most, by_axis = max(self._piece_bytes // itemsize, 1), list(map(_Axis.shares_of, axes, cut))
        facts = [
            product(*[[share[field] for share in each] for each in by_axis]) for field in range(3)
        ]
        for shares, cell, here, lengths in zip(product(*by_axis), *facts):
            copies = holders.get(cell)
            if copies is None:
                element = [axis.first_index(share) for axis, share in zip(axes, shares)]
                raise MismatchError(
                    f"rank {target.rank} wants element {element} of {_name(target)}, but no rank "
                    "has it"
                )
            for box, size in () if target.is_repeat else _boxes(lengths, most):
                source, held = copies[0] if len(copies) == 1 else self._choose(copies, target.rank)
                there = tuple(map(_Axis.within, axes, shares, held))
                taken, put = (_narrowed(there, box), _narrowed(here, box)) if box else (there, here)
                self._move(source, taken, target, put, size * itemsize)

    def _choose(self, copies: list[tuple[Claim, Cut]], rank: int) -> tuple[Claim, Cut]:
        return min(
            copies, key=lambda each: -1 if each[0].rank == rank else self._load[each[0].rank]
        )

    def _move(self, source: Claim, taken: Cut, target: Claim, put: Cut, nbytes: int) -> None:
        self._load[source.rank] += nbytes * (source.rank != target.rank)
        dtype = target.dtype
        self.sends[source.rank][target.rank].append(Piece(source.number, taken, dtype, nbytes))
        self.receives[target.rank][source.rank].append(Piece(target.number, put, dtype, nbytes))

    def _compare(
        self, cell: tuple[int, ...], axes: list[_Axis], copies: list[tuple[Claim, Cut]]
    ) -> None:
        if len({source.rank for source, _ in copies}) < 2:
            return
        most = max(round(_SAMPLE ** (1 / max(len(axes), 1))), 2)
        shares, places = list(map(_Axis.whole_class, axes, cell)), []
        for source, held in copies:
            cut = [runs.spread(each, most) for each in map(_Axis.within, axes, shares, held)]
            places.append((source.rank, len(self.samples[source.rank])))
            self.samples[source.rank].append(Piece(source.number, tuple(cut), source.dtype, 0))
        self.comparisons.append((_name(copies[0][0]), places))

    def compare(self, digests: dict[int, list[bytes]]) -> None:
        """Takes each rank's digests of the samples that it was asked for."""
        for name, ((first, place), *others) in self.comparisons:
            for rank, own in others:
                if digests[rank][own] != digests[first][place]:
                    raise MismatchError(
                        f"ranks {min(first, rank)} and {max(first, rank)} both have {name}, with "
                        "different values. If they are stages, give their layers distinct names; "
                        "if either will do, pass check=False"
                    )


def _name(claim: Claim) -> str:
    return claim.path or "the array"


def _show(claim: Claim) -> str:
    return "a scalar" if claim.dtype == SCALAR else f"{readable(claim.dtype)}{list(claim.shape)}"


def _is_float(dtype: str) -> bool:
    return dtype.startswith("float") or dtype in EXTENDED


def _check_fit(sources: Sequence[Claim], target: Claim, cast: bool) -> None:
    wants = f"rank {target.rank} wants {_name(target)}"
    if not sources:
        raise MismatchError(f"{wants}, but no rank has it")
    first = sources[0]
    floats = _is_float(first.dtype) and _is_float(target.dtype)
    if first.shape != target.shape or not (first.dtype == target.dtype or (cast and floats)):
        advice = "; pass cast=True on every rank" * (floats and first.shape == target.shape)
        raise MismatchError(
            f"{wants} as {_show(target)}, but rank {first.rank} has {_show(first)}{advice}"
        )
    for tie in target.ties:
        if any(tie not in source.ties and not _is_empty(source) for source in sources):
            raise MismatchError(
                f"{wants} and {tie} in one memory, but they do not share memory at the source. "
                "Leave one of them out of `out`"
            )


def _is_empty(claim: Claim) -> bool:
    return any(cut is not None and not all(cut) for cut in claim.cuts)


def _resolved(claims: Sequence[Claim]) -> list[tuple[Claim, Cut]]:
    """Gives each part's cut, by the rule that fits its whole mesh. Empty parts are left out."""
    meshes, first, resolved = defaultdict(list), claims[0], []
    for claim in claims:
        meshes[claim.mesh].append(claim)
    for members in meshes.values():
        fitting = {cuts for cuts in zip(*[each.cuts for each in members]) if None not in cuts}
        if len(fitting) != 1:
            why = "could be cut in two ways" if fitting else "do not follow its placements"
            raise MismatchError(
                f"the shards of the DTensor {_name(first)} {why}. Pass it on every rank of its "
                "mesh, or pass a commlib.Part of its to_local()"
            )
        resolved += [(claim, cut) for claim, cut in zip(members, fitting.pop()) if all(cut)]
    return resolved


def check_sources(sources: Sequence[Claim]) -> None:
    for source in sources:
        if (source.shape, source.dtype) != (sources[0].shape, sources[0].dtype):
            raise MismatchError(
                f"rank {sources[0].rank} has {_name(source)} as {_show(sources[0])}, but rank "
                f"{source.rank} as {_show(source)}. Wrap a shard in commlib.Part"
            )


def _boxes(lengths: Sequence[int], most: int, dim: int = 0) -> list[tuple[_Box, int]]:
    """Cuts a box into ones of at most `most` elements, and gives each with its size."""
    if (size := prod(lengths[dim:])) <= most:
        return [((), size)]
    step, inner = max(most * lengths[dim] // size, 1), _boxes(lengths, most, dim + 1)
    spans = [(start, min(start + step, lengths[dim])) for start in range(0, lengths[dim], step)]
    return [(((dim, a, b), *rest), each * (b - a)) for a, b in spans for rest, each in inner]


def _narrowed(cut: Cut, box: _Box) -> Cut:
    narrowed = list(cut)
    for dim, start, stop in box:
        narrowed[dim] = runs.window(cut[dim], start, stop)
    return tuple(narrowed)


class _Share(NamedTuple):
    """The indices of one class that a part has."""

    label: int
    places: Runs  # in that part
    length: int
    intervals: Array
    sources: dict[Runs, Runs]  # their places in each source, as far as those have been needed


class _Axis:
    """One dimension, cut into intervals wherever any part's run starts or ends."""

    def __init__(self, held: frozenset[Runs], wanted: frozenset[Runs]) -> None:
        starts, lengths = runs.pairs(b"".join(held | wanted))
        self._bounds = np.unique(np.concatenate([starts, starts + lengths]))
        self._widths = np.diff(self._bounds)
        self._parts = {each: self._intervals(each) for each in held | wanted}
        self._labels = np.zeros(len(self._widths), np.int64)  # 0 where no source holds it
        used = 1
        for each in sorted(held):
            intervals = self._parts[each][0]
            old, which = np.unique(self._labels[intervals], return_inverse=True)
            self._labels[intervals] = used + which
            used += len(old)
        self._classes = {e: np.unique(self._labels[self._parts[e][0]]).tolist() for e in held}
        self._shares = {each: self._by_class(*self._parts[each]) for each in wanted}

    def _intervals(self, indices: Runs) -> tuple[Array, Array]:
        """Gives a part's intervals in its own order, and the place at which each starts in it."""
        starts, lengths = runs.pairs(indices)
        firsts = np.searchsorted(self._bounds, starts)
        intervals = runs.expanded(firsts, np.searchsorted(self._bounds, starts + lengths) - firsts)
        widths = self._widths[intervals]
        return intervals, np.cumsum(widths) - widths

    def _by_class(self, intervals: Array, places: Array) -> list[_Share]:
        labels = self._labels[intervals]
        order = np.argsort(labels, kind="stable")
        shares = []
        for own in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            widths = self._widths[intervals[own]]
            where, length = runs.joined(places[own], widths), int(widths.sum())
            shares.append(_Share(int(labels[own[0]]), where, length, intervals[own], {}))
        return shares

    def classes_in(self, held: Runs) -> list[int]:
        return self._classes[held]  # type: ignore[no-any-return]

    def shares_of(self, wanted: Runs) -> list[_Share]:
        return self._shares[wanted]

    def whole_class(self, label: int) -> _Share:
        return _Share(label, b"", 0, np.flatnonzero(self._labels == label), {})

    def first_index(self, share: _Share) -> int:
        return int(self._bounds[share.intervals[0]])

    def within(self, share: _Share, held: Runs) -> Runs:
        """Gives the places, in a source, of the share's indices."""
        if held not in share.sources:
            intervals, places = self._parts[held]
            order = np.argsort(intervals, kind="stable")
            found = order[np.searchsorted(intervals, share.intervals, sorter=order)]
            share.sources[held] = runs.joined(places[found], self._widths[share.intervals])
        return share.sources[held]
