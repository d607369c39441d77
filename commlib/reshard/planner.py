"""Plans one array: from what each rank has and wants of it, to the pieces that must move.

Each dimension's indices fall into classes, by which sources hold them. A *cell* is a class of each
dimension, so all its elements have the same holders. A target takes each of its cells from one of
those. The work grows with the cells that targets touch, and not with the pairs of ranks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from math import prod

import msgspec

from commlib.arrays.dtypes import dtype_named
from commlib.errors import MismatchError
from commlib.reshard import casts, runs
from commlib.reshard.axes import Axis
from commlib.reshard.claims import SCALAR, Claim, Piece
from commlib.reshard.replicas import Comparisons, Term
from commlib.reshard.runs import Cut

PACKED_BYTES = 64 << 10  # a message copies its arrays of up to this size together

_Box = tuple[tuple[int, int, int], ...]  # (dimension, start, stop), where it is not whole
_Copies = list[tuple[Claim, Cut]]
_Cell = tuple[int, ...]


class Orders(msgspec.Struct, array_like=True):
    """One rank's share of a plan, by peer. Both ends list a pair's items in the same order."""

    sends: dict[int, list[Piece]] = {}
    receives: dict[int, list[Piece]] = {}
    scalars_sent: dict[int, list[int]] = {}  # the numbers of claims
    scalars_received: dict[int, list[int]] = {}
    terms: list[Term] = []


class Planner:
    """What one rank has worked out for all, on the arrays that fall to it."""

    def __init__(self, home: int, cast: bool, check: bool, piece_bytes: int) -> None:
        self._cast, self._check, self._piece_bytes = cast, check, piece_bytes
        self.orders: dict[int, Orders] = defaultdict(Orders)  # by rank
        self.comparisons = Comparisons(home)
        self._turn = home  # picks the first among replicas that are equally busy
        self._load: dict[int, int] = defaultdict(int)
        self._axis = cache(Axis)  # a model's layers are cut alike

    def add(
        self, sources: Sequence[Claim], targets: Sequence[Claim], origins: Mapping[str, str]
    ) -> None:
        """Plans one array or scalar, or raises MismatchError.

        The sources have several paths if the targets tie them. `origins` gives one name to the
        paths that are tied at the source as well.
        """
        _check_sources(sources)
        for target in targets:
            _check_fit(sources[0], target, self._cast)
        if sources[0].dtype == SCALAR:
            self._add_scalar(sources, targets)
            return
        held, shape = _resolved(sources), sources[0].shape
        axes = [
            self._axis(length, frozenset([cut[dim] for _, cut in held]))
            for dim, length in enumerate(shape)
        ]
        self._turn += 1
        turn = self._turn % max(len(held), 1)
        holders: dict[_Cell, _Copies] = defaultdict(list)
        seen = set()
        for source, cut in held[turn:] + held[:turn]:
            if source.tie is not None:
                if (memory := (source.rank, source.tie, cut)) in seen:
                    continue
                seen.add(memory)
            for cell in product(*map(Axis.classes_in, axes, cut)):
                holders[cell].append((source, cut))
        for target, cut in _resolved(targets):
            self._fill(target, cut, axes, holders)
        for cell, copies in holders.items():
            if len(copies) > 1:
                self._compare_cell(cell, axes, copies, origins, targets[0].rank)
        for dim, axis in enumerate(axes):
            for source, cut in held if axis.repeats and self._check else ():
                if repeats := axis.repeats.get(cut[dim]):
                    own = runs.whole(runs.shape_of(cut))
                    cuts = [(*own[:dim], places, *own[dim + 1 :]) for places in repeats]
                    self._compare([(source.path, source, each) for each in cuts], targets[0].rank)

    def _add_scalar(self, sources: Sequence[Claim], targets: Sequence[Claim]) -> None:
        lowest = sources[0]
        for target in targets:
            if target.dtype != SCALAR:
                self._move(lowest, (), target, (), dtype_named(target.dtype).itemsize, True)
                continue
            sent, received = self.orders[lowest.rank], self.orders[target.rank]
            sent.scalars_sent.setdefault(target.rank, []).append(lowest.number)
            received.scalars_received.setdefault(lowest.rank, []).append(target.number)
        if len(sources) > 1:
            copies = [(each, "", Piece(each.number, (), SCALAR, 0)) for each in sources]
            self.comparisons.add(copies, targets[0].rank)

    def _fill(
        self, target: Claim, cut: Cut, axes: list[Axis], holders: dict[_Cell, _Copies]
    ) -> None:
        by_axis = list(map(Axis.shares_of, axes, cut))
        facts = [
            product(*[[share[field] for share in each] for each in by_axis]) for field in range(3)
        ]
        for shares, cell, here, lengths in zip(product(*by_axis), *facts):
            copies = holders.get(cell)
            if copies is None:
                element = [axis.first_index(share) for axis, share in zip(axes, shares)]
                raise MismatchError(
                    f"rank {target.rank} wants element {element} of {target.name}, but no rank "
                    "has it"
                )
            itemsize = casts.widest(copies[0][0].dtype, target.dtype)
            most = max(self._piece_bytes // itemsize, 1)
            for box, size in () if target.is_repeat else _boxes(lengths, most):
                source, held = copies[0] if len(copies) == 1 else self._choose(copies, target.rank)
                there = tuple(map(Axis.within, axes, shares, held))
                taken, put = (_narrowed(there, box), _narrowed(here, box)) if box else (there, here)
                is_direct = (
                    (nbytes := size * itemsize) > PACKED_BYTES
                    and (source.is_dense and target.is_dense and source.dtype == target.dtype)
                    and (runs.is_stretch(taken, held) and runs.is_stretch(put, cut))
                )
                self._move(source, taken, target, put, nbytes, not is_direct)

    def _choose(self, copies: _Copies, rank: int) -> tuple[Claim, Cut]:
        return min(
            copies, key=lambda each: -1 if each[0].rank == rank else self._load[each[0].rank]
        )

    def _move(
        self, source: Claim, taken: Cut, target: Claim, put: Cut, nbytes: int, is_staged: bool
    ) -> None:
        if source.on_link and target.on_gpu and not target.on_link:
            raise MismatchError(
                f"rank {target.rank} wants {target.name} on another GPU than its own, where arrays "
                f"from rank {source.rank}'s GPU cannot land. Pass that device to init, or move the "
                "source to the host"
            )
        self._load[source.rank] += nbytes * (source.rank != target.rank)
        dtype, on_gpu = casts.wire_dtype(source, target), source.on_gpu or target.on_gpu
        sends, receives = self.orders[source.rank].sends, self.orders[target.rank].receives
        facts = dtype, nbytes, on_gpu, is_staged
        sends.setdefault(target.rank, []).append(Piece(source.number, taken, *facts))
        receives.setdefault(source.rank, []).append(Piece(target.number, put, *facts))

    def _compare_cell(
        self,
        cell: _Cell,
        axes: list[Axis],
        copies: _Copies,
        origins: Mapping[str, str],
        wanted_by: int,
    ) -> None:
        named = [(origins.get(source.path, source.path), source, held) for source, held in copies]
        if not self._check:  # which spares replicas, but not different weights for one memory
            named = list({each[0]: each for each in named}.values())
        if len(named) < 2:
            return
        shares = list(map(Axis.whole_class, axes, cell))
        within = [
            (origin, source, tuple(map(Axis.within, axes, shares, held)))
            for origin, source, held in named
        ]
        self._compare(within, wanted_by)

    def _compare(self, copies: Sequence[tuple[str, Claim, Cut]], wanted_by: int) -> None:
        """Takes each copy's origin, its claim, and the places in its part that must be equal."""
        dtype, lengths = copies[0][1].dtype, list(map(runs.count, copies[0][2]))
        itemsize = dtype_named(dtype).itemsize
        for box, size in _boxes(lengths, max(self._piece_bytes // itemsize, 1)):
            pieces = [
                (source, origin, Piece(source.number, _narrowed(cut, box), dtype, size * itemsize))
                for origin, source, cut in copies
            ]
            self.comparisons.add(pieces, wanted_by)


def _check_sources(sources: Sequence[Claim]) -> None:
    first = sources[0]
    for source in sources:
        if (source.shape, source.dtype) == (first.shape, first.dtype):
            continue
        if source.path != first.path:
            raise MismatchError(
                f"{first.name} and {source.name} are wanted in one memory, but rank {first.rank} "
                f"has the one as {first.kind}, and rank {source.rank} the other as {source.kind}. "
                "Leave one of them out of `out`"
            )
        raise MismatchError(
            f"rank {first.rank} has {source.name} as {first.kind}, but rank {source.rank} as "
            f"{source.kind}. Wrap a shard in commlib.Part"
        )


def _check_fit(source: Claim, target: Claim, cast: bool) -> None:
    floats = casts.is_float(source.dtype) and casts.is_float(target.dtype)
    fits = target.dtype in (source.dtype, SCALAR, *source.fits) or (cast and floats)
    if source.shape != target.shape or not fits:
        advice = "; pass cast=True on every rank" * (floats and source.shape == target.shape)
        raise MismatchError(
            f"rank {target.rank} wants {target.name} as {target.kind}, but rank {source.rank} has "
            f"{source.kind}{advice}"
        )


def _resolved(claims: Sequence[Claim]) -> _Copies:
    """Gives each part's cut, by the rule that fits its whole mesh. Empty parts are left out."""
    meshes, resolved = defaultdict(list), []
    for claim in claims:
        meshes[claim.path, claim.mesh].append(claim)
    for members in meshes.values():
        fitting = {cuts for cuts in zip(*[each.cuts for each in members]) if None not in cuts}
        if len(fitting) != 1:
            why = "could be cut in two ways" if fitting else "do not follow its placements"
            raise MismatchError(
                f"the shards of the DTensor {members[0].name} {why}. Pass it on every rank of its "
                "mesh, or pass a commlib.Part of its to_local()"
            )
        resolved += [(claim, cut) for claim, cut in zip(members, fitting.pop()) if all(cut)]
    return resolved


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
