"""Taking a message apart into a header, scalars and arrays, and putting it together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from itertools import islice
from typing import Any

from numpy import ndarray

from commlib import primitives
from commlib.arrays import ADAPTERS, adapter_for, adapter_named
from commlib.arrays.adapter import Adapter, show
from commlib.arrays.dtypes import NUMERIC, DType
from commlib.errors import UnsupportedType, UsageError
from commlib.objects import classes, own
from commlib.objects.recipes import Recipe
from commlib.objects.walk import metadata_of, with_metadata
from commlib.wire import layout as layouts
from commlib.wire import scalars as scalar_codec
from commlib.wire import values as value_codec
from commlib.wire.layout import MAX_DIMS, SMALL, Format, Layout, Leaf
from commlib.wire.outline import (
    CLASS,
    DICT,
    LIST,
    MAX_DEPTH,
    MAX_NODES,
    TUPLE,
    ClassNode,
    DictNode,
    ListNode,
    field_step,
    index_step,
    paths,
)
from commlib.wire.scalars import encode, is_scalar

# What a tree is taken apart for: to be built elsewhere; to fill the receivers' own objects, which
# spares registering them; or to be reduced or joined, and built again in the caller's own classes.
MESSAGE, FILL, REDUCE, JOIN = range(4)

Make = Callable[[Any, Any], Any]  # builds a dict's or a class's node from its built items

_BY_CLASS, _ADAPTERS = classes.BY_CLASS, ADAPTERS  # typed, once compiled
_SMALL, _MAX_DIMS = SMALL, MAX_DIMS  # C numbers, once compiled
_MAX_DEPTH, _MAX_NODES = MAX_DEPTH, MAX_NODES
_NUMPY = adapter_named("numpy")
_NUMPY_FORMATS: dict[DType, Format] = {}  # as they are met


class _Refused(Exception):
    """Collects the path to a refused value while the recursion unwinds."""

    def __init__(self, reason: str, kind: type[Exception] = UnsupportedType) -> None:
        self.reason = reason
        self.kind = kind
        self.trail: list[tuple[int, str]] = []  # (container's id, step out of it), innermost first

    def explain(self, root: str) -> Exception:
        path, seen = root, set()
        for container, step in reversed(self.trail):
            if container in seen:
                return UsageError(f"{path} contains itself, so the message is not a tree")
            seen.add(container)
            path += step
        return self.kind(f"{path} is {self.reason}")


class Flat:
    """A message's tree and leaves. A large array that appears twice is listed once."""

    def set_up(self, obj: Any, root: str, purpose: int) -> Flat:
        self.arrays: list[Any] = []
        self.leaves: list[Leaf] = []
        self.scalars: list[Any] = []
        self.on_gpu = False  # whether any array is
        self._seen: dict[Hashable, int] | None = None
        self._nodes = 0
        self._purpose = purpose
        # For each dict and class, innermost first, if the caller's own are to be built again.
        self._makers: list[own.Maker | None] | None = [] if purpose and purpose != FILL else None
        self.unregistered: type | None = None  # a class that only a receiver's `out` can stand for
        try:
            self.tree = self._visit(obj, 0)
        except _Refused as refused:
            raise refused.explain(root) from None
        return self

    def layout(self, direct: bool) -> Layout:
        return layouts.new_layout(self.leaves, encode(self.tree), direct)

    def make(self) -> Make | None:
        """Gives what lets `build` make one tree in the caller's own classes."""
        if self._makers is None or not any(self._makers):
            return None
        return own.in_turn(self._makers)

    def _visit(self, value: Any, depth: int) -> Any:
        """Gives the value's node, as the tuple that encodes to it."""
        kind = type(value)
        if kind is ndarray:
            return self._array(value, _NUMPY, depth)
        if scalar_codec.is_plain(kind):
            return self._scalar(value)
        if kind is list:
            return (LIST, self._items(value, value, depth, None))
        if kind is tuple:
            return (TUPLE, self._items(value, value, depth, None))
        if kind is dict:
            return self._mapping(value, depth)
        if kind not in _ADAPTERS or kind in _BY_CLASS:
            if (recipe := classes.registered(kind)) is not None:
                return self._object(value, recipe, depth)
            if adapter_for(value) is None:
                return self._other(value, depth)
        adapter = _ADAPTERS[kind]
        return self._array(adapter.settled(value), adapter, depth)

    def _other(self, value: Any, depth: int) -> Any:
        """Visits a value that is neither an array nor of a registered class."""
        if is_scalar(value):
            return self._scalar(value)
        if isinstance(value, Mapping):
            return self._mapping(value, depth)
        recipe = classes.own_recipe(type(value)) if self._purpose else None
        if recipe is None:
            raise _Refused(classes.refusal(type(value)))
        self.unregistered = self.unregistered or type(value)
        return self._own_object(value, recipe, depth)

    def _mapping(self, value: Any, depth: int) -> Any:
        keys, values = [], []
        for key, item in value.items():
            keys.append(key if type(key) is str and primitives.is_ascii(key) else _key(key, depth))
            values.append(item)
        items = self._items(value, values, depth, None)
        if self._makers is not None:
            self._makers.append(None if type(value) is dict else own.mapping_maker(value))
        elif type(value) is not dict and (metadata := metadata_of(value)) is not None:
            return (DICT, items, keys, _encoded_metadata(metadata))
        return (DICT, items, keys)

    def _object(self, value: Any, recipe: Recipe, depth: int) -> Any:
        if self._makers is not None:
            return self._own_object(value, classes.own_recipe(type(value)) or recipe, depth)
        keys, values = recipe.split(value)
        fields = recipe.fields or [str(key) for key in keys]
        return (CLASS, self._items(value, values, depth, fields), recipe.name, fields)

    def _own_object(self, value: Any, recipe: Recipe, depth: int) -> Any:
        if self._purpose == REDUCE and not recipe.reducible:
            raise _Refused(f"a {recipe.name}, which cannot be reduced")
        fields, values, static, maker = own.split(recipe, value)
        items = self._items(value, values, depth, fields)
        if self._makers is not None:
            self._makers.append(maker)
        return (CLASS, items, recipe.name, fields, static)

    def _items(self, container: Any, values: Any, depth: int, fields: Any) -> list[Any]:
        if depth >= _MAX_DEPTH:
            raise _Refused(f"nested more than {MAX_DEPTH} deep", UsageError)
        self._nodes += len(values)
        if self._nodes > _MAX_NODES:
            raise _Refused(f"past the limit of {MAX_NODES:,} values in a message", UsageError)
        items: list[Any] = []
        try:
            for value in values:
                items.append(self._visit(value, depth + 1))
        except _Refused as refused:
            refused.trail.append((id(container), _step(container, fields, len(items))))
            raise
        return items

    def _scalar(self, value: Any) -> int:
        try:
            self.scalars.append(scalar_codec.portable(value))
        except UnsupportedType as error:
            raise _Refused(str(error)) from None
        return -len(self.scalars)

    def _array(self, value: Any, adapter: Adapter, depth: int) -> int:
        leaf = _leaf_of(value, adapter)
        if len(leaf.shape) > _MAX_DIMS:
            raise _Refused(f"an array of more than {MAX_DIMS} dimensions")
        index = len(self.arrays)
        if depth and leaf.nbytes > _SMALL and self._purpose != JOIN:
            if self._seen is None:
                self._seen = {}
            first = self._seen.setdefault((leaf.spec, adapter.identity(value)), index)
            if first != index:
                return first
        leaf.adapter = adapter
        self.on_gpu = self.on_gpu or leaf.format.on_gpu
        self.arrays.append(value)
        self.leaves.append(leaf)
        return index


