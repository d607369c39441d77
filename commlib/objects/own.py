"""Takes apart an object that never leaves its rank, as in a reduction: only its data travels."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from commlib.objects.classes import own_recipe
from commlib.objects.recipes import Recipe
from commlib.objects.walk import metadata_of, with_metadata

Maker = Callable[[Any], Any]  # builds an object like the caller's, from a list or dict of data

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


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


def split(recipe: Recipe, obj: Any) -> tuple[list[str], list[Any], str, Maker]:
    """Gives the data's fields and values, the static part as text, and the way back."""
    keys, values = recipe.split(obj)
    fields = [str(key) for key in keys]
    count = len(values) - (recipe.static is not None)
    static = values[count:]

    def make(data: list[Any]) -> Any:
        return recipe.build(fields, data + static)

    return fields[:count], values[:count], _described(static[0]) if static else "", make


def mapping_maker(mapping: Mapping[Any, Any]) -> Maker:
    """A mapping that is a pytree keeps its class. Any other becomes a dict, as in a message."""
    metadata, recipe = metadata_of(mapping), own_recipe(type(mapping))
    if metadata is None and recipe is not None and recipe.static is not None:
        keys, values = recipe.split(mapping)
        items = dict(mapping.items())
        if len(keys) == len(items) + 1 and all(
            key in items and items[key] is value for key, value in zip(keys[:-1], values)
        ):
            fields, static = [str(key) for key in keys], values[-1]
            return lambda data: recipe.build(fields, [*map(data.get, keys[:-1]), static])
    return partial(with_metadata, metadata=metadata)


def in_turn(makers: list[Maker | None]) -> Callable[[Any, Any], Any]:
    """Gives a function that hands each container's data to the next maker, if that has one."""
    remaining = iter(makers)
    return lambda _, data: data if (maker := next(remaining)) is None else maker(data)
