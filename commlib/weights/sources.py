"""Describes a published tree, and compares the parts of it that several ranks have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from commlib.arrays.dtypes import NUMERIC
from commlib.errors import UnsupportedType, UsageError
from commlib.reshard import casts, homes, leaves
from commlib.reshard.claims import BLOCKED, SCALAR, Claim, Piece, united
from commlib.reshard.leaves import Local
from commlib.reshard.planner import Planner
from commlib.reshard.transfer import PIECE_BYTES
from commlib.weights.catalog import Catalog
from commlib.weights.host import host_framework
from commlib.weights.messages import decode, encode
from commlib.weights.walks import Walker


def float_name(dtype: Any) -> str | None:
    """Takes a floating dtype as a name, or as any framework's object."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name not in NUMERIC and not isinstance(dtype, str):
        name = dtype.name if isinstance(dtype, np.dtype) else getattr(dtype, "__name__", name)
    if name not in NUMERIC or not casts.is_float(name):
        raise UsageError(
            f'dtype must be None or a floating dtype such as "bfloat16", not {dtype!r}'
        )
    return name


class Sources:
    """One rank's parts of the tree that was walked last. `claims` describe their host copies."""

    def __init__(self, rank: int, dtype: str | None, limit: int) -> None:
        self._walker, self._dtype = Walker("obj", rank, limit), dtype
        self._digest = b""
        self.claims: list[Claim] = []
        self.described = b""  # the claims, and why the blocked ones are

    def walk(self, obj: Any) -> list[Local]:
        tree, digest = self._walker.walk(obj)
        if digest != self._digest:
            self.claims = list(map(self._of_copy, tree.parts))
            blocked = {p.claim.path: str(p.value) for p in tree.parts if p.claim.dtype == BLOCKED}
            self._digest, self.described = digest, encode((self.claims, blocked))
        return tree.parts

    def _of_copy(self, part: Local) -> Claim:
        claim, dtype = part.claim, part.claim.dtype
        if part.adapter is not None and self._dtype is not None and casts.is_float(dtype):
            dtype = self._dtype
            if (reason := part.adapter.holds(dtype)) is not None:
                raise UnsupportedType(f"obj{claim.path} cannot be cast: {reason}")
        is_kept = host_framework(claim) == claim.framework_name
        framework = claim.framework if is_kept else f"numpy {np.__version__}"
        facts = {"dtype": dtype, "framework": framework, "on_gpu": False, "is_dense": True}
        return msgspec.structs.replace(claim, **facts)


def scalars_in(parts: list[Local]) -> list[tuple[str, bytes]]:
    """Gives each scalar's path and packed value."""
    scalars = [(part.claim.path, part.value) for part in parts if part.claim.dtype == SCALAR]
    return [(path, leaves.packed(value)) for path, value in scalars]


def merged(scalars: Sequence[list[tuple[str, bytes]]]) -> tuple[dict[str, bytes], list[str]]:
    """Gives the lowest rank's value of each scalar, and the paths on which the ranks differ."""
    chosen: dict[str, bytes] = {}
    differing = set()
    for own in scalars:
        for path, data in own:
            if chosen.setdefault(path, data) != data and not _are_equal_sets(chosen[path], data):
                differing.add(path)
    return chosen, sorted(differing)


def _are_equal_sets(one: bytes, other: bytes) -> bool:
    """A set's order differs between processes, and so do its bytes."""
    first, second = leaves.unpacked(one), leaves.unpacked(other)
    return type(first) is type(second) is set and first == second


class Layout:
    """All the ranks' claims, on rank 0. Raises MismatchError if they do not form one tree."""

    def __init__(self, described: Sequence[bytes], check: bool) -> None:
        self.described, self.check = list(described), check
        each = [decode(own, tuple[list[Claim], dict[str, str]]) for own in described]
        blocked = {path: why for _, own in each[::-1] for path, why in own.items()}
        self.catalog = encode(Catalog([claims for claims, _ in each], blocked))
        self.digest = xxhash.xxh3_128_digest(self.catalog)
        by_path = defaultdict(list)
        claims = [claim for own, _ in each for claim in own if claim.path not in blocked]
        for claim in claims:
            by_path[claim.path].append(claim)
        planner, origins = Planner(0, False, check, PIECE_BYTES), united(homes.ties_in(claims))
        for sources in by_path.values():
            planner.add(sources, [_wanting_nothing(sources[0])], origins)
        self.comparisons = planner.comparisons

    def compared(self, rank: int) -> list[Piece]:
        """Lists the pieces whose hashes a rank must report with each version."""
        return [term.piece for term in self.comparisons.terms.get(rank, ())]


def _wanting_nothing(source: Claim) -> Claim:
    """Gives a target that takes no element, for which the planner only compares the sources."""
    empty = tuple([b""] * len(source.shape))
    return Claim(source.path, 0, 0, source.shape, source.dtype, [empty], is_repeat=True)
