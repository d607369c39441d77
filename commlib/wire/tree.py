"""Taking a message apart into a header, scalars and arrays, and putting it together again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from commlib.arrays import ADAPTERS, adapter_for, adapter_named
from commlib.arrays.adapter import Adapter, Spec, show
from commlib.arrays.dtypes import NAMES
from commlib.errors import UnsupportedType, UsageError
from commlib.wire import classes
from commlib.wire.header import (
    MAX_DEPTH,
    MAX_DIMS,
    MAX_NODES,
    SMALL,
    ClassNode,
    DictNode,
    Layout,
    ListNode,
    Node,
    TupleNode,
    index_step,
    layout_of,
    leaves,
)
from commlib.wire.scalars import PLAIN, encode, is_scalar, portable

_NUMPY = adapter_named("numpy")
_NOT_PLAIN = (None, (), None)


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
    """A message's leaves. A large array that appears twice is listed once."""

    def __init__(self, obj: Any, root: str = "obj") -> None:
        self.arrays: list[Any] = []
        self.adapters: list[Adapter] = []
        self.specs: list[Spec] = []
        self.scalars: list[Any] = []
        self.small: list[Any] = []  # buffers of small host arrays; perhaps not of them all
        self.small_bytes = 0
        self._seen: dict[Hashable, int] = {}
        self._nodes = 0
        try:
            self.tree = self._visit(obj, 0)
        except _Refused as refused:
            raise refused.explain(root) from None

    def layout(self, direct: bool) -> Layout:
        return layout_of(encode((self.tree, self.specs, direct)))

    def _visit(self, value: Any, depth: int) -> Node:
        kind = type(value)
        if kind in PLAIN:
            return self._scalar(value)
        if kind is list:
            return ListNode(self._items(value, value, depth))
        if kind is tuple:
            return TupleNode(self._items(value, value, depth))
        if kind is not dict and (adapter := adapter_for(value)) is not None:
            return self._array(value, adapter, depth)
        if (entry := classes.BY_CLASS.get(kind)) is not None:
            values = [getattr(value, field) for field in entry.fields]
            return ClassNode(self._items(value, values, depth), entry.name, entry.fields)
        if isinstance(value, Mapping):
            keys = [k if type(k) is str and k.isascii() else _key(k, depth) for k in value]
            return DictNode(self._items(value, value.values(), depth), keys)
        if isinstance(value, np.generic):
            return self._scalar(value)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        if classes.fields_of(kind) is not None:
            raise _Refused(f"a {name}; call commlib.register on that class, on both sides")
        raise _Refused(
            f"a {name}, which cannot travel. A message is a tree of dict, list and tuple, "
            "with arrays, NumPy scalars, None, bool, int, float, str and bytes as leaves"
        )

    def _items(self, container: Any, values: Iterable[Any], depth: int) -> list[Node]:
        if depth >= MAX_DEPTH:
            raise _Refused(f"nested more than {MAX_DEPTH} deep", UsageError)
        self._nodes += len(container) if type(values) is not list else len(values)
        if self._nodes > MAX_NODES:
            raise _Refused(f"past the limit of {MAX_NODES:,} values in a message", UsageError)
        items: list[Node] = []
        arrays, adapters, specs, small = self.arrays, self.adapters, self.specs, self.small
        ndarray, name_of, total = np.ndarray, NAMES.get, 0
        buffer: Any
        try:
            for value in values:
                # Small host arrays come by the hundred, so they skip the general steps.
                if type(value) is ndarray:
                    adapter, buffer = _NUMPY, value
                    name, shape = name_of(value.dtype), value.shape
                elif (known := ADAPTERS.get(type(value))) is None:
                    items.append(self._visit(value, depth + 1))
                    continue
                else:
                    adapter = known
                    name, size, buffer = known.plain(value) or _NOT_PLAIN
                    shape = tuple(size)
                if name and 0 < (nbytes := buffer.nbytes) <= SMALL and len(shape) <= MAX_DIMS:
                    items.append(len(arrays))
                    arrays.append(value)
                    adapters.append(adapter)
                    specs.append((adapter.name, name, shape, False))
                    small.append(buffer)
                    total += nbytes
                else:
                    items.append(self._array(value, adapter, depth + 1))
        except _Refused as refused:
            refused.trail.append((id(container), _step(container, len(items))))
            raise
        self.small_bytes += total
        return items

    def _scalar(self, value: Any) -> int:
        try:
            self.scalars.append(portable(value))
        except UnsupportedType:
            raise _Refused(f"a NumPy scalar of dtype {value.dtype}, which cannot travel") from None
        return -len(self.scalars)

    def _array(self, value: Any, adapter: Adapter, depth: int) -> int:
        try:
            spec = adapter.describe(value)
        except UnsupportedType as error:
            raise _Refused(str(error)) from None
        if len(spec[2]) > MAX_DIMS:
            raise _Refused(f"an array of more than {MAX_DIMS} dimensions")
        index = len(self.arrays)
        if depth and value.nbytes > SMALL:
            first = self._seen.setdefault((spec, adapter.identity(value)), index)
            if first != index:
                return first
        self.arrays.append(value)
        self.adapters.append(adapter)
        self.specs.append(spec)
        return index


def _key(key: Any, depth: int) -> Any:
    if type(key) is tuple and depth < MAX_DEPTH:
        return [_key(part, depth + 1) for part in key]
    if not is_scalar(key):
        raise _Refused(f"a mapping with a {type(key).__name__} as a key, which cannot travel")
    try:
        return portable(key)
    except UnsupportedType:
        raise _Refused(f"a mapping with a {key.dtype} as a key, which cannot travel") from None


def _step(container: Any, position: int) -> str:
    if (entry := classes.BY_CLASS.get(type(container))) is not None:
        return f".{entry.fields[position]}"
    if isinstance(container, Mapping):
        return index_step(next(islice(container, position, None)))
    return index_step(position)


def build(node: Node, arrays: list[Any], scalars: list[Any]) -> Any:
    """The message that has these leaves."""
    return _build(node, arrays + scalars[::-1] if scalars else arrays)


def _build(node: Node, values: list[Any]) -> Any:
    if isinstance(node, int):
        return values[node]
    items = [values[n] if type(n) is int else _build(n, values) for n in node.items]
    if isinstance(node, DictNode):
        return dict(zip(node.keys, items))
    if isinstance(node, ClassNode):
        return classes.look_up(node.name, node.fields).build(items)
    return items if isinstance(node, ListNode) else tuple(items)


def summary(layout: Layout, most: int = 4) -> str:
    """A line that lets a person recognise the message."""
    parts = [
        f"{path} {show(layout.specs[leaf]) if leaf >= 0 else 'scalar'}".lstrip()
        for path, leaf in islice(leaves(layout.tree, ""), most + 1)
    ]
    return ", ".join([*parts[:most], "..."] if len(parts) > most else parts) or "empty"
