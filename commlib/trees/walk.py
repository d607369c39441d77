"""What counts as a container in a tree, and how each kind is taken apart, built and refilled.

A container is an exact list or tuple, any mapping, or an object whose class has a recipe. It either
travels, or it *stays* with its rank, as in a reduction. Of one that stays, only the data travels:
it keeps its class and its static part, and needs no registering.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

from commlib.arrays import adapter_for
from commlib.errors import CommError, MismatchError, UsageError
from commlib.interrupts import reraise_interrupt
from commlib.objects.classes import own_recipe, registered
from commlib.objects.recipes import Recipe, Record
from commlib.wire.outline import field_step, index_step
from commlib.wire.scalars import encode, portable

Maker = Callable[[list[Any]], Any]  # builds a container from its items
Refilled = tuple[Any, bool]  # the value to use, and whether anything in it differs from before

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Unfit(Exception):
    """Collects the path to a value that cannot be taken, while the recursion unwinds."""

    def __init__(self, reason: str, kind: type[CommError] = MismatchError) -> None:
        self.reason = reason
        self.kind = kind
        self.trail: list[tuple[int, str]] = []  # (container's id, step out of it), innermost first

    def explain(self, root: str) -> CommError:
        path, seen = root, set()
        for container, step in reversed(self.trail):
            if container in seen:
                return UsageError(f"{path} contains itself, so the message is not a tree")
            seen.add(container)
            path += step
        return self.kind(f"{path} {self.reason}")


class Container:
    """A list or a tuple, with its `items` and their `keys`. The subclasses are the other kinds."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.keys: Any = range(len(value))
        self.items = list(value)

    def step(self, place: int) -> str:
        """Says how a path goes on to one of the items."""
        return index_step(self.keys[place])

    def maker(self) -> Maker:
        """Gives what builds another such container, which later changes to this one leave alone."""
        return tuple if type(self.value) is tuple else list

    def arrange(self, keys: list[Any]) -> bool:
        """Puts the items in the order of these keys. False if the container has other keys."""
        by_key = dict(zip(self.keys, self.items))
        if len(by_key) != len(keys) or by_key.keys() != set(keys):
            return False
        self.keys, self.items = keys, [by_key[key] for key in keys]
        return True

    def refilled(self, items: list[Refilled]) -> Refilled:
        """Puts new items in place. A container that cannot take them is built anew."""
        stale = [(place, new) for place, (new, differs) in enumerate(items) if differs]
        if not all(self._takes(place, new) for place, new in stale):
            return self.maker()([new for new, _ in items]), True
        for place, new in stale:
            if new is not self.items[place]:
                self._set(self.keys[place], new)
                self.items[place] = new
        return self.value, bool(stale)

    def _takes(self, place: int, new: Any) -> bool:
        return new is self.items[place] or isinstance(self.value, list | MutableMapping)

    def _set(self, key: Any, new: Any) -> None:
        self.value[key] = new


class Keyed(Container):
    """A mapping."""

    def __init__(self, value: Any, stays: bool) -> None:
        self.value, self._stays = value, stays
        if type(value) is dict:
            self.keys, self.items = list(value), list(value.values())
        else:
            pairs = list(value.items())  # a TensorDict's own length and iteration are over its rows
            self.keys, self.items = [key for key, _ in pairs], [item for _, item in pairs]

    def metadata(self) -> Any:
        """Gives the versions that torch attaches to a state dict, or None."""
        return getattr(self.value, "_metadata", None) if isinstance(self.value, dict) else None

    def maker(self) -> Maker:
        """A pytree that stays keeps its class. Any other mapping becomes a dict."""
        keys, metadata = self.keys, self.metadata()
        recipe = own_recipe(type(self.value)) if self._stays and metadata is None else None
        if recipe is not None and recipe.static is not None:
            (*order, _), (*parts, static) = recipe.split(self.value)
            own = dict(self.value.items())
            if len(order) == len(own) and all(
                key in own and own[key] is part for key, part in zip(order, parts)
            ):
                build = partial(recipe.build, [*map(str, order), recipe.static])
                return lambda items: build([*map(dict(zip(keys, items)).get, order), static])
        return partial(mapping_of, keys, metadata)


