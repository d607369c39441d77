"""The frames and payloads to and from one neighbour.

A frame goes through the ring. A payload is *offered*: only its address goes there. Once its receive
is posted, it is copied straight from the sender's memory. Where the kernel refuses that, the
receiver asks for the bytes, which then come through the ring too.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from commlib import primitives
from commlib.protocol import Bytes
from commlib.shm import native
from commlib.shm.copying import COPIED, MOVED, WAITING, Giver, Process, Taker
from commlib.shm.native import Region
from commlib.shm.ring import Bell, Reader, Writer

# The kinds of record. An offer names its lane. The last three name an offer, by its number.
_FRAME, _OFFERED, _TAKEN, _WANTED, _STREAMED = range(1, 6)
_PIECE = 8 << 10  # the reader copies one piece out while the writer copies the next one in
_SPARE = 128 << 10  # of the ring, which payloads leave to frames
_MOST_PER_POLL = 2 << 20
_PULSE_SECONDS, _POLLS_PER_PULSE = 0.002, 32


class Transfer:
    """Bytes on their way into the ring, out of it, or straight to or from the neighbour."""

    def set_up(self, link: Link, kind: int, key: int, data: Any) -> Transfer:
        self.link, self.kind, self.key, self.data = link, kind, key, data
        self.total = len(data)
        self.moved = self.address = self.polls = 0
        self.finished = False
        return self

    def done(self) -> bool:
        if not self.finished:
            self.link.poll()
            self.polls += 1
            if not (self.finished or self.polls % _POLLS_PER_PULSE):
                self.link.check_peer()
        return self.finished

    def finish(self) -> None:
        self.finished, self.data = True, None


def _new_transfer(link: Link, kind: int, key: int, data: Any) -> Transfer:
    transfer = Transfer.__new__(Transfer)
    return transfer.set_up(link, kind, key, data)


class Link:
    def __init__(
        self, neighbour: Process, going: Region, coming: Region, bell: Bell, own_bell: Bell
    ) -> None:
        self.neighbour = neighbour
        self.events = 0  # grows whenever a poll has moved anything
        self._writer, self._reader = Writer(going, bell), Reader(coming, bell)
        self._giver, self._taker = Giver(going, neighbour, bell), Taker(coming, neighbour, bell)
        self._own_bell = own_bell
        self._next_pulse = 0.0
        self._is_gone = self._has_given_up = False

        self._unsent: list[Transfer] = []  # the records that wait for room, in order
        self._streams: list[Transfer] = []
        self._offers_made = self._offers_seen = 0
        self._offered: dict[int, Transfer] = {}

        self.frame: bytearray | None = None  # the next one, once it is whole
        self._partial: bytearray | None = None
        self._filled = 0
        self._posted: dict[int, deque[Transfer]] = {}  # by lane
        self._unexpected: dict[int, deque[tuple[int, int, int]]] = {}
        self._copies: list[Transfer] = []  # the first is under way
        self._wanted: dict[int, Transfer] = {}

    def send_frame(self, frame: bytearray) -> None:
        sent = 0 if self._unsent else self._write(_FRAME, 0, frame, 0, len(frame), 0)
        if sent < len(frame):
            transfer = _new_transfer(self, _FRAME, 0, frame)
            transfer.moved = sent
            self._unsent.append(transfer)

    def offer(self, data: Bytes, lane: int) -> Transfer:
        transfer = _new_transfer(self, _OFFERED, lane, data)
        transfer.address = native.address_of(data)
        self._offered[self._offers_made] = transfer
        self._offers_made += 1
        self._send(transfer)
        return transfer

    def irecv(self, into: memoryview, lane: int) -> Transfer:
        transfer = _new_transfer(self, 0, 0, into)
        if lane in self._unexpected:
            number, total, address = _take_first(self._unexpected, lane)
            self._accept(transfer, number, total, address)
        else:
            self._posted.setdefault(lane, deque()).append(transfer)
        return transfer

    def _send(self, transfer: Transfer) -> None:
        if self._unsent or not self._go_on(transfer, 0):
            self._unsent.append(transfer)

    def _write(self, kind: int, key: int, data: Bytes, start: int, end: int, spare: int) -> int:
        """Writes as much of the data as fits, and gives how far it got."""
        while start < end:
            nbytes = end - start if end - start < 2 * _PIECE else _PIECE
            if not self._writer.has_room(nbytes + spare):
                break
            self._writer.write(kind, key, len(data), 0, data, start, nbytes)
            start += nbytes
        return start

    def _go_on(self, transfer: Transfer, spare: int) -> bool:
        """Writes more of a transfer's records. True if none is left."""
        kind, key, start = transfer.kind, transfer.key, transfer.moved
        if kind != _FRAME and kind != _STREAMED:
            if not self._writer.has_room(0):
                return False
            self._writer.write(kind, key, transfer.total, transfer.address, b"", 0, 0)
            return True
        end = min(transfer.total, start + _MOST_PER_POLL)
        transfer.moved = self._write(kind, key, transfer.data, start, end, spare)
        self.events += transfer.moved > start
        if transfer.moved == transfer.total:
            transfer.finish()
        return transfer.finished

    def _flush(self, queue: list[Transfer], spare: int) -> None:
        count = 0
        while count < len(queue) and self._go_on(queue[count], spare):
            count += 1
        del queue[:count]
        self.events += count

    def poll(self) -> None:
        """Moves what it can. What follows a frame in the ring waits until that has been taken."""
        reader, events, budget = self._reader, self.events, _MOST_PER_POLL
        while budget > 0 and self.frame is None and reader.has_record():
            reader.peek()
            self._hear(reader)
            reader.drop()
            budget -= reader.nbytes
            self.events += 1
        if self._copies:
            self._copy()
        elif self._offered and (wanted := self._giver.wanted()) >= 0:
            offer: Transfer | None = self._offered.get(wanted)
            if offer is not None:
                self._giver.write(offer.data)
        if self.has_unsent():
            self._flush(self._unsent, 0)
            if not self._unsent:
                self._flush(self._streams, _SPARE)
            if not self.has_unsent():
                self._writer.rest()
        if events != self.events:
            self._own_bell.ring()  # another thread may be asleep on what this one has done

    def _hear(self, record: Reader) -> None:
        kind, key = record.kind, record.key
        if kind == _FRAME:
            if self._partial is None:
                self._partial, self._filled = primitives.new_buffer(record.total), 0
            record.copy(self._partial, self._filled)
            self._filled += record.nbytes
            if self._filled == len(self._partial):
                self.frame, self._partial = self._partial, None
        elif self._has_given_up:
            pass
        elif kind == _OFFERED:
            number, self._offers_seen = self._offers_seen, self._offers_seen + 1
            if key in self._posted:
                self._accept(_take_first(self._posted, key), number, record.total, record.address)
            else:
                offer = number, record.total, record.address
                self._unexpected.setdefault(key, deque()).append(offer)
        elif kind == _STREAMED:
            transfer: Transfer = self._wanted[key]
            record.copy(transfer.data, transfer.moved)
            transfer.moved += record.nbytes
            if transfer.moved == transfer.total:
                del self._wanted[key]
                transfer.finish()
        else:
            transfer = self._offered.pop(key)
            if kind == _TAKEN:
                transfer.finish()
            else:
                transfer.kind, transfer.key = _STREAMED, key
                self._streams.append(transfer)

    def _accept(self, transfer: Transfer, number: int, total: int, address: int) -> None:
        if total != transfer.total:
            raise ValueError("an offer in shared memory does not fit its receive")
        transfer.key, transfer.address = number, address
        if self.neighbour.refusal:
            self._ask_for(transfer)
        elif not self._has_given_up:
            self._copies.append(transfer)
            if len(self._copies) == 1:
                self._taker.begin(number, address, transfer.data)

    def _ask_for(self, transfer: Transfer) -> None:
        self._wanted[transfer.key] = transfer
        self._send(_new_transfer(self, _WANTED, transfer.key, b""))

    def _copy(self) -> None:
        transfer: Transfer = self._copies[0]
        outcome = self._taker.advance(transfer.data)
        self.events += outcome != WAITING
        if outcome in (WAITING, MOVED):
            return
        if outcome == COPIED:
            transfer.finish()
            self._send(_new_transfer(self, _TAKEN, transfer.key, b""))
        else:
            self._ask_for(transfer)
        del self._copies[0]
        if self._copies:
            transfer = self._copies[0]
            self._taker.begin(transfer.key, transfer.address, transfer.data)

    def check_peer(self) -> None:
        """Raises if the neighbour has gone, once all that it left in the ring has been read."""
        if self._is_gone:
            if self.frame is None and not self._reader.has_record():
                raise ConnectionError("it has left the shared memory")
        elif (now := primitives.clock()) > self._next_pulse:
            self._next_pulse = now + _PULSE_SECONDS
            self._is_gone = self.neighbour.is_gone()
            self.events += self._is_gone

    def give_up(self) -> None:
        """Ends every payload's transfer, so that the arrays are their owners' again."""
        if not self._has_given_up:
            self._has_given_up = True
            self._giver.give_up()
            self._taker.give_up()
            self._copies, self._streams = [], []

    def has_unsent(self) -> bool:
        return len(self._unsent) + len(self._streams) > 0

    def has_work(self) -> bool:
        """True if a poll would move something that anyone needs soon."""
        if self._has_given_up:
            return False
        if self.frame is not None or self._reader.has_record():
            return True
        if self._copies:
            return not self._taker.is_waiting()
        if self._offered and self._giver.wanted() >= 0:
            return True
        return self.has_unsent() and self._writer.has_room(_SPARE + 2 * _PIECE)


def _take_first(queues: dict[int, deque[Any]], key: int) -> Any:
    return (queues.pop(key) if len(queues[key]) == 1 else queues[key]).popleft()
