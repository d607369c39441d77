"""Finding the tensors in a message, in an order that is the same before and after it travels."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(obj: Any) -> list[Tensor]:
    if isinstance(obj, Tensor):
        return [obj]
    if isinstance(
        obj, Mapping
    ):  # first: a model's output is a dataclass too, but travels as a dict
        obj = list(obj.values())
    elif dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        obj = [getattr(obj, field.name) for field in dataclasses.fields(obj)]
    if not isinstance(obj, list | tuple):
        return []
    return [tensor for item in obj for tensor in tensors_in(item)]


def trainable(obj: Any) -> dict[int, Tensor]:
    """The tensors that need a gradient, by their place among the message's tensors."""
    if not torch.is_grad_enabled():
        return {}
    return {place: tensor for place, tensor in enumerate(tensors_in(obj)) if tensor.requires_grad}


def with_tensors(obj: Any, tensors: Iterator[Tensor]) -> Any:
    """A message that has just arrived, with these in place of its own tensors."""
    if isinstance(obj, Tensor):
        return next(tensors)
    if dataclasses.is_dataclass(obj):
        for field in dataclasses.fields(obj):
            object.__setattr__(obj, field.name, with_tensors(getattr(obj, field.name), tensors))
    elif isinstance(obj, dict):
        return {key: with_tensors(value, tensors) for key, value in obj.items()}
    elif isinstance(obj, list | tuple):
        items = [with_tensors(item, tensors) for item in obj]
        return items if isinstance(obj, list) else tuple.__new__(type(obj), items)
    return obj
