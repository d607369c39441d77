"""Matching a caller's `out` against a message's header."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

import numpy as np

from commlib.arrays import adapter_for, adapter_named
from commlib.arrays.adapter import Adapter, show
from commlib.errors import CommError, MismatchError, UnsupportedType, UsageError
from commlib.wire import classes
from commlib.wire.header import SMALL, Branch, ClassNode, DictNode, Layout, Node, steps
from commlib.wire.scalars import is_scalar

Slot = tuple[Adapter, Any, bool]  # an array of `out`, and whether it is on a GPU

_NUMPY = adapter_named("numpy")


class _Unfit(Exception):
    def __init__(self, reason: str, kind: type[CommError] = MismatchError) -> None:
        self.reason = reason
        self.kind = kind
        self.path = ""


def match(layout: Layout, out: Any) -> list[list[Slot]]:
    """For each of the message's arrays, the arrays of `out` to fill. Changes nothing."""
    matcher = _Matcher(layout)
    try:
        matcher.visit(layout.tree, out)
    except _Unfit as unfit:
        raise unfit.kind(f"out{unfit.path} {unfit.reason}") from None
    return matcher.slots


class _Matcher:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.slots: list[list[Slot]] = [[] for _ in layout.specs]
        self.claimed: dict[Hashable, int] = {}

    def visit(self, node: Node, value: Any) -> None:
        if isinstance(node, int):
            if node >= 0:
                self.array(node, value)
            elif not is_scalar(value):
                raise _Unfit(f"is a {type(value).__name__} but the message holds a scalar")
            return
        specs, dtypes, slots = self.layout.specs, self.layout.dtypes, self.slots
        for position, (item, child) in enumerate(zip(node.items, _children(node, value))):
            # Small NumPy arrays come by the hundred, so they skip the general steps.
            if (
                type(child) is np.ndarray
                and type(item) is int
                and item >= 0
                and child.shape == specs[item][2]
                and child.dtype is dtypes[item]
                and child.flags.carray
                and child.nbytes <= SMALL
            ):
                slots[item].append((_NUMPY, child, False))
                continue
            try:
                self.visit(item, child)
            except _Unfit as unfit:
                unfit.path = steps(node)[position] + unfit.path
                raise

    def array(self, index: int, value: Any) -> None:
        spec = self.layout.specs[index]
        adapter = adapter_for(value)
        if adapter is None:
            raise _Unfit(f"is a {type(value).__name__} but the message holds {show(spec)}")
        try:
            own = adapter.describe(value)
        except UnsupportedType as error:
            raise _Unfit(f"is {error}", UnsupportedType) from None
        if own[1] != spec[1] or own[2] != spec[2]:
            raise _Unfit(f"is {show(own)} but the message holds {show(spec)}")
        if (reason := adapter.unwritable(value)) is not None:
            raise _Unfit(f"is {reason}", UsageError)
        if self.layout.sizes[index] > SMALL and not isinstance(self.layout.tree, int):
            identity = (own, adapter.identity(value))
            if identity in self.claimed:
                if self.claimed[identity] == index:
                    return  # tied on both sides
                other = self.layout.path_of(self.claimed[identity], "out")
                raise _Unfit(f"is tied to {other}, but the message holds two separate arrays")
            self.claimed[identity] = index
        self.slots[index].append((adapter, value, own[3]))


def _children(node: Branch, value: Any) -> Any:
    kind = type(value).__name__
    if isinstance(node, DictNode):
        if not isinstance(value, Mapping):
            raise _Unfit(f"is a {kind} but the message holds a dict")
        if len(value) != len(node.keys) or not all(map(value.__contains__, node.keys)):
            keys = set(node.keys)
            differences = (
                ("lacks the message's keys", [key for key in node.keys if key not in value]),
                ("has the extra keys", [key for key in value if key not in keys]),
            )
            raise _Unfit(" and ".join(f"{what} {some[:8]}" for what, some in differences if some))
        if not isinstance(value, MutableMapping) and any(map(_replaced, node.items)):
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
