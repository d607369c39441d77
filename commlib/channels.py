"""Channels: messages whose header is agreed once, when the channel opens.

The host part of a channel's message is an ordinary message, with a tag and credit of its own. The
message's GPU payloads go to the collectives' link, in the caller's order. A message that is all on
the GPU has no host part, so a CUDA graph can capture that message.
"""

from __future__ import annotations

from typing import Any

from commlib._kernel import Peer, Receive, Send, current_call, fits_header, has_header
from commlib.arrays.adapter import show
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
from commlib.runtime.receiving import destination_for
from commlib.runtime.view import GroupView
from commlib.trees.flat import Flat
from commlib.trees.layout import Layout, read_header
from commlib.trees.packing import PackedMessage
from commlib.wire.frames import FIRST_CHANNEL_TAG, OPEN_CHANNEL_TAG
from commlib.wire.outline import paths
from commlib.wire.scalars import encode

_MOST_CHANNELS = 24_576
_SPARE_SCALAR_BYTES = 4096
_NEEDS_HOST = "a channel with host arrays or scalars"


class ChannelEnd:
    """One end of a channel. `room` is how many bytes of scalars a message may have."""

    def __init__(self, view: GroupView, peer: Peer, tag: int, layout: Layout, room: int) -> None:
        self.view, self.peer, self.tag = view, peer, tag
        self.layout, self.room = layout, room
        on_host = any(layout.leaves[i].nbytes for i in layout.inline + layout.host_payloads) or room
        self.has_host_part = bool(on_host or not layout.gpu_sizes)

    def send(self, obj: Any, timeout: Any) -> None:
        view = self.view
        seconds = view.seconds(timeout)
        view.check()
        send, streams = Send(view, "channel.send", self.peer, self.tag), None
        send.is_paced = bool(self.layout.host_payloads)  # they are to land in place
        if view.trace is not None or not has_header(obj, self.layout.header, self.room):
            obj, streams = self._packed(obj)
            send.layout = self.layout
            view.begin_trace(send)
        if self.has_host_part:
            send.start(obj)
            send.complete(seconds)
        if streams is not None and obj.spans:
            self._move_on_gpu(send, list(obj.spans), streams, seconds)

    def _packed(self, obj: Any) -> tuple[PackedMessage, CallStreams | None]:
        view, layout = self.view, self.layout
        flat, streams = Flat(obj), None
        if flat.on_gpu:
            streams = CallStreams(gpu_of(view).card, view.choice.stream, bool(layout.gpu_sizes))
            packed = pack_now(flat, streams, _NEEDS_HOST if self.has_host_part else None, True)
        else:
            packed = PackedMessage(flat, view.engine.limit)
        if not layout.equals(packed.layout):
            raise MismatchError(f"rank {view.rank}: {_difference(layout, packed.layout)}")
        if packed.scalar_bytes > self.room:
            raise UsageError(f"this channel has room for {self.room:,} bytes of scalars")
        packed.layout.tree = layout.tree  # which has the metadata that was agreed
        return packed, streams

    def receive(self, out: Any, timeout: Any) -> Any:
        view = self.view
        seconds = view.seconds(timeout)
        view.check()
        receive = Receive(view, "channel.recv", self.peer, self.tag)
        receive.out, receive.layout = out, self.layout
        if self.has_host_part and view.may_use_gpu():
            view.note_streams(receive, _NEEDS_HOST)
        elif view.has_chosen:
            receive.streams = CallStreams(gpu_of(view).card, view.choice.stream, True)
        if self.layout.on_gpu or not (out is None or fits_header(out, self.layout.header)):
            try:
                receive.destination = destination_for(receive, self.layout, True)
            except CommError as error:
                reraise_interrupt(error)
                raise type(error)(f"rank {view.rank}: {error}. Nothing was received.") from None
            receive.needs_python = True
            if spans := receive.destination.gpu_buffers(True, False):
                return self._receive_on_gpu(receive, spans, seconds)
        receive.start()
        return receive.complete(seconds)

    def _receive_on_gpu(self, receive: Receive, spans: list[Span], seconds: float) -> Any:
        destination: GpuDestination = receive.destination
        host_part: tuple[Any, list[Any], Any] = b"", [], ()
        if self.has_host_part:
            receive.start()
            if not receive.drive(seconds):
                self.view.time_out(receive, seconds)
            receive.check_outcome()
            assert receive.message is not None
            host_part = receive.message.frame, receive.scalars, receive.message.buffers or ()
        destination.enter_streams()
        self._move_on_gpu(receive, spans, destination.streams, seconds)
        return destination.deliver(*host_part, spans)

    def _move_on_gpu(
        self, part: Send | Receive, spans: list[Span], streams: CallStreams, seconds: float
    ) -> None:
        view, rank, sending = self.view, self.peer.rank, isinstance(part, Send)
        engine, whole = view.engine, view.whole
        assert whole.gpu_link is not None
        if not self.has_host_part and (reason := view.departure(self.peer)) is not None:
            what = "cannot send" if sending else "no message will come"
            raise PeerError(f"{part}: {what}, as {reason}", rank=view.rank_of(rank))
        call = current_call()
        call.engine, call.what, call.is_critical = engine, part.name, True
        if not (self.has_host_part or sending):
            view.begin_trace(part)
        # Collectives that have started use the same link, and came first.
        if whole.tasks and not view.wait_until(lambda: not whole.tasks, seconds):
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
            if sending:
                view.messages_sent += 1
                view.bytes_sent += self.layout.nbytes
            else:
                view.messages_received += 1
                view.bytes_received += self.layout.nbytes
            part.end()


