"""Finds the tied parts of one rank, and refuses any other sharing of memory with `out`."""

from __future__ import annotations

from itertools import combinations

from commlib.arrays.dtypes import dtype_named
from commlib.arrays.overlap import Footprint, clusters, footprint_of
from commlib.errors import MismatchError
from commlib.reshard import runs
from commlib.reshard.leaves import Local
from commlib.reshard.runs import Cut


def _cut(part: Local) -> Cut:
    return next((cut for cut in part.claim.cuts if cut is not None), ())


def _is_same(a: Local, b: Local, feet: tuple[Footprint, Footprint]) -> bool:
    return feet[0] == feet[1] and a.claim.cuts == b.claim.cuts


def _agree(a: Local, b: Local, feet: tuple[Footprint, Footprint]) -> bool:
    """True if whatever memory the two share holds the same element of the whole in both."""
    if (a.claim.shape, a.claim.dtype) != (b.claim.shape, b.claim.dtype):
        return False
    if _is_same(a, b, feet):
        return True
    pairs = [[runs.pairs(each) for each in _cut(part)] for part in (a, b)]
    if not all(pairs) or any(len(starts) != 1 for own in pairs for starts, _ in own):
        return False
    # Both must be windows on one strided array, which does not overlap itself.
    origins, strides, shape = [foot.address for foot in feet], [], []
    for dim, steps in enumerate(zip(feet[0].strides, feet[1].strides)):
        if all(steps) and steps[0] != steps[1]:
            return False
        spans = [(int(own[dim][0][0]), int(own[dim][1][0])) for own in pairs]
        strides.append(steps[0] or steps[1])
        shape.append(max(map(sum, spans)) - min(spans)[0])
        origins = [origin - span[0] * strides[-1] for origin, span in zip(origins, spans)]
    both = Footprint(0, tuple(shape), tuple(strides), feet[0].itemsize)
    return origins[0] == origins[1] and not clusters([both])


def find_ties(sources: list[Local], targets: list[Local]) -> None:
    """Notes the ties in the claims."""
    arrays = [
        (part, is_out, footprint_of(part.adapter, part.value, tuple(part.value.shape), size))
        for is_out, parts in enumerate((sources, targets))
        for part in parts
        if part.adapter is not None and (size := dtype_named(part.claim.dtype).itemsize)
    ]
    for cluster in clusters([foot for _, _, foot in arrays]):
        members = [arrays[number] for number in cluster]
        for part, is_out, foot in members:
            if is_out and clusters([foot]):
                raise MismatchError(f"out{part.claim.path} overlaps itself")
        for (a, a_is_out, first), (b, b_is_out, second) in combinations(members, 2):
            if clusters([first, second]):
                _note(a, b, (first, second), a_is_out + b_is_out)


def _note(a: Local, b: Local, feet: tuple[Footprint, Footprint], outs: int) -> None:
    agree, one, other = _agree(a, b, feet), a.claim, b.claim
    if outs == 1 and not (agree and other.path in (one.path, *one.ties)):
        raise MismatchError(
            f"out{other.path} overlaps obj{one.path}, other than element for element; pass a copy"
        )
    if outs == 2 and not agree:
        raise MismatchError(f"out{one.path} and out{other.path} fill one memory in different ways")
    if agree and outs != 1:
        other.is_repeat |= outs == 2 and _is_same(a, b, feet)
        if one.path != other.path:
            one.ties += (other.path,)
            other.ties += (one.path,)
