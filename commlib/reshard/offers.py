"""Brings each optimizer in `out` the offers for its parameters, by way of a home for each name."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from commlib.reshard import optimizers
from commlib.reshard.claims import Claim
from commlib.reshard.homes import home_of
from commlib.reshard.leaves import Result, Tree, path_of
from commlib.reshard.optimizers import Offer

_Name = tuple[str, str]  # an optimizer's path, and a parameter's name
Answer = list[tuple[_Name, Offer]]
Letter = tuple[Answer, list[_Name]]  # what a rank offers, and what it asks for


def by_home(obj: Tree, out: Tree, roots: Iterable[str], size: int) -> dict[int, Letter]:
    """`roots` has the paths at which some rank's `out` has an optimizer."""
    letters: dict[int, Letter] = defaultdict(lambda: ([], []))
    claims = {part.claim.path: part.claim for part in obj.parts}

    def at(root: str, keys: Sequence[Any]) -> Claim | None:
        return claims.get(root + path_of(keys))

    for root in obj.optimizer_states.keys() & roots:
        for name, offer in optimizers.offers_in(obj.optimizer_states[root], partial(at, root)):
            letters[home_of(name, size)][0].append(((root, name), offer))
    for root, target in out.optimizers.items():
        for name in target.names():
            letters[home_of(name, size)][1].append((root, name))
    return letters


def answers(letters: Mapping[int, Letter]) -> tuple[list[str], dict[int, Answer]]:
    """Gives the paths of the settings on which sources differ, and the answer to each rank."""
    offered: dict[_Name, list[Offer]] = defaultdict(list)
    for offers, _ in letters.values():
        for name, offer in offers:
            offered[name].append(offer)
    chosen, differing = {}, []
    for name in {name for _, asked in letters.values() for name in asked if name in offered}:
        chosen[name], keys = optimizers.merged(offered[name])
        differing += [name[0] + path_of(["param_groups", name[1], key]) for key in keys]
    return differing, {
        rank: [(name, chosen[name]) for name in asked if name in chosen]
        for rank, (_, asked) in letters.items()
        if asked
    }


def adopt(out: Tree, heard: Iterable[Answer]) -> None:
    """Adds the claims of `out`'s optimizers. Raises MismatchError if one cannot take its offers."""
    offers: dict[str, dict[str, Offer]] = defaultdict(dict)
    for answer in heard:
        for (root, name), offer in answer:
            offers[root][name] = offer

    def want(root: str, name: str, state: Any) -> Result:
        return out.add(state, root + path_of(["state", name]))

    for root, target in out.optimizers.items():
        with sys.modules["torch"].inference_mode(False):  # or no step could update the new state
            target.adopt(offers[root], partial(want, root))
