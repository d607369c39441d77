"""Walks the caller's tree once for each version, and looks for ties only when it has changed."""

from __future__ import annotations

from typing import Any

import xxhash

from commlib.reshard import leaves
from commlib.reshard.leaves import Local
from commlib.reshard.sharing import find_ties
from commlib.weights.messages import encode


def _identity(part: Local) -> object:
    return part.adapter and part.adapter.identity(part.value)


class Walker:
    """`root` is "obj" or "out". A scalar of more than `limit` bytes cannot travel."""

    def __init__(self, root: str, rank: int, limit: int) -> None:
        self._root, self._rank, self._limit = root, rank, limit
        self._seen: object = None
        self._claims: list[Any] = []
        self._digest = b""

    def walk(self, value: Any) -> tuple[leaves.Tree, bytes]:
        """Also gives a digest of the claims, which stays the same while the layout does."""
        tree = leaves.Tree(value, self._root, self._rank, self._limit)
        parts, claims = tree.parts, [part.claim for part in tree.parts]
        # A JAX array's `id` may be that of an older one, so it says nothing about its ties.
        is_known = not any(part.adapter and part.adapter.immutable for part in parts)
        seen = is_known and (encode(claims), list(map(_identity, parts)))
        if seen and seen == self._seen:
            for part, claim in zip(parts, self._claims):
                part.claim = claim
        else:
            find_ties(*(([], parts) if self._root == "out" else (parts, [])))
            digest = xxhash.xxh3_128_digest(encode((claims, [part.dropped for part in parts])))
            self._seen, self._claims, self._digest = seen, claims, digest
        return tree, self._digest
