"""Turns a flattened message into its frame and its payloads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from commlib.arrays.dtypes import as_bytes, bytes_of
from commlib.arrays.runtime import Event
from commlib.errors import UsageError
from commlib.protocol import Bytes, Span
from commlib.wire.frames import (
    EAGER,
    FREE_HEADER_BYTES,
    PREFIX_BYTES,
    RENDEZVOUS,
    Key,
    pack_prefix,
    payload_section,
)
from commlib.wire.layout import Layout, Leaf
from commlib.wire.scalars import encode
from commlib.wire.tree import Flat

_TINY = 4096  # copying an array this small is quicker than asking it for its buffer
_NONE: Sequence[Any] = ()
_join = bytearray().join


class PackedMessage:
    """A message as bytes. Large contiguous arrays are not copied.

    `agreed` says that the receiver knows the header, and gets the GPU payloads another way.
    """

    def __init__(self, flat: Flat, layout: Layout, limit: int, agreed: bool = False) -> None:
        self._read(flat, layout, limit, agreed)

    def _read(self, flat: Flat, layout: Layout, limit: int, agreed: bool) -> None:
        self.layout = layout
        self.arrays = flat.arrays  # keeps the payloads' memory alive
        self.header: Bytes = b"" if agreed else layout.header()
        self.scalars = encode(flat.scalars) if flat.scalars else b""
        self.gpu_sizes = _NONE if agreed else layout.gpu_sizes
        self.spans: Sequence[Span] = _NONE  # the GPU payloads
        self.staging: Sequence[Event] = _NONE  # host bytes may be read once these are done
        nbytes = layout.nbytes + len(self.scalars) + max(len(self.header) - FREE_HEADER_BYTES, 0)
        if nbytes > limit:
            raise UsageError(
                f"the message holds {nbytes:,} bytes, with its keys and shapes, "
                f"but max_message_bytes is {limit:,}"
            )
        self.small: list[Any] = []
        self.large: list[memoryview] = []
        for index, leaf in enumerate(flat.leaves):
            if layout.is_packed(leaf):
                self.small.append(self.small_bytes(leaf, flat.arrays[index]))
            elif not layout.on_link(leaf):
                self.large.append(self.large_bytes(leaf, flat.arrays[index]))

    def small_bytes(self, leaf: Leaf, array: Any) -> Any:
        """Gives any contiguous buffer that holds the array's values."""
        if leaf.data is not None:
            return leaf.data
        if type(array) is ndarray and array.dtype is leaf.format.dtype:
            return array if leaf.nbytes > _TINY and array.flags.c_contiguous else array.tobytes()
        assert leaf.adapter is not None
        return leaf.adapter.read(array).tobytes()

    def large_bytes(self, leaf: Leaf, array: Any) -> memoryview:
        if leaf.data is not None:
            return leaf.data
        if type(array) is ndarray and array.dtype is leaf.format.dtype and array.flags.c_contiguous:
            return bytes_of(array)
        assert leaf.adapter is not None
        return as_bytes(leaf.adapter.read(array)).data

    def frame(self, key: Key) -> bytearray:
        layout, header, scalars = self.layout, self.header, self.scalars
        kind, payloads = EAGER, b""
        if layout.host_sizes or self.gpu_sizes:
            kind, payloads = RENDEZVOUS, payload_section(layout.host_sizes, self.gpu_sizes)
        length = PREFIX_BYTES + len(payloads) + len(header) + len(scalars) + layout.inline_bytes
        prefix = pack_prefix(kind, length, key[0], key[1], len(header), len(scalars))
        parts = [prefix, payloads, header, scalars]
        if not layout.bundled:
            parts.extend(self.small)
        return _join(parts)

    def host_payloads(self) -> list[memoryview]:
        if not self.layout.bundled:
            return self.large
        return [memoryview(_join(self.small)), *self.large]
