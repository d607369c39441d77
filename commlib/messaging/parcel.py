"""A message made ready to send."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from commlib.arrays.adapter import Adapter
from commlib.arrays.dtypes import Array, as_bytes
from commlib.arrays.runtime import Event, Runtime
from commlib.errors import UsageError
from commlib.messaging.site import Site
from commlib.protocol import Bytes, Span
from commlib.wire.scalars import encode
from commlib.wire.tree import Flat


def gpu_runtime(adapter: Adapter, site: Site) -> Runtime:
    runtime = adapter.runtime(site.gpu.runtime)
    assert runtime is not None, "arrays travel on the GPU only where the transport has a runtime"
    return runtime


def download(adapter: Adapter, array: Any, site: Site) -> Array:
    """A GPU array's bytes on the host. They are there once the site's streams have caught up."""
    runtime = adapter.runtime(None)
    if runtime is None:
        return as_bytes(adapter.read(array))
    with site.on(runtime, adapter.device_of(array)):
        flat = runtime.flat(adapter.lower(array, runtime))
        pinned = runtime.pinned(array.nbytes)
        if len(pinned):
            runtime.download(flat, pinned)
    return pinned


def enter_streams(flat: Flat, site: Site) -> bool:
    """Notes the streams of a message's GPU arrays. True if they can travel on the GPU."""
    direct = site.direct is not None
    for adapter, array, spec in zip(flat.adapters, flat.arrays, flat.specs):
        if spec[3]:
            device = adapter.device_of(array)
            direct = direct and device == site.gpu.device()
            if (runtime := adapter.runtime(site.direct)) is not None:
                site.use(runtime, device)
    return direct


class Parcel:
    """A message as bytes. Large contiguous arrays are not copied, unless `snapshot` says so.

    Host bytes may be read once the `staging` events are done.
    """

    __slots__ = ("large", "layout", "packed", "scalars", "spans", "staging")

    def __init__(
        self, flat: Flat, site: Site, limit: int, call: str | None, snapshot: bool = False
    ) -> None:
        """`call` names the operation if a CUDA graph cannot capture it."""
        on_gpu = any([spec[3] for spec in flat.specs])  # noqa: C419 - faster than a generator
        self.layout = layout = flat.layout(on_gpu and enter_streams(flat, site))
        self.scalars = encode(flat.scalars) if flat.scalars else b""
        if layout.nbytes + len(self.scalars) > limit:
            raise UsageError(
                f"the message holds {layout.nbytes + len(self.scalars):,} bytes, "
                f"but max_message_bytes is {limit:,}"
            )
        self.spans: list[Span] = []
        self.staging: Sequence[Event] = ()
        self.packed: list[Bytes]
        adapters, arrays = flat.adapters, flat.arrays
        if not on_gpu:
            self.packed = [
                a.tobytes()
                if type(a := arrays[i]) is np.ndarray and a.dtype.isnative
                else adapters[i].tobytes(a)
                for i, _ in layout.packed
            ]
            self.large = [as_bytes(adapters[i].read(arrays[i])).data for i in layout.large]
            return

        if call is not None:
            site.refuse_capture(call)

        def on_host(i: int) -> memoryview:
            if not layout.sizes[i]:
                return memoryview(b"")
            if layout.specs[i][3]:
                return download(adapters[i], arrays[i], site).data
            return as_bytes(adapters[i].read(arrays[i])).data

        self.packed = [on_host(i) for i, _ in layout.packed]
        self.large = [on_host(i) for i in layout.large]
        if not layout.gpu_sizes:
            self.staging = site.record()
            site.keep(arrays, self.packed, self.large)
        copied: list[Any] = []
        groups = [[i for i, _ in bundle] for bundle in layout.gpu_bundles]
        for group in groups + [[i] for i in layout.gpu_large]:
            members = [arrays[i] for i in group]
            self.spans.append(_span(adapters[group[0]], members, site, snapshot, copied))
        if copied:
            site.keep(copied)  # their allocator may know nothing of the stream that copies them

    def detach_from(self, other: Flat) -> None:
        """Copies the host payloads that share memory with another tree's arrays."""
        leaves = zip(other.adapters, other.arrays, other.specs)
        views = [adapter.target(array) for adapter, array, spec in leaves if not spec[3]]
        for position, payload in enumerate(self.large):
            if any(np.may_share_memory(np.asarray(payload), view) for view in views):
                self.large[position] = memoryview(bytearray(payload))

    def inline(self) -> Sequence[Bytes]:
        return () if self.layout.bundled else self.packed

    def host_payloads(self) -> list[memoryview]:
        if not self.layout.bundled:
            return self.large
        return [memoryview(bytearray().join(self.packed)), *self.large]


def _span(
    adapter: Adapter, arrays: list[Any], site: Site, snapshot: bool, copied: list[Any]
) -> Span:
    """The arrays back to back. Those that it does not show in place are added to `copied`."""
    runtime = gpu_runtime(adapter, site)
    with site.on(runtime, adapter.device_of(arrays[0])):
        arrays = [adapter.lower(array, runtime) for array in arrays]
        flats = [runtime.flat(array) for array in arrays]
        in_place = len(arrays) == 1 and runtime.is_flat(arrays[0])
        if snapshot or not in_place:
            copied += arrays
        if len(flats) > 1:
            return runtime.span(runtime.xp.concatenate(flats))
        return runtime.span(runtime.copy(flats[0]) if snapshot and in_place else flats[0])
