"""The shards of a JAX array, and the host buffers from which a template's new array is made."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from commlib.arrays import adapter_for, adapter_named
from commlib.arrays.dtypes import BY_NAME, NAMES, Array
from commlib.arrays.memory import allocate
from commlib.errors import MismatchError, UnsupportedType
from commlib.reshard import runs
from commlib.reshard.runs import Cut


def is_jax(value: Any) -> bool:
    """True for an array or a `ShapeDtypeStruct`."""
    jax = sys.modules.get("jax")
    return isinstance(value, (getattr(jax, "Array", ()), getattr(jax, "ShapeDtypeStruct", ())))


def is_key_template(value: Any) -> bool:
    """True for what `jax.eval_shape` gives in place of random keys."""
    jax: Any = sys.modules.get("jax")
    is_template = isinstance(value, getattr(jax, "ShapeDtypeStruct", ()))
    return is_template and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def key_data(template: Any) -> Any:
    """Gives the template for the integers that stand behind a template's random keys."""
    jax = sys.modules["jax"]
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(template.shape, template.dtype))
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=template.sharding)


def _cut(index: tuple[slice, ...], shape: tuple[int, ...]) -> Cut:
    return tuple([runs.span(*part.indices(length)) for part, length in zip(index, shape)])


def _check_reduced(array: Any) -> None:
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        raise MismatchError("an unreduced JAX array, whose devices hold only addends")


def shards(array: Any) -> dict[Cut, Any]:
    """Gives the distinct shards on this process's devices."""
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer) or adapter_for(array) is None:
        raise UnsupportedType(f"a {type(array).__name__}, which has no values")
    if array.is_deleted():
        raise UnsupportedType("a JAX array that was deleted or donated")
    _check_reduced(array)
    return {_cut(shard.index, array.shape): shard.data for shard in array.addressable_shards}


def _sharding(template: Any) -> Any:
    """Gives where the new array belongs, or None if JAX may put it where it likes."""
    jax, sharding = sys.modules["jax"], template.sharding
    if isinstance(mesh := getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        if mesh.empty:
            return None
        current = getattr(jax.sharding, "get_mesh", lambda: mesh)()
        if current is mesh or current.empty or current.shape != mesh.shape:
            raise UnsupportedType(
                "a template on an abstract mesh, which has no devices. Call reshard under "
                "jax.set_mesh, or give the template a sharding on a real mesh"
            )
        return jax.NamedSharding(current, sharding.spec, memory_kind=sharding.memory_kind)
    return sharding if getattr(template, "committed", True) else None


def buffers(template: Any) -> tuple[dict[Cut, Array], Callable[[], Any]]:
    """Gives a buffer for each distinct shard, and what makes the new array once they are filled."""
    jax, shape = sys.modules["jax"], tuple(template.shape)
    if isinstance(template, jax.core.Tracer):
        raise UnsupportedType("a JAX tracer; communicate outside jit, grad and vmap")
    _check_reduced(template)
    name = NAMES[template.dtype] if template.dtype in NAMES else str(template.dtype)
    if (reason := adapter_named("jax").holds(name)) is not None:
        raise UnsupportedType(f"a template that cannot be filled exactly: {reason}")
    cuts, sharding = [runs.whole(shape)], _sharding(template)
    if sharding is not None:
        cuts = [_cut(i, shape) for i in sharding.addressable_devices_indices_map(shape).values()]
    filled = {cut: allocate(runs.shape_of(cut), BY_NAME[name], True) for cut in dict.fromkeys(cuts)}

    def made() -> Any:
        if template.weak_type and not shape and filled:
            # Only a Python number gives a weak type, on which the dtypes of later results depend.
            number = filled[()].item()
            if jax.numpy.result_type(number) == template.dtype and _is_local(sharding):
                return jax.device_put(number, sharding)
        if sharding is None:
            return jax.device_put(*filled.values())
        return jax.make_array_from_callback(
            shape, sharding, lambda index: filled[_cut(index, shape)], dtype=template.dtype
        )

    return filled, made


def _is_local(sharding: Any) -> bool:
    """False if other processes have some of the devices, as `device_put` would talk to them."""
    return sharding is None or bool(sharding.is_fully_addressable)
