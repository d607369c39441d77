# cython: overflowcheck=True
"""A message's header, and where each array travels, which both sides derive from the header.

Shapes are never cached, so a new shape costs no more than an old one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from commlib import primitives
from commlib.arrays import FRAMEWORKS
from commlib.arrays.adapter import Adapter, Spec
from commlib.arrays.dtypes import BY_NAME, MAX_NAME, NUMERIC, Array, dtype_named
from commlib.errors import ProtocolError, UsageError
from commlib.wire import outline as outlines
from commlib.wire.outline import Outline, paths, same_but_bare
from commlib.wire.scalars import DECODE_ERRORS, unreadable

SMALL = 64 << 10  # arrays up to this size are packed together; larger ones travel on their own
INLINE = 192 << 10  # packed host arrays ride in the frame up to this total
MAX_DIMS = 32
VAST = 1 << 62  # no array and no message has this many bytes

_SMALL, _INLINE, _MAX_DIMS, _VAST = SMALL, INLINE, MAX_DIMS, VAST  # C numbers, once compiled
_FRAMEWORK_NAMES = tuple(FRAMEWORKS)
_ON_GPU = 4  # a bit beside the framework's code
_SPELLED_OUT = 255  # in place of a dtype's code: its name follows
_NONE: Sequence[Any] = ()


class WouldImport(Exception):
    """Reading on would import a package, and the caller cannot spare the time."""


class Format:
    """What arrays of one framework, dtype and kind of device share."""

    def __init__(self, framework: str, name: str, on_gpu: bool) -> None:
        self.framework = framework
        self.name = name  # the dtype's
        self.on_gpu = on_gpu
        self.is_numpy = framework == "numpy"
        self.dtype = dtype_named(name)
        self.itemsize: int = self.dtype.itemsize
        place = _FRAMEWORK_NAMES.index(framework) | _ON_GPU * on_gpu
        if name in NUMERIC:
            self.code = bytes([place, NUMERIC.index(name)])
        else:
            text = name.encode()
            start = bytearray([place, _SPELLED_OUT]) + bytes(_number_bytes(len(text)))
            _write_number(start, 2, len(text))
            self.code = bytes(start) + text
        # Makes a host array of this format from NumPy's, once that is known always to work.
        self.wrap: Callable[[Array], Any] | None = None


_BY_PARTS: dict[tuple[str, str, bool], Format] = {}
_BY_CODE: dict[int, Format] = {}


def format_of(framework: str, name: str, on_gpu: bool) -> Format:
    found = _BY_PARTS.get((framework, name, on_gpu))
    if found is None:
        found = Format(framework, name, on_gpu)
        if name in NUMERIC:  # the names of text dtypes have no bound
            _BY_PARTS[framework, name, on_gpu] = found
            _BY_CODE[found.code[0] << 8 | found.code[1]] = found
    return found


class Leaf:
    """One array of a message, without its values."""

    def set_up(self, format: Format, shape: tuple[int, ...], nbytes: int) -> Leaf:
        self.format = format
        self.shape = shape
        self.nbytes = nbytes
        # On the sender only: its framework's adapter, and a contiguous buffer of its values.
        self.adapter: Adapter | None = None
        self.data: Any = None
        return self

    @property
    def spec(self) -> Spec:
        return self.format.framework, self.format.name, self.shape, self.format.on_gpu


class Layout:
    """Says where each array travels. `direct` means that GPU arrays travel on the GPU.

    Host payloads are the packed arrays, unless they are inline, and then each large array.
    GPU payloads are one bundle of small arrays per framework, and then each large array.
    """

    def set_up(self, leaves: list[Leaf], encoded_tree: bytes, direct: bool) -> Layout:
        self.leaves = leaves
        self.encoded_tree = encoded_tree
        self.direct = direct
        self.on_gpu = False
        self.nbytes = self.packed_bytes = self.host_bytes = 0
        self.host_sizes: Sequence[int] = _NONE
        self.gpu_sizes: Sequence[int] = _NONE
        self.gpu_groups: Sequence[list[int]] = _NONE  # the arrays in each GPU payload
        self._outline: Outline | None = None
        self.header_bytes = _number_bytes(2 * len(leaves)) + len(encoded_tree)
        for leaf in leaves:
            self.header_bytes += len(leaf.format.code) + 1
            for length in leaf.shape:
                self.header_bytes += _number_bytes(length)
            if leaf.nbytes >= _VAST - self.nbytes:
                raise UsageError("the message is past any max_message_bytes")
            self.nbytes += leaf.nbytes
            self.on_gpu = self.on_gpu or leaf.format.on_gpu
            if self.is_packed(leaf):
                self.packed_bytes += leaf.nbytes
        self.bundled = self.packed_bytes > _INLINE
        self.inline_bytes = 0 if self.bundled else self.packed_bytes
        if self.inline_bytes < self.nbytes:
            self._list_payloads()
        return self

    def on_link(self, leaf: Leaf) -> bool:
        """True if the array travels on the GPU."""
        return self.direct and leaf.format.on_gpu and leaf.nbytes > 0

    def is_packed(self, leaf: Leaf) -> bool:
        return leaf.nbytes <= _SMALL and not self.on_link(leaf)

    def _list_payloads(self) -> None:
        host_sizes = [self.packed_bytes] if self.bundled else []
        self.host_bytes = self.packed_bytes - self.inline_bytes
        for leaf in self.leaves:
            if leaf.nbytes > _SMALL and not self.on_link(leaf):
                host_sizes.append(leaf.nbytes)
                self.host_bytes += leaf.nbytes
        self.host_sizes = host_sizes
        if self.direct:
            self._list_gpu_payloads()

    def _list_gpu_payloads(self) -> None:
        leaves = self.leaves
        indices = [i for i, leaf in enumerate(leaves) if self.on_link(leaf)]
        bundles: dict[str, list[int]] = {}
        # Widest first, which aligns every array in a bundle without padding.
        for i in sorted(indices, key=lambda i: -leaves[i].format.itemsize):
            if leaves[i].nbytes <= SMALL:
                bundles.setdefault(leaves[i].format.framework, []).append(i)
        self.gpu_groups = [*bundles.values(), *([i] for i in indices if leaves[i].nbytes > SMALL)]
        self.gpu_sizes = [sum([leaves[i].nbytes for i in group]) for group in self.gpu_groups]

    def equals(self, other: Layout) -> bool:
        """True if the two have the same header, but that one may lack state dicts' metadata."""
        own, theirs = self.encoded_tree, other.encoded_tree
        if self.direct != other.direct or (own != theirs and not same_but_bare(own, theirs)):
            return False
        for index, leaf in enumerate(self.leaves):
            twin = other.leaves[index]
            if leaf.format.code != twin.format.code or leaf.shape != twin.shape:
                return False
        return True

    def outline(self) -> Outline:
        if self._outline is None:
            self._outline = outlines.outline_of(self.encoded_tree)
        return self._outline

    def path_of(self, index: int, root: str) -> str:
        return next(path for path, node in paths(self.outline().tree, root) if node == index)

    def first_paths(self, root: str) -> dict[int, str]:
        """Gives each array the least of its paths, which the order of a dict does not change."""
        ordered = sorted(paths(self.outline().tree, root), reverse=True)
        return {index: path for path, index in ordered}

    def header(self) -> bytes:
        header = primitives.new_buffer(self.header_bytes)
        self.write_header(header, 0)
        return primitives.read_bytes(header, 0, self.header_bytes)

    def write_header(self, frame: bytearray, at: int) -> None:
        at = _write_number(frame, at, 2 * len(self.leaves) + self.direct)
        for leaf in self.leaves:
            for byte in leaf.format.code:
                frame[at] = byte
                at += 1
            at = _write_number(frame, at, len(leaf.shape))
            for length in leaf.shape:
                at = _write_number(frame, at, length)
        primitives.copy(frame, at, self.encoded_tree, 0, len(self.encoded_tree))


