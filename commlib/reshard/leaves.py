"""Finds the parts in a caller's tree, and puts new leaves into it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from commlib.arrays import adapter_for
from commlib.arrays.adapter import Adapter
from commlib.errors import CommError, MismatchError, UnsupportedType, UsageError
from commlib.objects import classes
from commlib.reshard import casts, dtensors, jax_arrays, optimizers, runs, subclasses
from commlib.reshard.claims import BLOCKED, SCALAR, Claim
from commlib.reshard.modules import ModuleState, is_a
from commlib.reshard.part import Part
from commlib.reshard.runs import Cut
from commlib.trees.walk import Container, Instance, Keyed, Maker, Refilled, differs, opened
from commlib.wire.outline import MAX_DEPTH, index_step
from commlib.wire.scalars import decode_scalars, encode, is_scalar, portable

Result = Callable[[], Any]  # gives what stands in a value's place once its parts are filled
_Refill = Callable[[], Refilled]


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


def unpacked_for(path: str, data: bytes) -> Any:
    """Gives the scalar for this place in `out`."""
    try:
        return unpacked(data)
    except UnsupportedType as error:
        raise UnsupportedType(f"out{path} cannot be filled: {error}") from None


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
        refill = self._visit(value, path, 0)
        return lambda: value if refill is None else refill()[0]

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

    def _visit(self, value: Any, path: str, depth: int) -> _Refill | None:
        """Gives None if there is nothing more to do once the value's arrays are filled."""
        if depth > MAX_DEPTH:
            raise UsageError(f"{self._root} is nested more than {MAX_DEPTH} deep")
        start = len(self.parts)
        try:
            if self._is_leaf(value):
                result = self._leaf(value, path)
                return None if result is None else partial(_replaced, value, result)
            container = self._opened(value, path)
        except (MismatchError, UnsupportedType, UsageError) as error:
            del self.parts[start:]
            self._refuse(path, error)
            return None
        is_repeat, is_object = self._has_met(value), isinstance(container, Instance)
        refills = [
            self._visit(item, path + (_field_step if is_object else index_step)(key), depth + 1)
            for key, item in zip(container.keys, container.items)
        ]
        is_module = path in self._modules
        if not (any(refills) or is_module):
            return None

        def refilled() -> Refilled:
            items = [
                (item, False) if refill is None else refill()
                for item, refill in zip(container.items, refills)
            ]
            if not (is_repeat or is_module):
                return container.refilled(items)
            made = container.maker()([item for item, _ in items])
            return made, made is not value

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

    def _opened(self, value: Any, path: str) -> Container:
        kind = type(value)
        is_registered = classes.registered(kind) is not None
        if not is_registered and is_a(value, "torch.nn", "Module"):
            state = self._modules[path] = ModuleState(value)
            if self._is_out:
                state.check_loadable()
            return _Module(value, state)
        if not is_registered and jax_arrays.is_key_template(value):
            return _KeyTemplate(value)
        if (container := opened(value, stays=True)) is None:
            raise UnsupportedType(classes.refusal(kind))
        if isinstance(container, Keyed) and optimizers.is_state(value):
            self.optimizer_states[path] = value
        if self._is_out and isinstance(container, Instance) and container.gives_copies():
            raise UsageError(f"a {kind.__name__}, which gives out only copies of its arrays")
        return container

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


def _replaced(leaf: Any, result: Result) -> Refilled:
    new = result()
    return new, not is_scalar(leaf) or differs(new, leaf)


def _field_step(field: str) -> str:
    """Spells a field as a key, so that an object on one side can stand for a dict on the other."""
    return field and index_step(int(field) if field.isdecimal() else field)


class _Module(Container):
    """Stands for the module's state dict. Its maker loads the items, and gives the module."""

    def __init__(self, module: Any, state: ModuleState) -> None:
        self.value, self._state = module, state
        self.keys, self.items = list(state.entries), list(state.entries.values())

    def maker(self) -> Maker:
        return self._load

    def _load(self, items: list[Any]) -> Any:
        self._state.load(dict(zip(self.keys, items)))
        return self.value


class _KeyTemplate(Container):
    """The shape of an array of JAX's random keys, with the fields that such an array has."""

    def __init__(self, template: Any) -> None:
        self.value = template
        self.keys, self.items = ["data", "impl"], [jax_arrays.key_data(template), None]

    def maker(self) -> Maker:
        return lambda items: sys.modules["jax"].random.wrap_key_data(items[0], impl=items[1])
