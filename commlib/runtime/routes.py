"""The two ways to a peer: the backend, and shared memory. Both carry frames and payloads."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from commlib import primitives
from commlib.protocol import Bytes, P2PBackend, Transfer
from commlib.runtime import transport
from commlib.runtime.transport import TransportError
from commlib.wire import frames
from commlib.wire.frames import FRAME_BYTES, FRAME_LANE, OVERFLOW_LANE

if TYPE_CHECKING:
    from commlib.shm.link import Link

_SEAL = b"S"
_UNASKED_SENDS = 16
_TINY = 4096  # keeping a larger frame for long costs more than asking whether it has gone
_FRAME_BYTES, _FRAME_LANE = FRAME_BYTES, FRAME_LANE  # typed in C


class Route:
    """Any method may raise TransportError."""

    def __init__(self, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.is_deaf = not is_shared  # whether `listen` must come before `has_frame`

    def send_frame(self, frame: bytearray) -> None:
        raise NotImplementedError

    def is_sending(self) -> bool:
        raise NotImplementedError

    def reap(self) -> None:
        """Lets go of the frames that have gone."""
        raise NotImplementedError

    def listen(self) -> None:
        pass

    def has_frame(self, polls: int) -> bool:
        """Polls at most this often."""
        raise NotImplementedError

    def take_frame(self, limit: int, ranks: int) -> Bytes | None:
        """Gives the frame that `has_frame` saw, or None if more of it is to come."""
        raise NotImplementedError

    def isend(self, data: Bytes, lane: int) -> Transfer:
        raise NotImplementedError

    def irecv(self, into: memoryview, lane: int) -> Transfer:
        raise NotImplementedError

    def seal(self, lane: int) -> None:
        """Follows a message's payloads, once they have all been sent."""

    def await_seal(self, lane: int, transfers: list[Transfer]) -> None:
        """Adds to the receives of a message's payloads whatever must follow them."""


class BackendRoute(Route):
    """A message's payloads end in a *seal*: one byte that follows once the backend has read them.

    A sender that gives up posts none, so what it then writes into its arrays is never handed over.
    """

    def __init__(self, backend: P2PBackend, rank: int) -> None:
        Route.__init__(self, False)
        self._rank = rank
        self._isend, self._irecv = backend.isend, backend.irecv
        self._wakes: bool = getattr(backend, "idle_wakes", False)
        self._arrival: Transfer | None = None  # the receive of the next frame, or of its overflow
        self._arrived: Any = None  # its `done`
        self._view: Any = None
        self._long_frame: memoryview | None = None
        self._overflow: deque[Transfer] = deque()
        self._sending: deque[Transfer] = deque()  # frames and seals

    def isend(self, data: Bytes, lane: int) -> Transfer:
        try:
            return self._isend(data, self._rank, lane)
        except Exception as error:
            raise TransportError(error) from error

    def irecv(self, into: memoryview, lane: int) -> Transfer:
        try:
            return self._irecv(into, self._rank, lane)
        except Exception as error:
            raise TransportError(error) from error

    def send_frame(self, frame: bytearray) -> None:
        sending = self._sending
        if len(frame) <= _FRAME_BYTES:
            sending.append(self.isend(frame, _FRAME_LANE))
        else:
            # The head goes last, so that the peer never waits for a rest that was not posted.
            view = memoryview(frame)
            for piece in transport.pieces(view[FRAME_BYTES:]):
                sending.append(self.isend(piece, OVERFLOW_LANE))
            sending.append(self.isend(view[:FRAME_BYTES], FRAME_LANE))
        # Where asking about a send wakes a thread, it pays to ask about many at once.
        if len(sending) > _UNASKED_SENDS or (len(frame) > _TINY and not self._wakes):
            self.reap()

    def is_sending(self) -> bool:
        return len(self._sending) > 0

    def reap(self) -> None:
        while self._sending and transport.is_done(self._sending[0]):
            self._sending.popleft()

    def listen(self) -> None:
        if self._view is None:
            self._view = np.empty(FRAME_BYTES, np.uint8).data
        self._await(self.irecv(self._view, _FRAME_LANE))
        self.is_deaf = False

    def _await(self, transfer: Transfer) -> None:
        self._arrival, self._arrived = transfer, transfer.done

    def has_frame(self, polls: int) -> bool:
        return transport.spin(self._arrived, polls)

    def take_frame(self, limit: int, ranks: int) -> Bytes | None:
        frame = self._long_frame
        if frame is None:
            length = frames.length_of(self._view)
            if length <= _FRAME_BYTES:
                self._arrival, self.is_deaf = None, True
                return primitives.read_bytes(self._view, 0, length)
            frames.check_long_frame(self._view, limit, ranks)
            frame = self._long_frame = np.empty(length, np.uint8).data
            frame[:FRAME_BYTES] = self._view
            for piece in transport.pieces(frame[FRAME_BYTES:]):
                self._overflow.append(self.irecv(piece, OVERFLOW_LANE))
        if self._overflow:
            self._await(self._overflow.popleft())
            return None
        self._arrival, self._long_frame, self.is_deaf = None, None, True
        return frame

    def seal(self, lane: int) -> None:
        self._sending.append(self.isend(_SEAL, lane))
        if len(self._sending) > _UNASKED_SENDS:
            self.reap()

    def await_seal(self, lane: int, transfers: list[Transfer]) -> None:
        transfers.append(self.irecv(memoryview(primitives.new_buffer(1)), lane))


class SharedRoute(Route):
    """It needs no seal, as a receiver can see for itself whether the sender has given up."""

    def __init__(self, link: Link) -> None:
        Route.__init__(self, True)
        self._link = link

    def isend(self, data: Bytes, lane: int) -> Transfer:
        return self._link.offer(data, lane)

    def irecv(self, into: memoryview, lane: int) -> Transfer:
        try:
            return self._link.irecv(into, lane)
        except Exception as error:
            raise TransportError(error) from error

    def send_frame(self, frame: bytearray) -> None:
        self._link.send_frame(frame)

    def is_sending(self) -> bool:
        return self._link.has_unsent()

    def reap(self) -> None:
        self.has_frame(1)

    def has_frame(self, polls: int) -> bool:
        link = self._link
        try:
            for _ in range(polls):
                link.poll()
                if link.frame is not None:
                    return True
            link.check_peer()
        except Exception as error:
            raise TransportError(error) from error
        return False

    def take_frame(self, limit: int, ranks: int) -> Bytes | None:
        frame, self._link.frame = self._link.frame, None
        return frame
