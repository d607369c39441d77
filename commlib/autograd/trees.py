"""Finding the tensors in a message, in an order that is the same before and after it travels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from commlib.trees.walk import leaves, mapped


def tensors_in(obj: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(obj) if isinstance(leaf, Tensor)]


def trainable(obj: Any) -> dict[int, Tensor]:
    """The tensors that need a gradient, by their place among the message's tensors."""
    if not torch.is_grad_enabled():
        return {}
    return {place: tensor for place, tensor in enumerate(tensors_in(obj)) if tensor.requires_grad}


def with_tensors(obj: Any, tensors: Iterator[Tensor]) -> Any:
    """A message that has just arrived, with these in place of its own tensors."""
    return mapped(lambda leaf: next(tensors) if isinstance(leaf, Tensor) else leaf, obj)
