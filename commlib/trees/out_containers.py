"""The containers of a caller's `out`: finding their items, and putting new scalars in them."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

from commlib.arrays import adapter_for
from commlib.arrays.dtypes import Array
from commlib.errors import CommError, MismatchError, UsageError
from commlib.interrupts import reraise_interrupt
from commlib.objects import classes, own
from commlib.objects.recipes import Recipe, Record
from commlib.objects.walk import leaves
from commlib.wire.outline import Branch, ClassNode, DictNode, Node
from commlib.wire.scalars import encode, portable


class Unfit(Exception):
    """Collects the path to a part of `out` that does not fit, while the recursion unwinds."""

    def __init__(self, reason: str, kind: type[CommError] = MismatchError) -> None:
        self.reason = reason
        self.kind = kind
        self.path = ""


def children_of(node: Branch, value: Any) -> Any:
    """Gives the container's items in the message's order, or raises Unfit."""
    if isinstance(node, DictNode):
        return _values(node, value)
    if isinstance(node, ClassNode):
        recipe, parts, _ = _parts(node, value)
        if not isinstance(recipe, Record) and memory_in(parts) != memory_in(_parts(node, value)[1]):
            raise Unfit(
                f"is a {type(value).__name__}, which gives out copies of its arrays, so filling "
                "them would not change it",
                UsageError,
            )
        return parts
    if type(value) not in (list, tuple):
        kind = type(value).__name__
        raise Unfit(f"is a {kind} but the message holds a sequence of {len(node.items)}")
    if len(value) != len(node.items):
        raise Unfit(f"has {len(value)} items but the message holds {len(node.items)}")
    return value


def _values(node: DictNode, value: Any) -> list[Any]:
    items = value
    if type(value) is not dict:
        kind = type(value).__name__
        if not isinstance(value, Mapping):
            raise Unfit(f"is a {kind} but the message holds a dict")
        if not isinstance(value, MutableMapping) and any(map(_holds_scalars, node.items)):
            raise Unfit(f"is a {kind}, whose scalars cannot be replaced", UsageError)
        items = dict(value.items())  # a TensorDict's own length and iteration are over its rows
    if len(items) != len(node.keys) or not all(map(items.__contains__, node.keys)):
        raise Unfit(_difference("keys", node.keys, list(items)))
    return [items[key] for key in node.keys]


def _difference(what: str, wanted: list[Any], found: list[Any]) -> str:
    wanted_set, found_set = set(wanted), set(found)
    differences = (
        (f"lacks the message's {what}", [key for key in wanted if key not in found_set]),
        (f"has the extra {what}", [key for key in found if key not in wanted_set]),
    )
    text = " and ".join(f"{words} {some[:8]}" for words, some in differences if some)
    return text or f"has the {what} {found[:8]} but the message has {wanted[:8]}"


def _holds_scalars(node: Node) -> bool:
    return node < 0 if isinstance(node, int) else any(map(_holds_scalars, node.items))


def _parts(node: ClassNode, value: Any) -> tuple[Recipe, list[Any], own.Maker]:
    """Takes an object apart as the sender took its own. The maker builds another from the parts."""
    kind = type(value).__name__
    recipe = (classes.any_recipe if node.static is None else classes.own_recipe)(type(value))
    if recipe is None or recipe.name != node.name:
        raise Unfit(f"is a {kind} but the message holds a {node.name}")
    if node.static is None:
        keys, parts = recipe.split(value)
        fields, static = [str(key) for key in keys], None
        maker: own.Maker = partial(recipe.build, node.fields)
    else:
        fields, parts, static, maker = own.split(recipe, value)
    if static != node.static:
        raise Unfit(f"has the static fields {static} but the message has {node.static}")
    if fields != node.fields:
        # The order may differ only where the message brings a static part that describes its own.
        if static is not None or sorted(set(fields)) != sorted(node.fields):
            raise Unfit(_difference("fields", node.fields, fields))
        by_field = dict(zip(fields, parts))
        parts = [by_field[field] for field in node.fields]
    return recipe, parts, maker


def memory_in(parts: list[Any]) -> list[Any]:
    found = [(adapter_for(leaf), leaf) for leaf in leaves(parts)]
    return [
        adapter.identity(leaf)
        for adapter, leaf in found
        if adapter is not None and not adapter.immutable and 0 not in leaf.shape
    ]


def refill(root: Node, out: Any, scalars: list[Any], replacements: dict[int, Array]) -> Any:
    """Puts scalars, and arrays for those that cannot change, into a matched `out`.

    A container that cannot take them is built anew, and so are those around it that cannot.
    """

    def visit(node: Node, value: Any) -> tuple[Any, bool]:
        """Gives the value to use, and whether anything in it differs from before."""
        if isinstance(node, int):
            if node < 0:
                return scalars[~node], not _is_same(scalars[~node], value)
            adapter = adapter_for(value) if node in replacements else None
            if adapter is None or not adapter.immutable:
                return value, False
            return adapter.beside(adapter.wrap(replacements[node]), value), True
        if isinstance(node, ClassNode):
            recipe, old, maker = _parts(node, value)
        else:
            old = children_of(node, value)
        visited = [visit(item, child) for item, child in zip(node.items, old)]
        new = [child for child, _ in visited]
        stale = [place for place, (_, differs) in enumerate(visited) if differs]
        replaced = [place for place in stale if new[place] is not old[place]]
        if isinstance(node, ClassNode):
            fields, settable = node.fields, recipe.attributes()
            if any(getattr(value, fields[at], visit) is not old[at] for at in stale) or any(
                fields[at] not in settable for at in replaced
            ):
                return maker(new), True
            for at in replaced:
                object.__setattr__(value, fields[at], new[at])
        elif replaced and isinstance(value, tuple):
            return tuple(new), True
        elif isinstance(node, DictNode):
            if replaced and not isinstance(value, MutableMapping):
                return own.mapping_maker(value)(dict(zip(node.keys, new))), True
            for at in replaced:
                value[node.keys[at]] = new[at]
        else:
            for at in replaced:
                value[at] = new[at]
        return value, bool(stale)

    return visit(root, out)[0]


def _is_same(new: Any, old: Any) -> bool:
    """Goes by bytes, which tell -0.0 from 0.0 and find a NaN equal to itself."""
    try:
        return type(new) is type(old) and encode(portable(new)) == encode(portable(old))
    except CommError as error:  # the old one cannot travel
        reraise_interrupt(error)
        return False