def new_leaf(format: Format, shape: tuple[int, ...], nbytes: int) -> Leaf:
    leaf = Leaf.__new__(Leaf)
    return leaf.set_up(format, shape, nbytes)


def new_layout(leaves: list[Leaf], encoded_tree: bytes, direct: bool) -> Layout:
    layout = Layout.__new__(Layout)
    return layout.set_up(leaves, encoded_tree, direct)


def _number_bytes(number: int) -> int:
    return 1 if number < 128 else 1 + _number_bytes(number >> 7)


def _write_number(frame: bytearray, at: int, number: int) -> int:
    """Writes seven bits to a byte, lowest first. The top bit says that more follow."""
    while number > 127:
        frame[at] = number & 127 | 128
        at, number = at + 1, number >> 7
    frame[at] = number
    return at + 1


class _Reader:
    def layout(self, header: bytes, may_import: bool) -> Layout:
        self.header = header
        self.position = 0
        first = self.number()
        leaves: list[Leaf] = []
        while len(leaves) < first >> 1:
            leaves.append(self.leaf(may_import))
        tree = primitives.read_bytes(header, self.position, len(header) - self.position)
        return new_layout(leaves, tree, first & 1 == 1)

    def byte(self) -> int:
        self.position += 1
        return self.header[self.position - 1]

    def number(self) -> int:
        number = 0
        for shift in range(0, 63, 7):
            byte = self.byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("a number is too long")

    def format(self, may_import: bool) -> Format:
        place, code = self.byte(), self.byte()
        found = _BY_CODE.get(place << 8 | code)
        if found is not None:
            return found
        if code == _SPELLED_OUT:
            length = self.number()
            if length > min(MAX_NAME, len(self.header) - self.position):
                raise ValueError("a dtype's name is too long")
            self.position += length
            name = self.header[self.position - length : self.position].decode()
        else:
            name = NUMERIC[code]
            if not may_import and BY_NAME.get(name) is None:
                raise WouldImport
        framework, on_gpu = _FRAMEWORK_NAMES[place & ~_ON_GPU], bool(place & _ON_GPU)
        if framework == ("numpy" if on_gpu else "cupy") or (on_gpu and name not in NUMERIC):
            raise ValueError(f"{framework} has no such {name[:40]} array")
        return format_of(framework, name, on_gpu)

    def leaf(self, may_import: bool) -> Leaf:
        format, dims = self.format(may_import), self.byte()
        if dims > _MAX_DIMS:
            raise ValueError("an array has too many dimensions")
        shape, nbytes, empty = [], format.itemsize, False
        for _ in range(dims):
            length = self.number()
            if length > (_VAST - 1) // nbytes:
                raise ValueError("an array is too large to exist")
            shape.append(length)
            if length:
                nbytes *= length
            else:
                empty = True
        return new_leaf(format, tuple(shape), 0 if empty else nbytes)


def read_header(header: bytes, may_import: bool = True) -> Layout:
    """Gives a valid layout or raises ProtocolError, whatever the bytes."""
    reader = _Reader.__new__(_Reader)
    try:
        layout = reader.layout(header, may_import)
    except DECODE_ERRORS as error:
        raise unreadable("a message's header", error) from None
    if layout.outline().array_count != len(layout.leaves):
        raise ProtocolError("a message's header describes other arrays than its tree holds")
    return layout
