"""Matching messages with receives, and holding those that nobody has asked for yet.

Invariants, all under the engine's lock:

- For one peer and key, either messages wait or receives wait, never both. Each queue is in order.
- A receive that refuses a message fails alone: the message goes on to the next receive, or waits.
- An unclaimed message is first *held*: its credit is not returned and its payloads stay with the
  sender. Once it is *admitted* to the budget, its credit goes back and its payloads are parked.
- Receives on a payload lane are posted in the order of the sends on it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from commlib.arrays.dtypes import Array, as_bytes
from commlib.arrays.runtime import Event
from commlib.errors import CommError
from commlib.inprocess import pop_first
from commlib.messaging.landing import host_buffers
from commlib.messaging.link import OVERHEAD, Link, lane_of, pieces, reap
from commlib.protocol import MAX_TRANSFER, Span
from commlib.wire.frames import Envelope, Key
from commlib.wire.header import SMALL

if TYPE_CHECKING:
    from commlib.messaging.engine import Engine
    from commlib.messaging.gpu_order import Slot
    from commlib.messaging.operations import Receive

# Parking costs a copy, so give a receive that is about to come the time that the copy would take.
_PARK_AFTER = 0.002
_PARK_BYTES_PER_SECOND = 1e9
_PARK_WHEN_STALLED = 0.01


class Message:
    __slots__ = ("admitted", "arrived", "cost", "envelope", "intake", "link", "order")

    def __init__(self, link: Link, envelope: Envelope, length: int) -> None:
        self.link = link
        self.envelope = envelope
        self.cost = length + OVERHEAD
        self.intake: Intake | None = None
        self.admitted = False
        self.arrived = 0.0
        self.order = 0

    @property
    def size(self) -> int:
        layout = self.envelope.layout
        return self.cost + layout.nbytes - layout.inline_bytes


class Intake:
    """One message's payloads on their way in."""

    __slots__ = ("finished", "host", "link", "receive", "slot", "spans", "transfers")

    def __init__(
        self,
        engine: Engine,
        message: Message,
        host: list[Array],
        spans: list[Span],
        ready: list[Event],
    ) -> None:
        link, envelope = message.link, message.envelope
        lane = lane_of(envelope.serial)
        link.unposted.pop(lane, None)
        self.link, self.host, self.spans = link, host, spans
        self.transfers = deque(
            link.irecv(piece, link.rank, lane)
            for array in host
            for piece in pieces(as_bytes(array).data)
        )
        self.slot: Slot | None = None
        if spans:
            self.slot = engine.gpu.order.accept(link, envelope.serial, envelope.stamp, spans, ready)
        self.receive: Receive | None = None
        self.finished = False
        message.intake = self
        engine.start(self, sum(envelope.layout.host_sizes))

    def advance(self) -> bool:
        slot = self.slot
        if slot is not None and slot.cancelled and self.receive is None:
            return reap(self.transfers)
        if reap(self.transfers) and (slot is None or slot.event is not None):
            self.finished = True
            if self.receive is not None:
                self.receive.end()
                self.receive = None
        return self.finished


