"""Turns a flattened message into its frame and its payloads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from commlib import primitives
from commlib.arrays.dtypes import as_bytes
from commlib.arrays.runtime import Event
from commlib.errors import UsageError
from commlib.protocol import Span
from commlib.wire import frames
from commlib.wire.layout import Layout, Leaf
from commlib.wire.scalars import encode
from commlib.wire.tree import Flat

_FREE_HEADER_BYTES, _PREFIX_BYTES = frames.FREE_HEADER_BYTES, frames.PREFIX_BYTES
_NONE: Sequence[Any] = ()


class PackedMessage:
    """A message as bytes. Large contiguous arrays are not copied.

    `agreed` says that the receiver knows the header, and gets the GPU payloads another way.
    """

    def set_up(self, flat: Flat, layout: Layout, limit: int, agreed: bool) -> None:
        self.layout = layout
        self.arrays = flat.arrays  # keeps the payloads' memory alive
        self.header_bytes = 0 if agreed else layout.header_bytes
        self.scalars = encode(flat.scalars) if flat.scalars else b""
        self.gpu_sizes = _NONE if agreed else layout.gpu_sizes
        self.spans: Sequence[Span] = _NONE  # the GPU payloads
        self.staging: Sequence[Event] = _NONE  # host bytes may be read once these are done
        nbytes = layout.nbytes + len(self.scalars) + max(self.header_bytes - _FREE_HEADER_BYTES, 0)
        if nbytes > limit:
            raise UsageError(
                f"the message holds {nbytes:,} bytes, with its keys and shapes, "
                f"but max_message_bytes is {limit:,}"
            )
        for index, leaf in enumerate(flat.leaves):
            if not layout.on_link(leaf):
                leaf.data = self.bytes_of(leaf, flat.arrays[index])

    def bytes_of(self, leaf: Leaf, array: Any) -> Any:
        return host_bytes(leaf, array)

    def frame(self, group: int, tag: int) -> bytearray:
        layout, payloads = self.layout, b""
        if layout.host_sizes or self.gpu_sizes:
            payloads = frames.payload_section(layout.host_sizes, self.gpu_sizes)
        frame = frames.new_frame(
            group, tag, payloads, self.header_bytes, self.scalars, layout.inline_bytes
        )
        if self.header_bytes:
            layout.write_header(frame, _PREFIX_BYTES + len(payloads))
        if not layout.bundled:
            self._write_small(frame, len(frame) - layout.inline_bytes)
        return frame

    def _write_small(self, buffer: bytearray, at: int) -> None:
        for leaf in self.layout.leaves:
            if self.layout.is_packed(leaf):
                primitives.copy(buffer, at, leaf.data, 0, leaf.nbytes)
                at += leaf.nbytes

    def large_arrays(self) -> list[memoryview]:
        layout, large = self.layout, []
        for leaf in layout.leaves:
            if not (layout.is_packed(leaf) or layout.on_link(leaf)):
                large.append(primitives.memory_of(leaf.data))
        return large

    def host_payloads(self) -> list[memoryview]:
        if not self.layout.bundled:
            return self.large_arrays()
        bundle = primitives.new_buffer(self.layout.packed_bytes)
        self._write_small(bundle, 0)
        return [memoryview(bundle), *self.large_arrays()]


def host_bytes(leaf: Leaf, array: Any) -> Any:
    """Gives any contiguous buffer that holds the array's values, for as long as the array lives."""
    if leaf.data is not None:
        return leaf.data
    if type(array) is ndarray and primitives.is_flat(array, leaf.format.dtype, False):
        return array
    assert leaf.adapter is not None
    return as_bytes(leaf.adapter.read(array))


def pack(flat: Flat, limit: int, agreed: bool = False) -> PackedMessage:
    """Packs a message that has no GPU arrays."""
    packed = PackedMessage.__new__(PackedMessage)
    packed.set_up(flat, flat.layout(False), limit, agreed)
    return packed
