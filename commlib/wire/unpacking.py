"""Puts a message's arrays where they are wanted: in `out`, or in new host arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from commlib import primitives
from commlib.arrays import HOST, LOADED, adapter_named
from commlib.arrays.adapter import Adapter, ArraySpec
from commlib.arrays.dtypes import BYTE, Array
from commlib.arrays.memory import AddressRanges, allocate
from commlib.errors import ProtocolError, UnsupportedType
from commlib.objects import classes
from commlib.objects.recipes import Record
from commlib.protocol import Span
from commlib.wire import layout as layouts
from commlib.wire import scalars as scalar_codec
from commlib.wire import tree
from commlib.wire.frames import Envelope
from commlib.wire.layout import Layout, Leaf, WouldImport
from commlib.wire.out_containers import refill
from commlib.wire.out_tree import OutTree
from commlib.wire.outline import ClassNode

# Where one host payload lands. A memoryview is the memory of an array of `out`.
HostBuffer = Array | memoryview


def read_layout(
    envelope: Envelope, agreed: Layout | None = None, may_import: bool = True
) -> Layout:
    """Reads a frame's header, unless one was agreed, and checks the frame against it."""
    layout = layouts.read_header(envelope.header(), may_import) if agreed is None else agreed
    fits = envelope.length - envelope.inline_start == layout.inline_bytes
    if envelope.serial or layout.inline_bytes < layout.nbytes:
        fits = fits and _same_sizes(envelope.host_sizes, layout.host_sizes)
        fits = fits and _same_sizes(envelope.gpu_sizes, layout.gpu_sizes if agreed is None else ())
    if not fits:
        raise ProtocolError("a frame's bytes do not match its header")
    return layout


def _same_sizes(these: Sequence[int], those: Sequence[int]) -> bool:
    return these == those if these else not those


def read_scalars(envelope: Envelope, layout: Layout) -> list[Any]:
    count = layout.outline().scalar_count
    if not count:
        return []
    start = envelope.scalars_start
    data = primitives.read_bytes(envelope.frame, start, envelope.inline_start - start)
    return scalar_codec.decode_scalars(data, count)


def needs_gpu(
    layout: Layout, out: OutTree | None, framework: str | None, device: int | None
) -> bool:
    """True if some array comes from a GPU, or is to land on one."""
    wanted = (framework is not None and framework == "cupy") or (
        device is not None and device != HOST
    )
    return layout.on_gpu or wanted or (out is not None and out.on_gpu)


def with_specs(layout: Layout, scalars: list[Any]) -> Any:
    """Builds the message with an `ArraySpec` in place of each array."""
    specs = [
        ArraySpec(shape, dtype, framework, "cuda" if on_gpu else "cpu")
        for framework, dtype, shape, on_gpu in [leaf.spec for leaf in layout.leaves]
    ]
    return tree.build(layout.outline().tree, specs, scalars, _unbuilt)


def _unbuilt(node: Any, items: Any) -> Any:
    """Gives an object's parts, where building it would hand `ArraySpec`s to the user's code."""
    if not isinstance(node, ClassNode):
        return items
    recipe = classes.look_up(node.name, node.fields)
    if isinstance(recipe, Record):
        return recipe.build(node.fields, items)
    return items[0] if node.fields == [""] else dict(zip(node.fields, items))


