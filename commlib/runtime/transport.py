"""Every call into a backend's transfers, and the one place where its errors are told apart."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from commlib import primitives
from commlib.errors import CommError, PeerError
from commlib.interrupts import reraise_interrupt
from commlib.protocol import ANY_SOURCE, MAX_TRANSFER, Bytes, P2PBackend, Transfer
from commlib.wire import frames
from commlib.wire.frames import (
    FRAME_BYTES,
    FRAME_LANE,
    HELLO_BYTES,
    HELLO_LANE,
    OVERFLOW_LANE,
    Goodbye,
    hello,
)

_SEAL = b"S"
_UNASKED_SENDS = 16
_TINY = 4096  # keeping a larger frame for long costs more than asking whether it has gone
_FRAME_BYTES, _FRAME_LANE, _MAX_TRANSFER = FRAME_BYTES, FRAME_LANE, MAX_TRANSFER  # typed in C
SLOWEST_BYTES_PER_SECOND = 5e8  # some transports move data only while both sides poll
_RAN_OUT = re.compile(
    r"too many|out of (memory|resources?)|(cannot|unable to) allocate|can't start new thread|"
    r"no (buffer )?space|ERR_NO_MEM|ERR_OUT_OF_RESOURCE",
    re.IGNORECASE,
)


class TransportError(Exception):
    """A backend's own call raised. Unless it is `local`, the peer is to blame."""

    def __init__(self, error: Exception) -> None:
        reraise_interrupt(error)
        self.detail = f"{type(error).__name__}: {error}"
        self.local = bool(
            isinstance(error, MemoryError)
            or (isinstance(error, CommError) and not isinstance(error, PeerError))
            or _RAN_OUT.search(self.detail)
        )

    def shortage(self, rank: int) -> CommError:
        return CommError(f"rank {rank}: its transport has run out: {self.detail}")


def is_done(transfer: Transfer) -> bool:
    return _spin(transfer.done, 1)


def _spin(done: Callable[[], bool], polls: int) -> bool:
    try:
        for _ in range(polls):
            if done():
                return True
    except Exception as error:
        raise TransportError(error) from error
    return False


def reap(transfers: deque[Transfer]) -> bool:
    """Drops the finished transfers from the front. True if none is left."""
    while transfers:
        if not is_done(transfers[0]):
            return False
        transfers.popleft()
    return True


def pieces(data: memoryview) -> list[memoryview]:
    if 0 < len(data) <= _MAX_TRANSFER:
        return [data]
    return [data[start : start + MAX_TRANSFER] for start in range(0, len(data), MAX_TRANSFER)]


class PendingTransfers:
    """The transfers of one message's host payloads, or of one native collective."""

    def __init__(self, owner: Any, lane: int) -> None:
        self.owner = owner
        self.lane = lane
        self.transfers: list[Transfer] = []
        self._ended = 0

    def poll(self, polls: int) -> bool:
        """Polls each transfer in turn, at most this often. True if all have ended."""
        while self._ended < len(self.transfers):
            if not _spin(self.transfers[self._ended].done, polls):
                return False
            self._ended += 1
        return True


