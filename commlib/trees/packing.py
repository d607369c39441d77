"""Gives the kernel the bytes of a message that Python has taken apart."""

from __future__ import annotations

from typing import Any

from commlib._kernel import Leaf, Packed
from commlib.arrays.dtypes import as_bytes
from commlib.errors import UsageError
from commlib.protocol import Span
from commlib.trees.flat import Flat
from commlib.trees.layout import Layout
from commlib.wire.scalars import encode


class PackedMessage(Packed):
    """A message as bytes. Contiguous arrays are not copied.

    `agreed` says that the receiver gets the GPU payloads another way, as on a channel.
    """

    def __init__(
        self, flat: Flat, limit: int, layout: Layout | None = None, agreed: bool = False
    ) -> None:
        self.layout = layout = layout or flat.layout(False)
        self.scalars, self.gpu_sizes = flat.scalars, [] if agreed else layout.gpu_sizes
        self.spans: list[Span] = []  # the GPU payloads
        self.scalar_bytes = len(encode(flat.scalars)) if flat.scalars else 0
        if (nbytes := layout.counted_bytes() + self.scalar_bytes) > limit:
            raise UsageError(
                f"the message holds {nbytes:,} bytes, with its keys and shapes, "
                f"but max_message_bytes is {limit:,}"
            )
        for index in layout.inline + layout.host_payloads:
            flat.leaves[index].data = self.bytes_of(flat.leaves[index])

    def bytes_of(self, leaf: Leaf) -> Any:
        return host_bytes(leaf)


def host_bytes(leaf: Leaf) -> Any:
    """Gives any contiguous buffer that holds the array's values, for as long as the array lives."""
    return as_bytes(leaf.adapter.read(leaf.array)) if leaf.data is None else leaf.data