class Matcher:
    def __init__(self, engine: Engine, budget: int) -> None:
        self._engine = engine
        self.budget = budget
        self.buffered = 0
        self.held: dict[Message, None] = {}  # in order of arrival
        self.posted_any: dict[Key, deque[Receive]] = {}
        self._order = count(1)
        self._next_admission = 0.0

    def fits(self, message: Message) -> bool:
        # Arrays that add up to exactly the budget must fit, with their headers.
        return self.buffered + message.size <= self.budget + SMALL

    def arrive(self, message: Message) -> bool:
        """True if a receive took the message."""
        link, envelope = message.link, message.envelope
        key = envelope.key
        if envelope.serial:
            link.seen = envelope.serial
            if (earlier := link.unposted.get(lane_of(envelope.serial))) is not None:
                self.admit(earlier)  # the lanes have come full circle
        if not self._engine.partings.wants(link, key):
            self._discard(message)
            link.owed += message.cost
            link.settle()
            return False
        while (receive := self._next_receive(link, key)) is not None:
            if receive.take(message):
                link.owed += message.cost
                link.settle()
                return True
        message.envelope = envelope._replace(inline=bytes(envelope.inline))
        message.arrived, message.order = monotonic(), next(self._order)
        link.inbox.setdefault(key, deque()).append(message)
        link.held += message.cost
        self.held[message] = None
        if envelope.serial:
            link.unposted[lane_of(envelope.serial)] = message
        elif self.fits(message):
            self.admit(message)
        link.settle()
        return False

    def _next_receive(self, link: Link, key: Key) -> Receive | None:
        table = link.posted
        if key in self.posted_any and (
            key not in table or self.posted_any[key][0].order < table[key][0].order
        ):
            table = self.posted_any
        return pop_first(table, key)

    def post(self, receive: Receive) -> None:
        key, link = receive.key, receive.link
        if link is None:
            waiting = [each for each in self._engine.links.values() if key in each.inbox]
            link = min(waiting, key=lambda each: each.inbox[key][0].order, default=None)
        if link is not None and (queue := link.inbox.get(key)) is not None:
            if receive.take(queue[0]):
                self._remove(queue[0])
        elif (error := receive.hopeless()) is not None:
            receive.end(error)
        else:
            receive.order = next(self._order)
            self._table(receive).setdefault(key, deque()).append(receive)

    def _table(self, receive: Receive) -> dict[Key, deque[Receive]]:
        return self.posted_any if receive.link is None else receive.link.posted

    def withdraw(self, receive: Receive) -> None:
        table = self._table(receive)
        table[receive.key].remove(receive)
        if not table[receive.key]:
            del table[receive.key]

    def _remove(self, message: Message) -> None:
        pop_first(message.link.inbox, message.envelope.key)
        if message.admitted:
            self.buffered -= message.size
        else:
            self._release(message)

    def _release(self, message: Message) -> None:
        del self.held[message]
        link = message.link
        link.held -= message.cost
        link.owed += message.cost
        link.settle()

    def admit(self, message: Message) -> None:
        layout = message.envelope.layout
        if layout.has_payload:
            spans = [self._engine.gpu.allocate(nbytes) for nbytes in layout.gpu_sizes]
            Intake(self._engine, message, host_buffers(layout), spans, [])
        message.admitted = True
        self.buffered += message.size
        self._release(message)

    def due(self, stalled: bool) -> Iterator[Message]:
        """The held messages to admit now. `stalled`: a caller waits, and nothing is coming in."""
        now = monotonic()
        if now < self._next_admission:
            return
        self._next_admission = now + 0.001
        for message in list(self.held):
            envelope = message.envelope
            if envelope.serial:
                delay = _PARK_AFTER + sum(envelope.layout.host_sizes) / _PARK_BYTES_PER_SECOND
                delay = min(delay, _PARK_WHEN_STALLED) if stalled else delay
                if message.link.said_goodbye or now - message.arrived < delay:
                    continue
            if self.fits(message):
                yield message
            elif envelope.stamp:
                self._engine.gpu.order.decline(message.link, envelope.serial)

    def _discard(self, message: Message) -> None:
        """Takes in the payloads of a message that nobody will claim, so that its send ends."""
        layout = message.envelope.layout
        if message.intake is None and layout.has_payload:
            sizes = [
                min(size - start, MAX_TRANSFER)
                for size in layout.host_sizes
                for start in range(0, size, MAX_TRANSFER)
            ]
            scratch = np.empty(max(sizes, default=0), np.uint8)
            gpu_sizes = layout.gpu_sizes if message.link.open else []
            spans = [self._engine.gpu.allocate(nbytes) for nbytes in gpu_sizes]
            Intake(self._engine, message, [scratch[:size] for size in sizes], spans, [])

    def drop_unwanted(self, link: Link) -> None:
        for key in [key for key in link.inbox if not self._engine.partings.wants(link, key)]:
            for message in list(link.inbox[key]):
                self._discard(message)
                self._remove(message)

    def receives(self) -> list[Receive]:
        tables = [self.posted_any, *(link.posted for link in self._engine.links.values())]
        return [receive for table in tables for queue in table.values() for receive in queue]

    def end_receives(self, error_for: Callable[[Receive], CommError | None]) -> None:
        for receive in self.receives():
            if (error := error_for(receive)) is not None:
                self.withdraw(receive)
                receive.end(error)
