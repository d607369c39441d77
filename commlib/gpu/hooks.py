"""Answers what the runtime asks about GPU arrays in messages."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from commlib.arrays import WITHOUT_GPU, runtime_named
from commlib.errors import CommError, ProtocolError
from commlib.gpu.card import Card
from commlib.gpu.destination import GpuDestination
from commlib.gpu.links import GpuTransfer, Links
from commlib.gpu.packing import GpuPackedMessage
from commlib.gpu.streams import CallStreams
from commlib.protocol import DeviceLink
from commlib.runtime.devices import Room, StreamChoice
from commlib.runtime.engine import Engine
from commlib.runtime.view import GroupView
from commlib.trees.flat import Flat
from commlib.trees.layout import Layout
from commlib.trees.out_tree import OutTree


class Gpu:
    """Is the engine's `Devices`, which documents the methods."""

    def __init__(
        self, engine: Engine, device: int | None, off: bool, exit_on_failure: bool
    ) -> None:
        self.card = Card(engine, device, off)
        self.links = Links(self.card, exit_on_failure)

    def _streams(self, choice: StreamChoice) -> CallStreams:
        return CallStreams(self.card, choice.stream, choice.direct)

    def pack(
        self, flat: Flat, choice: StreamChoice, name: str, snapshot: bool
    ) -> tuple[GpuPackedMessage, GpuTransfer | None]:
        streams = self._streams(choice)
        packed = GpuPackedMessage(flat, streams, name, snapshot)
        if not packed.spans:
            return packed, None
        slot = GpuTransfer(True, packed.spans, streams.record())
        slot.streams, packed.spans = streams, []
        return packed, slot

    def finish_send(self, slot: GpuTransfer, choice: StreamChoice | None) -> None:
        assert slot.event is not None and slot.streams is not None
        slot.streams.hold(slot.event)
        if choice is not None:
            streams = self._streams(choice)
            streams.follow(slot.streams)
            streams.hold(slot.event)

    def receive_streams(self, choice: StreamChoice, name: str, early_out: bool) -> CallStreams:
        for framework in ("torch", "cupy"):
            if sys.modules.get(framework) and not runtime_named(framework).may_have_gpu():
                WITHOUT_GPU.add(framework)
        streams = self._streams(choice)
        streams.pin()
        streams.refuse_capture(name)
        if early_out:  # `out` is free from here on, whatever is queued before the message comes
            streams.at_call = streams.record_pinned()
        return streams

    def destination(
        self,
        layout: Layout,
        out: OutTree | None,
        framework: str | None,
        device: int | None,
        streams: CallStreams | None,
        may_import: bool,
    ) -> GpuDestination:
        if layout.gpu_sizes:
            self._check_link()
        streams = streams or CallStreams(self.card, None, True)
        return GpuDestination(layout, out, framework, device, streams, may_import)

    def _check_link(self) -> None:
        if self.card.runtime is None:
            raise ProtocolError("it sent GPU payloads, but this communicator has no GPU link")

    def make_room(
        self, room: Room, sizes: Sequence[int], destination: GpuDestination | None, early: bool
    ) -> None:
        self._check_link()
        if destination is None:
            room.spans, ready = [self.card.allocate(nbytes) for nbytes in sizes], []
        else:
            room.spans, streams = destination.gpu_buffers(not early), destination.streams
            ready = streams.at_call if early else streams.record()
        room.slot = GpuTransfer(False, room.spans, ready)

    def before_delivery(
        self, destination: GpuDestination, slot: GpuTransfer | None, choice: StreamChoice | None
    ) -> None:
        at_call = destination.streams.at_call
        if choice is not None:
            destination.streams = self._streams(choice)
        destination.streams.start_after(at_call)
        if slot is not None:
            assert slot.event is not None and slot.watch is not None
            destination.enter_streams()
            destination.streams.hold(slot.event)
            slot.watch.handed_over = True
            self.card.engine.wake()

    def prepare_thread(self) -> None:
        self.card.prepare_thread()

    def check_delivered(self) -> None:
        if self.links.spoilt and not self.card.engine.has_raised:
            self.card.engine.check_gpu()

    def close(self, links: Sequence[DeviceLink]) -> None:
        self.links.close(links)

    def shut_down(self) -> None:
        self.links.shut_down()
        self.card.shut_down()

    def launch(self, slot: GpuTransfer) -> None:
        self.links.launch(slot)

    def is_busy(self) -> bool:
        return self.links.is_busy()

    def poll(self) -> None:
        self.links.poll()

    def peers_in_use(self) -> set[int]:
        return {peer for watch in self.links.watches for peer in watch.peers}

    def is_quiet(self, link: DeviceLink | None) -> bool:
        return not any(link in (None, watch.link) for watch in self.links.watches)

    def abort(self, error: CommError) -> None:
        self.links.abort(error)


def gpu_of(view: GroupView) -> Gpu:
    gpu = view.engine.gpu
    assert isinstance(gpu, Gpu)
    return gpu
