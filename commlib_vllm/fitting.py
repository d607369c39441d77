"""Decides whether a published tree fits the server's model, and what each worker stages of it.

A worker stages the boxes that vLLM's plan gives it. An array that some worker needs whole is
staged by one worker, its *owner*, which hands it to the others during the update.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from commlib.errors import MismatchError
from commlib.reshard import runs
from commlib.reshard.claims import SCALAR, Claim
from commlib.weights.catalog import Catalog, dotted
from commlib.weights.plans import whole_bytes
from commlib_vllm.reloading import Arrays, Box, Trace

# What torch.compile and activation checkpointing put into a name, and DDP before it.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|\b(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass
class Fit:
    """One worker's share of a tree. `numbers` says which of its claims belong to each array."""

    arrays: Arrays
    boxes: dict[str, list[Box]] = field(default_factory=dict)  # of the arrays that go by the plan
    owners: dict[str, int] = field(default_factory=dict)  # of the arrays that go whole, in order
    claims: list[Claim] = field(default_factory=list)
    numbers: dict[str, range] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # the arrays that no worker loads

    def claim(self, name: str, boxes: list[Box], aliases: Sequence[str]) -> None:
        """Claims the aliases for the same memory, which has the feed check that they are equal."""
        self.numbers[name] = range(len(self.claims), len(self.claims) + len(boxes))
        source = self.arrays[name]
        for each in [name, *aliases]:
            for box in boxes:
                cut = tuple([runs.span(*ends) for ends in box])
                path, number = self.arrays[each].path, len(self.claims)
                claim = Claim(path, 0, number, source.shape, source.dtype, [cut], is_dense=True)
                claim.tie, claim.is_repeat = source.path if aliases else None, each != name
                self.claims.append(claim)


def arrays_in(catalog: Catalog) -> Arrays:
    """Names the arrays as a checkpoint does. Scalars, such as a step's number, are left out."""
    arrays: dict[str, Claim] = {}
    for path, claim in catalog.by_path().items():
        name = _WRAPPERS.sub("", dotted(path))
        if claim.dtype != SCALAR and arrays.setdefault(name, claim) is not claim:
            raise MismatchError(f"two published arrays have the name {name}")
    if not arrays:
        raise MismatchError("the published tree has no arrays")
    return arrays


def fit(arrays: Arrays, traces: Sequence[Trace], rank: int, is_planned: bool) -> Fit:
    """Takes every worker's trace. Raises MismatchError, alike on all workers."""
    for trace in traces:
        if trace.unfilled:
            more = f", and {len(trace.unfilled) - 1} more fall short" * (len(trace.unfilled) > 1)
            raise MismatchError(trace.unfilled[0] + more)
    taken = {name: _taken(name, claim, traces) for name, claim in arrays.items()}
    aliases: dict[str, list[str]] = {}
    for family in [family for trace in traces for family in trace.ties]:
        if loaded := [name for name in family if taken.get(name, 0) != 0]:
            aliases[loaded[0]] = [name for name in family if taken.get(name) == 0]
    tied = {name for names in aliases.values() for name in names}
    result, loads = Fit(arrays), [0] * len(traces)
    for name, claim in arrays.items():
        if taken[name] == 0:
            result.unused += [name] * (name not in tied)
        elif is_planned and taken[name] is not None:
            result.boxes[name] = boxes = traces[rank].boxes[name] or []
            result.claim(name, boxes, aliases.get(name, ()))
        else:
            owner = result.owners[name] = loads.index(min(loads))
            loads[owner] += whole_bytes(claim)
            if owner == rank:
                result.claim(name, [tuple([(0, n) for n in claim.shape])], aliases.get(name, ()))
    return result


def _taken(name: str, claim: Claim, traces: Sequence[Trace]) -> int | None:
    """Counts the elements that the workers load, or gives None if one needs the whole array.

    vLLM's loaders would take the first rows of an array that is too large, and say nothing.
    """
    boxes: set[Box] = set()
    for trace in traces:
        if (own := trace.boxes.get(name)) is None:
            return None
        boxes.update(own)
    count = sum(prod(stop - start for start, stop in box) for box in boxes)
    if 0 < count < prod(claim.shape):
        raise MismatchError(
            f"{name} is {claim.kind}, but the server's model has room for only {count:,} of those "
            f"{prod(claim.shape):,} elements"
        )
    return count
