"""Shares the planning among the ranks.

Each path has a *home* rank, which hears every claim on it, checks them and plans it. So no rank
sees all the layouts, and each is told only its own pieces. Tied paths have one home.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from commlib.reshard.claims import BLOCKED, Claim, united
from commlib.reshard.planner import Planner

Sides = tuple[list[Claim], list[Claim]]  # sources, targets


class Findings(msgspec.Struct, array_like=True):
    """What a home tells every rank."""

    missing: list[tuple[str, int]] = []  # a path that cannot be had, and a rank that wants it
    unwanted: list[str] = []
    compares: bool = False
    moves_scalars: bool = False


def missing_in(findings: Iterable[Findings]) -> dict[str, int]:
    """Gives each path that cannot be had, with the lowest rank that is known to want it."""
    return dict(sorted(each for own in findings for each in own.missing)[::-1])


def home_of(name: str, size: int) -> int:
    return zlib.crc32(name.encode()) % size


def ties_in(claims: Iterable[Claim]) -> list[tuple[str, str]]:
    return sorted({(claim.path, claim.tie) for claim in claims if claim.tie is not None})


def by_home(claims: Sides, families: Mapping[str, str], size: int) -> dict[int, Sides]:
    """Sorts a rank's claims by home. `families` has one name for the paths that any rank ties."""
    letters: dict[int, Sides] = defaultdict(lambda: ([], []))
    for side, own in enumerate(claims):
        for claim in own:
            letters[home_of(families.get(claim.path, claim.path), size)][side].append(claim)
    return letters


def plan_paths(
    letters: Mapping[int, Sides], families: Mapping[str, str], planner: Planner
) -> Findings:
    """Plans the paths that fall to this home, from each rank's claims. Raises MismatchError."""
    offered: dict[str, list[Claim]] = defaultdict(list)
    memories: dict[tuple[int, str], list[Claim]] = defaultdict(list)  # by rank and tie
    for rank in sorted(letters):
        sources, targets = letters[rank]
        for claim in sources:
            offered[claim.path].append(claim)
        for claim in targets:
            memories[rank, claim.tie or claim.path].append(claim)
    # By the paths that can fill them:
    wanted: dict[tuple[str, ...], list[Claim]] = defaultdict(list)
    for targets in memories.values():
        wanted[tuple(sorted({claim.path for claim in targets}))] += targets

    origins = united(ties_in(claim for claims in offered.values() for claim in claims))
    supplied = {families[path] for path in offered if path in families}
    findings, used = Findings(), set()
    for paths, targets in wanted.items():
        sources = [claim for path in paths for claim in offered.get(path, ())]
        used |= {origins.get(path, path) for path in paths}
        if blocked := [claim.path for claim in sources if claim.dtype == BLOCKED]:
            findings.missing.append((blocked[0], targets[0].rank))
        elif sources:
            planner.add(sources, targets, origins)
        else:  # an empty shard has no memory by which to tell that it is tied
            is_tied = families.get(paths[0]) in supplied
            lacking = [claim for claim in targets if not (is_tied and claim.is_empty)]
            findings.missing += [(claim.path, claim.rank) for claim in lacking[:1]]
    findings.unwanted = [path for path in offered if origins.get(path, path) not in used]
    findings.compares = bool(planner.comparisons.terms)
    findings.moves_scalars = any(orders.scalars_sent for orders in planner.orders.values())
    for rank, terms in planner.comparisons.terms.items():
        planner.orders[rank].terms = terms
    return findings
