"""Taking a message apart into a header, scalars and arrays, and putting it together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any

from commlib._kernel import Leaf
from commlib.arrays import adapter_for
from commlib.arrays.adapter import Adapter, show
from commlib.errors import CommError, UnsupportedType, UsageError
from commlib.objects import classes
from commlib.trees.layout import MAX_DIMS, SMALL, Layout
from commlib.trees.walk import Container, Instance, Keyed, Maker, Unfit, mapping_of, opened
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
    paths,
)
from commlib.wire.scalars import encode, is_scalar, portable

# What a tree is taken apart for: to be built elsewhere; to fill the receivers' own objects, which
# spares registering them; or to be reduced or joined, and built again in the caller's own classes.
MESSAGE, FILL, REDUCE, JOIN = range(4)
_BUILT_IN = frozenset({dict, list, tuple})  # which are never leaves

Make = Callable[[Any, list[Any]], Any]  # builds a dict's or a class's node from its built items


def as_sent(node: Any, items: list[Any]) -> Any:
    """Builds a dict or an object as a receiver does, who has only the message."""
    if type(node) is ClassNode:
        return classes.look_up(node.name, node.fields).build(node.fields, items)
    return mapping_of(node.keys, node.metadata and value_codec.decode(node.metadata), items)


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
        self._makers: list[Maker | None] | None = [] if purpose and purpose != FILL else None
        self.unregistered: type | None = None  # a class that only a receiver's `out` can stand for
        try:
            self.tree = self._visit(obj, 0)
        except Unfit as unfit:
            raise unfit.explain(root) from None

    def layout(self, direct: bool) -> Layout:
        return Layout(self.tree, self.leaves, direct, self.classes)

    def make(self) -> Make:
        """Gives what lets `build` make one reduced or joined tree in the caller's own classes."""
        assert self._makers is not None
        makers = iter(self._makers)
        return lambda node, items: (next(makers) or partial(as_sent, node))(items)

    def _visit(self, value: Any, depth: int) -> Node:
        kind, stays = type(value), self._makers is not None
        if kind not in _BUILT_IN and classes.registered(kind) is None:
            if is_scalar(value):
                return self._scalar(value)
            if (adapter := adapter_for(value)) is not None:
                return self._array(adapter.settled(value), adapter, depth)
            stays = self._purpose != MESSAGE
        container = opened(value, stays)
        if container is None:
            raise _refusal(classes.refusal(kind))
        if type(container) is Keyed:
            return self._mapping(container, depth)
        if type(container) is Instance:
            return self._object(container, depth)
        return (ListNode if kind is list else TupleNode)(self._items(container, depth))

    def _mapping(self, mapping: Keyed, depth: int) -> Node:
        for key in mapping.keys:
            if type(key) is not str:
                _check_key(key, depth)
        items, is_dict = self._items(mapping, depth), type(mapping.value) is dict
        if self._makers is not None:
            self._makers.append(None if is_dict else mapping.maker())
        elif not is_dict and (metadata := mapping.metadata()) is not None:
            return DictNode(items, mapping.keys, _encoded_metadata(metadata))
        return DictNode(items, mapping.keys)

    def _object(self, obj: Instance, depth: int) -> Node:
        if self._purpose == REDUCE and not obj.recipe.reducible:
            raise _refusal(f"a {obj.recipe.name}, which cannot be reduced")
        if self._purpose and classes.registered(kind := type(obj.value)) is None:
            self.unregistered = self.unregistered or kind
        items = self._items(obj, depth)
        if self._makers is not None:
            self._makers.append(obj.maker())
        self.classes.append(ClassNode(items, obj.recipe.name, obj.keys, obj.static))
        return self.classes[-1]

    def _items(self, container: Container, depth: int) -> list[Any]:
        if depth >= MAX_DEPTH:
            raise _refusal(f"nested more than {MAX_DEPTH} deep", UsageError)
        self._nodes += len(container.items)
        if self._nodes > MAX_NODES:
            raise _refusal(f"past the limit of {MAX_NODES:,} values in a message", UsageError)
        items: list[Any] = []
        try:
            for value in container.items:
                items.append(self._visit(value, depth + 1))
        except Unfit as unfit:
            unfit.trail.append((id(container.value), container.step(len(items))))
            raise
        return items

    def _scalar(self, value: Any) -> int:
        try:
            self.scalars.append(portable(value))
        except UnsupportedType as error:
            raise _refusal(str(error)) from None
        return -len(self.scalars)

    def _array(self, value: Any, adapter: Adapter, depth: int) -> int:
        leaf = _leaf_of(value, adapter)
        if len(leaf.shape) > MAX_DIMS:
            raise _refusal(f"an array of more than {MAX_DIMS} dimensions")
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


def _refusal(what: str, kind: type[CommError] = UnsupportedType) -> Unfit:
    return Unfit(f"is {what}", kind)


def _leaf_of(array: Any, adapter: Adapter) -> Leaf:
    if (plain := adapter.plain(array)) is not None:
        name, shape, data = plain
        leaf = Leaf(format_of(adapter.name, name, False), tuple(shape), len(data))
        leaf.data = data
        return leaf
    try:
        framework, name, shape, on_gpu = adapter.describe(array)
    except UnsupportedType as error:
        raise _refusal(str(error)) from None
    return Leaf(format_of(framework, name, on_gpu), tuple(shape), array.nbytes)


def _encoded_metadata(metadata: Any) -> bytes:
    try:
        return encode(value_codec.nested(metadata))
    except UnsupportedType as error:
        raise _refusal(f"a dict whose _metadata holds {error}. dict(...) leaves it out") from None


def _check_key(key: Any, depth: int) -> None:
    if type(key) is tuple and depth < MAX_DEPTH:
        for part in key:
            _check_key(part, depth + 1)
        return
    if not (is_scalar(key) or isinstance(key, Enum)):
        raise _refusal(f"a mapping with a {type(key).__name__} as a key, which cannot travel")
    try:
        portable(key)
    except UnsupportedType as error:
        raise _refusal(f"a mapping with a key that is {error}") from None


def build(node: Any, arrays: list[Any], scalars: Sequence[Any], make: Make) -> Any:
    """Builds the message that has this tree and these leaves."""
    kind = type(node)
    if kind is int:
        return arrays[node] if node >= 0 else scalars[~node]
    items = [build(child, arrays, scalars, make) for child in node.items]
    return items if kind is ListNode else tuple(items) if kind is TupleNode else make(node, items)


def summary(layout: Layout, most: int = 4) -> str:
    """Gives a line that lets a person recognise the message."""
    parts = [
        f"{path} {show(layout.leaves[index].spec) if index >= 0 else 'scalar'}".lstrip()
        for path, index in islice(paths(layout.tree, ""), most + 1)
    ]
    return ", ".join([*parts[:most], "..."] if len(parts) > most else parts) or "empty"
