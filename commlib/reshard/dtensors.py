"""Which indices a DTensor's rank holds. torch's own helpers are wrong for some uneven shards.

There are two rules, which differ only for uneven strided shards: DTensor's own, and FSDP2's.
Nothing says which one made a tensor, so the planner takes the rule that fits every rank's shape.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from commlib.arrays.dtypes import Array
from commlib.errors import MismatchError
from commlib.reshard import runs
from commlib.reshard.runs import Cut, Runs

Split = tuple[int, int, int]  # into how many, this rank's place among those, the split factor
Splits = tuple[tuple[int, Split], ...]  # each with its dimension, in the order in which they cut

_RANKS: WeakKeyDictionary[Any, Array] = WeakKeyDictionary()  # by mesh, as torch is slow to tell


def _chunk(indices: Runs, parts: int, place: int) -> Runs:
    """Follows `torch.chunk`, which cuts 7 into 3, 3 and 1."""
    length = -(-runs.count(indices) // parts)
    return runs.window(indices, place * length, (place + 1) * length)


def _left_to_right(indices: Runs, splits: list[Split]) -> Runs:
    for parts, place, factor in splits:
        pieces = [_chunk(_chunk(indices, factor, piece), parts, place) for piece in range(factor)]
        indices = runs.concatenated(pieces)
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
def cuts(shape: tuple[int, ...], splits: Splits, local: tuple[int, ...]) -> tuple[Cut | None, ...]:
    """Gives this rank's cut by each rule, or None where that misfits the shape of its shard."""
    along = [[split for at, split in splits if at == dim] for dim in range(len(shape))]
    both = [tuple(map(rule, runs.whole(shape), along)) for rule in (_left_to_right, _as_fsdp)]
    return tuple(
        cut if runs.shape_of(cut) == local or not (all(cut) or all(local)) else None for cut in both
    )


def splits_of(tensor: Any) -> Splits | None:
    """Gives how a DTensor is cut, or None if this rank is not in its mesh."""
    mesh, sharding = tensor.device_mesh, {}
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            raise MismatchError(
                f"a DTensor with the placement {placement!r}, whose ranks hold only addends. "
                "Redistribute it to Shard or Replicate first"
            )
        if type(placement).__name__ not in ("Replicate", "Shard", "_StridedShard"):
            raise MismatchError(f"a DTensor with the unknown placement {placement!r}")
        if not placement.is_replicate():
            sharding[axis] = placement.dim % tensor.ndim, int(getattr(placement, "split_factor", 1))
    if mesh.get_coordinate() is None:
        return None
    places = _places(mesh, list(sharding), any(factor > 1 for _, factor in sharding.values()))
    order = [axis for entry in tensor._spec.shard_order or () for axis in entry.mesh_dims]
    return tuple(
        (sharding[axis][0], (mesh.size(axis), places[axis], sharding[axis][1]))
        for axis in (order if sorted(order) == list(sharding) else sharding)
    )


def _places(mesh: Any, axes: list[int], is_strided: bool) -> list[int]:
    """Gives which shard this rank holds along each of these axes of a mesh.

    That is its rank in the axis's process group, by which torch gathers. A group sorts its ranks,
    so this is the rank's coordinate only where the mesh's ranks rise.
    """
    if (ranks := _RANKS.get(mesh)) is None:
        ranks = _RANKS[mesh] = np.array(mesh.mesh.tolist())
    places = list(mesh.get_coordinate())
    for axis in axes:
        if (np.diff(ranks, axis=axis) > 0).all():
            continue
        places[axis], order = mesh.get_local_rank(axis), np.argsort(ranks, axis)
        # torch gathers the last axis first, and each group must then hold shards of one place.
        earlier = [other for other in axes if other > axis or (is_strided and other != axis)]
        if any(np.diff(order, axis=other).any() for other in earlier):
            raise MismatchError(
                f"a DTensor on the mesh {ranks.tolist()}, whose lines order their ranks in "
                "different ways, so that its ranks disagree on the whole. Use a mesh whose ranks "
                "rise, or pass a commlib.Part of its to_local()"
            )
    return places
