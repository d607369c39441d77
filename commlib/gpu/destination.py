"""Delivers a message whose arrays come from a GPU, or go to one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from commlib.arrays import HOST, OWN_GPU
from commlib.arrays.adapter import Adapter
from commlib.arrays.dtypes import Array, as_bytes
from commlib.arrays.memory import AddressRanges
from commlib.arrays.runtime import Runtime
from commlib.errors import UsageError
from commlib.gpu.streams import CallStreams
from commlib.protocol import Span
from commlib.trees.layout import Layout
from commlib.trees.out_tree import OutTree
from commlib.trees.unpacking import Destination, HostBuffer, needs_gpu
from commlib.wire.formats import Format

_Place = tuple[Adapter, int, Any]  # the device or HOST, and the array of `out` or None


class GpuDestination(Destination):
    def __init__(
        self,
        layout: Layout,
        out: OutTree | None,
        framework: str | None,
        device: int | None,
        streams: CallStreams,
        may_import: bool = True,
    ) -> None:
        super().__init__(layout, out, framework, may_import)
        self.streams = streams
        self._devices: dict[Format, int] = {}
        self._in_place: dict[int, Any] = {}  # arrays that land in their final GPU memory
        self._pinned: set[int] = set()
        for leaf in layout.leaves if out is None else ():
            if leaf.format not in self._devices:
                chosen = _device(self.adapter_of(leaf), leaf.format.on_gpu, device, streams)
                self._devices[leaf.format] = chosen
        own = streams.card.device()
        for _, landing, _ in self._gpu_places():
            if landing not in (HOST, own):
                raise UsageError(
                    f"the message travels to this rank's own GPU {own}, so it cannot land on "
                    f"GPU {landing}; pass that device to init"
                )

    def _places(self, index: int) -> list[_Place]:
        if self.out is None:
            leaf = self.layout.leaves[index]
            return [(self.adapter_of(leaf), self._devices[leaf.format], None)]
        first = self.out.targets[index]
        return [
            (each.adapter, each.adapter.device_of(each.array) if each.on_gpu else HOST, each.array)
            for each in (first, *first.tied)
        ]

    def _gpu_places(self) -> list[_Place]:
        return [
            place for group in self.layout.gpu_groups for i in group for place in self._places(i)
        ]

    def _reader(self, adapter: Adapter, device: int) -> Runtime:
        """Gives the runtime that takes a GPU payload to this place."""
        runtime = self.streams.card.runtime if device == HOST else self.streams.runtime_for(adapter)
        assert runtime is not None
        return runtime

    def host_buffer(self, index: int, avoid: AddressRanges | None = None) -> HostBuffer:
        leaf, (adapter, device, _) = self.layout.leaves[index], self._places(index)[0]
        if device != HOST and (runtime := adapter.runtime(None)) is not None:
            self._pinned.add(index)
            return runtime.pinned(leaf.nbytes).view(leaf.format.dtype).reshape(leaf.shape)
        return Destination.host_buffer(self, index, avoid)

    def gpu_buffers(self, may_allocate: bool, own: bool = True) -> list[Span]:
        """Finds room for the GPU payloads, which is ready once the streams reach this point.

        A caller that has moved on must not have its later kernels hold the transfer up. So without
        `may_allocate`, only `out` is used. Other room is the communicator's `own`, or the streams'.
        """
        streams, spans = self.streams, []
        for group, nbytes in zip(self.layout.gpu_groups, self.layout.gpu_sizes):
            span = self.gpu_buffer(group[0], may_allocate) if len(group) == 1 else None
            if span is None and not own:
                # Another framework's stream would be no part of the caller's graph capture.
                span = streams.allocate(nbytes, self._reader(*self._places(group[0])[0][:2]))
            spans.append(span or streams.card.allocate(nbytes))
        return spans

    def gpu_buffer(self, index: int, may_allocate: bool) -> Span | None:
        """Gives the array's final memory, if a transfer can go straight there."""
        adapter, device, array = self._places(index)[0]
        staged = self.out is not None and self.out.targets[index].staged
        if device == HOST or staged or (array is None and not may_allocate):
            return None
        runtime = self.streams.runtime_for(adapter)
        with self.streams.on(runtime, device):
            if array is None:
                flat = runtime.empty(self.layout.leaves[index].nbytes)
            else:
                array = adapter.lower(array, runtime)
                if not runtime.is_flat(array):
                    return None
                flat = runtime.flat(array)
        self._in_place[index] = flat
        return runtime.span(flat)

    def enter_streams(self) -> None:
        """Notes the streams on which `deliver` will read the GPU payloads."""
        for adapter, device, _ in self._gpu_places():
            self.streams.use(self._reader(adapter, device), self.streams.card.own_device())

    def from_spans(self, arrays: list[Any], spans: Sequence[Span]) -> None:
        for group, span in zip(self.layout.gpu_groups, spans):
            self.from_bundle(arrays, group, span)
        self.streams.keep(spans)
        self.streams.card.engine.check_gpu()

    def fetched(self, groups: Sequence[list[int]], spans: Sequence[Span]) -> dict[int, Array]:
        assert self.out is not None and self.out.sharing is not None
        values = {}
        for group, span in zip(groups, spans):
            offset = 0
            for index in group:
                nbytes = self.layout.leaves[index].nbytes
                if index in self.out.sharing.indices:
                    self.streams.refuse_capture("an out whose arrays share memory")
                    values[index] = self.streams.fetch(span.part(offset, nbytes)).copy()
                offset += nbytes
        return values

    def from_bundle(self, arrays: list[Any], indices: list[int], span: Span) -> None:
        """Delivers arrays that lie back to back on the GPU, and lists them in `arrays`."""
        offset = 0
        for index in indices:
            nbytes = self.layout.leaves[index].nbytes
            arrays[index] = self.from_gpu(index, span.part(offset, nbytes))
            offset += nbytes

    def from_host(self, index: int, values: Array, in_place: bool = False) -> Any:
        for position, (adapter, device, array) in enumerate(self._places(index)):
            if array is None:
                if device == HOST:
                    return self.wrap(adapter, values)
                return self._upload(index, values, adapter, device, None)
            if device != HOST:
                self._upload(index, values, adapter, device, array)
            elif position or not in_place:
                adapter.target(array)[...] = values
            adapter.changed(array)
        return None

    def _upload(self, index: int, values: Array, adapter: Adapter, device: int, out: Any) -> Any:
        runtime, spec = adapter.runtime(None), self.layout.leaves[index].spec
        if runtime is None:
            return adapter.upload(values.copy(), device)
        with self.streams.on(runtime, device):
            target = None if out is None else adapter.lower(out, runtime)
            in_place = target is not None and runtime.is_flat(target)
            flat = runtime.flat(target) if in_place else runtime.empty(values.nbytes)
            if values.nbytes:
                pinned = as_bytes(values)
                if index not in self._pinned:
                    pinned = runtime.pinned(values.nbytes)
                    pinned[...] = as_bytes(values)
                runtime.upload(pinned, flat)
                self.streams.keep(pinned)
            if target is None:
                return adapter.lift(flat, spec, runtime)
            if not in_place:
                runtime.assign(target, runtime.typed(flat, spec[1], spec[2]))
            return None

    def from_gpu(self, index: int, span: Span) -> Any:
        leaf, streams = self.layout.leaves[index], self.streams
        for position, (adapter, device, array) in enumerate(self._places(index)):
            landed = None if position else self._in_place.get(index)
            if device == HOST:
                values = streams.fetch(span).view(leaf.format.dtype).reshape(leaf.shape)
                if array is None:
                    return adapter.wrap(values.copy())
                adapter.target(array)[...] = values
            else:
                runtime = streams.runtime_for(adapter)
                with streams.on(runtime, device):
                    if array is None:
                        flat = runtime.joined([runtime.alias(span)]) if landed is None else landed
                        return adapter.lift(flat, leaf.spec, runtime)
                    if landed is None:
                        values = runtime.typed(runtime.alias(span), leaf.format.name, leaf.shape)
                        runtime.assign(adapter.lower(array, runtime), values)
            adapter.changed(array)
        return None


