"""The settings of torch and JAX that belong to a thread or a scope.

A request may finish on another thread, or in a later scope. It notes them when it starts.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from commlib._kernel import current_modes as current

__all__ = ["current", "within"]
_T = TypeVar("_T")
Modes = tuple[Any, Any]  # torch's and JAX's, or None for one that has not been imported


def within(modes: Modes | None, function: Callable[..., _T], *arguments: Any) -> _T:
    if modes is None or modes == (now := current()):
        return function(*arguments)
    with ExitStack() as stack:
        for name, wanted, present in zip(("torch", "jax"), modes, now):
            if wanted is not None and wanted != present:
                enter = _enter_torch if name == "torch" else _enter_jax
                enter(stack, sys.modules[name], *wanted)
        return function(*arguments)


def _enter_torch(stack: ExitStack, torch: Any, grad: bool, inference: bool, device: Any) -> None:
    stack.enter_context(torch.inference_mode(inference))
    stack.enter_context(torch.set_grad_enabled(grad))
    stack.enter_context(torch.device(device or "cpu"))


def _enter_jax(stack: ExitStack, jax: Any, x64: bool, device: Any) -> None:
    home = jax if hasattr(jax, "enable_x64") else jax.experimental  # before JAX 0.8
    stack.enter_context(home.enable_x64(x64))
    stack.enter_context(jax.default_device(device))
