"""The stream of frames to and from one peer.

Each direction is one hello on the door lane, then frames on the frame lane, ending in a goodbye.
A rank that closes before any contact puts its goodbye inside its hello.

Messages spend credit, which the receiver returns once it has claimed them or found room for them
in its budget. So no transport's hidden queue grows without bound. Control frames are free.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from commlib.errors import ProtocolError
from commlib.protocol import MAX_TRANSFER, P2PBackend, Transfer
from commlib.wire import frames
from commlib.wire.frames import FRAME_BYTES, Control, Credit, Goodbye, Key, RollCall

if TYPE_CHECKING:
    from commlib.messaging.matching import Message
    from commlib.messaging.operations import Receive, Send

FRAME_LANE, DOOR_LANE = 0, 1
FIRST_CHANNEL_LANE = 8192  # the lanes between carry one message's payloads each

WINDOW = 2 << 20  # bytes of frames that may be unacknowledged
OVERHEAD = 1024  # what a waiting message costs its receiver, beyond its bytes
MAX_HEADER = 1 << 30


def lane_of(serial: int) -> int:
    return DOOR_LANE + 1 + serial % (FIRST_CHANNEL_LANE - DOOR_LANE - 1)


def pieces(data: memoryview) -> Iterator[memoryview]:
    for start in range(0, len(data), MAX_TRANSFER):
        yield data[start : start + MAX_TRANSFER]


def reap(transfers: deque[Transfer]) -> bool:
    """Drops the finished transfers from the front. True if none is left."""
    while transfers:
        if not transfers[0].done():
            return False
        transfers.popleft()
    return True


class Link:
    def __init__(self, rank: int, transport: P2PBackend) -> None:
        self.rank = rank
        self.isend = transport.isend
        self.irecv = transport.irecv
        self._own_rank = transport.rank

        self.open = True  # false once either side has said goodbye, or anything has failed
        self.greeted = False
        self.heard = False
        self.said_goodbye = False
        self.goodbye: Goodbye | None = None
        self.broken = False
        self.answer: RollCall | None = None

        self.buffer = np.empty(FRAME_BYTES, np.uint8).data
        self.arrival: Transfer | None = None  # posted again at the next poll, off the short path
        self.overflow: tuple[memoryview, deque[Transfer]] | None = None
        self.sending: deque[Transfer] = deque()

        self.credit = WINDOW  # what this rank may still send
        self.owed = 0  # what the peer may have back
        self.held = 0  # what it may not, yet
        self.backlog: deque[Send] = deque()
        self.serial = 0
        self.seen = 0

        self.inbox: dict[Key, deque[Message]] = {}
        self.posted: dict[Key, deque[Receive]] = {}
        self.unposted: dict[int, Message] = {}  # by lane: host payloads with no receive yet

        self.channel_lane = FIRST_CHANNEL_LANE
        self.channel_sent = 0
        self.channel_received = 0
        self.channel_sending: deque[Transfer] = deque()

    @property
    def finished(self) -> bool:
        return self.broken or self.goodbye is not None

    def greet(self, goodbye: Goodbye | None = None) -> None:
        self.greeted = True
        self.sending.append(self.isend(frames.hello(self._own_rank, goodbye), self.rank, DOOR_LANE))

    def transmit(self, frame: bytearray) -> None:
        if len(frame) <= FRAME_BYTES:
            self.sending.append(self.isend(frame, self.rank, FRAME_LANE))
            return
        view = memoryview(frame)
        for piece in (view[:FRAME_BYTES], *pieces(view[FRAME_BYTES:])):
            self.sending.append(self.isend(piece, self.rank, FRAME_LANE))

    def tell(self, control: Control) -> None:
        if not (self.said_goodbye or self.broken):
            self.transmit(frames.control_frame(control))

    def say_goodbye(self, goodbye: Goodbye) -> None:
        """Says it at most once, and never raises."""
        if self.said_goodbye or self.broken:
            return
        self.open = False
        try:
            if self.greeted:
                self.tell(goodbye)
            else:
                self.greet(goodbye)
        except Exception:
            self.broken = True
        finally:
            self.said_goodbye = True

    def settle(self) -> None:
        """Returns credit in large steps, or at once if the peer has run out."""
        if self.owed >= WINDOW // 2 or (self.owed and self.owed + self.held >= WINDOW):
            self.tell(Credit(self.owed))
            self.owed = 0

    def poll(self, limit: int) -> memoryview | None:
        """The next whole frame, which is valid until the next poll."""
        if self.overflow is not None:
            frame, transfers = self.overflow
            if not reap(transfers):
                return None
            self.overflow = None
            return frame
        if self.arrival is None:
            self.arrival = self.irecv(self.buffer, self.rank, FRAME_LANE)
        if not self.arrival.done():
            return None
        self.arrival = None
        length = frames.frame_length(self.buffer)
        if length <= FRAME_BYTES:
            return self.buffer
        if length > limit + MAX_HEADER:
            raise ProtocolError(f"a frame of {length:,} bytes is past max_message_bytes")
        frame = np.empty(length, np.uint8).data
        frame[:FRAME_BYTES] = self.buffer
        rest = pieces(frame[FRAME_BYTES:])
        self.overflow = frame, deque(self.irecv(piece, self.rank, FRAME_LANE) for piece in rest)
        return self.poll(limit)
