"""Where a message's arrays end up: in `out`, or in new arrays of the wanted framework."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from commlib.arrays import FRAMEWORKS, adapter_named
from commlib.arrays.adapter import Adapter
from commlib.arrays.dtypes import BYTE, Array, as_bytes
from commlib.arrays.memory import allocate
from commlib.arrays.runtime import Runtime
from commlib.errors import UnsupportedType, UsageError
from commlib.messaging.parcel import gpu_runtime
from commlib.messaging.site import Site
from commlib.protocol import Bytes, Span
from commlib.wire import classes, out_tree
from commlib.wire.header import Layout
from commlib.wire.tree import build

HOST, OWN_GPU = -1, -2  # devices that are not a GPU's index


def parse_device(device: object) -> int:
    """Takes "cpu", "cuda", "cuda:1", an index, or a torch.device."""
    text = str(device).strip().lower()
    found = re.fullmatch(r"cpu|cuda|(?:cuda:)?([0-9]{1,4})", text)
    if found is None:
        raise UsageError(f'device must be "cpu", "cuda", "cuda:N" or a GPU index, not {device!r}')
    return int(found[1]) if found[1] else HOST if text == "cpu" else OWN_GPU


class Wanted(NamedTuple):
    """A receive's options."""

    out: Any = None
    framework: str | None = None
    device: int | None = None

    @staticmethod
    def of(out: Any, framework: str | None, device: object) -> Wanted:
        if framework is None and device is None:
            return Wanted(out)
        if out is not None:
            raise UsageError("out= decides the framework and the device, so pass it alone")
        if framework is not None and framework not in tuple(FRAMEWORKS):
            raise UsageError(f"framework must be one of {list(FRAMEWORKS)}, not {framework!r}")
        return Wanted(None, framework, None if device is None else parse_device(device))


def host_buffers(layout: Layout) -> list[Array]:
    """Room for the host payloads of a message that nobody has asked for yet."""
    large = [allocate(layout.specs[i][2], layout.dtypes[i]) for i in layout.large]
    return [allocate((layout.packed_bytes,), BYTE), *large] if layout.bundled else large


