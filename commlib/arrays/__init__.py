"""One adapter per array framework, each imported only when one of its arrays turns up."""

from __future__ import annotations

import re
import sys
from functools import cache
from importlib import import_module

from commlib.arrays.adapter import Adapter
from commlib.arrays.runtime import Runtime
from commlib.errors import BackendUnavailable, UsageError

# Each framework's array class. A framework's position here is its code on the wire.
FRAMEWORKS = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
_EXTRAS = {"torch": "torch", "cupy": "cuda12 or cuda13", "jax": "jax"}

ADAPTERS: dict[type, Adapter] = {}  # by exact type, as they are met
LOADED: dict[str, Adapter] = {}  # by framework, once its import is over
WITHOUT_GPU: set[str] = set()  # the frameworks that have been found to see no GPU

HOST, OWN_GPU = -1, -2  # devices that are not a GPU's index


def parse_device(device: object) -> int:
    """Takes "cpu", "cuda", "cuda:1", an index, or a torch.device."""
    text = str(device).strip().lower()
    found = re.fullmatch(r"cpu|cuda|(?:cuda:)?([0-9]{1,4})", text)
    if found is None:
        raise UsageError(f'device must be "cpu", "cuda", "cuda:N" or a GPU index, not {device!r}')
    return int(found[1]) if found[1] else HOST if text == "cpu" else OWN_GPU


def adapter_named(framework: str) -> Adapter:
    adapter = LOADED.get(framework)
    if adapter is None:
        try:
            adapter = LOADED[framework] = import_module(f"{__name__}.{framework}_adapter").ADAPTER
        except ImportError as error:
            raise BackendUnavailable(
                f"{framework} cannot be imported here ({error}); install commlib's "
                f"{_EXTRAS[framework]} extra, or receive with another framework="
            ) from error
    return adapter


def is_jax_key(cls: type) -> bool:
    """JAX calls its random keys arrays, but they have no bytes of their own."""
    return cls.__name__ == "PRNGKeyArray" and cls.__module__.startswith("jax.")


def adapter_for(value: object) -> Adapter | None:
    """None if the value is not an array."""
    adapter = ADAPTERS.get(type(value))
    if adapter is None and not is_jax_key(type(value)):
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
