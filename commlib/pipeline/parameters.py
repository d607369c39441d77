"""Parameters that have copies elsewhere: tied across the ends, or repeated in other replicas."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from commlib import MismatchError, UsageError
from commlib.pipeline.grid import Grid

Pair = tuple[str, str]


def _describe(name: str, parameter: Tensor) -> tuple[str, str]:
    kind = f"{parameter.dtype}{list(parameter.shape)}".removeprefix("torch.")
    return name, kind if parameter.requires_grad else f"frozen {kind}"


def _checked(tied: Iterable[Pair]) -> list[Pair]:
    pairs = list(tied)
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and [type(name) for name in pair] == [str, str]):
            shown = "a tensor" if isinstance(pair, Tensor) else repr(pair)
            raise UsageError(
                "tied lists pairs of parameter names, (on the first stage, on the last), "
                f"not {shown}"
            )
    return [(first, last) for first, last in pairs]


class Parameters:
    def __init__(self, grid: Grid, module: nn.Module, tied: Iterable[Pair]) -> None:
        self._grid, self._module = grid, module
        self._pairs = _checked(tied)
        for side, here in enumerate((grid.stage.is_first, grid.stage.is_last)):
            if here and len(set(self._tied(side))) < len(self._pairs):
                raise UsageError(f"{grid.name}: tied names one parameter twice: {self._pairs}")

    def _tied(self, side: int) -> list[nn.Parameter]:
        """The first stage's (0) or the last stage's (1) tied parameters."""
        known = dict(self._module.named_parameters(remove_duplicate=False))
        for pair in self._pairs:
            if pair[side] not in known:
                raise UsageError(
                    f"{self._grid.name}: tied names {pair[side]!r}, but the module's parameters "
                    f"are {', '.join(known) or 'none'}"
                )
        return [known[pair[side]] for pair in self._pairs]

    def description(self) -> dict[str, Any]:
        """What `check` compares between ranks."""
        stage = self._grid.stage
        ends = [
            [_describe(pair[side], each) for pair, each in zip(self._pairs, self._tied(side))]
            if here
            else None
            for side, here in enumerate((stage.is_first, stage.is_last))
        ]
        own = self._module.named_parameters() if self._grid.replicas else ()
        return {"pairs": self._pairs, "ends": ends, "all": [_describe(*each) for each in own]}

    @staticmethod
    def check(rows: list[list[dict[str, Any]]]) -> None:
        pairs = rows[0][0]["pairs"]
        for replica, row in enumerate(rows):
            if other := [end["pairs"] for end in (row[0], row[-1]) if end["pairs"] != pairs]:
                raise MismatchError(
                    f"the first and last stage must pass the same tied, not {pairs} and {other[0]}"
                )
            for first, last in zip(row[0]["ends"][0], row[-1]["ends"][1]):
                if first[1] != last[1]:
                    raise MismatchError(
                        f"{first[0]} on the first stage is {first[1]} but {last[0]} on the last "
                        f"is {last[1]}, so they cannot be tied"
                    )
            for stage, (model, copy) in enumerate(zip(rows[0], row)):
                for expected, found in zip_longest(
                    model["all"], copy["all"], fillvalue=["nothing"]
                ):
                    if expected != found:
                        raise MismatchError(
                            f"stage {stage} has {' '.join(expected)} in replica 0 but "
                            f"{' '.join(found)} in replica {replica}; replicas need one module"
                        )

    def make_equal(self, tag: int) -> None:
        """Copies that start apart would stay apart, whatever their gradients."""
        grid, stage = self._grid, self._grid.stage
        if grid.replicas:
            own = list(self._module.parameters())
            grid.replicas.broadcast(own if grid.replica == 0 else None, out=own)
        if stage.is_first and stage.is_last:
            for first, last in self._apart():
                last.detach().copy_(first.detach())
        elif self._pairs and stage.is_first:
            grid.stages.send(self._tied(0), grid.stages.world_size - 1, tag=tag)
        elif self._pairs and stage.is_last:
            grid.stages.recv(0, tag=tag, out=self._tied(1))

    def _apart(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """In a pipeline of one stage, the pairs that the module does not tie itself."""
        return [pair for pair in zip(self._tied(0), self._tied(1)) if pair[0] is not pair[1]]

    @contextmanager
    def fresh_gradients(self) -> Iterator[None]:
        """Sets earlier gradients aside, as they have been summed once already.

        They are added back at the end, or put back unchanged after an exception.
        """
        earlier = {parameter: parameter.grad for parameter in self._module.parameters()}
        for parameter in earlier:
            parameter.grad = None
        try:
            yield
            for parameter, grad in earlier.items():
                earlier[parameter] = _added(grad, parameter.grad)
        finally:
            for parameter, grad in earlier.items():
                parameter.grad = grad

    def sum_gradients(self, tag: int) -> None:
        # Ties go second: a + b and b + a have the same bits, so the two copies cannot drift.
        self._sum_replicas()
        grid, stage = self._grid, self._grid.stage
        if stage.is_first and stage.is_last:
            for first, last in self._apart():
                first.grad = _added(first.grad, last.grad)
                last.grad = None if first.grad is None else first.grad.clone()
        elif self._pairs and (stage.is_first or stage.is_last):
            own = self._tied(stage.is_last)
            peer = grid.stages.world_size - 1 - grid.stages.rank
            grads = [None if each.grad is None else each.grad.to_dense() for each in own]
            theirs = grid.stages.sendrecv(grads, peer, peer, tag=tag)
            for each, grad, other in zip(own, grads, theirs):
                each.grad = _added(grad, None if other is None else other.to(each.device))

    def _sum_replicas(self) -> None:
        replicas = self._grid.replicas
        if replicas is None:
            return
        own = list(self._module.parameters())
        # One replica's data may leave a parameter unused. If all do, it keeps its None.
        used = replicas.all_reduce(np.array([each.grad is not None for each in own], bool))
        grads = []
        for each, anywhere in zip(own, used):
            if anywhere:
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
                grads.append(each.grad)
        replicas.all_reduce(grads, out=grads)

    def norm(self) -> Tensor:
        """Over the whole model. Replicas hold equal gradients, so each finds it alone."""
        grid, stage, own = self._grid, self._grid.stage, None
        with grid.guard("grad_norm"):
            counted = set(self._tied(0) if stage.is_first else ())
            repeats = set(self._tied(1) if stage.is_last else ()) - counted
            grads = [each.grad for each in self._module.parameters() if each not in repeats]
            own = _joint_norm([_row_norms(grad) for grad in grads if grad is not None])
        total = _joint_norm(grid.agree("grad_norm", own)[grid.replica])
        return torch.zeros(()) if total is None else total


def _row_norms(grad: Tensor) -> Tensor:
    # On the CPU, one float32 norm over a whole embedding is wrong in the fourth or fifth digit.
    values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
    dtype = torch.promote_types(values.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(
        values, dim=tuple(range(1, values.ndim)) or None, dtype=dtype
    )
    return norms


def _joint_norm(norms: list[Tensor | None]) -> Tensor | None:
    parts = [norm.reshape(-1) for norm in norms if norm is not None]
    if not parts:
        return None
    return torch.cat([part.to(parts[0].device) for part in parts]).square().sum().sqrt()


def _added(grad: Tensor | None, other: Tensor | None) -> Tensor | None:
    """The sum, in `grad`'s memory where it can be."""
    if grad is None or other is None:
        return other if grad is None else grad
    return other + grad if grad.is_sparse else grad.add_(other)
