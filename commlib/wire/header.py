"""A message's header, and the layout of its bytes that follows from it.

A header holds the tree and each array's spec, but no scalar's value, so that it repeats from step
to step. Layouts are cached by the header's bytes: unlike Python's equality, bytes tell 1 from True.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Annotated, Any

import msgspec

from commlib.arrays import FRAMEWORKS
from commlib.arrays.adapter import Spec
from commlib.arrays.dtypes import BY_NAME, dtype_named
from commlib.errors import ProtocolError
from commlib.protocol import Bytes
from commlib.wire.scalars import DECODE_ERRORS, is_scalar, restore

SMALL = 64 << 10  # arrays up to this size are packed together; larger ones travel on their own
INLINE = 192 << 10  # packed host arrays ride in the frame up to this total
MAX_DEPTH = 100
MAX_NODES = 2_000_000
MAX_DIMS = 32
_VAST = 1 << 62
_MAX_CACHED = 256 << 10


class Branch(msgspec.Struct, array_like=True):
    items: list[Node]


class ListNode(Branch, tag=0):
    pass


class TupleNode(Branch, tag=1):
    pass


class DictNode(Branch, tag=2):
    keys: list[Any]


class ClassNode(Branch, tag=3):
    name: str
    fields: list[str]


# A leaf n >= 0 is array n. A leaf n < 0 is scalar ~n.
Node = int | ListNode | TupleNode | DictNode | ClassNode

# The tree, its arrays, and whether GPU arrays travel on the GPU.
_Shape = Annotated[
    tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=MAX_DIMS)
]
_Header = tuple[Node, list[tuple[str, str, _Shape, bool]], bool]
_decode = msgspec.msgpack.Decoder(_Header, ext_hook=restore).decode

Packed = list[tuple[int, int]]  # (array, offset)


class Outline:
    """A header's tree, checked, and its arrays' specs. Raises one of DECODE_ERRORS."""

    def __init__(self, header: Bytes) -> None:
        self.tree: Node
        self.specs: list[Spec]
        self.tree, self.specs, self._direct = _decode(header)
        self.scalar_count = 0
        self.classes: list[ClassNode] = []
        self._nodes = 0
        used: set[int] = set()
        self._check(self.tree, 0, used)
        if len(used) != len(self.specs):
            raise ValueError("it describes arrays that its tree does not hold")

    def _check(self, node: Node, depth: int, used: set[int]) -> None:
        if isinstance(node, int):
            if node == ~self.scalar_count:
                self.scalar_count += 1
            elif 0 <= node < len(self.specs):
                used.add(node)
            else:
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
        count = len(self.specs)
        for item in node.items:
            if type(item) is int and 0 <= item < count:
                used.add(item)
            else:
                self._check(item, depth + 1, used)


class Layout(Outline):
    """Where each array travels. Sender and receiver derive it from the same bytes.

    Host payloads are the packed arrays, unless they are inline, and then each large array.
    GPU payloads are one bundle of small arrays per framework, and then each large array.
    """

    def __init__(self, header: bytes) -> None:
        super().__init__(header)
        self.header = header
        self.kinds = {(framework, name, gpu) for framework, name, _, gpu in self.specs}
        for framework, name, gpu in self.kinds:
            if framework not in FRAMEWORKS or (gpu and name not in BY_NAME):
                raise ValueError(f"there is no {name[:40]} array in {framework[:40]!r}")
        named = {name: dtype_named(name) for _, name, _ in self.kinds}
        self.dtypes = [named[spec[1]] for spec in self.specs]
        self.sizes = [
            prod(spec[2]) * dtype.itemsize for spec, dtype in zip(self.specs, self.dtypes)
        ]
        self.packed: Packed = []
        self.packed_bytes = 0
        self.large: list[int] = []
        self.gpu_large: list[int] = []
        small_on_gpu: dict[str, list[int]] = {}
        for index, size in enumerate(self.sizes):
            framework, _, shape, gpu = self.specs[index]
            if not 0 < size < _VAST and (
                size or prod(n or 1 for n in shape) * self.dtypes[index].itemsize >= _VAST
            ):
                raise ValueError("an array is too large to exist")
            if gpu and self._direct and size:
                small = size <= SMALL
                (small_on_gpu.setdefault(framework, []) if small else self.gpu_large).append(index)
            elif size > SMALL:
                self.large.append(index)
            else:
                self.packed.append((index, self.packed_bytes))
                self.packed_bytes += size

        self.nbytes = sum(self.sizes)
        self.bundled = self.packed_bytes > INLINE
        self.inline_bytes = 0 if self.bundled else self.packed_bytes
        self.host_sizes = [self.packed_bytes] * self.bundled + [self.sizes[i] for i in self.large]
        self.gpu_bundles = [self._bundle(indices) for indices in small_on_gpu.values()]
        self.gpu_sizes = [sum(self.sizes[i] for i, _ in bundle) for bundle in self.gpu_bundles]
        self.gpu_sizes += [self.sizes[i] for i in self.gpu_large]
        self.has_payload = bool(self.host_sizes or self.gpu_sizes)

    def _bundle(self, indices: list[int]) -> Packed:
        bundle, offset = [], 0
        # Widest first, which aligns every array without padding.
        for index in sorted(indices, key=lambda i: -self.dtypes[i].itemsize):
            bundle.append((index, offset))
            offset += self.sizes[index]
        return bundle

    def path_of(self, leaf: int, root: str) -> str:
        return next(path for path, node in leaves(self.tree, root) if node == leaf)


def _key(key: Any, depth: int) -> Any:
    if type(key) is list and depth < MAX_DEPTH:
        return tuple(_key(part, depth + 1) for part in key)
    if not is_scalar(key):
        raise ValueError("a dict key is neither a scalar nor a tuple")
    return key


def _parse(header: bytes) -> Layout:
    try:
        return Layout(header)
    except DECODE_ERRORS as error:
        raise ProtocolError(f"a message's header cannot be read: {error}") from None


_parse_short = lru_cache(256)(_parse)
_parse_long = lru_cache(8)(_parse)


def layout_of(header: bytes) -> Layout:
    """Any bytes give a valid layout or ProtocolError."""
    if len(header) <= 4096:
        return _parse_short(header)
    return _parse_long(header) if len(header) <= _MAX_CACHED else _parse(header)


def index_step(key: object) -> str:
    return f'["{key}"]' if type(key) is str else f"[{key!r}]"


def steps(node: Branch) -> list[str]:
    """How a path goes on to each of the node's items."""
    if isinstance(node, ClassNode):
        return [f".{field}" for field in node.fields]
    keys = node.keys if isinstance(node, DictNode) else range(len(node.items))
    return [index_step(key) for key in keys]


def leaves(node: Node, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(node, int):
        yield path, node
    else:
        for step, item in zip(steps(node), node.items):
            yield from leaves(item, path + step)
