"""The few array operations that differ between frameworks. None is imported here."""

from __future__ import annotations

import operator
import sys
from typing import Any

import numpy as np

from commlib import UnsupportedType, UsageError

_ARRAY_TYPES = {"numpy": "ndarray", "torch": "Tensor", "jax": "Array", "cupy": "ndarray"}


def framework_of(x: Any, name: str = "x") -> str:
    for framework, kind in _ARRAY_TYPES.items():
        if isinstance(x, getattr(sys.modules.get(framework), kind, ())):
            return framework
    raise UnsupportedType(
        f"{name} must be a NumPy, torch, JAX or CuPy array, not a {type(x).__name__}"
    )


def require_torch(x: Any, name: str) -> None:
    if not isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        raise UnsupportedType(f"{name} must be a torch tensor, not a {type(x).__name__}")


def whole_number(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)


def checked_dim(x: Any, dim: Any, name: str = "x") -> int:
    framework_of(x, name)
    if not isinstance(dim, int | np.integer) or not -x.ndim <= dim < x.ndim:
        raise UsageError(f"{name} has the shape {list(x.shape)}, so it has no dim {dim!r}")
    return int(dim % x.ndim)


def cut(x: Any, dim: int, start: int, stop: int) -> Any:
    return x[(slice(None),) * dim + (slice(start, stop),)]


def extended(x: Any, dim: int, length: int, value: Any) -> Any:
    """`x`, filled up to `length` along `dim`."""
    # Checked even if nothing is missing, so that the ranks with full shards raise too.
    _check_fits(value, str(x.dtype).removeprefix("torch."))
    if x.shape[dim] == length:
        return x
    shape = (*x.shape[:dim], length - x.shape[dim], *x.shape[dim + 1 :])
    framework = framework_of(x)
    if framework == "torch":
        return sys.modules["torch"].cat([x, x.new_full(shape, value)], dim)
    if framework == "cupy":
        with x.device:
            cupy = sys.modules["cupy"]
            return cupy.concatenate([x, cupy.full(shape, value, x.dtype)], dim)
    xp = sys.modules["jax.numpy" if framework == "jax" else "numpy"]
    return xp.concatenate([x, xp.full(shape, value, x.dtype)], dim)


def _check_fits(value: Any, dtype: str) -> None:
    if not isinstance(value, int | float | complex | np.number | np.bool_):
        raise UsageError(f"the padding value must be a number, not a {type(value).__name__}")
    if dtype == "bool" or dtype.startswith(("int", "uint")):
        least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        number: Any = value
        if number.imag or not least <= number.real <= most or number.real % 1:
            raise UsageError(f"an array of {dtype} cannot be padded with {value!r}")


def arange(start: int, stop: int, like: Any) -> Any:
    framework = "numpy" if like is None else framework_of(like, "like")
    if framework == "torch":
        return sys.modules["torch"].arange(start, stop, device=like.device)
    if framework == "cupy":
        with like.device:
            return sys.modules["cupy"].arange(start, stop)
    return sys.modules["jax.numpy" if framework == "jax" else "numpy"].arange(start, stop)


def on_host(x: Any) -> np.ndarray[Any, Any]:
    """Waits for the GPU if `x` is on one."""
    if isinstance(x, list | tuple):
        return np.asarray([on_host(item) if hasattr(item, "shape") else item for item in x])
    if isinstance(x, np.generic):
        return np.asarray(x)
    framework = framework_of(x)
    return np.asarray(x.cpu() if framework == "torch" else x.get() if framework == "cupy" else x)
