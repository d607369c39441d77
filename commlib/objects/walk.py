"""Goes over a message's leaves, in an order that is the same before and after it travels."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from commlib.objects.classes import registered


def leaves(obj: Any) -> Iterator[Any]:
    kind = type(obj)
    if (recipe := registered(kind)) is not None:
        children = recipe.split(obj)[1]
    elif isinstance(obj, Mapping):
        children = [value for _, value in obj.items()]
    elif kind is list or kind is tuple:
        children = obj
    else:
        yield obj
        return
    for child in children:
        yield from leaves(child)


def mapped(function: Callable[[Any], Any], obj: Any) -> Any:
    """Gives the message as it would arrive, with `function(leaf)` in place of each leaf."""
    kind = type(obj)
    if (recipe := registered(kind)) is not None:
        keys, old = recipe.split(obj)
        new = [mapped(function, child) for child in old]
        return recipe.build([str(key) for key in keys], new)
    if isinstance(obj, Mapping):
        items = {key: mapped(function, value) for key, value in obj.items()}
        return with_metadata(items, metadata_of(obj))
    if kind is list or kind is tuple:
        return kind([mapped(function, item) for item in obj])
    return function(obj)


def metadata_of(mapping: Any) -> Any:
    """Gives the versions that torch attaches to a state dict, or None."""
    return getattr(mapping, "_metadata", None) if isinstance(mapping, dict) else None


def with_metadata(items: dict[Any, Any], metadata: Any) -> dict[Any, Any]:
    if metadata is None:
        return items
    state = OrderedDict(items)  # unlike a class of commlib's, `torch.load` accepts it
    vars(state)["_metadata"] = metadata
    return state
