"""JAX arrays. On a GPU they cross by DLPack to the runtime that the transport uses.

Each crossing makes a copy in XLA's memory. XLA gives borrowed memory back as soon as the last
kernel that reads it is queued, and refuses to donate an array that it has lent.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import prod
from typing import Any

import jax
import numpy as np

from commlib.arrays.adapter import Adapter, Spec
from commlib.arrays.dtypes import BY_NAME, EXTENDED, NAMES, Array
from commlib.arrays.runtime import Runtime
from commlib.errors import UnsupportedType


def _carrier(dtype: str) -> str:
    """A dtype of the same width that every DLPack consumer knows."""
    return f"uint{8 * BY_NAME[dtype].itemsize}" if dtype in EXTENDED else dtype


class JaxAdapter(Adapter):
    name = "jax"
    immutable = True
    lowers_to_copy = True

    def describe(self, array: Any) -> Spec:
        if isinstance(array, jax.core.Tracer):
            raise UnsupportedType("a JAX tracer; communicate outside jit, grad and vmap")
        if array.dtype not in NAMES:
            raise UnsupportedType(f"a JAX array of dtype {array.dtype}")
        if array.is_deleted():
            raise UnsupportedType("a JAX array that was deleted or donated")
        device, *others = array.devices()
        if others:
            raise UnsupportedType("a JAX array sharded over several devices; send its shards")
        if device.platform not in ("cpu", "gpu"):
            raise UnsupportedType(f"a JAX array on a {device.platform}")
        return ("jax", NAMES[array.dtype], array.shape, device.platform == "gpu")

    def identity(self, array: Any) -> Hashable:
        return id(array)

    def place(self, array: Any) -> tuple[int, tuple[int, ...]]:
        shape, size = array.shape, array.dtype.itemsize
        strides = [size * prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return array.unsafe_buffer_pointer(), tuple(strides)

    def holds(self, dtype: str) -> str | None:
        if dtype not in BY_NAME:
            return f"JAX has no dtype {dtype}"
        if jax.dtypes.canonicalize_dtype(BY_NAME[dtype]) != BY_NAME[dtype]:
            return f"JAX would narrow {dtype} while jax_enable_x64 is off"
        return None

    def read(self, array: Any) -> Array:
        return np.asarray(array)

    def wrap(self, values: Array) -> Any:
        # Naming no device leaves the array uncommitted, like any other that the user makes.
        cpu = None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
        return jax.device_put(values, cpu)

    def concatenate(self, arrays: list[Any], dim: int) -> Any:
        return jax.numpy.concatenate(arrays, dim)

    def beside(self, array: Any, model: Any) -> Any:
        # The program may have donated `model` by now, and `devices()` would then raise.
        stays = not model.committed and array.devices() == model.sharding.device_set
        return array if stays else jax.device_put(array, model.sharding)

    def unwritable(self, array: Any) -> str:
        return "a JAX array, which cannot change"

    def device_of(self, array: Any) -> int:
        return int(array.device.local_hardware_id)

    def runtime(self, direct: Runtime | None) -> Runtime | None:
        return direct

    def lower(self, array: Any, runtime: Runtime) -> Any:
        name = NAMES[array.dtype]
        copy = array.view(_carrier(name)) if name in EXTENDED else jax.numpy.copy(array)
        return runtime.xp.from_dlpack(copy)  # which makes the current stream wait for it

    def lift(self, flat: Any, spec: Spec, runtime: Runtime) -> Any:
        _, name, shape, _ = spec
        array = jax.numpy.copy(jax.dlpack.from_dlpack(runtime.typed(flat, _carrier(name), shape)))
        runtime.xp.from_dlpack(array)  # so the current stream reuses `flat` only after the copy
        return array.view(BY_NAME[name]) if name in EXTENDED else array

    def upload(self, values: Array, device: int) -> Any:
        # jax.distributed may show a process only its own card, which need not be number 0.
        local = jax.local_devices(backend="gpu")
        named = [each for each in local if each.local_hardware_id == device]
        return jax.device_put(values, named[0] if named else local[device % len(local)])


ADAPTER = JaxAdapter()
