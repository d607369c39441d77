"""The layout of a published tree: what each of the publisher's ranks has of it."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from commlib.arrays.adapter import ArraySpec
from commlib.reshard import leaves
from commlib.reshard.claims import BLOCKED, SCALAR, Claim

_STEP = re.compile(r'\[("(?:[^"\\]|\\.)*"|.*?)\](?=\[|$)', re.DOTALL)


class Catalog(msgspec.Struct, array_like=True):
    claims: list[list[Claim]]  # by rank
    blocked: dict[str, str]  # by path, why a leaf cannot travel

    def by_path(self) -> dict[str, Claim]:
        """Gives the first claim on each path that can travel, in the tree's order."""
        found: dict[str, Claim] = {}
        for claims in self.claims:
            for claim in claims:
                if claim.dtype != BLOCKED:
                    found.setdefault(claim.path, claim)
        return found

    def outline(self) -> bytes:
        """Gives a digest of the paths, shapes and dtypes, which the sharding does not change."""
        facts = [(path, claim.shape, claim.dtype) for path, claim in self.by_path().items()]
        return xxhash.xxh3_128_digest(msgspec.msgpack.encode(sorted(facts)))

    def specs(self, scalars: Mapping[str, bytes]) -> Any:
        """Gives the tree as dicts and lists, with an `ArraySpec` for each whole array."""
        top = _Branch()
        for path, claim in self.by_path().items():
            branch, keys = top, [None, *keys_of(path)]
            for key in keys[:-1]:
                branch = branch.setdefault(key, _Branch())
            if claim.dtype == SCALAR:
                branch[keys[-1]] = leaves.unpacked(scalars[path])
            else:
                branch[keys[-1]] = ArraySpec(claim.shape, claim.dtype, claim.framework_name, "cpu")
        return _plain(top.get(None, _Branch()))


class _Branch(dict[Any, Any]):
    """A container in a tree that is being built from paths."""


def _plain(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if node and all(type(key) is int for key in node) and node.keys() == set(range(len(node))):
        return [_plain(node[index]) for index in range(len(node))]
    return {key: _plain(item) for key, item in node.items()}


@dataclass(frozen=True, repr=False)
class _Key:
    """Stands for a dict's key that is no literal, such as an enum's member, and gives its path."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _key(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return json.loads(text) if text.startswith('"') else ast.literal_eval(text)
    return _Key(text)


def keys_of(path: str) -> list[Any]:
    return [_key(text) for text in _STEP.findall(path)]


def dotted(path: str) -> str:
    return ".".join(map(str, keys_of(path)))
