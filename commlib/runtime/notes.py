"""Bytes that a collective's ranks trade. Both ends know what they are, so they have no header."""

from __future__ import annotations

from commlib import primitives
from commlib.core.state import OVERHEAD, Message, Peer
from commlib.errors import ProtocolError
from commlib.runtime import send as sends
from commlib.runtime.operation import Operation
from commlib.runtime.receive import Receive
from commlib.runtime.view import GroupView
from commlib.wire import frames
from commlib.wire.tree import flatten
from commlib.wire.unpacking import new_destination

_OVERHEAD = OVERHEAD  # a C number, once compiled
_NO_ARRAYS = flatten([]).layout(False)
_NOWHERE = new_destination(_NO_ARRAYS, None, None, False)


class _NoteReceive(Receive):
    def examine(self, message: Message, may_block: bool) -> None:
        envelope = message.envelope
        if envelope.serial or envelope.header_start < envelope.scalars_start:
            raise ProtocolError("it sent arrays where the ranks were to agree on a collective")
        nbytes = envelope.inline_start - envelope.scalars_start
        self.result = primitives.read_bytes(envelope.frame, envelope.scalars_start, nbytes)
        self.view.engine.accept(self, message, _NOWHERE, None, None)
        self.counts.bytes_received += nbytes

    def deliver(self, waiter: bool) -> bytes:
        return self.result  # type: ignore[no-any-return]


def send(view: GroupView, name: str, peer: Peer, tag: int, data: bytes) -> Operation:
    request = sends.new_send(view, name, peer, tag, False)
    request.layout = _NO_ARRAYS
    request.frame = frames.new_frame(view.group.id, tag, b"", 0, data, 0)
    request.cost = len(request.frame) + _OVERHEAD
    view.engine.submit(request)
    view.counts.bytes_sent += len(data)
    return request


def receive(view: GroupView, name: str, peer: Peer, tag: int) -> Operation:
    """Whoever waits for it must advance it."""
    request = _NoteReceive.__new__(_NoteReceive)
    request.set_up_receive(view, name, peer, tag, True)
    view.engine.post(request)
    return request
