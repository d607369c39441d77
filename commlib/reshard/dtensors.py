"""Which indices a DTensor's rank holds. torch's own helpers are wrong for some uneven shards.

There are two rules, which differ only for uneven strided shards: DTensor's own, and FSDP2's.
Nothing says which one made a tensor, so the planner takes the rule that fits every rank's shape.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any

from commlib.errors import MismatchError
from commlib.reshard import runs
from commlib.reshard.runs import Cut, Runs

Split = tuple[int, int, int]  # into how many, this rank's place among those, the split factor


def _chunk(indices: Runs, parts: int, place: int) -> Runs:
    """Follows `torch.chunk`, which cuts 7 into 3, 3 and 1."""
    length = -(-runs.count(indices) // parts)
    return runs.window(indices, place * length, (place + 1) * length)


def _left_to_right(indices: Runs, splits: list[Split]) -> Runs:
    for parts, place, factor in splits:
        pieces = [_chunk(_chunk(indices, factor, piece), parts, place) for piece in range(factor)]
        indices = runs.joined(*runs.pairs(b"".join(pieces)))
    return indices


def _as_fsdp(indices: Runs, splits: list[Split]) -> Runs:
    """FSDP2 cuts what the later splits have left."""
    if not splits:
        return indices
    (parts, place, factor), *later = splits
    if factor > 1 and factor == prod([each[0] for each in later]):
        return _chunk(_as_fsdp(indices, later), parts, place)
    return _as_fsdp(_left_to_right(indices, splits[:1]), later)


@lru_cache(1024)
def cuts(shape: tuple[int, ...], splits: tuple[tuple[int, Split], ...]) -> list[Cut]:
    """Gives the cut by each rule. `splits` has (dimension, split), in the order of the mesh."""
    along = [[split for at, split in splits if at == dim] for dim in range(len(shape))]
    return [tuple(map(rule, runs.whole(shape), along)) for rule in (_left_to_right, _as_fsdp)]


def splits_of(tensor: Any) -> tuple[tuple[int, Split], ...] | None:
    """Gives None if this rank is not in the tensor's mesh."""
    mesh, splits = tensor.device_mesh, []
    places = mesh.get_coordinate()
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            raise MismatchError(
                f"a DTensor with the placement {placement!r}, whose ranks hold only addends. "
                "Redistribute it to Shard or Replicate first"
            )
        if type(placement).__name__ not in ("Replicate", "Shard", "_StridedShard"):
            raise MismatchError(f"a DTensor with the unknown placement {placement!r}")
        if places is not None and not placement.is_replicate():
            split = mesh.size(axis), places[axis], int(getattr(placement, "split_factor", 1))
            splits.append((placement.dim % tensor.ndim, split))
    return None if places is None else tuple(splits)
