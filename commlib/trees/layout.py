"""A message without its values, and where each of its arrays travels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from commlib import _kernel as kernel
from commlib._kernel import Leaf, Message
from commlib.errors import ProtocolError
from commlib.wire.outline import ClassNode, Node, paths, without_metadata
from commlib.wire.scalars import DECODE_ERRORS, is_scalar, unreadable

SMALL = 64 << 10  # arrays up to this size travel together; larger ones on their own
MAX_DIMS = 32
_FREE_HEADER_BYTES = 256  # so that an array of exactly max_message_bytes can travel


class Layout:
    """Says where each array travels. `direct` means that GPU arrays travel on the GPU.

    Small host arrays are inline in the frame, and each large one is a payload. GPU payloads are one
    bundle of small arrays for each framework, and then each large array.
    """

    def __init__(
        self, tree: Node, leaves: list[Leaf], direct: bool, classes: Sequence[ClassNode] = ()
    ) -> None:
        self.tree, self.leaves, self.direct, self.classes = tree, leaves, direct, classes
        self.on_gpu, self.nbytes = False, 0
        self.inline: list[int] = []  # these three hold indices of leaves
        self.host_payloads: list[int] = []
        self.gpu_groups: list[list[int]] = []
        on_link = []
        for index, leaf in enumerate(leaves):
            self.nbytes += leaf.nbytes
            self.on_gpu |= leaf.format.on_gpu
            if direct and leaf.format.on_gpu and leaf.nbytes:
                on_link.append(index)
            else:
                (self.host_payloads if leaf.nbytes > SMALL else self.inline).append(index)
        if on_link:
            self._group(on_link)
        self.gpu_sizes = [sum([leaves[i].nbytes for i in group]) for group in self.gpu_groups]

    def _group(self, indices: list[int]) -> None:
        leaves = self.leaves
        bundles: dict[str, list[int]] = {}
        # Widest first, which aligns every array in a bundle without padding.
        for i in sorted(indices, key=lambda i: -leaves[i].format.itemsize):
            if leaves[i].nbytes <= SMALL:
                bundles.setdefault(leaves[i].format.framework, []).append(i)
        self.gpu_groups = [*bundles.values(), *([i] for i in indices if leaves[i].nbytes > SMALL)]

    @cached_property
    def header(self) -> bytes:
        """The tree, keys, dtypes and shapes, as the kernel writes them for a plain tree too."""
        return kernel.write_header(self.tree, self.leaves, self.direct)

    def counted_bytes(self) -> int:
        """Gives what counts towards `max_message_bytes`, but for the scalars."""
        return self.nbytes + max(len(self.header) - _FREE_HEADER_BYTES, 0)

    def equals(self, other: Layout) -> bool:
        """True if the two have the same header, but that one may lack state dicts' metadata."""
        return self.header == other.header or any(
            kernel.write_header(without_metadata(this.tree), this.leaves, this.direct)
            == that.header
            for this, that in ((self, other), (other, self))
        )

    def path_of(self, index: int, root: str) -> str:
        return next(path for path, node in paths(self.tree, root) if node == index)

    def first_paths(self, root: str) -> dict[int, str]:
        """Gives each array the least of its paths, which the order of a dict does not change."""
        return {index: path for path, index in sorted(paths(self.tree, root), reverse=True)}


def _described(describe: Callable[[Any], Any], argument: Any) -> tuple[Layout, list[Any]]:
    try:
        tree, leaves, scalars, classes, direct = describe(argument)
        if not all(map(is_scalar, scalars)):
            raise ValueError("one of its scalars is none")
    except DECODE_ERRORS as error:
        raise unreadable("a message's header", error) from None
    return Layout(tree, leaves, direct, classes), scalars


def read_header(header: bytes) -> Layout:
    """Gives a valid layout or raises ProtocolError, whatever the bytes."""
    return _described(kernel.describe_header, header)[0]


def read_message(
    message: Message, may_import: bool = True, is_channel: bool = False
) -> tuple[Layout, list[Any]]:
    """Gives a message's layout and scalars. A channel's GPU payloads are not in its frames."""
    layout, scalars = _described(message.describe, may_import)
    host_sizes = [layout.leaves[index].nbytes for index in layout.host_payloads]
    gpu_sizes = [] if is_channel else layout.gpu_sizes
    if (message.host_sizes or [], message.gpu_sizes or []) != (host_sizes, gpu_sizes):
        raise ProtocolError("a frame's payloads do not match its header")
    return layout, scalars