def flatten(obj: Any, root: str = "obj", purpose: int = 0) -> Flat:
    """`root` is what errors call the message."""
    flat = Flat.__new__(Flat)
    return flat.set_up(obj, root, purpose)


def _leaf_of(array: Any, adapter: Adapter) -> Leaf:
    if type(array) is ndarray:
        format = _NUMPY_FORMATS.get(primitives.dtype_of(array))
        if format is not None:
            return layouts.new_leaf(format, primitives.shape_of(array), primitives.nbytes_of(array))
    elif (plain := adapter.plain(array)) is not None:
        name, shape, data = plain
        leaf = layouts.new_leaf(
            layouts.format_of(adapter.name, name, False), tuple(shape), len(data)
        )
        leaf.data = data
        return leaf
    try:
        framework, name, shape, on_gpu = adapter.describe(array)
    except UnsupportedType as error:
        raise _Refused(str(error)) from None
    format = layouts.format_of(framework, name, on_gpu)
    if type(array) is ndarray and name in NUMERIC:
        _NUMPY_FORMATS[array.dtype] = format
    return layouts.new_leaf(format, tuple(shape), array.nbytes)


def _encoded_metadata(metadata: Any) -> bytes:
    try:
        return encode(value_codec.nested(metadata))
    except UnsupportedType as error:
        raise _Refused(f"a dict whose _metadata holds {error}. dict(...) leaves it out") from None


def _key(key: Any, depth: int) -> Any:
    if type(key) is tuple and depth < MAX_DEPTH:
        return [_key(part, depth + 1) for part in key]
    if not (is_scalar(key) or isinstance(key, Enum)):
        raise _Refused(f"a mapping with a {type(key).__name__} as a key, which cannot travel")
    try:
        return scalar_codec.portable(key)
    except UnsupportedType as error:
        raise _Refused(f"a mapping with a key that is {error}") from None


def _step(container: Any, fields: list[str] | None, position: int) -> str:
    if fields is not None:
        return field_step(fields[position])
    if isinstance(container, Mapping):
        return index_step(next(islice(container.keys(), position, None)))
    return index_step(position)


def build(node: Any, arrays: list[Any], scalars: Sequence[Any], make: Make | None) -> Any:
    """Builds the message that has this tree and these leaves."""
    kind = type(node)
    if kind is int:
        index = node
        return arrays[index] if index >= 0 else scalars[~index]
    children = node.items
    if kind is DictNode:
        keys = node.keys
        made = {key: build(children[at], arrays, scalars, make) for at, key in enumerate(keys)}
        if node.metadata is not None:
            made = with_metadata(made, value_codec.decode(node.metadata))
        return made if make is None else make(node, made)
    items = [build(child, arrays, scalars, make) for child in children]
    if kind is not ClassNode:
        return items if kind is ListNode else tuple(items)
    if make is not None:
        return make(node, items)
    return classes.look_up(node.name, node.fields).build(node.fields, items)


def summary(layout: Layout, most: int = 4) -> str:
    """Gives a line that lets a person recognise the message."""
    parts = [
        f"{path} {show(layout.leaves[index].spec) if index >= 0 else 'scalar'}".lstrip()
        for path, index in islice(paths(layout.outline().tree, ""), most + 1)
    ]
    return ", ".join([*parts[:most], "..."] if len(parts) > most else parts) or "empty"
