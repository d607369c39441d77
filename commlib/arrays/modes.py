"""The settings of torch and JAX that belong to a thread or a scope.

A request may finish on another thread, or in a later scope. It notes them when it starts.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

_T = TypeVar("_T")
Modes = tuple[Any, Any]  # torch's and JAX's, or None for one that has not been imported

_imported: dict[str, Any] = {}


def _module(name: str) -> Any:
    module = sys.modules.get(name)
    if module is None or name in _imported:
        return module
    if getattr(module.__spec__, "_initializing", False):
        return None  # another thread may be in the middle of the import
    return _imported.setdefault(name, module)


def current() -> Modes:
    torch = _imported.get("torch") or _module("torch")
    jax = _module("jax") if "jax" in sys.modules else None
    of_torch = of_jax = None
    if torch is not None:
        # Asking for the default device is slow, and it is set by a mode on this stack.
        device = torch.get_default_device() if torch._C._len_torch_function_stack() else None
        of_torch = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), device
    if jax is not None:
        of_jax = jax.config.jax_enable_x64, jax.config.jax_default_device
    return of_torch, of_jax


def differ(modes: Modes | None) -> bool:
    """True if these are some other place's modes."""
    return modes is not None and modes != current()


def within(modes: Modes | None, function: Callable[..., _T], *arguments: Any) -> _T:
    if modes is None or modes == (now := current()):
        return function(*arguments)
    with ExitStack() as stack:
        for name, wanted, present in zip(("torch", "jax"), modes, now):
            if wanted is not None and wanted != present:
                (_enter_torch if name == "torch" else _enter_jax)(stack, _imported[name], *wanted)
        return function(*arguments)


def _enter_torch(stack: ExitStack, torch: Any, grad: bool, inference: bool, device: Any) -> None:
    stack.enter_context(torch.inference_mode(inference))
    stack.enter_context(torch.set_grad_enabled(grad))
    stack.enter_context(torch.device(device or "cpu"))


def _enter_jax(stack: ExitStack, jax: Any, x64: bool, device: Any) -> None:
    home = jax if hasattr(jax, "enable_x64") else jax.experimental  # before JAX 0.8
    stack.enter_context(home.enable_x64(x64))
    stack.enter_context(jax.default_device(device))
