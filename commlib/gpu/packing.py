"""Packs a message that has GPU arrays: they stay on the GPU, or are staged in pinned memory."""

from __future__ import annotations

from typing import Any

from commlib._kernel import Leaf
from commlib.arrays.adapter import Adapter
from commlib.arrays.dtypes import Array, as_bytes
from commlib.gpu.streams import CallStreams
from commlib.protocol import Span
from commlib.trees.flat import Flat
from commlib.trees.packing import PackedMessage


def adapter_of(leaf: Leaf) -> Adapter:
    adapter: Adapter = leaf.adapter
    return adapter


def download(adapter: Adapter, array: Any, streams: CallStreams) -> Array:
    """Gives a GPU array's bytes on the host. They are there once the streams have caught up."""
    runtime = adapter.runtime(None)
    if runtime is None:
        return as_bytes(adapter.read(array))
    with streams.on(runtime, adapter.device_of(array)):
        flat = runtime.flat(adapter.lower(array, runtime))
        pinned = runtime.pinned(array.nbytes)
        if len(pinned):
            runtime.download(flat, pinned)
    return pinned


def enter_streams(flat: Flat, streams: CallStreams) -> bool:
    """Notes the streams of a message's GPU arrays. True if it has some that can travel there."""
    direct = flat.on_gpu and streams.direct is not None
    for leaf, array in zip(flat.leaves, flat.arrays) if flat.on_gpu else ():
        if leaf.format.on_gpu:
            adapter = adapter_of(leaf)
            device = adapter.device_of(array)
            direct = direct and device == streams.card.device()
            if (runtime := adapter.runtime(streams.direct)) is not None:
                streams.use(runtime, device)
    return direct


class GpuPackedMessage(PackedMessage):
    """With `snapshot`, the GPU payloads are copies, so that the caller may change its arrays."""

    def __init__(
        self,
        flat: Flat,
        streams: CallStreams,
        name: str | None,
        snapshot: bool = False,
        agreed: bool = False,
    ) -> None:
        """`name` is the call's, if a CUDA graph cannot capture it."""
        self._streams = streams
        layout = flat.layout(enter_streams(flat, streams))
        if name is not None:
            streams.refuse_capture(name)
        super().__init__(flat, streams.card.engine.limit, layout, agreed)
        if not layout.gpu_sizes:
            self.staging = streams.record()
            streams.keep(flat)
        copied: list[Any] = []
        self.spans = [self._span(flat, group, snapshot, copied) for group in layout.gpu_groups]
        if copied:
            streams.keep(copied)  # their allocator may know nothing of the stream that copies them

    def bytes_of(self, leaf: Leaf) -> Any:
        if not leaf.nbytes:
            return b""
        if leaf.format.on_gpu:
            return download(leaf.adapter, leaf.array, self._streams)
        return super().bytes_of(leaf)

    def _span(self, flat: Flat, group: list[int], snapshot: bool, copied: list[Any]) -> Span:
        """Gives the arrays back to back. Those that it does not show in place go into `copied`."""
        adapter = adapter_of(flat.leaves[group[0]])
        runtime = self._streams.runtime_for(adapter)
        with self._streams.on(runtime, adapter.device_of(flat.arrays[group[0]])):
            arrays = [adapter.lower(flat.arrays[index], runtime) for index in group]
            flats = [runtime.flat(array) for array in arrays]
            in_place = len(arrays) == 1 and runtime.is_flat(arrays[0])
            snapshot = snapshot and in_place and not adapter.lowers_to_copy
            if snapshot or not in_place:
                copied += arrays
            return runtime.span(runtime.joined(flats) if snapshot or len(flats) > 1 else flats[0])


def pack_now(
    flat: Flat, streams: CallStreams, name: str | None, agreed: bool = False
) -> PackedMessage:
    """Packs any message, and waits until its host bytes can be read."""
    if not flat.on_gpu:
        return PackedMessage(flat, streams.card.engine.limit)
    packed = GpuPackedMessage(flat, streams, name, False, agreed)
    if packed.staging:
        streams.card.catch_up(packed.staging)
        packed.staging = ()
    return packed
