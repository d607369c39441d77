"""Finds the tied parts of one rank, and refuses any other sharing of memory with `out`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from commlib.arrays.dtypes import dtype_named
from commlib.arrays.overlap import Footprint, bounds, clusters, footprint_of
from commlib.errors import MismatchError
from commlib.reshard import runs
from commlib.reshard.claims import Claim, united
from commlib.reshard.leaves import Local


class _View(NamedTuple):
    claim: Claim
    is_out: bool
    foot: Footprint  # with all the dimensions of the whole
    flips: object  # how the memory is shown: conjugated or negated, or in which byte order


def _view(part: Local, is_out: bool) -> _View:
    assert part.adapter is not None
    size = dtype_named(part.claim.dtype).itemsize
    foot = footprint_of(part.adapter, part.value, tuple(part.value.shape), size)
    for dim in part.dropped:
        shape, strides = foot.shape, foot.strides
        foot = foot._replace(
            shape=(*shape[:dim], 1, *shape[dim:]), strides=(*strides[:dim], 0, *strides[dim:])
        )
    is_tensor = part.adapter.name == "torch"
    flips: object = (part.value.is_conj(), part.value.is_neg()) if is_tensor else (False, False)
    if part.adapter.name == "numpy" and not part.value.dtype.isnative:
        flips = part.value.dtype
    return _View(part.claim, is_out, foot, flips)


def _agree(a: _View, b: _View) -> bool:
    """True if whatever memory the two share holds the same element of the whole in both."""
    if (a.claim.shape, a.claim.dtype, a.flips) != (b.claim.shape, b.claim.dtype, b.flips):
        return False
    if (a.foot, a.claim.cuts) == (b.foot, b.claim.cuts):
        return True
    cuts = [next((cut for cut in each.claim.cuts if cut is not None), None) for each in (a, b)]
    if cuts[0] is None or cuts[1] is None:
        return False
    # Both must be windows on one strided array, which does not overlap itself.
    distance, strides, shape = b.foot.address - a.foot.address, [], []
    for dim, (one, other) in enumerate(zip(map(runs.single, cuts[0]), map(runs.single, cuts[1]))):
        if one is None or other is None:
            return False
        windows = (one, a.foot.strides[dim]), (other, b.foot.strides[dim])
        units = {divmod(stride, step) for (_, count, step), stride in windows if count > 1}
        unit, remainder = units.pop() if units else (0, 0)
        if units or remainder:
            return False
        ends = [start + last * step for start, n, step in (one, other) for last in (0, n - 1)]
        strides.append(unit)
        shape.append(max(ends) - min(ends) + 1)
        distance -= (other[0] - one[0]) * unit
    return not distance and not clusters([Footprint(0, tuple(shape), tuple(strides), a.foot[3])])


def _clustered(views: list[_View]) -> list[list[_View]]:
    return [[views[n] for n in cluster] for cluster in clusters([view.foot for view in views])]


def _overlapping(views: list[_View]) -> Iterator[tuple[_View, _View]]:
    """Gives the pairs that may share memory, wherever `out` is among them.

    It takes the widest view out of a cluster, and the rest then fall apart: a buffer's views at
    once, and a chain of windows into halves.
    """
    pending = [views]
    while pending:
        cluster = pending.pop()
        if len(cluster) < 2 or not any(view.is_out for view in cluster):
            continue
        cluster.sort(key=lambda view: view.foot.address)
        widths = [end - start for start, end in map(bounds, [view.foot for view in cluster])]
        middle = len(cluster) // 2
        widest = cluster.pop(max(range(len(cluster)), key=lambda n: (widths[n], -abs(n - middle))))
        for other in cluster:
            if [0, 1] in clusters([widest.foot, other.foot]):
                yield (other, widest) if widest.is_out else (widest, other)
        pending += _clustered(cluster)


def find_ties(sources: list[Local], targets: list[Local]) -> None:
    """Notes the ties in the claims, or raises MismatchError."""
    sides = (sources, targets)
    views = [
        _view(part, bool(is_out))
        for is_out, parts in enumerate(sides)
        for part in parts
        if part.adapter is not None
    ]
    ties: tuple[list[tuple[str, str]], ...] = ([], [])  # of each side
    crossings = []  # (source, target)
    for cluster in _clustered(views):
        distinct: dict[object, _View] = {}
        for view in cluster:
            claim = view.claim
            key = view.is_out, view.foot, view.flips, claim.shape, claim.dtype, *claim.cuts
            first = distinct.setdefault(key, view).claim
            claim.is_repeat = first is not claim
            ties[view.is_out].append((first.path, claim.path))
            if view.is_out and clusters([view.foot]):
                raise MismatchError(f"out{claim.path} overlaps itself")
        for a, b in _overlapping(list(distinct.values())):
            if a.is_out != b.is_out:
                crossings.append((a.claim.path, b.claim.path))
                if not _agree(a, b):
                    raise _overlap(*crossings[-1])
            elif _agree(a, b):
                ties[a.is_out].append((a.claim.path, b.claim.path))
            elif a.is_out:
                one, other = sorted([a.claim.path, b.claim.path])
                raise MismatchError(f"out{one} and out{other} fill one memory in different ways")
    either = united(ties[0] + ties[1])
    for source, target in crossings:
        if either[source] != either[target]:
            raise _overlap(source, target)
    for parts, pairs in zip(sides, ties):
        leaders = united((one, other) for one, other in pairs if one != other)
        for part in parts:
            part.claim.tie = leaders.get(part.claim.path)


def _overlap(source: str, target: str) -> MismatchError:
    return MismatchError(
        f"out{target} overlaps obj{source}, other than element for element; pass a copy"
    )