def _describe(layout: Layout) -> list[str]:
    lines = []
    for path, index in paths(layout.tree, "obj"):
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


def open_sender(view: GroupView, dst: int, like: Any, timeout: Any) -> ChannelEnd:
    engine, peer, seconds = view.engine, view.peer(dst, "dst"), view.seconds(timeout)
    flat = Flat(like, "like")
    streams = ordered_streams(view, direct=peer.rank != engine.rank)
    header = flat.layout(enter_streams(flat, streams)).header
    streams.refuse_capture("opening a channel")
    layout = read_header(header)
    room = 2 * len(encode(flat.scalars)) + _SPARE_SCALAR_BYTES if flat.scalars else 0
    if layout.nbytes + room > engine.limit:
        raise UsageError(f"like holds {layout.nbytes:,} bytes, which is past max_message_bytes")
    tag = engine.change(_next_tag, peer)
    if tag >= FIRST_CHANNEL_TAG + _MOST_CHANNELS:
        raise UsageError(f"a rank can open {_MOST_CHANNELS:,} channels to one peer")
    send = Send(view, "send_channel", peer, OPEN_CHANNEL_TAG)
    send.start((tag, header, room))
    send.complete(seconds)
    # The peer will open this channel, so later ones would pair up wrongly if it were lost.
    current_call().is_critical = True
    return ChannelEnd(view, peer, tag, layout, room)


def open_receiver(view: GroupView, src: int, timeout: Any) -> ChannelEnd:
    seconds, peer = view.seconds(timeout), view.peer(src, "src")
    receive = Receive(view, "recv_channel", peer, OPEN_CHANNEL_TAG)
    if view.may_use_gpu():
        view.note_streams(receive, receive.name)
    receive.start()
    return _described(view, receive, receive.complete(seconds))


def _described(view: GroupView, receive: Receive, description: Any) -> ChannelEnd:
    if type(description) is tuple and list(map(type, description)) == [int, bytes, int]:
        tag, header, room = description
        layout = read_header(header)
        fits = room >= 0 and layout.nbytes + room <= view.engine.limit
        if fits and FIRST_CHANNEL_TAG <= tag < FIRST_CHANNEL_TAG + _MOST_CHANNELS:
            assert receive.peer is not None
            return ChannelEnd(view, receive.peer, tag, layout, room)
    raise ProtocolError(f"{receive}: the channel's description cannot be read")
