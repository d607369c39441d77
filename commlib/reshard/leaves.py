"""Finds the parts in a caller's tree, and puts new leaves into it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from commlib.arrays import adapter_for, adapter_named
from commlib.arrays.adapter import Adapter
from commlib.arrays.dtypes import BY_NAME, NAMES
from commlib.arrays.memory import allocate
from commlib.errors import MismatchError, UnsupportedType, UsageError
from commlib.objects import classes, own
from commlib.objects.recipes import Record
from commlib.reshard import dtensors, runs
from commlib.reshard.part import Part
from commlib.reshard.planner import SCALAR, Claim
from commlib.reshard.runs import Cut
from commlib.wire.out_containers import memory_in
from commlib.wire.outline import MAX_DEPTH, index_step
from commlib.wire.scalars import is_scalar, portable

Result = Callable[[], Any]  # gives what stands in a value's place once its parts are filled


@dataclass(slots=True)
class Local:
    """A claim, and the array or scalar behind it."""

    claim: Claim
    value: Any
    adapter: Adapter | None = None
    on_gpu: bool = False


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Tree:
    """`obj` or `out`, as `root` says."""

    def __init__(self, value: Any, root: str, rank: int) -> None:
        self.parts: list[Local] = []
        self._root, self._rank, self._is_out = root, rank, root == "out"
        self.result: Result = (lambda: None) if value is None else self._visit(value, "", 0)

    def _visit(self, value: Any, path: str, depth: int) -> Result:
        if depth > MAX_DEPTH:
            raise UsageError(f"{self._root} is nested more than {MAX_DEPTH} deep")
        try:
            if (result := self._leaf(value, path)) is not None:
                return result
            keys, old, put = self._opened(value)
        except (MismatchError, UnsupportedType, UsageError) as error:
            raise type(error)(f"{self._root}{path} is {error}") from None
        results = [
            self._visit(item, path + ("" if key is ... else index_step(key)), depth + 1)
            for key, item in zip(keys, old)
        ]

        def refilled() -> Any:
            new = [result() for result in results]
            changed = [place for place, item in enumerate(new) if item is not old[place]]
            return put(new, changed) if changed else value

        return refilled

    def _opened(self, value: Any) -> tuple[list[Any], list[Any], Callable[..., Any]]:
        """Gives a container's keys and items, and what gives it with some items replaced."""
        kind = type(value)
        if kind is list or kind is tuple:
            keys: list[Any] = list(range(len(value)))
            return keys, list(value), partial(_put, value, keys, tuple)
        if isinstance(value, Mapping) and classes.registered(kind) is None:
            keys, items = list(dict(value.items())), [item for _, item in value.items()]
            make = lambda new: own.mapping_maker(value)(dict(zip(keys, new)))  # noqa: E731
            return keys, items, partial(_put, value, keys, make)
        if (recipe := classes.own_recipe(kind)) is None:
            raise UnsupportedType(classes.refusal(kind))
        fields, items, _, maker = own.split(recipe, value)
        is_derived = self._is_out and not isinstance(recipe, Record)
        if is_derived and memory_in(items) != memory_in(own.split(recipe, value)[1]):
            raise UsageError(f"a {kind.__name__}, which gives out only copies of its arrays")

        def put(new: list[Any], changed: list[int]) -> Any:
            settable = recipe.attributes()
            if any(fields[at] not in settable for at in changed):
                return maker(new)
            for at in changed:
                object.__setattr__(value, fields[at], new[at])
            return value

        return [int(f) if f.isdecimal() else f or ... for f in fields], items, put

    def _leaf(self, value: Any, path: str) -> Result | None:
        if isinstance(value, Part):
            return self._part(value, path)
        if type(value) is list and value and all(isinstance(item, Part) for item in value):
            results = [self._part(item, path) for item in value]
            return lambda: _put(value, range(len(value)), list, [r() for r in results], None)
        if _is_a(value, "torch.distributed.tensor", "DTensor"):
            self._dtensor(value, path)
            return lambda: value
        if classes.registered(type(value)) is not None:
            return None
        if adapter_for(value) is not None or _is_a(value, "jax", "ShapeDtypeStruct"):
            shape = tuple(value.shape)
            if adapter_for(value) is None or _is_a(value, "jax", "Array"):
                return self._jax(value, path, shape, None)
            self._add(value, path, shape, [runs.whole(shape)])
            return lambda: value
        if not is_scalar(value):
            return None
        if not self._is_out:
            portable(value)
        self.parts.append(local := Local(self._claim(path, (), SCALAR, [()], ""), value))
        return lambda: local.value

    def _claim(self, path: str, *facts: Any) -> Claim:
        return Claim(path, self._rank, len(self.parts), *facts)

    def _add(
        self, array: Any, path: str, shape: tuple[int, ...], cuts: list[Any], mesh: str = ""
    ) -> None:
        if (adapter := adapter_for(array)) is None:
            raise UnsupportedType(f"a Part of a {type(array).__name__}, which is not an array")
        _, dtype, _, on_gpu = adapter.describe(array := adapter.settled(array))
        if self._is_out and (reason := adapter.unwritable(array)) is not None:
            raise UsageError(reason)
        self.parts.append(
            Local(self._claim(path, shape, dtype, cuts, mesh), array, adapter, on_gpu)
        )

    def _part(self, part: Part, path: str) -> Result:
        part._check()
        if _is_a(part.array, "jax", "Array") or _is_a(part.array, "jax", "ShapeDtypeStruct"):
            array = self._jax(part.array, path, part.shape, part._cut)
            return lambda: Part(array(), part.shape, part.index)
        self._add(part.array, path, part.shape, [part._cut])
        return lambda: part

    def _dtensor(self, tensor: Any, path: str) -> None:
        if (splits := dtensors.splits_of(tensor)) is None:
            return
        with sys.modules["torch"].no_grad():
            local, shape = tensor.to_local(), tuple(tensor.shape)

        def fits(cut: Cut) -> bool:
            return bool(
                tuple(map(runs.count, cut)) == local.shape or not (all(cut) or local.numel())
            )

        cuts = [cut if fits(cut) else None for cut in dtensors.cuts(shape, splits)]
        self._add(local, path, shape, cuts, f"{tensor.device_mesh.shape} {tensor.placements}")

    def _jax(self, array: Any, path: str, shape: tuple[int, ...], outer: Cut | None) -> Result:
        """`outer` is the cut of the `Part` that holds the array, if one does."""
        sharding = array.sharding
        if getattr(getattr(sharding, "spec", None), "unreduced", None):
            raise MismatchError("an unreduced JAX array, whose devices hold only addends")

        def cut_at(index: tuple[slice, ...]) -> Cut:
            spans = [part.indices(length)[:2] for part, length in zip(index, array.shape)]
            return tuple(runs.window(r, *s) for r, s in zip(outer or runs.whole(shape), spans))

        if not self._is_out:
            if adapter_for(array) is None or not hasattr(array, "addressable_shards"):
                raise UnsupportedType(f"a {type(array).__name__}, which has no values")
            mesh = "jax" * (len(sharding.device_set) > 1 and outer is None)
            for cut, shard in {cut_at(s.index): s for s in array.addressable_shards}.items():
                self._add(shard.data, path, shape, [cut], mesh)
            return lambda: array
        name = NAMES[array.dtype] if array.dtype in NAMES else str(array.dtype)
        if (reason := adapter_named("jax").holds(name)) is not None:
            raise UnsupportedType(f"a template that cannot be filled exactly: {reason}")
        indices = [(slice(None),) * len(array.shape)]
        if is_placed := sharding is not None and getattr(array, "committed", True):
            indices = list(sharding.addressable_devices_indices_map(array.shape).values())
        cuts = dict.fromkeys(map(cut_at, indices))
        filled = {cut: allocate(tuple(map(runs.count, cut)), BY_NAME[name], True) for cut in cuts}
        for cut, buffer in filled.items():
            self._add(buffer, path, shape, [cut])
        jax = sys.modules["jax"]
        if not is_placed:
            return lambda: jax.device_put(*filled.values())
        return lambda: jax.make_array_from_callback(
            array.shape, sharding, lambda index: filled[cut_at(index)], dtype=array.dtype
        )


def _put(
    container: Any, keys: Any, make: Callable[[list[Any]], Any], new: list[Any], changed: Any
) -> Any:
    if not isinstance(container, list | MutableMapping):
        return make(new)
    for place in range(len(new)) if changed is None else changed:
        container[keys[place]] = new[place]
    return container