class Destination:
    """Checks that a message can arrive as wanted, finds room for its payloads, and delivers it.

    Only delivering changes anything, so a refused message can still be received. The methods that
    name the GPU do nothing here: `gpu/` has a subclass for messages that involve one.
    """

    def set_up(
        self, layout: Layout, out: OutTree | None, framework: str | None, may_import: bool
    ) -> None:
        self.layout = layout
        self.out = out
        self.framework = framework
        if self.out is None:
            for node in self.layout.outline().classes:
                if node.static is None:  # the others are the caller's own to build
                    classes.look_up(node.name, node.fields)
            for index, leaf in enumerate(self.layout.leaves):
                if leaf.format.wrap is None or self.framework is not None:
                    self._check_new_array(index, leaf, may_import)

    def _check_new_array(self, index: int, leaf: Leaf, may_import: bool) -> None:
        format = leaf.format
        if not may_import and (self.framework or format.framework) not in LOADED:
            raise WouldImport
        adapter = self.adapter_of(leaf)
        reason = adapter.holds(format.name)
        if reason is not None:
            path = self.layout.path_of(index, "message")
            raise UnsupportedType(f"{path} cannot arrive exactly: {reason}")
        if self.framework is None and adapter.shares_host_memory:
            format.wrap = adapter.wrapper(format.name)

    def adapter_of(self, leaf: Leaf) -> Adapter:
        """Gives the adapter that makes a new array for this leaf."""
        return adapter_named(self.framework or leaf.format.framework)

    def host_buffers(self, avoid: AddressRanges | None = None) -> list[HostBuffer]:
        """Finds room for the host payloads: the final memory, unless strided or in `avoid`."""
        layout = self.layout
        buffers: list[HostBuffer] = []
        if layout.bundled:
            buffers.append(allocate((layout.packed_bytes,), BYTE))
        for index, leaf in enumerate(layout.leaves):
            if not (layout.is_packed(leaf) or layout.on_link(leaf)):
                buffers.append(self.host_buffer(index, avoid))
        return buffers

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
        self,
        envelope: Envelope,
        scalars: list[Any],
        host: Sequence[HostBuffer],
        spans: Sequence[Span],
    ) -> Any:
        """Gives the message, whose payloads have arrived. It may be repeated."""
        layout = self.layout
        packed, offset, position = envelope.frame, envelope.inline_start, 0
        if layout.bundled:
            packed, offset, position = host[0], 0, 1
        if self.out is not None and self.out.sharing is not None:
            self.out.sharing.check(self._values(packed, offset, host[position:], spans))
        arrays: list[Any] = []
        for index, leaf in enumerate(layout.leaves):
            if layout.is_packed(leaf):
                arrays.append(self._from_bytes(index, leaf, packed, offset))
                offset += leaf.nbytes
            elif layout.on_link(leaf):
                arrays.append(None)
            else:
                arrays.append(self.from_buffer(index, host[position]))
                position += 1
        if spans:
            self.from_spans(arrays, spans)
        return self.assemble(arrays, scalars, None)

    def _values(
        self, packed: Any, offset: int, large: Sequence[HostBuffer], spans: Sequence[Span]
    ) -> dict[int, Array]:
        """Gives each array's bytes, from where they have arrived."""
        layout, remaining = self.layout, iter(large)
        values = self.fetched(layout.gpu_groups, spans)
        for index, leaf in enumerate(layout.leaves):
            if layout.is_packed(leaf):
                values[index] = ndarray(leaf.nbytes, BYTE, packed, offset)
                offset += leaf.nbytes
            elif not layout.on_link(leaf):
                values[index] = ndarray(leaf.nbytes, BYTE, next(remaining))
        return values

    def fetched(self, groups: Sequence[list[int]], spans: Sequence[Span]) -> dict[int, Array]:
        """Copies to the host the bytes of the GPU payloads' arrays whose targets overlap."""
        return {}

    def from_packed(self, arrays: list[Any], indices: list[int], packed: Array) -> None:
        """Delivers arrays that lie back to back in a host buffer, and lists them in `arrays`."""
        offset = 0
        for index in indices:
            leaf = self.layout.leaves[index]
            arrays[index] = self._from_bytes(index, leaf, packed, offset)
            offset += leaf.nbytes

    def _from_bytes(self, index: int, leaf: Leaf, source: Any, offset: int) -> Any:
        """Delivers one array by copying it out of a buffer that holds others too."""
        if self.out is not None:
            target = self.out.targets[index]
            if target.data is not None and not target.tied:
                primitives.copy(target.data, 0, source, offset, leaf.nbytes)
                target.fill(None)
                return None
        values = primitives.new_array(leaf.shape, leaf.format.dtype)
        primitives.copy(values, 0, source, offset, leaf.nbytes)
        return self.from_host(index, values)

    def from_spans(self, arrays: list[Any], spans: Sequence[Span]) -> None:
        """Delivers the GPU payloads, and lists their arrays in `arrays`."""

    def from_buffer(self, index: int, buffer: HostBuffer) -> Any:
        """Delivers one array from a buffer of its own, which the result may take over."""
        leaf = self.layout.leaves[index]
        if type(buffer) is ndarray and buffer.dtype is leaf.format.dtype:
            return self.from_host(index, _reshaped(buffer, leaf.shape))
        if type(buffer) is memoryview and self.out is not None:
            target = self.out.targets[index]
            if not target.tied:
                target.fill(None)
                return None
        values: Array = ndarray(leaf.shape, leaf.format.dtype, buffer)
        return self.from_host(index, values, type(buffer) is memoryview)

    def from_host(self, index: int, values: Array, in_place: bool = False) -> Any:
        """Delivers one array, whose memory the result may take over."""
        if self.out is not None:
            target = self.out.targets[index]
            target.fill(None if in_place else values)
            for tied in target.tied:
                tied.fill(values)
            return None
        leaf = self.layout.leaves[index]
        if self.framework is not None or leaf.format.wrap is None:
            return self.adapter_of(leaf).wrap(values)
        return values if leaf.format.is_numpy else leaf.format.wrap(values)

    def assemble(self, arrays: list[Any], scalars: list[Any], make: tree.Make | None) -> Any:
        root, out = self.layout.outline().tree, self.out
        if out is None:
            return tree.build(root, arrays, scalars, make)
        if scalars or out.replacements:
            return refill(root, out.root, scalars, out.replacements or {})
        return out.root


def new_destination(
    layout: Layout, out: OutTree | None, framework: str | None, may_import: bool
) -> Destination:
    destination = Destination.__new__(Destination)
    destination.set_up(layout, out, framework, may_import)
    return destination


def _reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else array.reshape(shape)