class Instance(Container):
    """An object that its recipe takes apart. Its keys are its fields' names.

    If the object stays, `static` describes its static part, which is then not among the items.
    """

    def __init__(self, value: Any, recipe: Recipe, stays: bool) -> None:
        keys, parts = recipe.split(value)
        self.value, self.recipe = value, recipe
        self.keys, self.items = recipe.fields or [str(key) for key in keys], parts
        self.static, self._static_parts = "" if stays else None, parts[:0]
        if stays and recipe.static is not None:
            self.keys, self.items, self._static_parts = self.keys[:-1], parts[:-1], parts[-1:]
            self.static = _described(parts[-1])

    def step(self, place: int) -> str:
        return field_step(self.keys[place])

    def maker(self) -> Maker:
        recipe, static = self.recipe, self._static_parts
        fields = self.keys + [recipe.static] * len(static)
        return lambda items: recipe.build(fields, items + static)

    def gives_copies(self) -> bool:
        """True if the items' arrays are not the object's own, so that filling them is in vain."""
        if isinstance(self.recipe, Record):
            return False
        again = Instance(self.value, self.recipe, self.static is not None)
        again.arrange(self.keys)
        return _memory_in(self.items) != _memory_in(again.items)

    def _takes(self, place: int, new: Any) -> bool:
        """An item that is no attribute may have been made only for the walk, as by `to_tree`."""
        field, old = self.keys[place], self.items[place]
        is_settable = new is old or field in self.recipe.attributes()
        return is_settable and getattr(self.value, field, self) is old

    def _set(self, key: Any, new: Any) -> None:
        object.__setattr__(self.value, key, new)


def opened(value: Any, stays: bool = False) -> Container | None:
    """Takes a container apart, and gives None for any other value.

    An array or a scalar may also be a pytree, so a caller that passes `stays` rules those out.
    """
    kind = type(value)
    if kind is list or kind is tuple:
        return Container(value)
    recipe = registered(kind)
    if recipe is None and (kind is dict or isinstance(value, Mapping)):
        return Keyed(value, stays)
    recipe = own_recipe(kind) if stays else recipe
    return None if recipe is None else Instance(value, recipe, stays)


def leaves(obj: Any) -> Iterator[Any]:
    """Yields a message's leaves, in an order that is the same before and after it travels."""
    if (container := opened(obj)) is None:
        yield obj
    else:
        for item in container.items:
            yield from leaves(item)


def mapped(function: Callable[[Any], Any], obj: Any) -> Any:
    """Gives the message as it would arrive, with `function(leaf)` in place of each leaf."""
    if (container := opened(obj)) is None:
        return function(obj)
    return container.maker()([mapped(function, item) for item in container.items])


def mapping_of(keys: list[Any], metadata: Any, items: list[Any]) -> dict[Any, Any]:
    if metadata is None:
        return dict(zip(keys, items))
    state = OrderedDict(zip(keys, items))  # unlike a class of commlib's, `torch.load` accepts it
    vars(state)["_metadata"] = metadata
    return state


def differs(new: Any, old: Any) -> bool:
    """Compares scalars by their bytes, which tell -0.0 from 0.0 and find a NaN equal to itself."""
    try:
        return type(new) is not type(old) or encode(portable(new)) != encode(portable(old))
    except CommError as error:  # the old one cannot travel
        reraise_interrupt(error)
        return True


def _memory_in(items: list[Any]) -> list[Any]:
    found = [(adapter_for(leaf), leaf) for leaf in leaves(items)]
    return [
        adapter.identity(leaf)
        for adapter, leaf in found
        if adapter is not None and not adapter.immutable and 0 not in leaf.shape
    ]


def _described(static: Any) -> str:
    """Gives a text that is equal in two processes if the values are."""
    if isinstance(static, dict):
        return _described(sorted((_described(k), _described(v)) for k, v in static.items()))
    if isinstance(static, set | frozenset):
        return f"{{{', '.join(sorted(map(_described, static)))}}}"
    if isinstance(static, list | tuple):
        return f"({', '.join(map(_described, static))})"
    text = repr(static.tolist() if hasattr(type(static), "tolist") else static)
    return _ADDRESS.sub("", text).encode(errors="backslashreplace").decode()
