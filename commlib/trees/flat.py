"""Taking a message apart into a header, scalars and arrays, and putting it together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from itertools import islice
from typing import Any

from commlib._kernel import Leaf
from commlib.arrays import adapter_for
from commlib.arrays.adapter import Adapter, show
from commlib.errors import UnsupportedType, UsageError
from commlib.objects import classes, own
from commlib.objects.recipes import Recipe
from commlib.objects.walk import metadata_of, with_metadata
from commlib.trees.layout import MAX_DIMS, SMALL, Layout
from commlib.wire import values as value_codec
from commlib.wire.formats import format_of
from commlib.wire.outline import (
    MAX_DEPTH,
    MAX_NODES,
    ClassNode,
    DictNode,
    ListNode,
    Node,
    TupleNode,
    field_step,
    index_step,
    paths,
)
from commlib.wire.scalars import encode, is_scalar, portable

# What a tree is taken apart for: to be built elsewhere; to fill the receivers' own objects, which
# spares registering them; or to be reduced or joined, and built again in the caller's own classes.
MESSAGE, FILL, REDUCE, JOIN = range(4)

Make = Callable[[Any, Any], Any]  # builds a dict's or a class's node from its built items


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
    """A message's outline and leaves. A large array that appears twice is listed once.

    `root` is what errors call the message.
    """

    def __init__(self, obj: Any, root: str = "obj", purpose: int = MESSAGE) -> None:
        self.arrays: list[Any] = []
        self.classes: list[ClassNode] = []
        self.leaves: list[Leaf] = []
        self.scalars: list[Any] = []
        self.on_gpu = False  # whether any array is
        self._seen: dict[Hashable, int] = {}
        self._nodes = 0
        self._purpose = purpose
        # For each dict and class, innermost first, if the caller's own are to be built again.
        self._makers: list[own.Maker | None] | None = [] if purpose and purpose != FILL else None
        self.unregistered: type | None = None  # a class that only a receiver's `out` can stand for
        try:
            self.tree = self._visit(obj, 0)
        except _Refused as refused:
            raise refused.explain(root) from None

    def layout(self, direct: bool) -> Layout:
        return Layout(self.tree, self.leaves, direct, self.classes)

    def make(self) -> Make | None:
        """Gives what lets `build` make one tree in the caller's own classes."""
        if self._makers is None or not any(self._makers):
            return None
        return own.in_turn(self._makers)

    def _visit(self, value: Any, depth: int) -> Node:
        kind = type(value)
        if kind is list or kind is tuple:
            return (ListNode if kind is list else TupleNode)(self._items(value, value, depth, None))
        if (recipe := classes.registered(kind)) is not None:
            return self._object(value, recipe, depth)
        if is_scalar(value):
            return self._scalar(value)
        if kind is not dict and (adapter := adapter_for(value)) is not None:
            return self._array(adapter.settled(value), adapter, depth)
        if isinstance(value, Mapping):
            return self._mapping(value, depth)
        recipe = classes.own_recipe(type(value)) if self._purpose else None
        if recipe is None:
            raise _Refused(classes.refusal(type(value)))
        self.unregistered = self.unregistered or type(value)
        return self._own_object(value, recipe, depth)

    def _mapping(self, value: Any, depth: int) -> Node:
        keys, values = [], []
        for key, item in value.items():
            keys.append(key if type(key) is str else _checked_key(key, depth))
            values.append(item)
        items = self._items(value, values, depth, None)
        if self._makers is not None:
            self._makers.append(None if type(value) is dict else own.mapping_maker(value))
        elif type(value) is not dict and (metadata := metadata_of(value)) is not None:
            return DictNode(items, keys, _encoded_metadata(metadata))
        return DictNode(items, keys)

    def _object(self, value: Any, recipe: Recipe, depth: int) -> Node:
        if self._makers is not None:
            return self._own_object(value, classes.own_recipe(type(value)) or recipe, depth)
        keys, values = recipe.split(value)
        fields = recipe.fields or [str(key) for key in keys]
        self.classes.append(
            ClassNode(self._items(value, values, depth, fields), recipe.name, fields)
        )
        return self.classes[-1]

    def _own_object(self, value: Any, recipe: Recipe, depth: int) -> Node:
        if self._purpose == REDUCE and not recipe.reducible:
            raise _Refused(f"a {recipe.name}, which cannot be reduced")
        fields, values, static, maker = own.split(recipe, value)
        items = self._items(value, values, depth, fields)
        if self._makers is not None:
            self._makers.append(maker)
        self.classes.append(ClassNode(items, recipe.name, fields, static))
        return self.classes[-1]

    def _items(self, container: Any, values: Any, depth: int, fields: Any) -> list[Any]:
        if depth >= MAX_DEPTH:
            raise _Refused(f"nested more than {MAX_DEPTH} deep", UsageError)
        self._nodes += len(values)
        if self._nodes > MAX_NODES:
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
            self.scalars.append(portable(value))
        except UnsupportedType as error:
            raise _Refused(str(error)) from None
        return -len(self.scalars)

    def _array(self, value: Any, adapter: Adapter, depth: int) -> int:
        leaf = _leaf_of(value, adapter)
        if len(leaf.shape) > MAX_DIMS:
            raise _Refused(f"an array of more than {MAX_DIMS} dimensions")
        index = len(self.arrays)
        if depth and leaf.nbytes > SMALL and self._purpose != JOIN:
            first = self._seen.setdefault((leaf.spec, adapter.identity(value)), index)
            if first != index:
                return first
        leaf.adapter, leaf.array = adapter, value
        self.on_gpu = self.on_gpu or leaf.format.on_gpu
        self.arrays.append(value)
        self.leaves.append(leaf)
        return index


def _leaf_of(array: Any, adapter: Adapter) -> Leaf:
    if (plain := adapter.plain(array)) is not None:
        name, shape, data = plain
        leaf = Leaf(format_of(adapter.name, name, False), tuple(shape), len(data))
        leaf.data = data
        return leaf
    try:
        framework, name, shape, on_gpu = adapter.describe(array)
    except UnsupportedType as error:
        raise _Refused(str(error)) from None
    return Leaf(format_of(framework, name, on_gpu), tuple(shape), array.nbytes)


def _encoded_metadata(metadata: Any) -> bytes:
    try:
        return encode(value_codec.nested(metadata))
    except UnsupportedType as error:
        raise _Refused(f"a dict whose _metadata holds {error}. dict(...) leaves it out") from None


def _checked_key(key: Any, depth: int) -> Any:
    if type(key) is tuple and depth < MAX_DEPTH:
        return tuple([_checked_key(part, depth + 1) for part in key])
    if not (is_scalar(key) or isinstance(key, Enum)):
        raise _Refused(f"a mapping with a {type(key).__name__} as a key, which cannot travel")
    try:
        portable(key)
    except UnsupportedType as error:
        raise _Refused(f"a mapping with a key that is {error}") from None
    return key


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
        return arrays[node] if node >= 0 else scalars[~node]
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
        for path, index in islice(paths(layout.tree, ""), most + 1)
    ]
    return ", ".join([*parts[:most], "..."] if len(parts) > most else parts) or "empty"
