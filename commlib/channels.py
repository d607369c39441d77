"""Channels: messages whose header is agreed once, when the channel opens.

The host part of a channel's message is an ordinary request, with a tag and credit of its own. Its
GPU payloads go to the collectives' link, in the caller's order. A message that is all on the GPU
has no host part, so a CUDA graph can capture it.
"""

from __future__ import annotations

from typing import Any

from commlib.arrays.adapter import show
from commlib.core.state import DONE, TRANSFERRING, Peer
from commlib.errors import (
    CommError,
    CommTimeout,
    MismatchError,
    PeerError,
    ProtocolError,
    UsageError,
)
from commlib.gpu.destination import GpuDestination
from commlib.gpu.hooks import gpu_of
from commlib.gpu.packing import enter_streams, pack_now
from commlib.gpu.streams import CallStreams, ordered_streams
from commlib.interrupts import reraise_interrupt
from commlib.protocol import Span
from commlib.runtime import receive as receives
from commlib.runtime import send as sends
from commlib.runtime.operation import Call, Operation
from commlib.runtime.receive import Receive
from commlib.runtime.send import Send
from commlib.runtime.view import GroupView
from commlib.wire import packing, tree
from commlib.wire.frames import (
    FIRST_CHANNEL_TAG,
    OPEN_CHANNEL_TAG,
    new_frame,
    read_frame,
    set_paced,
)
from commlib.wire.layout import Layout, read_header
from commlib.wire.outline import paths
from commlib.wire.scalars import encode
from commlib.wire.tree import flatten
from commlib.wire.unpacking import HostBuffer

_MOST_CHANNELS = 24_576
_SPARE_SCALAR_BYTES = 4096
_NEEDS_HOST = "a channel with host arrays or scalars"
_NO_FRAME: Any = read_frame(new_frame(0, 0, b"", 0, b"", 0), 0)


class ChannelEnd:
    """One end of a channel. `room` is how many bytes of scalars a message may have."""

    def __init__(self, view: GroupView, peer: Peer, tag: int, layout: Layout, room: int) -> None:
        self.view, self.peer, self.tag = view, peer, tag
        self.layout, self.room = layout, room
        on_host = layout.packed_bytes or layout.host_sizes or room
        self.has_host_part = bool(on_host or not layout.gpu_sizes)
        self.paced = len(layout.host_sizes) > layout.bundled  # it has large arrays to land in place

    def send(self, call: Call, arguments: tuple[Any, Any]) -> None:
        obj, timeout = arguments
        view, layout = self.view, self.layout
        seconds = view.seconds(timeout)
        view.check()
        flat, streams = tree.flatten(obj, "obj"), None
        if flat.on_gpu:
            streams = CallStreams(gpu_of(view).card, view.choice.stream, bool(layout.gpu_sizes))
            packed = pack_now(flat, streams, _NEEDS_HOST if self.has_host_part else None, True)
        else:
            packed = packing.pack(flat, view.engine.limit, True)
        if not layout.equals(packed.layout):
            raise MismatchError(f"rank {view.rank}: {_difference(layout, packed.layout)}")
        if len(packed.scalars) > self.room:
            raise UsageError(f"this channel has room for {self.room:,} bytes of scalars")
        send = sends.new_send(view, "channel.send", self.peer, self.tag, True)
        if self.has_host_part:
            send.load(packed)
            if self.paced and send.frame is not None:
                set_paced(send.frame)
            send.start(call)
            if send.state is not DONE:
                view.complete(call, send, seconds)
        if packed.spans and streams is not None:
            self._move_on_gpu(call, send, list(packed.spans), streams, seconds)

    def receive(self, call: Call, arguments: tuple[Any, Any]) -> Any:
        out, timeout = arguments
        view = self.view
        seconds = view.seconds(timeout)
        view.check()
        receive = receives.new_receive(view, "channel.recv", self.peer, self.tag, True)
        receive.out, receive.layout = out, self.layout
        if self.has_host_part:
            receive.note_streams(_NEEDS_HOST)
        elif view.has_chosen:
            receive.streams = CallStreams(gpu_of(view).card, view.choice.stream, True)
        try:
            destination = receive.agreed = receive.destination_for(self.layout, True)
        except CommError as error:
            reraise_interrupt(error)
            raise type(error)(f"rank {view.rank}: {error}. Nothing was received.") from None
        spans = destination.gpu_buffers(True, False)
        if not spans:
            receive.start(call)
            return view.complete(call, receive, seconds)
        assert isinstance(destination, GpuDestination)
        envelope, scalars = _NO_FRAME, []
        host: list[HostBuffer] = []
        if self.has_host_part:
            receive.start(call)
            view.finish(call, receive, seconds)
            assert receive.message is not None and receive.scalars is not None
            envelope, scalars = receive.message.envelope, receive.scalars
            host = [] if receive.message.room is None else receive.message.room.host
        destination.enter_streams()
        self._move_on_gpu(call, receive, spans, destination.streams, seconds)
        return destination.deliver(envelope, scalars, host, spans)

    def _move_on_gpu(
        self, call: Call, part: Operation, spans: list[Span], streams: CallStreams, seconds: float
    ) -> None:
        view, rank, sending = self.view, self.peer.rank, isinstance(part, Send)
        engine, whole = view.engine, view.whole
        assert whole.gpu_link is not None
        if not self.has_host_part and (reason := view.departure(self.peer)) is not None:
            what = "cannot send" if sending else "no message will come"
            raise PeerError(f"{part}: {what}, as {reason}", rank=view.group.rank_of(rank))
        call.critical, call.what = engine, part.name
        if not self.has_host_part:
            part.layout = self.layout
            view.begin_trace(part)
        # Collectives that have started use the same link, and came first.
        if whole.tasks and not view.wait_until(call, lambda: not whole.tasks, seconds):
            engine.fail(
                CommTimeout(
                    f"rank {view.rank}: {part.name} timed out after {seconds:g} s behind an "
                    "unfinished collective. The communicator has failed."
                )
            )
        transfers = [(rank, span) for span in spans]
        going, coming = (transfers, []) if sending else ([], transfers)
        what, links = f"{part.name} with rank {rank}", gpu_of(view).links
        with links.calling(whole.gpu_link, what, (rank,), streams, spans) as stream:
            whole.gpu_link.exchange(going, coming, stream)
        if not self.has_host_part:
            part.move(TRANSFERRING)
            engine.change(self._count, part)

    def _count(self, part: Operation) -> None:
        counts = self.view.counts
        if isinstance(part, Send):
            counts.messages_sent += 1
            counts.bytes_sent += self.layout.nbytes
        else:
            counts.messages_received += 1
            counts.bytes_received += self.layout.nbytes
        self.view.engine.core.actions.finish(part, DONE, None)


