"""A message's tree of containers, with numbers in place of its leaves, and the paths in it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from commlib.wire import values
from commlib.wire.scalars import is_scalar

MAX_DEPTH = 100
MAX_NODES = 2_000_000


class Branch(msgspec.Struct):
    items: list[Node]


class ListNode(Branch):
    pass


class TupleNode(Branch):
    pass


class DictNode(Branch):
    keys: list[Any]
    metadata: bytes | None = None  # a state dict's, encoded apart so that each receive gets its own

    def check(self) -> None:
        """Raises ValueError or TypeError for a node that no sender would have written."""
        if len(set(self.keys)) != len(self.keys) or not all(map(_is_key, self.keys)):
            raise ValueError("a dict's keys do not match its values")
        if self.metadata is not None:
            values.decode(self.metadata)


class ClassNode(Branch):
    name: str
    fields: list[str]
    # Unless this is None, the items are only the object's data, and the receiver needs one like it.
    static: str | None = None

    def check(self) -> None:
        """Raises ValueError for a node that no sender would have written."""
        if set(
            map(type, [self.name, *self.fields, "" if self.static is None else self.static])
        ) != {str}:
            raise ValueError("a class's name or fields are not text")


# A leaf n >= 0 is array n. A leaf n < 0 is scalar ~n. Each is numbered as it first appears.
Node = int | ListNode | TupleNode | DictNode | ClassNode


def _is_key(key: Any) -> bool:
    return all(map(_is_key, key)) if type(key) is tuple else is_scalar(key)


def without_metadata(node: Node) -> Node:
    if isinstance(node, int):
        return node
    bare = msgspec.structs.replace(node, items=list(map(without_metadata, node.items)))
    if isinstance(bare, DictNode):
        bare.metadata = None
    return bare


def index_step(key: object) -> str:
    return f"[{json.dumps(key, ensure_ascii=False) if type(key) is str else repr(key)}]"


def field_step(field: str) -> str:
    """The nameless field is what a class's `to_tree` gives, which stands for the object."""
    if field.isidentifier() or not field:
        return field and f".{field}"
    return index_step(int(field) if field.isdecimal() else field)


def steps(node: Branch) -> list[str]:
    """Lists how a path goes on to each of the node's items."""
    if isinstance(node, ClassNode):
        return [field_step(field) for field in node.fields]
    keys = node.keys if isinstance(node, DictNode) else range(len(node.items))
    return [index_step(key) for key in keys]


def statics(node: Node, path: str) -> Iterator[tuple[str, str]]:
    """Yields the path and the static part of each object that has one."""
    if isinstance(node, ClassNode) and node.static:
        yield path, node.static
    if not isinstance(node, int):
        for step, item in zip(steps(node), node.items):
            yield from statics(item, path + step)


def paths(node: Node, path: str) -> Iterator[tuple[str, int]]:
    """Yields each leaf of the tree with its path."""
    if isinstance(node, int):
        yield path, node
    else:
        for step, item in zip(steps(node), node.items):
            yield from paths(item, path + step)
