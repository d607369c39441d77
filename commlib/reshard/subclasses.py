"""Finds the plain tensor inside a wrapper subclass, such as torchao's float8 training weights."""

from __future__ import annotations

import sys
from typing import Any

from commlib.errors import UnsupportedType
from commlib.interrupts import reraise_interrupt


def is_wrapper(value: Any) -> bool:
    """True for a torch tensor whose values are not in its own memory."""
    kind: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    return isinstance(value, kind) and type(value).__torch_dispatch__ is not kind.__torch_dispatch__


def inner_tensor(wrapper: Any) -> Any:
    """Gives the tensor whose values the wrapper shows, or raises UnsupportedType."""
    cause = None
    try:
        names, context = wrapper.__tensor_flatten__()
        inner = {name: getattr(wrapper, name) for name in names}
        facts = wrapper.shape, wrapper.dtype
        alike = [name for name, each in inner.items() if (each.shape, each.dtype) == facts]
        if len(alike) == 1 and _is_transparent(wrapper, inner, alike[0], context):
            return inner[alike[0]]
    except Exception as error:  # the class cannot be taken apart, or not put together in small
        reraise_interrupt(error)
        cause = error
    raise UnsupportedType(
        f"a {type(wrapper).__name__}, whose values are not those of one plain tensor inside it. "
        "Pass the tensors that it is made of, or a plain copy such as its dequantize()"
    ) from cause


def _is_transparent(wrapper: Any, inner: dict[str, Any], name: str, context: Any) -> bool:
    """Wraps a few known values in the same way, and tests whether they come out unchanged."""
    torch, shape = sys.modules["torch"], [min(length, 2) for length in wrapper.shape]
    with torch.no_grad():
        known = torch.empty(shape, dtype=wrapper.dtype, device=wrapper.device)
        known.view(-1).copy_(torch.linspace(1.1, 9.7, known.numel(), device="cpu"))
        parts = inner | {name: known.clone()}
        small = type(wrapper).__tensor_unflatten__(parts, context, known.shape, known.stride())
        shown = torch.zeros_like(known)
        shown.copy_(small)
        return bool(torch.equal(shown, known))
