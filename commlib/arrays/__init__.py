"""One adapter per array framework, each imported only when one of its arrays turns up."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from commlib.arrays.adapter import Adapter
from commlib.arrays.dtypes import Array
from commlib.arrays.runtime import Runtime
from commlib.errors import BackendUnavailable

# Each framework's array class. A framework's position here is its code on the wire.
FRAMEWORKS = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
_EXTRAS = {"torch": "torch", "cupy": "cuda12 or cuda13", "jax": "jax"}

ADAPTERS: dict[type, Adapter] = {}  # by exact type, as they are met


@cache
def adapter_named(framework: str) -> Adapter:
    try:
        adapter: Adapter = import_module(f"{__name__}.{framework}_adapter").ADAPTER
    except ImportError as error:
        raise BackendUnavailable(
            f"{framework} cannot be imported here ({error}); install commlib's "
            f"{_EXTRAS[framework]} extra, or receive with another framework="
        ) from error
    return adapter


@cache
def wrapper(framework: str, dtype: str) -> Callable[[Array], Any]:
    """The quickest way to a host array that takes over NumPy values. LookupError if it has none."""
    if framework not in FRAMEWORKS:
        raise LookupError
    adapter = adapter_named(framework)
    if not adapter.shares_host_memory or adapter.holds(dtype) is not None:
        raise LookupError
    return adapter.wrapper(dtype)


def adapter_for(value: object) -> Adapter | None:
    """None if the value is not an array."""
    adapter = ADAPTERS.get(type(value))
    if adapter is None:
        for framework, class_name in FRAMEWORKS.items():
            if isinstance(value, getattr(sys.modules.get(framework), class_name, ())):
                adapter = ADAPTERS[type(value)] = adapter_named(framework)
                break
    return adapter


@cache
def runtime_named(name: str) -> Runtime:
    runtime: Runtime = import_module(f"{__name__}.{name}_runtime").RUNTIME
    return runtime


def imported_runtimes() -> list[Runtime]:
    return [runtime_named(name) for name in ("torch", "cupy") if sys.modules.get(name)]


def gpu_count() -> int:
    """How many GPUs the frameworks that the program has imported can see."""
    for runtime in imported_runtimes():
        if runtime.count():
            return runtime.count()
    jax = sys.modules.get("jax")
    return jax.local_device_count() if jax and jax.default_backend() == "gpu" else 0