class Landing:
    """Checks that a message can arrive as wanted, finds room for its payloads, and delivers it.

    Making one changes nothing, so a refused message can still be received.
    """

    __slots__ = ("_in_place", "_layout", "_out", "_pinned", "_places", "_slots")

    def __init__(self, layout: Layout, wanted: Wanted, site: Site) -> None:
        self._layout = layout
        self._out = wanted.out
        self._slots: list[list[out_tree.Slot]] | None = None
        self._places: dict[tuple[str, bool], tuple[Adapter, int]] = {}
        self._in_place: dict[int, Any] = {}  # arrays that land in their final memory
        self._pinned: set[int] = set()
        for node in layout.classes:
            classes.look_up(node.name, node.fields)
        if wanted.out is not None:
            self._slots = out_tree.match(layout, wanted.out)
        else:
            for framework, dtype, on_gpu in layout.kinds:
                adapter = adapter_named(wanted.framework or framework)
                if (reason := adapter.holds(dtype)) is not None:
                    index = next(i for i, spec in enumerate(layout.specs) if spec[1] == dtype)
                    path = layout.path_of(index, "message")
                    raise UnsupportedType(f"{path} cannot arrive exactly: {reason}")
                device = _device(adapter, on_gpu, wanted.device, site)
                self._places[framework, on_gpu] = (adapter, device)
        if layout.gpu_sizes:
            for index in self._gpu_indices():
                for _, device in self._destinations(index):
                    if device not in (HOST, site.gpu.device()):
                        raise UsageError(
                            f"the message travels to this rank's own GPU {site.gpu.device()}, so "
                            f"it cannot land on GPU {device}; pass that device to init"
                        )

    def _gpu_indices(self) -> list[int]:
        layout = self._layout
        return [i for bundle in layout.gpu_bundles for i, _ in bundle] + layout.gpu_large

    def _destinations(self, index: int) -> list[tuple[Adapter, int]]:
        if self._slots is None:
            spec = self._layout.specs[index]
            return [self._places[spec[0], spec[3]]]
        return [(a, a.device_of(array) if gpu else HOST) for a, array, gpu in self._slots[index]]

    def host_targets(self) -> list[Array]:
        """Room for the host payloads: the final memory wherever that is contiguous."""
        layout = self._layout
        large = [self.host_target(index) for index in layout.large]
        return [allocate((layout.packed_bytes,), BYTE), *large] if layout.bundled else large

    def host_target(self, index: int) -> Array:
        layout = self._layout
        shape, dtype = layout.specs[index][2], layout.dtypes[index]
        adapter, device = self._destinations(index)[0]
        if device != HOST and (runtime := adapter.runtime(None)) is not None:
            self._pinned.add(index)
            return runtime.pinned(layout.sizes[index]).view(dtype).reshape(shape)
        if self._slots is not None:
            view = adapter.target(self._slots[index][0][1])
            if view.flags.c_contiguous and view.dtype == dtype:
                self._in_place[index] = view
                return view
        return allocate(shape, dtype, aligned=adapter.name == "jax")

    def gpu_targets(self, site: Site, may_allocate: bool, own: bool = True) -> list[Span]:
        """Room for the GPU payloads, ready once the site's streams reach this point.

        A caller that has moved on must not have its later kernels hold the transfer up. So without
        `may_allocate`, only `out` is used. Other room is the communicator's `own`, or the site's.
        """
        layout, spans = self._layout, []
        firsts = [(bundle[0][0], len(bundle) == 1) for bundle in layout.gpu_bundles]
        firsts += [(index, True) for index in layout.gpu_large]
        for (index, alone), nbytes in zip(firsts, layout.gpu_sizes):
            span = self.gpu_target(index, site, may_allocate) if alone else None
            if span is None and not own:
                # Another framework's stream would be no part of the caller's graph capture.
                runtime = _reader(*self._destinations(index)[0], site)
                with site.on(runtime, site.gpu.own_device()):
                    span = runtime.span(runtime.empty(nbytes))
            spans.append(span or site.gpu.allocate(nbytes))
        return spans

    def gpu_target(self, index: int, site: Site, may_allocate: bool) -> Span | None:
        """The array's final memory, if a transfer can go straight there."""
        adapter, device = self._destinations(index)[0]
        if device == HOST or (self._slots is None and not may_allocate):
            return None
        runtime = gpu_runtime(adapter, site)
        with site.on(runtime, device):
            if self._slots is None:
                flat = runtime.empty(self._layout.sizes[index])
            else:
                array = adapter.lower(self._slots[index][0][1], runtime)
                if not runtime.is_flat(array):
                    return None
                flat = runtime.flat(array)
        self._in_place[index] = flat
        return runtime.span(flat)

    def enter_streams(self, site: Site) -> None:
        """Notes the streams on which `deliver` will read the GPU payloads."""
        for index in self._gpu_indices():
            for adapter, device in self._destinations(index):
                site.use(_reader(adapter, device, site), site.gpu.own_device())

    def deliver(
        self,
        inline: Bytes,
        host: Sequence[Array],
        spans: Sequence[Span],
        scalars: list[Any],
        site: Site,
    ) -> Any:
        """The message. The site's streams must already wait for the GPU payloads."""
        layout = self._layout
        arrays: list[Any] = [None] * len(layout.specs)
        if layout.packed:
            indices = [i for i, _ in layout.packed]
            self.from_packed(indices, host[0] if layout.bundled else inline, False, arrays, site)
        for i, values in zip(layout.large, host[layout.bundled :]):
            arrays[i] = self.from_host(i, values, True, site)
        if spans:
            for bundle, span in zip(layout.gpu_bundles, spans):
                for i, offset in bundle:
                    arrays[i] = self.from_gpu(i, span.part(offset, layout.sizes[i]), site)
            for i, span in zip(layout.gpu_large, spans[len(layout.gpu_bundles) :]):
                arrays[i] = self.from_gpu(i, span, site)
            site.keep(spans)
            site.gpu.check()
        return self.assemble(arrays, scalars)

    def from_packed(
        self, indices: list[int], packed: Any, owned: bool, arrays: list[Any], site: Site
    ) -> None:
        """Delivers arrays that lie back to back in a host buffer, and lists them in `arrays`."""
        layout, slots, ndarray = self._layout, self._slots, np.ndarray
        specs, dtypes, sizes = layout.specs, layout.dtypes, layout.sizes
        places = set(self._places.values())
        adapter, device = places.pop() if len(places) == 1 and not owned else (None, OWN_GPU)
        if isinstance(packed, ndarray):
            packed = as_bytes(packed)  # not every dtype has a buffer
        offset = 0
        if adapter is not None and device == HOST:
            for i in indices:
                values = ndarray(specs[i][2], dtypes[i], packed, offset).copy()
                arrays[i] = values if adapter.name == "numpy" else adapter.wrap(values)
                offset += sizes[i]
            return
        source = memoryview(packed)
        for i in indices:
            start, offset = offset, offset + sizes[i]
            if not owned and slots and len(slots[i]) == 1:
                own, target, _ = slots[i][0]
                if type(target) is ndarray:
                    target[...] = ndarray(specs[i][2], dtypes[i], source, start)
                    continue
                if (plain := own.plain(target)) is not None:
                    plain[2][:] = source[start:offset]
                    own.changed(target)
                    continue
            values = ndarray(specs[i][2], dtypes[i], packed, start)
            arrays[i] = self.from_host(i, values, owned, site)

    def assemble(self, arrays: list[Any], scalars: list[Any]) -> Any:
        tree = self._layout.tree
        if self._slots is None:
            return build(tree, arrays, scalars)
        return out_tree.refill(tree, self._out, scalars) if scalars else self._out

    def from_host(self, index: int, values: Array, owned: bool, site: Site) -> Any:
        """Delivers one array. If it is `owned`, the result may take over its memory."""
        if self._slots is None:
            adapter, device = self._destinations(index)[0]
            if device == HOST:
                return adapter.wrap(values if owned else values.copy())
            return self._upload(index, values, adapter, device, None, site)
        for position, (adapter, array, on_gpu) in enumerate(self._slots[index]):
            if on_gpu:
                self._upload(index, values, adapter, adapter.device_of(array), array, site)
            elif position or index not in self._in_place:
                adapter.target(array)[...] = values
            adapter.changed(array)
        return None

    def _upload(
        self, index: int, values: Array, adapter: Adapter, device: int, out: Any, site: Site
    ) -> Any:
        runtime, spec = adapter.runtime(None), self._layout.specs[index]
        if runtime is None:
            return adapter.upload(values.copy(), device)
        with site.on(runtime, device):
            target = None if out is None else adapter.lower(out, runtime)
            in_place = target is not None and runtime.is_flat(target)
            flat = runtime.flat(target) if in_place else runtime.empty(values.nbytes)
            if values.nbytes:
                pinned = as_bytes(values)
                if index not in self._pinned:
                    pinned = runtime.pinned(values.nbytes)
                    pinned[...] = as_bytes(values)
                runtime.upload(pinned, flat)
                site.keep(pinned)
            if target is None:
                return adapter.lift(flat, spec, runtime)
            if not in_place:
                runtime.assign(target, runtime.typed(flat, spec[1], spec[2]))
            return None

    def from_gpu(self, index: int, span: Span, site: Site) -> Any:
        spec, dtype = self._layout.specs[index], self._layout.dtypes[index]
        for position, (adapter, device) in enumerate(self._destinations(index)):
            array = None if self._slots is None else self._slots[index][position][1]
            landed = None if position else self._in_place.get(index)
            if device == HOST:
                values = site.gpu.fetch(span, site).view(dtype).reshape(spec[2])
                if array is None:
                    return adapter.wrap(values.copy())
                adapter.target(array)[...] = values
            else:
                runtime = gpu_runtime(adapter, site)
                with site.on(runtime, device):
                    if array is None:
                        flat = runtime.copy(runtime.alias(span)) if landed is None else landed
                        return adapter.lift(flat, spec, runtime)
                    if landed is None:
                        values = runtime.typed(runtime.alias(span), spec[1], spec[2])
                        runtime.assign(adapter.lower(array, runtime), values)
            adapter.changed(array)
        return None


def _reader(adapter: Adapter, device: int, site: Site) -> Runtime:
    """The runtime that takes a GPU payload to this destination."""
    runtime = site.gpu.runtime if device == HOST else gpu_runtime(adapter, site)
    assert runtime is not None
    return runtime


def _device(adapter: Adapter, sent_on_gpu: bool, wanted: int | None, site: Site) -> int:
    if wanted is None:
        to_gpu = not adapter.on_host or (sent_on_gpu and adapter.on_gpu and not site.gpu.off)
        wanted = OWN_GPU if to_gpu else HOST
    if not (adapter.on_host if wanted == HOST else adapter.on_gpu):
        where = "the host" if wanted == HOST else "a GPU"
        raise UsageError(f"{adapter.name} has no arrays on {where}; pass another framework=")
    if wanted == HOST:
        return HOST
    device = site.gpu.own_device() if wanted == OWN_GPU else wanted
    if (runtime := adapter.runtime(None)) is not None and device >= runtime.count():
        raise UsageError(
            f"{adapter.name} sees {runtime.count()} GPUs here, so nothing can land on GPU {device}"
        )
    return device
