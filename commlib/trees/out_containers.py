"""The containers of a caller's `out`: finding their items, and putting new scalars in them."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from commlib.arrays import adapter_for
from commlib.arrays.dtypes import Array
from commlib.errors import UsageError
from commlib.objects import classes
from commlib.trees.walk import Container, Instance, Keyed, Refilled, Unfit, differs
from commlib.wire.outline import Branch, ClassNode, DictNode, Node

Filled = dict[int, tuple[Branch, Any]]  # by its id: a container's first place, and the container


def container_for(node: Branch, value: Any) -> Container:
    """Takes a container apart as the sender took its own, and in that order, or raises Unfit."""
    if isinstance(node, DictNode):
        return _mapping_for(node, value)
    if isinstance(node, ClassNode):
        return _object_for(node, value)
    if type(value) not in (list, tuple):
        kind = type(value).__name__
        raise Unfit(f"is a {kind} but the message holds a sequence of {len(node.items)}")
    if len(value) != len(node.items):
        raise Unfit(f"has {len(value)} items but the message holds {len(node.items)}")
    return Container(value)


def _mapping_for(node: DictNode, value: Any) -> Keyed:
    if type(value) is not dict:
        kind = type(value).__name__
        if not isinstance(value, Mapping):
            raise Unfit(f"is a {kind} but the message holds a dict")
        if not isinstance(value, MutableMapping) and any(map(_holds_scalars, node.items)):
            raise Unfit(f"is a {kind}, whose scalars cannot be replaced", UsageError)
    mapping = Keyed(value, True)
    if not mapping.arrange(node.keys):
        raise Unfit(_difference("keys", node.keys, mapping.keys))
    return mapping


def _object_for(node: ClassNode, value: Any) -> Instance:
    stays = node.static is not None
    recipe = (classes.own_recipe if stays else classes.any_recipe)(type(value))
    if recipe is None or recipe.name != node.name:
        raise Unfit(f"is a {type(value).__name__} but the message holds a {node.name}")
    obj = Instance(value, recipe, stays)
    if obj.static != node.static:
        raise Unfit(f"has the static fields {obj.static} but the message has {node.static}")
    # The order may differ only where the message brings a static part that describes its own.
    if obj.keys != node.fields and (stays or not obj.arrange(node.fields)):
        raise Unfit(_difference("fields", node.fields, obj.keys))
    return obj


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


def refill(
    root: Node, out: Any, scalars: list[Any], replacements: dict[int, Array], filled: Filled
) -> Any:
    """Puts scalars, and arrays for those that cannot change, into a matched `out`.

    A container that cannot take them is built anew, and so are those around it that cannot. So is
    a container that `filled` lists for another place, where it holds other scalars.
    """

    def visit(node: Node, value: Any, is_repeat: bool) -> Refilled:
        if not isinstance(node, int):
            container = container_for(node, value)
            is_repeat = is_repeat or filled.setdefault(id(value), (node, value))[0] is not node
            items = [visit(*pair, is_repeat) for pair in zip(node.items, container.items)]
            if is_repeat and any(is_new for _, is_new in items):
                return container.maker()([item for item, _ in items]), True
            return container.refilled(items)
        if node < 0:
            return scalars[~node], differs(scalars[~node], value)
        adapter = adapter_for(value) if node in replacements else None
        if adapter is None or not adapter.immutable:
            return value, False
        return adapter.beside(adapter.wrap(replacements[node]), value), True

    return visit(root, out, False)[0]
