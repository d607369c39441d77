"""A message's tree of containers, as it travels in the header.

The tree holds no shape and no scalar's value, so it repeats from step to step. Decoded trees are
cached by their bytes: unlike Python's equality, bytes tell 1 from True.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from commlib.objects.classes import ON_REGISTER
from commlib.wire import values
from commlib.wire.scalars import DECODE_ERRORS, is_scalar, unreadable

LIST, TUPLE, DICT, CLASS = range(4)
MAX_DEPTH = 100
MAX_NODES = 2_000_000
_CACHED_TREES = 256
_CACHED_BYTES = 256 << 10  # of all cached trees on the wire; decoded, they take ten times that


class Branch(msgspec.Struct, array_like=True):
    items: list[Node]


class ListNode(Branch, tag=LIST):
    pass


class TupleNode(Branch, tag=TUPLE):
    pass


class DictNode(Branch, tag=DICT):
    keys: list[Any]
    metadata: bytes | None = None  # a state dict's, encoded apart so that each receive gets its own


class ClassNode(Branch, tag=CLASS):
    name: str
    fields: list[str]
    # Unless this is None, the items are only the object's data, and the receiver needs one like it.
    static: str | None = None


# A leaf n >= 0 is array n. A leaf n < 0 is scalar ~n.
Node = int | ListNode | TupleNode | DictNode | ClassNode

_decode = msgspec.msgpack.Decoder(Node, ext_hook=values.restore).decode


class Outline:
    """A decoded and checked tree. Arrays and scalars are numbered as they first appear in it."""

    def __init__(self, encoded: bytes) -> None:
        self.tree: Node = _decode(encoded)
        self.array_count = 0
        self.scalar_count = 0
        self.classes: list[ClassNode] = []
        self._nodes = 0
        self._check(self.tree, 0)

    def _check(self, node: Node, depth: int) -> None:
        if isinstance(node, int):
            if node == ~self.scalar_count:
                self.scalar_count += 1
            elif node == self.array_count:
                self.array_count += 1
            elif not 0 <= node < self.array_count:
                raise ValueError(f"its tree names a leaf {node} that does not exist")
            return
        self._nodes += len(node.items)
        if depth >= MAX_DEPTH or self._nodes > MAX_NODES:
            raise ValueError("its tree is too deep or too large")
        if isinstance(node, DictNode):
            node.keys = [key if type(key) is str else _key(key, depth) for key in node.keys]
            if not len(node.items) == len(node.keys) == len(set(node.keys)):
                raise ValueError("a dict's keys do not match its values")
            if node.metadata is not None:
                values.decode(node.metadata)
        elif isinstance(node, ClassNode):
            if len(node.fields) != len(node.items):
                raise ValueError("a class's fields do not match its values")
            self.classes.append(node)
        for item in node.items:
            self._check(item, depth + 1)


def _key(key: Any, depth: int) -> Any:
    if type(key) is list and depth < MAX_DEPTH:
        return tuple([_key(part, depth + 1) for part in key])
    if not is_scalar(key):
        raise ValueError("a dict key is neither a scalar nor a tuple")
    return key


_cache: dict[bytes, Outline] = {}
ON_REGISTER.append(_cache.clear)  # a key may be an Enum's member


def outline_of(encoded: bytes) -> Outline:
    """Gives a valid outline or raises ProtocolError, whatever the bytes."""
    outline = _cache.get(encoded)
    if outline is None:
        try:
            outline = Outline(encoded)
        except DECODE_ERRORS as error:
            raise unreadable("a message's header", error) from None
        if len(encoded) <= _CACHED_BYTES:
            held = sum(map(len, list(_cache))) + len(encoded)
            if len(_cache) >= _CACHED_TREES or held > _CACHED_BYTES:
                _cache.clear()
            _cache[encoded] = outline
    return outline


def _bare(node: Any) -> Any:
    if type(node) is int:
        return node
    return [node[0], [_bare(item) for item in node[1]], *node[2 : 3 if node[0] == DICT else None]]


def same_but_bare(this: bytes, that: bytes) -> bool:
    """True if one encoded tree is the other without its dicts' metadata."""
    bare = [values.encode(_bare(msgspec.msgpack.decode(each))) for each in (this, that)]
    return bare[0] == that or bare[1] == this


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