def _describe(layout: Layout) -> list[str]:
    lines = []
    for path, index in paths(layout.outline().tree, "obj"):
        spec = layout.leaves[index].spec if index >= 0 else None
        where = "" if spec is None else f" on the {'GPU' if spec[3] else 'host'}"
        lines.append(f"{path} = {'a scalar' if spec is None else f'{spec[0]} {show(spec)}'}{where}")
    return [*lines, "no more"]


def _difference(agreed: Layout, given: Layout) -> str:
    for expected, found in zip(_describe(agreed), _describe(given)):
        if expected != found:
            return f"the channel carries {expected}, but the message has {found}. Nothing was sent."
    return "the message's containers, ties or GPU differ from the channel's. Nothing was sent."


def _next_tag(peer: Peer) -> int:
    peer.channels_opened += 1
    return FIRST_CHANNEL_TAG + peer.channels_opened - 1


def open_sender(call: Call, view: GroupView, dst: int, like: Any, timeout: Any) -> ChannelEnd:
    engine, peer, seconds = view.engine, view.peer(dst, "dst"), view.seconds(timeout)
    flat = flatten(like, "like")
    streams = ordered_streams(view, direct=peer.rank != engine.rank)
    header = flat.layout(enter_streams(flat, streams)).header()
    streams.refuse_capture("opening a channel")
    layout = read_header(header)
    room = 2 * len(encode(flat.scalars)) + _SPARE_SCALAR_BYTES if flat.scalars else 0
    if layout.nbytes + room > engine.limit:
        raise UsageError(f"like holds {layout.nbytes:,} bytes, which is past max_message_bytes")
    tag = engine.change(_next_tag, peer)
    if tag >= FIRST_CHANNEL_TAG + _MOST_CHANNELS:
        raise UsageError(f"a rank can open {_MOST_CHANNELS:,} channels to one peer")
    send = sends.new_send(view, "send_channel", peer, OPEN_CHANNEL_TAG, True)
    send.pack(flatten((tag, header, room), "like"))
    send.start(call)
    view.complete(call, send, seconds)
    # The peer will open this channel, so later ones would pair up wrongly if it were lost.
    call.critical = engine
    return ChannelEnd(view, peer, tag, layout, room)


def open_receiver(call: Call, view: GroupView, src: int, timeout: Any) -> ChannelEnd:
    seconds, peer = view.seconds(timeout), view.peer(src, "src")
    receive = receives.new_receive(view, "recv_channel", peer, OPEN_CHANNEL_TAG, True)
    receive.set_options(None, None, None)
    receive.start(call)
    return _described(view, receive, view.complete(call, receive, seconds))


def _described(view: GroupView, receive: Receive, description: Any) -> ChannelEnd:
    if type(description) is tuple and list(map(type, description)) == [int, bytes, int]:
        tag, header, room = description
        layout = read_header(header)
        fits = room >= 0 and layout.nbytes + room <= view.engine.limit
        if fits and FIRST_CHANNEL_TAG <= tag < FIRST_CHANNEL_TAG + _MOST_CHANNELS:
            assert receive.peer is not None
            return ChannelEnd(view, receive.peer, tag, layout, room)
    raise ProtocolError(f"{receive}: the channel's description cannot be read")
