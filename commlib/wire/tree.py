"""Taking a message apart into a header, scalars and arrays, and putting it together again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any

from numpy import generic, ndarray

from commlib import primitives
from commlib.arrays import adapter_for, adapter_named
from commlib.arrays.adapter import Adapter, show
from commlib.arrays.dtypes import NUMERIC, DType
from commlib.errors import UnsupportedType, UsageError
from commlib.wire import classes
from commlib.wire import layout as layouts
from commlib.wire import scalars as scalar_codec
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
    index_step,
    paths,
)
from commlib.wire.scalars import encode, is_scalar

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

    def set_up(self, obj: Any, root: str) -> Flat:
        self.arrays: list[Any] = []
        self.leaves: list[Leaf] = []
        self.scalars: list[Any] = []
        self.on_gpu = False  # whether any array is
        self._seen: dict[Hashable, int] | None = None
        self._nodes = 0
        try:
            self.tree = self._visit(obj, 0)
        except _Refused as refused:
            raise refused.explain(root) from None
        return self

    def layout(self, direct: bool) -> Layout:
        return layouts.new_layout(self.leaves, encode(self.tree), direct)

    def _visit(self, value: Any, depth: int) -> Any:
        """Gives the value's node, as the tuple that encodes to it."""
        kind = type(value)
        if kind is ndarray:
            return self._array(value, _NUMPY, depth)
        if scalar_codec.is_plain(kind):
            return self._scalar(value)
        if kind is list:
            return (LIST, self._items(value, value, depth))
        if kind is tuple:
            return (TUPLE, self._items(value, value, depth))
        if kind is not dict:
            if (adapter := adapter_for(value)) is not None:
                return self._array(value, adapter, depth)
            if (entry := classes.BY_CLASS.get(kind)) is not None:
                values = [getattr(value, field) for field in entry.fields]
                return (CLASS, self._items(value, values, depth), entry.name, entry.fields)
            if isinstance(value, generic):
                return self._scalar(value)
            if not isinstance(value, Mapping):
                raise _unsupported(kind)
        keys, values = [], []
        for key, item in value.items():
            keys.append(key if type(key) is str and primitives.is_ascii(key) else _key(key, depth))
            values.append(item)
        return (DICT, self._items(value, values, depth), keys)

    def _items(self, container: Any, values: Any, depth: int) -> list[Any]:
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
            refused.trail.append((id(container), _step(container, len(items))))
            raise
        return items

    def _scalar(self, value: Any) -> int:
        try:
            self.scalars.append(scalar_codec.portable(value))
        except UnsupportedType:
            raise _Refused(f"a NumPy scalar of dtype {value.dtype}, which cannot travel") from None
        return -len(self.scalars)

    def _array(self, value: Any, adapter: Adapter, depth: int) -> int:
        leaf = _leaf_of(value, adapter)
        if len(leaf.shape) > _MAX_DIMS:
            raise _Refused(f"an array of more than {MAX_DIMS} dimensions")
        index = len(self.arrays)
        if depth and leaf.nbytes > _SMALL:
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


def flatten(obj: Any, root: str = "obj") -> Flat:
    """`root` is what errors call the message."""
    flat = Flat.__new__(Flat)
    return flat.set_up(obj, root)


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


def _unsupported(kind: type) -> _Refused:
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    if classes.fields_of(kind) is not None:
        return _Refused(f"a {name}; call commlib.register on that class, on both sides")
    return _Refused(
        f"a {name}, which cannot travel. A message is a tree of dict, list and tuple, "
        "with arrays, NumPy scalars, None, bool, int, float, str and bytes as leaves"
    )


def _key(key: Any, depth: int) -> Any:
    if type(key) is tuple and depth < MAX_DEPTH:
        return [_key(part, depth + 1) for part in key]
    if not is_scalar(key):
        raise _Refused(f"a mapping with a {type(key).__name__} as a key, which cannot travel")
    try:
        return scalar_codec.portable(key)
    except UnsupportedType:
        raise _Refused(f"a mapping with a {key.dtype} as a key, which cannot travel") from None


def _step(container: Any, position: int) -> str:
    if (entry := classes.BY_CLASS.get(type(container))) is not None:
        return f".{entry.fields[position]}"
    if isinstance(container, Mapping):
        return index_step(next(islice(container, position, None)))
    return index_step(position)


def build(node: Any, arrays: list[Any], scalars: Sequence[Any]) -> Any:
    """Builds the message that has this tree and these leaves."""
    kind = type(node)
    if kind is int:
        index = node
        return arrays[index] if index >= 0 else scalars[~index]
    children = node.items
    if kind is DictNode:
        keys = node.keys
        return {key: build(children[place], arrays, scalars) for place, key in enumerate(keys)}
    items = [build(child, arrays, scalars) for child in children]
    if kind is ClassNode:
        return classes.look_up(node.name, node.fields).build(items)
    return items if kind is ListNode else tuple(items)


def summary(layout: Layout, most: int = 4) -> str:
    """Gives a line that lets a person recognise the message."""
    parts = [
        f"{path} {show(layout.leaves[index].spec) if index >= 0 else 'scalar'}".lstrip()
        for path, index in islice(paths(layout.outline().tree, ""), most + 1)
    ]
    return ", ".join([*parts[:most], "..."] if len(parts) > most else parts) or "empty"
