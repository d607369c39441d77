"""Compares the copies of an array or a scalar that several sources offer, on every call.

Each copy has a checksum and a random weight, and the weights of one comparison add up to zero. So
all the weighted checksums add up to zero if every comparison holds, and a rank need tell only its
own sum. The checksums themselves travel only to find out what differs.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from random import Random
from typing import NamedTuple

import msgspec

from commlib.arrays.dtypes import Array, as_bytes
from commlib.errors import MismatchError
from commlib.reshard.claims import SCALAR, Claim, Piece

MODULUS = 1 << 64
_WHOLE = 16384  # elements; an array of up to so many is compared whole
_THINNING = 1021  # a prime, so that a sample does not keep step with a pattern in the array


class Sample(msgspec.Struct, array_like=True, gc=False):
    piece: Piece
    weight: int


class _Copy(NamedTuple):
    claim: Claim
    origin: str  # the same for paths that are tied at the source
    place: int  # among its rank's samples


def checksum(sample: bytes | Array, start: int = 0) -> int:
    if isinstance(sample, bytes):
        return zlib.crc32(sample, start)
    if sample.dtype.names is None:
        return zlib.crc32(as_bytes(sample).data, start)
    for field in sample.dtype.names:  # as the bytes between fields mean nothing
        start = checksum(sample[field], start)
    return start


def thinnings(lengths: Sequence[int], most: int) -> Iterator[list[int]]:
    """Gives the step along each dimension, for each sample of about `most` elements at most.

    A large matrix has two samples: one meets each of its rows, and the other each of its columns.
    """
    size, dims = prod(lengths), range(len(lengths))
    if size <= min(_WHOLE, most):
        yield [1] * len(lengths)
        return
    for order in [dims[::-1], dims][: len(lengths)]:
        steps, left = [1] * len(lengths), size
        for dim in order:
            is_last = dim == order[-1] and len(lengths) > 1
            wanted = 1 if is_last else _THINNING * left // size
            steps[dim] = min(max(wanted, -(-left // most), 1), lengths[dim])
            left = left // lengths[dim] * -(-lengths[dim] // steps[dim])
        yield steps


class Comparisons:
    """The comparisons that one home has asked for."""

    def __init__(self, home: int) -> None:
        self.samples: dict[int, list[Sample]] = defaultdict(list)  # by rank
        self._groups: list[tuple[list[_Copy], int]] = []
        self._random = Random(home)

    def add(self, copies: Sequence[tuple[Claim, str, Piece]], wanted_by: int) -> None:
        """Takes each copy's claim, its origin and its sample."""
        weights = [self._random.getrandbits(64) | 1 for _ in copies[1:]]
        group = []
        for (claim, origin, piece), weight in zip(copies, [*weights, -sum(weights) % MODULUS]):
            group.append(_Copy(claim, origin, len(self.samples[claim.rank])))
            self.samples[claim.rank].append(Sample(piece, weight))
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
                    holders = f"rank {a.rank} has overlapping parts of"
                raise MismatchError(
                    f"{holders} {a.name}, with different values. If they are stages, give their "
                    "layers distinct names; if either will do, pass check=False"
                )
        return scalars
