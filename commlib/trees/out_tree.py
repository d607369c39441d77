"""Matches a caller's `out` against a message's header."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from numpy import ndarray

from commlib._kernel import Leaf
from commlib.arrays import ADAPTERS, adapter_for
from commlib.arrays.adapter import Adapter, show
from commlib.arrays.dtypes import Array
from commlib.arrays.memory import allocate, memory_of
from commlib.errors import UnsupportedType, UsageError
from commlib.trees.layout import SMALL, Layout
from commlib.trees.out_containers import Filled, container_for
from commlib.trees.sharing import sharing_of
from commlib.trees.walk import Instance, Unfit
from commlib.wire.outline import MAX_DEPTH
from commlib.wire.scalars import is_scalar


class Target:
    """An array of `out`. `data` is a contiguous buffer on its memory, if one was at hand."""

    def __init__(self, adapter: Adapter, array: Any, on_gpu: bool, data: memoryview | None) -> None:
        self.adapter = adapter
        self.array = array
        self.on_gpu = on_gpu
        self.data = data
        self.tied: Sequence[Target] = ()  # further arrays of `out` that get the same values
        self.staged = False  # whether its memory is in use until the message is delivered

    def memory(self, leaf: Leaf) -> memoryview | None:
        """Gives the array's bytes, if a host payload can land straight in them."""
        if self.on_gpu or self.staged:
            return None
        if self.data is not None:
            return self.data
        view = self.adapter.target(self.array)
        fits = view.flags.c_contiguous and view.dtype == leaf.format.dtype
        return memory_of(view) if fits else None

    def fill(self, values: Array | None) -> None:
        """Copies values into a host array. None says that they have landed there already."""
        if values is not None:
            self.adapter.target(self.array)[...] = values
        self.adapter.changed(self.array)


class OutTree:
    """Finds the array of `out` for each of a message's arrays, or raises. Changes nothing.

    With `takes_models`, a JAX array in `out` says where to put a new one.
    """

    def __init__(self, layout: Layout, out: Any, takes_models: bool = False) -> None:
        self.root = out
        self.targets: list[Target] = []
        self.on_gpu = False  # whether any target is
        # The values for the arrays of `out` that cannot change, and so are replaced.
        self.replacements: dict[int, Array] | None = {} if takes_models else None
        self.filled: Filled = {}
        self._layout = layout
        self._claimed: dict[Hashable, int] = {}
        try:
            self._visit(layout.tree, out)
        except Unfit as unfit:
            raise unfit.explain("out") from None
        self.sharing = sharing_of(layout, self.targets)  # None unless some targets overlap
        for target in () if self.sharing is None else self.targets:
            target.staged = True

    def _visit(self, node: Any, value: Any) -> None:
        if type(node) is int:
            if node >= 0:
                self._array(node, value)
            elif not is_scalar(value):
                raise Unfit(f"is a {type(value).__name__} but the message holds a scalar")
            return
        container = container_for(node, value)
        if isinstance(container, Instance) and container.gives_copies():
            raise Unfit(
                f"is a {type(value).__name__}, which gives out copies of its arrays, so filling "
                "them would not change it",
                UsageError,
            )
        for place, item in enumerate(node.items):
            try:
                self._visit(item, container.items[place])
            except Unfit as unfit:
                unfit.trail.append((id(node), container.step(place)))
                raise

    def _array(self, index: int, value: Any) -> None:
        leaf = self._layout.leaves[index]
        if self.replacements is not None:
            value = self._fillable(index, leaf, value)
        target = _target_for(leaf, value)
        if leaf.nbytes > SMALL and value is not self.root and self._is_repeated(index, target):
            return
        self.on_gpu = self.on_gpu or target.on_gpu
        if index == len(self.targets):
            self.targets.append(target)
        else:
            first = self.targets[index]
            first.tied = [*first.tied, target]

    def _fillable(self, index: int, leaf: Leaf, value: Any) -> Any:
        """Gives an array to fill in place of one that cannot change."""
        adapter = adapter_for(value)
        if adapter is None or not adapter.immutable:
            return value
        _check_spec(leaf, adapter, value)
        if (reason := adapter.holds(leaf.format.name)) is not None:
            raise Unfit(f"cannot be replaced exactly: {reason}", UnsupportedType)
        assert self.replacements is not None
        return self.replacements.setdefault(index, allocate(leaf.shape, leaf.format.dtype, True))

    def _is_repeated(self, index: int, target: Target) -> bool:
        """True if the array is tied on both sides, and so has its target already.

        If only `out` ties two arrays, their values are compared on arrival. A GPU's message could
        not be put back by then, so it is refused now.
        """
        adapter, array = target.adapter, target.array
        identity = (adapter.describe(array), adapter.identity(array))
        if identity not in self._claimed:
            self._claimed[identity] = index
            return False
        if self._claimed[identity] != index and self._layout.direct:
            other = self._layout.path_of(self._claimed[identity], "out")
            raise Unfit(f"is tied to {other}, but the message holds two separate arrays")
        return self._claimed[identity] == index


def _target_for(leaf: Leaf, value: Any) -> Target:
    adapter = adapter_for(value)
    if adapter is None:
        raise Unfit(f"is a {type(value).__name__} but the message holds {show(leaf.spec)}")
    if (plain := adapter.plain(value)) is not None:
        name, shape, data = plain
        if name == leaf.format.name and shape == leaf.shape and not data.readonly:
            return Target(adapter, value, False, data)
    on_gpu = _check_spec(leaf, adapter, value)
    if (reason := adapter.unwritable(value)) is not None:
        raise Unfit(f"is {reason}", UsageError)
    return Target(adapter, value, on_gpu, None)


def _check_spec(leaf: Leaf, adapter: Adapter, value: Any) -> bool:
    """Raises unless the array has the leaf's dtype and shape. True if it is on a GPU."""
    try:
        own = adapter.describe(value)
    except UnsupportedType as error:
        raise Unfit(f"is {error}", UnsupportedType) from None
    if own[1] != leaf.format.name or own[2] != leaf.shape:
        raise Unfit(f"is {show(own)} but the message holds {show(leaf.spec)}")
    return own[3]


def runs_users_code(out: Any, depth: int = 0) -> bool:
    """False if `out` holds only built-in containers, scalars and known arrays."""
    kind = type(out)
    if kind is dict or kind is list or kind is tuple:
        children = out.values() if kind is dict else out
        return depth > MAX_DEPTH or any(runs_users_code(child, depth + 1) for child in children)
    return not (kind in ADAPTERS or kind is ndarray or is_scalar(out))
