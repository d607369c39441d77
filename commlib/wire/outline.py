"""A message's tree of containers, as it travels in the header.

The tree holds no shape and no scalar's value, so it repeats from step to step. Decoded trees are
cached by their bytes: unlike Python's equality, bytes tell 1 from True.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from commlib.wire.scalars import DECODE_ERRORS, is_scalar, restore, unreadable

LIST, TUPLE, DICT, CLASS = range(4)
MAX_DEPTH = 100
MAX_NODES = 2_000_000
_CACHED_TREES = 256
_CACHED_BYTES = (
    256 << 10
)  # of all cached trees on the wire; decoded, they take about ten times that


class Branch(msgspec.Struct, array_like=True):
    items: list[Node]


class ListNode(Branch, tag=LIST):
    pass


class TupleNode(Branch, tag=TUPLE):
    pass


class DictNode(Branch, tag=DICT):
    keys: list[Any]


class ClassNode(Branch, tag=CLASS):
    name: str
    fields: list[str]


# A leaf n >= 0 is array n. A leaf n < 0 is scalar ~n.
Node = int | ListNode | TupleNode | DictNode | ClassNode

_decode = msgspec.msgpack.Decoder(Node, ext_hook=restore).decode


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


def index_step(key: object) -> str:
    return f'["{key}"]' if type(key) is str else f"[{key!r}]"


def steps(node: Branch) -> list[str]:
    """Lists how a path goes on to each of the node's items."""
    if isinstance(node, ClassNode):
        return [f".{field}" for field in node.fields]
    keys = node.keys if isinstance(node, DictNode) else range(len(node.items))
    return [index_step(key) for key in keys]


def paths(node: Node, path: str) -> Iterator[tuple[str, int]]:
    """Yields each leaf of the tree with its path."""
    if isinstance(node, int):
        yield path, node
    else:
        for step, item in zip(steps(node), node.items):
            yield from paths(item, path + step)