class Connection:
    """The transfers to and from one peer.

    A message's host payloads end in a *seal*: one byte that the sender posts only once the
    transport has read them all. A sender that gives up posts none, so whatever it then writes into
    its arrays is never handed over.
    """

    def __init__(self, backend: P2PBackend, rank: int) -> None:
        self.rank = rank
        self._isend, self._irecv = backend.isend, backend.irecv
        self._wakes: bool = getattr(backend, "idle_wakes", False)
        self.greeted = self.heard = False
        self.listening = False  # whether more frames are to come
        self.polled = False  # whether the driver lists it as active
        self.arrival: Transfer | None = None  # the receive of the next frame, or of its overflow
        self._arrived: Any = None  # its `done`
        self._view: Any = None
        self._long_frame: memoryview | None = None
        self._overflow: deque[Transfer] = deque()
        self.sending: deque[Transfer] = deque()  # frames and seals
        self.outgoing: list[PendingTransfers] = []  # which end in any order
        self.incoming: deque[PendingTransfers] = deque()  # which end without this rank's help
        self.busy_until = 0.0

    def isend(self, data: Bytes, lane: int) -> Transfer:
        try:
            return self._isend(data, self.rank, lane)
        except Exception as error:
            raise TransportError(error) from error

    def irecv(self, into: memoryview, lane: int) -> Transfer:
        try:
            return self._irecv(into, self.rank, lane)
        except Exception as error:
            raise TransportError(error) from error

    def listen(self) -> None:
        if self._view is None:
            self._view = np.empty(FRAME_BYTES, np.uint8).data
        self._await(self.irecv(self._view, _FRAME_LANE))

    def _await(self, transfer: Transfer) -> None:
        self.arrival, self._arrived = transfer, transfer.done

    def has_arrived(self, polls: int) -> bool:
        """Polls `arrival` at most this often."""
        return _spin(self._arrived, polls)

    def take_frame(self, limit: int, ranks: int) -> Bytes | None:
        """Gives the frame whose `arrival` is done, or None if more of it is to come."""
        frame = self._long_frame
        if frame is None:
            length = frames.length_of(self._view)
            if length <= _FRAME_BYTES:
                self.arrival = None
                return primitives.read_bytes(self._view, 0, length)
            frames.check_long_frame(self._view, limit, ranks)
            frame = self._long_frame = np.empty(length, np.uint8).data
            frame[:FRAME_BYTES] = self._view
            for piece in pieces(frame[FRAME_BYTES:]):
                self._overflow.append(self.irecv(piece, OVERFLOW_LANE))
        if self._overflow:
            self._await(self._overflow.popleft())
            return None
        self.arrival = self._long_frame = None
        return frame

    def send_frame(self, frame: bytearray) -> None:
        sending = self.sending
        if len(frame) <= _FRAME_BYTES:
            sending.append(self.isend(frame, _FRAME_LANE))
        else:
            # The head goes last, so that the peer never waits for a rest that was not posted.
            view = memoryview(frame)
            for piece in pieces(view[FRAME_BYTES:]):
                sending.append(self.isend(piece, OVERFLOW_LANE))
            sending.append(self.isend(view[:FRAME_BYTES], FRAME_LANE))
        # Where asking about a send wakes a thread, it pays to ask about many at once.
        if len(sending) > _UNASKED_SENDS or (len(frame) > _TINY and not self._wakes):
            reap(sending)

    def send_payloads(self, owner: Any, lane: int, payloads: list[memoryview]) -> None:
        pending = PendingTransfers(owner, lane)
        self.outgoing.append(pending)
        for payload in payloads:
            for piece in pieces(payload):
                pending.transfers.append(self.isend(piece, lane))
            self.expect(len(payload))

    def seal(self, pending: PendingTransfers) -> None:
        self.sending.append(self.isend(_SEAL, pending.lane))
        self.outgoing.remove(pending)
        if len(self.sending) > _UNASKED_SENDS:
            reap(self.sending)

    def receive_payloads(self, owner: Any, lane: int, buffers: list[Any]) -> None:
        pending = PendingTransfers(owner, lane)
        self.incoming.append(pending)
        for buffer in buffers:
            memory = primitives.memory_of(buffer)
            for piece in pieces(memory):
                pending.transfers.append(self.irecv(piece, lane))
            self.expect(len(memory))
        pending.transfers.append(self.irecv(memoryview(primitives.new_buffer(1)), lane))

    def expect(self, nbytes: int) -> None:
        self.busy_until = (
            max(self.busy_until, primitives.clock()) + nbytes / SLOWEST_BYTES_PER_SECOND
        )

    def memory(self) -> object:
        """Gives all that the transport may still touch."""
        frames = self._view, self.arrival, self._long_frame, self._overflow, self.sending
        return frames, self.outgoing, self.incoming

    def is_idle(self) -> bool:
        return not (self.listening or self.sending or self.outgoing or self.incoming)


class Hellos:
    """First contact comes through one any-source receive, however large the world."""

    def __init__(self, backend: P2PBackend) -> None:
        self._backend = backend
        self._buffer = np.empty(HELLO_BYTES, np.uint8).data
        self.arrival: Transfer | None = None
        self.unheard = backend.world_size - 1
        self.sending: deque[tuple[int, Transfer]] = deque()  # by the peer's rank

    def send(self, connection: Connection, goodbye: Goodbye | None) -> None:
        frame = hello(self._backend.rank, goodbye)
        connection.greeted = True
        self.sending.append((connection.rank, connection.isend(frame, HELLO_LANE)))

    def listen(self) -> None:
        try:
            self.arrival = self._backend.irecv(self._buffer, ANY_SOURCE, HELLO_LANE)
        except Exception as error:
            raise TransportError(error) from error

    def memory(self) -> object:
        return self._buffer, self.arrival, self.sending

    def take(self) -> memoryview:
        self.arrival = None
        self.unheard -= 1
        return self._buffer
