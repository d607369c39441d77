"""Matches a caller's `out` against a message's header."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from typing import Any

from numpy import ndarray

from commlib import primitives
from commlib.arrays import ADAPTERS, adapter_for, adapter_named
from commlib.arrays.adapter import Adapter, show
from commlib.arrays.dtypes import Array
from commlib.errors import CommError, MismatchError, UnsupportedType, UsageError
from commlib.wire import classes
from commlib.wire.layout import SMALL, Layout, Leaf
from commlib.wire.outline import MAX_DEPTH, Branch, ClassNode, DictNode, Node, steps
from commlib.wire.scalars import is_scalar

_SMALL = SMALL  # a C number, once compiled
_NUMPY = adapter_named("numpy")
_NONE: Sequence[Any] = ()


class _Unfit(Exception):
    def __init__(self, reason: str, kind: type[CommError] = MismatchError) -> None:
        self.reason = reason
        self.kind = kind
        self.path = ""


class Target:
    """An array of `out`. `data` is a contiguous buffer on its memory, if one was at hand."""

    def set_up(self, adapter: Adapter, array: Any, on_gpu: bool, data: Any) -> Target:
        self.adapter = adapter
        self.array = array
        self.on_gpu = on_gpu
        self.data = data
        self.tied: Sequence[Target] = _NONE  # further arrays of `out` that get the same values
        return self

    def memory(self, leaf: Leaf) -> memoryview | None:
        """Gives the array's bytes, if a host payload can land straight in them."""
        if self.data is not None or self.on_gpu:
            return None if self.on_gpu else primitives.memory_of(self.data)
        view = self.adapter.target(self.array)
        fits = view.flags.c_contiguous and view.dtype == leaf.format.dtype
        return primitives.memory_of(view) if fits else None

    def fill(self, values: Array | None) -> None:
        """Copies values into a host array. None says that they have landed there already."""
        if values is not None:
            self.adapter.target(self.array)[...] = values
        if self.adapter is not _NUMPY:
            self.adapter.changed(self.array)


class OutTree:
    """Finds the array of `out` for each of a message's arrays, or raises. Changes nothing."""

    def set_up(self, layout: Layout, out: Any) -> OutTree:
        self.root = out
        self.targets: list[Target] = []
        self.on_gpu = False  # whether any target is
        self._layout = layout
        self._claimed: dict[Hashable, int] | None = None
        try:
            self._visit(layout.outline().tree, out)
        except _Unfit as unfit:
            raise unfit.kind(f"out{unfit.path} {unfit.reason}") from None
        return self

    def _visit(self, node: Any, value: Any) -> None:
        if type(node) is int:
            if node >= 0:
                self._array(node, value)
            elif not is_scalar(value):
                raise _Unfit(f"is a {type(value).__name__} but the message holds a scalar")
            return
        children = _children(node, value)
        for position, item in enumerate(node.items):
            try:
                self._visit(item, children[position])
            except _Unfit as unfit:
                unfit.path = steps(node)[position] + unfit.path
                raise

    def _array(self, index: int, value: Any) -> None:
        leaf = self._layout.leaves[index]
        target = _target_for(leaf, value)
        if leaf.nbytes > _SMALL and value is not self.root and self._is_repeated(index, target):
            return
        self.on_gpu = self.on_gpu or target.on_gpu
        if index == len(self.targets):
            self.targets.append(target)
        else:
            first = self.targets[index]
            first.tied = [*first.tied, target]

    def _is_repeated(self, index: int, target: Target) -> bool:
        """True if the array is tied on both sides, and so has its target already."""
        if self._claimed is None:
            self._claimed = {}
        adapter, array = target.adapter, target.array
        identity = (adapter.describe(array), adapter.identity(array))
        if identity not in self._claimed:
            self._claimed[identity] = index
            return False
        if self._claimed[identity] != index:
            other = self._layout.path_of(self._claimed[identity], "out")
            raise _Unfit(f"is tied to {other}, but the message holds two separate arrays")
        return True


