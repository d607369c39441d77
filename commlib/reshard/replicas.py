"""Compares the copies of an array or a scalar that several sources offer, on every call.

Each copy has a checksum and a random weight, and the weights of one comparison add up to zero. So
all the weighted checksums add up to zero if every comparison holds, and a rank need tell only its
own sum. The checksums themselves travel only to find out what differs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from random import Random
from typing import NamedTuple

import msgspec

from commlib.errors import MismatchError
from commlib.reshard.claims import SCALAR, Claim, Piece

MODULUS = 1 << 64


class Term(msgspec.Struct, array_like=True, gc=False):
    """A piece whose checksum, times `weight`, goes into its rank's sum."""

    piece: Piece
    weight: int


class _Copy(NamedTuple):
    claim: Claim
    origin: str  # the same for paths that are tied at the source
    place: int  # among its rank's terms


class Comparisons:
    """The comparisons that one home has asked for."""

    def __init__(self, home: int) -> None:
        self.terms: dict[int, list[Term]] = defaultdict(list)  # by rank
        self._groups: list[tuple[list[_Copy], int]] = []
        self._random = Random(home)

    def add(self, copies: Sequence[tuple[Claim, str, Piece]], wanted_by: int) -> None:
        """Takes each copy's claim, its origin and the piece to compare."""
        weights = [self._random.getrandbits(64) | 1 for _ in copies[1:]]
        group = []
        for (claim, origin, piece), weight in zip(copies, [*weights, -sum(weights) % MODULUS]):
            group.append(_Copy(claim, origin, len(self.terms[claim.rank])))
            self.terms[claim.rank].append(Term(piece, weight))
        self._groups.append((sorted(group, key=lambda c: (c.origin, c.claim.rank)), wanted_by))

    def judge(self, checksums: dict[int, list[int]]) -> list[str]:
        """Gives the paths of the scalars that differ. Raises MismatchError if arrays do."""
        scalars = []
        for group, wanted_by in self._groups:
            for one, other in pairwise(group):
                a, b = one.claim, other.claim
                if checksums[a.rank][one.place] == checksums[b.rank][other.place]:
                    continue
                if a.dtype == SCALAR:
                    scalars.append(a.path)
                    break
                if one.origin != other.origin:
                    raise MismatchError(
                        f"rank {wanted_by} wants {a.name} and {b.name} in one memory, but they do "
                        "not share memory at the source, and their values differ. Untie them, or "
                        "leave one of them out of `out`"
                    )
                holders = f"ranks {a.rank} and {b.rank} both have"
                if a.rank == b.rank:
                    what = "an index twice in one part" if a is b else "overlapping parts"
                    holders = f"rank {a.rank} has {what} of"
                raise MismatchError(
                    f"{holders} {a.name}, with different values. If they are stages, give their "
                    "layers distinct names; if a mix of both will do, pass check=False"
                )
        return scalars
