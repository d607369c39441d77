"""Cutting the autograd graph between two stages.

The sender numbers the tensors that want a gradient. The numbers travel beside the message, one for
each tensor in tree order, and the gradients come back as a list, with None where none flowed.

Whatever leaves is a copy. It is sent while the stage goes on, and the stage may write to the
original: a buffer that it reuses, or a `.grad` that is a view of its input's gradient.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from commlib.arrays import adapter_for
from commlib.trees.walk import leaves, mapped

Slots = list[int | None]
Gradients = list[Tensor | None]


class Root(NamedTuple):
    """Where a backward pass starts. Unlike a tensor, it stays put if the stage reuses that."""

    edge: GradientEdge
    device: torch.device


def root_of(tensor: Tensor) -> Root:
    return Root(get_gradient_edge(tensor), tensor.device)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone(memory_format=torch.contiguous_format)
    adapter = adapter_for(leaf)
    return leaf if adapter is None or adapter.immutable else leaf.copy()


def leave(output: Any) -> tuple[Any, Slots, list[Root]]:
    """The message to send, its tensors' slots, and the root that owns each slot."""
    slots: Slots = []
    roots: list[Root] = []
    seen: dict[int, tuple[Any, Any, int | None]] = {}  # a leaf, kept alive; its copy; its slot

    def number(leaf: Any) -> Any:
        if id(leaf) not in seen:
            wants = isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled()
            seen[id(leaf)] = leaf, _copy(leaf), len(roots) if wants else None
            if wants:
                roots.append(root_of(leaf))
        _, copy, slot = seen[id(leaf)]
        if isinstance(leaf, Tensor):
            slots.append(slot)
        return copy

    return mapped(number, output), slots, roots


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
            ctx.into[ctx.slot] = _copy(grad) if earlier is None else earlier + grad
        return None, None, None, None


def enter(message: Any, slots: Slots) -> tuple[Any, Gradients]:
    """The stage's input, and the list that its backward pass will fill."""
    gradients: Gradients = []
    entered: list[Tensor] = []
    remaining = iter(slots)

    def attach(leaf: Any) -> Any:
        slot = next(remaining) if isinstance(leaf, Tensor) else None
        if slot is None:
            return leaf
        if slot == len(entered):
            anchor = torch.empty(0, device=leaf.device, requires_grad=True)
            gradients.append(None)
            entered.append(_Entry.apply(anchor, [leaf], gradients, slot))  # type: ignore[no-untyped-call]
        return entered[slot]

    return mapped(attach, message), gradients


def zero_seeds(output: Any) -> tuple[list[Root], Gradients]:
    """Starts a backward pass that goes everywhere and adds nothing."""
    tensors = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    return [root_of(each) for each in tensors], [torch.zeros_like(each) for each in tensors]


def resume(roots: list[Root], gradients: Gradients, counts: bool) -> None:
    """Goes on with the backward pass, of a micro-batch that `counts` or that has the weight 0."""
    flowed = [(root, grad) for root, grad in zip(roots, gradients) if grad is not None]
    if flowed:
        edges = [root.edge for root, _ in flowed]
        with nullcontext() if counts else _kept_finite(edges):
            torch.autograd.backward(edges, [grad.to(root.device) for root, grad in flowed])


@contextmanager
def _kept_finite(edges: list[GradientEdge]) -> Iterator[None]:
    """A mean over no tokens is NaN, and 0 times NaN is too. This makes each such product 0."""
    nodes: set[Node] = set()
    unvisited: list[Node | None] = [edge.node for edge in edges]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            unvisited += [earlier for earlier, _ in node.next_functions]
    hooks = [node.register_hook(_finite) for node in nodes if node.next_functions]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _finite(results: Gradients, _: Gradients) -> tuple[Tensor | None, ...]:
    return tuple(
        grad if grad is None else (grad.coalesce() if grad.is_sparse else grad).nan_to_num(0, 0, 0)
        for grad in results
    )
