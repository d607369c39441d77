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
from commlib.pipeline import shards
from commlib.pipeline.grid import Grid

Pair = tuple[str, str]


def _describe(name: str, parameter: Tensor, layout: str = "") -> tuple[str, str]:
    kind = f"{parameter.dtype}{list(parameter.shape)}{layout}".removeprefix("torch.")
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
    def __init__(
        self, grid: Grid, module: nn.Module, tied: Iterable[Pair], torch_ranks: set[int | None]
    ) -> None:
        """`torch_ranks` are the replicas' ranks in torch's own world."""
        self._grid, self._module = grid, module
        shards.reshard(module)
        self._by_fsdp = shards.summed_by_fsdp(module, torch_ranks)
        self._cut_alike: list[bool] = []  # for each pair, whether the local parts correspond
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
        layouts = [
            [shards.layout(each) for each in self._tied(side)] if end is not None else None
            for side, end in enumerate(ends)
        ]
        own = [
            _describe(name, each, " under FSDP" if name in self._by_fsdp else shards.layout(each))
            for name, each in (self._module.named_parameters() if self._grid.replicas else ())
        ]
        fsdp = bool(self._by_fsdp)
        return {"pairs": self._pairs, "ends": ends, "layouts": layouts, "all": own, "fsdp": fsdp}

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

    def make_equal(self, row: list[dict[str, Any]]) -> None:
        """Copies that start apart would stay apart, whatever their gradients."""
        grid, stage, tag = self._grid, self._grid.stage, row[0]["tag"]
        self._cut_alike = [a == b for a, b in zip(row[0]["layouts"][0], row[-1]["layouts"][1])]
        if grid.replicas:
            parts = [shards.local(each) for each in self._repeated()]
            grid.replicas.broadcast(parts if grid.replica == 0 else None, out=parts)
        if not (self._pairs and (stage.is_first or stage.is_last)):
            return
        values = self._offer([each.detach() for each in self._tied(0)]) if stage.is_first else []
        if not stage.is_last:
            grid.stages.send(values, grid.stages.world_size - 1, tag=tag)
            return
        own = self._tied(1)
        for each, value in zip(own, self._take(own, values or grid.stages.recv(0, tag=tag))):
            shards.local(each).detach().copy_(shards.local(value))

    def _repeated(self) -> list[nn.Parameter]:
        """The parameters of which every replica has the same part."""
        return [each for name, each in self._module.named_parameters() if name not in self._by_fsdp]

    def _offer(self, tensors: list[Any]) -> list[Any]:
        """Gives a tensor or None for each tied pair, in the form that the other end needs."""
        return [
            shards.local(each) if alike else shards.whole(each)
            for each, alike in zip(tensors, self._cut_alike)
        ]

    def _take(self, own: list[nn.Parameter], offered: list[Any]) -> list[Any]:
        return [
            None if value is None else shards.like(each, value, alike)
            for each, value, alike in zip(own, offered, self._cut_alike)
        ]

    @contextmanager
    def fresh_gradients(self) -> Iterator[None]:
        """Sets earlier gradients aside, as they have been summed once already.

        They are added back at the end, or put back unchanged after an exception.
        """
        shards.reshard(self._module)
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
        self._settle_gradients()
        self._sum_replicas()
        grid, stage = self._grid, self._grid.stage
        if stage.is_first and stage.is_last:
            first, last = self._tied(0), self._tied(1)
            to_last = self._take(last, self._offer([_dense(each.grad) for each in first]))
            to_first = self._take(first, self._offer([_dense(each.grad) for each in last]))
            for one, other, going, coming in zip(first, last, to_last, to_first):
                if one is not other:  # or the module ties them itself
                    one.grad, other.grad = _sum(one.grad, coming), _sum(other.grad, going)
        elif self._pairs and (stage.is_first or stage.is_last):
            own = self._tied(stage.is_last)
            peer = grid.stages.world_size - 1 - grid.stages.rank
            grads = [_dense(each.grad) for each in own]
            theirs = grid.stages.sendrecv(self._offer(grads), peer, peer, tag=tag)
            for each, grad, other in zip(own, grads, self._take(own, theirs)):
                each.grad = _added(grad, other)

    def _settle_gradients(self) -> None:
        shards.reshard(self._module)
        for each in self._module.parameters():
            each.grad = shards.settled_gradient(each)

    def _sum_replicas(self) -> None:
        replicas = self._grid.replicas
        if replicas is None:
            return
        own = self._repeated()
        # One replica's data may leave a parameter unused. If all do, it keeps its None.
        used = replicas.all_reduce(np.array([each.grad is not None for each in own], bool))
        grads = []
        for each, anywhere in zip(own, used):
            if anywhere:
                each.grad = torch.zeros_like(each) if each.grad is None else _dense(each.grad)
                grads.append(shards.local(each.grad))
        replicas.all_reduce(grads, out=grads)

    def norm(self) -> Tensor:
        """Over the whole model. Replicas hold equal gradients, so each finds it alone."""
        grid, stage, own = self._grid, self._grid.stage, None
        with grid.guard("grad_norm"):
            self._settle_gradients()
            counted = set(self._tied(0) if stage.is_first else ())
            repeats = set(self._tied(1) if stage.is_last else ()) - counted
            grads = [each.grad for each in self._module.parameters() if each not in repeats]
            present = [grad for grad in grads if grad is not None]
            squares = [_sum_of_squares(shards.local(grad)) for grad in present]
            own = shards.sum_over_shards(squares, present)
        parts = [part for parts in grid.agree("grad_norm", own)[grid.replica] for part in parts]
        if not parts:
            return torch.zeros(())
        return torch.stack([part.to(parts[0].device) for part in parts]).sum().sqrt()

    def scale(self, factor: Tensor) -> None:
        for each in self._module.parameters():
            if each.grad is not None:
                shards.local(each.grad).detach().mul_(factor.to(each.grad.device))


def _sum_of_squares(grad: Tensor) -> Tensor:
    # On the CPU, one float32 norm over a whole embedding is wrong in the fourth or fifth digit.
    values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
    dtype = torch.promote_types(values.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(
        values, dim=tuple(range(1, values.ndim)) or None, dtype=dtype
    )
    return norms.square().sum()


def _dense(grad: Tensor | None) -> Tensor | None:
    return grad.to_dense() if grad is not None and grad.is_sparse else grad


def _sum(grad: Tensor | None, other: Tensor | None) -> Tensor | None:
    """The sum, in memory of its own."""
    return _added(None if other is None else other.clone(), grad)


def _added(grad: Tensor | None, other: Tensor | None) -> Tensor | None:
    """The sum, in `grad`'s memory where it can be."""
    if grad is None or other is None:
        return other if grad is None else grad
    return other + grad if grad.is_sparse else grad.add_(other)