def destination_for(
    layout: Layout,
    out: Any,
    streams: CallStreams,
    framework: str | None = None,
    takes_models: bool = False,
) -> Destination:
    """Checks `out` against a collective's or a channel's message, or raises."""
    tree = None if out is None else OutTree(layout, out, takes_models)
    if needs_gpu(layout, tree, framework, None):
        return GpuDestination(layout, tree, framework, None, streams)
    return Destination(layout, tree, framework)


def _device(adapter: Adapter, sent_on_gpu: bool, wanted: int | None, streams: CallStreams) -> int:
    if wanted is None:
        to_gpu = not adapter.on_host or (sent_on_gpu and adapter.on_gpu and not streams.card.off)
        wanted = OWN_GPU if to_gpu else HOST
    if not (adapter.on_host if wanted == HOST else adapter.on_gpu):
        where = "the host" if wanted == HOST else "a GPU"
        raise UsageError(f"{adapter.name} has no arrays on {where}; pass another framework=")
    if wanted == HOST:
        return HOST
    device = streams.card.own_device() if wanted == OWN_GPU else wanted
    if (runtime := adapter.runtime(None)) is not None and device >= runtime.count():
        raise UsageError(
            f"{adapter.name} sees {runtime.count()} GPUs here, so nothing can land on GPU {device}"
        )
    return device
