"""Puts a message's arrays where they are wanted: in `out`, or in new host arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from commlib._kernel import Leaf
from commlib.arrays import HOST, LOADED, adapter_named
from commlib.arrays.adapter import Adapter, ArraySpec
from commlib.arrays.dtypes import BYTE, Array
from commlib.arrays.memory import AddressRanges, allocate
from commlib.errors import UnsupportedType
from commlib.objects import classes
from commlib.objects.recipes import Converted, Record
from commlib.protocol import Span
from commlib.trees.flat import Make, as_sent, build
from commlib.trees.layout import Layout
from commlib.trees.out_containers import refill
from commlib.trees.out_tree import OutTree
from commlib.wire.formats import WouldImport
from commlib.wire.outline import ClassNode

# Where one host payload lands. A memoryview is the memory of an array of `out`.
HostBuffer = Array | memoryview


def needs_gpu(
    layout: Layout, out: OutTree | None, framework: str | None, device: int | None
) -> bool:
    """True if some array comes from a GPU, or is to land on one."""
    wanted = framework == "cupy" or device not in (None, HOST)
    return layout.on_gpu or wanted or (out is not None and out.on_gpu)


def with_specs(layout: Layout, scalars: list[Any]) -> Any:
    """Builds the message with an `ArraySpec` in place of each array."""
    specs = [
        ArraySpec(shape, dtype, framework, "cuda" if on_gpu else "cpu")
        for framework, dtype, shape, on_gpu in [leaf.spec for leaf in layout.leaves]
    ]
    return build(layout.tree, specs, scalars, _unbuilt)


def _unbuilt(node: Any, items: list[Any]) -> Any:
    """Gives an object's parts, where building it would hand `ArraySpec`s to the user's code."""
    if not isinstance(node, ClassNode) or type(classes.look_up(node.name, node.fields)) is Record:
        return as_sent(node, items)
    return items[0] if node.fields == [""] else dict(zip(node.fields, items))


class Destination:
    """Checks that a message can arrive as wanted, finds room for its payloads, and delivers it.

    Only delivering changes anything, so a refused message can still be received. The methods that
    name the GPU do nothing here: `gpu/` has a subclass for messages that involve one.
    """

    def __init__(
        self, layout: Layout, out: OutTree | None, framework: str | None, may_import: bool = True
    ) -> None:
        self.layout = layout
        self.out = out
        self.framework = framework
        self.spares_message = False  # whether the result must not share the payloads' buffers
        if out is None:
            for node in layout.classes:
                if node.static is None:  # the others are the caller's own to build
                    classes.look_up(node.name, node.fields)
            firsts = {leaf.format: index for index, leaf in list(enumerate(layout.leaves))[::-1]}
            for index in sorted(firsts.values()):
                self._check_new_array(index, may_import)

    def _check_new_array(self, index: int, may_import: bool) -> None:
        leaf = self.layout.leaves[index]
        if not may_import and (self.framework or leaf.format.framework) not in LOADED:
            raise WouldImport
        if (reason := self.adapter_of(leaf).holds(leaf.format.name)) is not None:
            path = self.layout.path_of(index, "message")
            raise UnsupportedType(f"{path} cannot arrive exactly: {reason}")

    def spare_message(self) -> None:
        """Keeps a `from_tree` away from the payloads, as the message may yet be put back."""
        recipes = [classes.named(node.name) for node in self.layout.classes]
        if any(isinstance(recipe, Converted) for recipe in recipes):
            self.spares_message = True
            self.stage()

    def stage(self) -> None:
        """Has every payload land outside `out`."""
        for target in () if self.out is None else self.out.targets:
            target.staged = True

    def adapter_of(self, leaf: Leaf) -> Adapter:
        """Gives the adapter that makes a new array for this leaf."""
        return adapter_named(self.framework or leaf.format.framework)

    def host_buffers(self, avoid: AddressRanges | None = None) -> list[HostBuffer]:
        """Finds room for the host payloads: the final memory, unless strided or in `avoid`."""
        return [self.host_buffer(index, avoid) for index in self.layout.host_payloads]

    def host_buffer(self, index: int, avoid: AddressRanges | None = None) -> HostBuffer:
        leaf = self.layout.leaves[index]
        if self.out is not None:
            target = self.out.targets[index]
            memory = target.memory(leaf)
            if memory is not None and (avoid is None or not avoid.overlaps(memory)):
                return memory
        aligned = (self.framework or leaf.format.framework) == "jax"
        return allocate(leaf.shape, leaf.format.dtype, aligned)

    def gpu_buffers(self, may_allocate: bool, own: bool = True) -> list[Span]:
        return []

    def deliver(
        self, frame: Any, scalars: list[Any], host: Sequence[HostBuffer], spans: Sequence[Span]
    ) -> Any:
        """Gives the message, whose payloads have arrived. It may be repeated."""
        layout = self.layout
        if self.out is not None and self.out.sharing is not None:
            values = self.fetched(layout.gpu_groups, spans) | self.host_values(frame, host)
            self.out.sharing.check(values)
        arrays: list[Any] = [None] * len(layout.leaves)
        for index in layout.inline:
            arrays[index] = self._from_bytes(index, frame, layout.leaves[index].offset)
        for index, buffer in zip(layout.host_payloads, host):
            arrays[index] = self.from_buffer(index, buffer)
        if spans:
            self.from_spans(arrays, spans)
        return self.assemble(arrays, scalars, as_sent)

    def host_values(self, frame: Any, host: Sequence[HostBuffer]) -> dict[int, Array]:
        """Gives the bytes of each array that has arrived on the host."""
        layout = self.layout
        places = {index: (frame, layout.leaves[index].offset) for index in layout.inline}
        places |= {index: (buffer, 0) for index, buffer in zip(layout.host_payloads, host)}
        return {i: ndarray(layout.leaves[i].nbytes, BYTE, *place) for i, place in places.items()}

    def fetched(self, groups: Sequence[list[int]], spans: Sequence[Span]) -> dict[int, Array]:
        """Copies to the host the bytes of the GPU payloads' arrays whose targets overlap."""
        return {}

    def from_packed(self, arrays: list[Any], indices: list[int], packed: Array) -> None:
        """Delivers arrays that lie back to back in a host buffer, and lists them in `arrays`."""
        offset = 0
        for index in indices:
            arrays[index] = self._from_bytes(index, packed, offset)
            offset += self.layout.leaves[index].nbytes

    def _from_bytes(self, index: int, source: Any, offset: int) -> Any:
        """Delivers one array by copying it out of a buffer that holds others too."""
        leaf = self.layout.leaves[index]
        values = ndarray(leaf.shape, leaf.format.dtype)
        ndarray(leaf.nbytes, BYTE, values)[:] = ndarray(leaf.nbytes, BYTE, source, offset)
        return self.from_host(index, values)

    def from_spans(self, arrays: list[Any], spans: Sequence[Span]) -> None:
        """Delivers the GPU payloads, and lists their arrays in `arrays`."""

    def from_buffer(self, index: int, buffer: HostBuffer) -> Any:
        """Delivers one array from a buffer of its own, which the result may take over."""
        leaf = self.layout.leaves[index]
        values: Any = buffer
        if (
            type(buffer) is not ndarray
            or buffer.dtype != leaf.format.dtype
            or buffer.shape != leaf.shape
        ):
            values = ndarray(leaf.shape, leaf.format.dtype, buffer)
        return self.from_host(index, values, type(buffer) is memoryview)

    def from_host(self, index: int, values: Array, in_place: bool = False) -> Any:
        """Delivers one array, whose memory the result may take over."""
        if self.out is not None:
            target = self.out.targets[index]
            target.fill(None if in_place else values)
            for tied in target.tied:
                tied.fill(values)
            return None
        return self.wrap(self.adapter_of(self.layout.leaves[index]), values)

    def wrap(self, adapter: Adapter, values: Array) -> Any:
        return adapter.wrap(values.copy() if self.spares_message else values)

    def assemble(self, arrays: list[Any], scalars: list[Any], make: Make) -> Any:
        root, out = self.layout.tree, self.out
        if out is None:
            return build(root, arrays, scalars, make)
        if scalars or out.replacements:
            return refill(root, out.root, scalars, out.replacements or {}, out.filled)
        return out.root
