"""Finds the parts in a caller's tree, and puts new leaves into it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from commlib.arrays import adapter_for
from commlib.arrays.adapter import Adapter
from commlib.errors import CommError, MismatchError, UnsupportedType, UsageError
from commlib.objects import classes, own
from commlib.objects.recipes import Record
from commlib.reshard import casts, dtensors, jax_arrays, optimizers, runs, subclasses
from commlib.reshard.claims import BLOCKED, SCALAR, Claim
from commlib.reshard.modules import ModuleState, is_a
from commlib.reshard.part import Part
from commlib.reshard.runs import Cut
from commlib.trees.out_containers import memory_in
from commlib.wire.outline import MAX_DEPTH, index_step
from commlib.wire.scalars import decode_scalars, encode, is_scalar, portable

Result = Callable[[], Any]  # gives what stands in a value's place once its parts are filled
_Put = Callable[[list[Any], Sequence[int] | None], Any]  # takes the items, and which ones to set


@dataclass(slots=True)
class Local:
    """A claim, and the array or scalar behind it. A blocked source has its error instead."""

    claim: Claim
    value: Any
    adapter: Adapter | None = None
    dropped: tuple[int, ...] = ()  # the dimensions of the whole that the array lacks
    wrappers: tuple[Any, ...] = ()  # the tensors that show this one's values


def path_of(keys: Sequence[Any]) -> str:
    return "".join(map(index_step, keys))


def packed(scalar: Any) -> bytes:
    return encode([portable(scalar)])


def unpacked(data: bytes) -> Any:
    return decode_scalars(data, 1)[0]


@cache
def _with_version(framework: str) -> str:
    return f"{framework} {sys.modules[framework].__version__}"


class Tree:
    """`obj` or `out`, as `root` says. A scalar of more than `limit` bytes cannot travel."""

    def __init__(self, value: Any, root: str, rank: int, limit: int) -> None:
        self.parts: list[Local] = []
        self.optimizer_states: dict[str, Mapping[str, Any]] = {}  # in `obj`, by path
        self.optimizers: dict[str, optimizers.Target] = {}  # in `out`
        self._root, self._rank, self._limit, self._is_out = root, rank, limit, root == "out"
        self._modules: dict[str, ModuleState] = {}
        self._unnamed: dict[str, Any] = {}  # optimizers, until all the modules have been found
        self._containers: dict[int, Any] = {}  # those met so far, by id
        self._splits: dict[tuple[Any, ...], tuple[dtensors.Splits | None, str]] = {}
        self._result: Result = (lambda: None) if value is None else self.add(value, "")
        for path, optimizer in self._unnamed.items():
            try:
                names = optimizers.names_in(self._modules, optimizer)
                if self._is_out:
                    self.optimizers[path] = optimizers.Target(optimizer, names)
            except UnsupportedType as error:
                self._refuse(path, error)
                continue
            if not self._is_out:
                self.add(optimizers.NamedState(optimizer, names), path)

    def add(self, value: Any, path: str) -> Result:
        """Claims all that is in a value."""
        return self._visit(value, path, 0) or (lambda: value)

    def parameters(self) -> Iterator[Any]:
        """Gives those of the modules in the tree."""
        for module in self._modules.values():
            yield from [parameter for _, parameter in module.named_parameters()]

    def result(self) -> Any:
        """Gives the tree once its parts are filled, and has modules and optimizers take them."""
        result = self._result()
        for optimizer in self.optimizers.values():
            with sys.modules["torch"].inference_mode(False):
                optimizer.load()
        return result

    def _visit(self, value: Any, path: str, depth: int) -> Result | None:
        """Gives None if there is nothing more to do once the value's arrays are filled."""
        if depth > MAX_DEPTH:
            raise UsageError(f"{self._root} is nested more than {MAX_DEPTH} deep")
        start = len(self.parts)
        try:
            if self._is_leaf(value):
                return self._leaf(value, path)
            keys, old, put = self._opened(value, path)
        except (MismatchError, UnsupportedType, UsageError) as error:
            del self.parts[start:]
            self._refuse(path, error)
            return None
        is_repeat = self._has_met(value)
        results = [
            self._visit(item, path + ("" if key is ... else index_step(key)), depth + 1)
            for key, item in zip(keys, old)
        ]
        is_module = path in self._modules
        if not (any(results) or is_module):
            return None

        def refilled() -> Any:
            new = [item if result is None else result() for item, result in zip(old, results)]
            changed = [place for place, item in enumerate(new) if item is not old[place]]
            if is_repeat or is_module:
                return put(new, None)
            return put(new, changed) if changed else value

        return refilled

    def _refuse(self, path: str, error: CommError) -> None:
        """Raises, except for a source that cannot travel: nobody may want that."""
        refusal = type(error)(f"{self._root}{path} is {error}")
        if self._is_out or isinstance(error, UsageError):
            raise refusal from error.__cause__
        self.parts.append(Local(self._claim(path, (), BLOCKED, [()]), refusal))

    def _has_met(self, container: Any) -> bool:
        """True for a container that is in the tree again, so must not take this place's leaves."""
        has_met = id(container) in self._containers
        self._containers[id(container)] = container
        return has_met

    def _opened(self, value: Any, path: str) -> tuple[list[Any], list[Any], _Put]:
        """Gives a container's keys and items, and what gives it with some items replaced.

        If that is told no places, it leaves the container alone and builds another.
        """
        kind = type(value)
        if kind is list or kind is tuple:
            keys: list[Any] = list(range(len(value)))
            return keys, list(value), partial(_put, value, keys, kind)
        if classes.registered(kind) is None:
            if is_a(value, "torch.nn", "Module"):
                return self._opened_module(value, path)
            if isinstance(value, Mapping):
                if optimizers.is_state(value):
                    self.optimizer_states[path] = value
                keys, items = list(dict(value.items())), [item for _, item in value.items()]
                make = lambda new: own.mapping_maker(value)(dict(zip(keys, new)))  # noqa: E731
                return keys, items, partial(_put, value, keys, make)
            if jax_arrays.is_key_template(value):
                wrap, data = sys.modules["jax"].random.wrap_key_data, jax_arrays.key_data(value)
                return ["data", "impl"], [data, None], lambda new, _: wrap(new[0], impl=new[1])
        if (recipe := classes.own_recipe(kind)) is None:
            raise UnsupportedType(classes.refusal(kind))
        fields, items, _, maker = own.split(recipe, value)
        is_derived = self._is_out and not isinstance(recipe, Record)
        if is_derived and memory_in(items) != memory_in(own.split(recipe, value)[1]):
            raise UsageError(f"a {kind.__name__}, which gives out only copies of its arrays")

        def put(new: list[Any], changed: Sequence[int] | None) -> Any:
            settable = recipe.attributes()
            if changed is None or any(fields[at] not in settable for at in changed):
                return maker(new)
            for at in changed:
                object.__setattr__(value, fields[at], new[at])
            return value

        return [int(f) if f.isdecimal() else f or ... for f in fields], items, put

    def _opened_module(self, module: Any, path: str) -> tuple[list[Any], list[Any], _Put]:
        state = self._modules[path] = ModuleState(module)
        if self._is_out:
            state.check_loadable()

        def put(new: list[Any], _: object) -> Any:
            state.load(dict(zip(state.entries, new)))
            return module

        return list(state.entries), list(state.entries.values()), put

    def _is_leaf(self, value: Any) -> bool:
        if type(value) is list:
            return bool(value) and all(isinstance(item, Part) for item in value)
        if classes.registered(type(value)) is not None:
            return False
        return (
            adapter_for(value) is not None
            or isinstance(value, Part)
            or is_scalar(value)
            or is_a(value, "torch.optim", "Optimizer")
            or (jax_arrays.is_jax(value) and not jax_arrays.is_key_template(value))
        )

    def _leaf(self, value: Any, path: str) -> Result | None:
        if type(value) is list:
            results = [self._part(item, path) for item in value]
            own = list(value) if self._has_met(value) else value
            return partial(_refilled_parts, own, results) if any(results) else None
        if isinstance(value, Part):
            return self._part(value, path)
        if is_scalar(value):
            return self._scalar(value, path)
        if is_a(value, "torch.optim", "Optimizer"):
            self._unnamed[path] = value
            return None
        return self._array(value, path, None)

    def _claim(self, path: str, *facts: Any, **more: Any) -> Claim:
        return Claim(path, self._rank, len(self.parts), *facts, **more)

    def _scalar(self, value: Any, path: str) -> Result:
        if not self._is_out and (size := len(packed(value))) > self._limit:
            raise UnsupportedType(f"a scalar of {size:,} bytes, over half of max_message_bytes")
        fits = () if self._is_out else casts.dtypes_for(value)
        self.parts.append(local := Local(self._claim(path, (), SCALAR, [()], fits=fits), value))
        return lambda: local.value

    def _part(self, part: Part, path: str) -> Result | None:
        part._check()
        is_element = isinstance(part.array, np.generic) and not self._is_out
        array = self._array(np.asarray(part.array) if is_element else part.array, path, part)
        return None if array is None else lambda: Part(array(), part.shape, part.index)

    def _array(self, array: Any, path: str, part: Part | None) -> Result | None:
        """Claims the shards of an array, which is the whole or else that part of it."""
        try:
            add = partial(self._add, path, tuple(array.shape), part)
        except RuntimeError as error:
            raise UnsupportedType(f"a {type(array).__name__} that has no one shape") from error
        if jax_arrays.is_jax(array):
            shards, made = (
                jax_arrays.buffers(array) if self._is_out else (jax_arrays.shards(array), None)
            )
            for cut, shard in shards.items():
                add(shard, [cut], "", "jax")
            return made
        if (adapter := adapter_for(array)) is None:
            raise UnsupportedType(f"a Part of a {type(array).__name__}, which is not an array")
        wrappers, mesh = [], ""
        cuts: Sequence[Cut | None] | None = None
        while subclasses.is_wrapper(array := adapter.settled(array)):
            wrappers.append(array)
            if not is_a(array, "torch.distributed.tensor", "DTensor"):
                array = subclasses.inner_tensor(array)
                continue
            if mesh:
                raise UnsupportedType("a DTensor of DTensors")
            splits, mesh = self._splits_of(array)
            if splits is None:
                return None
            shape, array = tuple(array.shape), array._local_tensor
            cuts = dtensors.cuts(shape, splits, tuple(array.shape))
        add(array, cuts, mesh, adapter.name).wrappers = tuple(wrappers)
        return None

    def _splits_of(self, tensor: Any) -> tuple[dtensors.Splits | None, str]:
        """Also gives a text on which the ranks of the DTensor agree."""
        mesh, spec = tensor.device_mesh, tensor._spec
        key = id(mesh), spec.placements, spec.shard_order, tensor.ndim
        if key not in self._splits:
            self._splits[key] = dtensors.splits_of(tensor), f"{mesh.shape} {spec.placements}"
            self._containers[id(mesh)] = mesh  # so that its id stays its own
        return self._splits[key]

    def _add(
        self,
        path: str,
        shape: tuple[int, ...],
        part: Part | None,
        array: Any,
        cuts: Sequence[Cut | None] | None,
        mesh: str,
        framework: str,
    ) -> Local:
        """Claims one shard. `cuts` are of an array of `shape`, and None stands for all of it."""
        adapter = adapter_for(array)
        assert adapter is not None
        _, dtype, _, on_gpu = adapter.describe(array)
        if self._is_out and (reason := adapter.unwritable(array)) is not None:
            raise UsageError(reason)
        if cuts is None:
            cuts = [runs.whole(shape) if part is None else part._cut]
        elif part is not None:
            cuts = [None if cut is None else part._located(cut) for cut in cuts]
            mesh = mesh and f"{mesh} {shape}"
        shape, dropped = (shape, ()) if part is None else (part.shape, part._dropped)
        claim = self._claim(path, shape, dtype, list(cuts), mesh, _with_version(framework), on_gpu)
        claim.is_dense = adapter.plain(array) is not None
        self.parts.append(local := Local(claim, array, adapter, dropped))
        return local


def _refilled_parts(parts: list[Part], results: list[Result | None]) -> list[Part]:
    parts[:] = [part if result is None else result() for part, result in zip(parts, results)]
    return parts


def _put(
    container: Any,
    keys: list[Any],
    make: Callable[[list[Any]], Any],
    new: list[Any],
    changed: Sequence[int] | None,
) -> Any:
    if changed is None or not isinstance(container, list | MutableMapping):
        return make(new)
    for place in changed:
        container[keys[place]] = new[place]
    return container
