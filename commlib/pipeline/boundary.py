"""Cutting the autograd graph between two stages.

The sender numbers the tensors that want a gradient. The numbers travel beside the message, one for
each tensor in tree order, and the gradients come back as a list, with None where none flowed.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Slots = list[int | None]
Gradients = list[Tensor | None]


def _map(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Covers the containers that commlib carries, in the order that it keeps."""
    if isinstance(tree, Tensor):
        return function(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | Mapping):
        made = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(made, field.name, _map(function, getattr(tree, field.name)))
        return made
    if isinstance(tree, Mapping):
        return {key: _map(function, value) for key, value in tree.items()}
    if type(tree) is list:
        return [_map(function, item) for item in tree]
    if type(tree) is tuple or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return tuple.__new__(type(tree), [_map(function, item) for item in tree])
    return tree


def leave(output: Any) -> tuple[Any, Slots, list[Tensor]]:
    """The message to send, its tensors' slots, and the tensor that owns each slot."""
    slots: Slots = []
    roots: list[Tensor] = []
    by_identity: dict[int, int] = {}

    def number(tensor: Tensor) -> Tensor:
        slot = by_identity.setdefault(id(tensor), len(roots)) if tensor.requires_grad else None
        if slot == len(roots):
            roots.append(tensor)
        slots.append(slot)
        return tensor

    return _map(number, output), slots, roots


class _Entry(torch.autograd.Function):
    """Catches a received tensor's gradient. Unlike a leaf, its result may be changed in place."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, boxed: list[Tensor], into: Gradients, slot: int
    ) -> Tensor:
        ctx.into, ctx.slot = into, slot
        ctx.set_materialize_grads(False)
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        if grads[0] is not None:
            # Reentrant checkpoints can come here more than once.
            grad, earlier = grads[0].to_dense(), ctx.into[ctx.slot]
            ctx.into[ctx.slot] = grad if earlier is None else earlier + grad
        return None, None, None, None


def enter(message: Any, slots: Slots) -> tuple[Any, Gradients]:
    """The stage's input, and the list that its backward pass will fill."""
    gradients: Gradients = []
    entered: list[Tensor] = []
    remaining = iter(slots)

    def attach(tensor: Tensor) -> Tensor:
        slot = next(remaining)
        if slot is None:
            return tensor
        if slot == len(entered):
            anchor = torch.empty(0, device=tensor.device, requires_grad=True)
            gradients.append(None)
            entered.append(_Entry.apply(anchor, [tensor], gradients, slot))  # type: ignore[no-untyped-call]
        return entered[slot]

    return _map(attach, message), gradients


def resume(roots: list[Tensor], gradients: Gradients) -> None:
    """Goes on with the backward pass from the gradients that the next stage sent."""
    flowed = [(root, grad) for root, grad in zip(roots, gradients) if grad is not None]
    if flowed:
        torch.autograd.backward(
            [root for root, _ in flowed], [grad.to(root.device) for root, grad in flowed]
        )