def match(layout: Layout, out: Any) -> OutTree:
    tree = OutTree.__new__(OutTree)
    return tree.set_up(layout, out)


def _target_for(leaf: Leaf, value: Any) -> Target:
    target = Target.__new__(Target)
    flat = type(value) is ndarray and primitives.is_flat(value, leaf.format.dtype, True)
    if flat and primitives.shape_of(value) == leaf.shape:
        return target.set_up(_NUMPY, value, False, value)
    adapter = adapter_for(value)
    if adapter is None:
        raise _Unfit(f"is a {type(value).__name__} but the message holds {show(leaf.spec)}")
    if (plain := adapter.plain(value)) is not None:
        name, shape, data = plain
        if name == leaf.format.name and shape == leaf.shape and not data.readonly:
            return target.set_up(adapter, value, False, data)
    try:
        own = adapter.describe(value)
    except UnsupportedType as error:
        raise _Unfit(f"is {error}", UnsupportedType) from None
    if own[1] != leaf.format.name or own[2] != leaf.shape:
        raise _Unfit(f"is {show(own)} but the message holds {show(leaf.spec)}")
    if (reason := adapter.unwritable(value)) is not None:
        raise _Unfit(f"is {reason}", UsageError)
    return target.set_up(adapter, value, own[3], None)


def runs_users_code(out: Any, depth: int = 0) -> bool:
    """False if `out` holds only built-in containers, scalars and known arrays."""
    kind = type(out)
    if kind is dict or kind is list or kind is tuple:
        children = out.values() if kind is dict else out
        return depth > MAX_DEPTH or any(runs_users_code(child, depth + 1) for child in children)
    return not (kind is ndarray or kind in ADAPTERS or is_scalar(out))


def _children(node: Branch, value: Any) -> Any:
    kind = type(value).__name__
    if isinstance(node, DictNode):
        if type(value) is not dict and not isinstance(value, Mapping):
            raise _Unfit(f"is a {kind} but the message holds a dict")
        if len(value) != len(node.keys) or not all(map(value.__contains__, node.keys)):
            keys = set(node.keys)
            differences = (
                ("lacks the message's keys", [key for key in node.keys if key not in value]),
                ("has the extra keys", [key for key in value if key not in keys]),
            )
            raise _Unfit(" and ".join(f"{what} {some[:8]}" for what, some in differences if some))
        mutable = type(value) is dict or isinstance(value, MutableMapping)
        if not mutable and any(map(_replaced, node.items)):
            raise _Unfit(f"is a {kind}, whose scalars cannot be replaced", UsageError)
        return [value[key] for key in node.keys]
    if isinstance(node, ClassNode):
        entry = classes.BY_CLASS.get(type(value))
        if entry is None or entry.name != node.name:
            raise _Unfit(f"is a {kind} but the message holds a {node.name}")
        return [getattr(value, field) for field in node.fields]
    if type(value) not in (list, tuple):
        raise _Unfit(f"is a {kind} but the message holds a sequence of {len(node.items)}")
    if len(value) != len(node.items):
        raise _Unfit(f"has {len(value)} items but the message holds {len(node.items)}")
    return value


def _replaced(node: Node) -> bool:
    return node < 0 if isinstance(node, int) else any(map(_replaced, node.items))


def refill(node: Node, out: Any, scalars: list[Any]) -> Any:
    """Puts the message's scalars into a matched `out`. Only tuples that hold some are rebuilt."""
    if isinstance(node, int):
        return out if node >= 0 else scalars[~node]
    old = _children(node, out)
    new = [refill(item, child, scalars) for item, child in zip(node.items, old)]
    changed = [i for i, (a, b) in enumerate(zip(old, new)) if a is not b]
    if changed and isinstance(out, tuple):
        return tuple.__new__(type(out), new)
    for i in changed:
        if isinstance(node, ClassNode):
            object.__setattr__(out, node.fields[i], new[i])
        else:
            out[node.keys[i] if isinstance(node, DictNode) else i] = new[i]
    return out
