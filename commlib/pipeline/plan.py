"""What every rank learns before a run: how many micro-batches come, and how much each counts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from commlib import MismatchError, UsageError
from commlib.pipeline import tags
from commlib.pipeline.grid import Grid


@dataclass(frozen=True)
class Plan:
    count: int
    counts: list[int]  # each replica's
    shares: list[float]  # each micro-batch's part of the loss; over all replicas they sum to 1
    tags: list[int]
    inputs: list[Any]  # on the first stage
    targets: list[Any] | None  # on the end that gave them
    targets_travel: bool


def _listed(values: Any, name: str, grid: Grid) -> list[Any]:
    if isinstance(values, Tensor | Mapping | str | bytes) or not isinstance(values, Iterable):
        came = "None" if values is None else f"a {type(values).__name__}"
        raise UsageError(
            f"{grid.name}: {name} must be a list with an entry for each micro-batch, not {came}. "
            "To cut a tensor into micro-batches, pass tensor.split(size)."
        )
    return list(values)


def _numbers(weights: Any, grid: Grid) -> list[float]:
    listed = _listed(weights.tolist() if isinstance(weights, Tensor) else weights, "weights", grid)
    for index, weight in enumerate(listed):
        try:
            listed[index] = math.nan if isinstance(weight, str | bytes) else float(weight)
        except (TypeError, ValueError, RuntimeError):
            listed[index] = math.nan
        if not 0 <= listed[index] < math.inf:
            raise UsageError(
                f"{grid.name}: weights[{index}] must be one finite number of at least 0, such as "
                f"a count of tokens, not {weight!r}"
            )
    return listed


def _weights_of(row: list[dict[str, Any]], where: str) -> list[float]:
    first, last = row[0], row[-1]
    # The first stage's lists win, as they are the ones that belong to its inputs.
    targets, weights = (last[k] if first[k] is None else first[k] for k in ("targets", "weights"))
    count = first["count"]
    weights = [1.0] * count if weights is None else weights
    for name, length in (
        ("targets", count if targets is None else targets),
        ("weights", len(weights)),
    ):
        if length != count:
            raise UsageError(
                f"the pipeline{where} has {count} micro-batches but {length} {name}; "
                "give one for each"
            )
    return list(weights)


def settle(grid: Grid, call: str, micro_batches: Any, targets: Any, weights: Any) -> Plan:
    """Every rank calls it, and all raise if any was given bad arguments."""
    stage = grid.stage
    inputs: list[Any] = []
    offer: dict[str, Any] = {"targets": None, "weights": None}
    grid.forget()
    with grid.guard(f"the arguments of {call}"):
        if stage.is_first:
            inputs = _listed(micro_batches, "micro_batches", grid)
            offer |= {"count": len(inputs), "tags": tags.for_new_run()}
        if targets is not None and (stage.is_first or stage.is_last):
            targets = _listed(targets, "targets", grid)
            offer["targets"] = len(targets)
        if weights is not None and (stage.is_first or stage.is_last):
            offer["weights"] = _numbers(weights, grid)
    rows = grid.agree(call, offer)

    everyone = [
        _weights_of(row, f" of replica {replica}" if grid.replicas else "")
        for replica, row in enumerate(rows)
    ]
    weighted = {
        (row[0]["weights"], row[-1]["weights"]) != (None, None) for row in rows if row[0]["count"]
    }
    if len(weighted) > 1:
        raise MismatchError("some replicas gave weights and others none; give them in all")
    total = math.fsum(weight for weights in everyone for weight in weights)
    if not total and call != "forward":
        cause = "every weight is 0" if any(everyone) else "there are no micro-batches"
        raise UsageError(f"{call} has no loss to find, as {cause}")
    first = rows[grid.replica][0]
    return Plan(
        count=first["count"],
        counts=[row[0]["count"] for row in rows],
        shares=[weight / total for weight in everyone[grid.replica]],
        tags=first["tags"],
        inputs=inputs,
        targets=None if offer["targets"] is None else targets,
        targets_travel=first["targets"] is not None and grid.stages.world_size > 1,
    )
