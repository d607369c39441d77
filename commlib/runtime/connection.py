"""What is in flight to and from each peer."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from commlib import primitives
from commlib.arrays.dtypes import BYTE
from commlib.arrays.memory import allocate
from commlib.protocol import ANY_SOURCE, P2PBackend, Transfer
from commlib.runtime import transport
from commlib.runtime.routes import BackendRoute, Route
from commlib.runtime.transport import TransportError
from commlib.wire.frames import HELLO_BYTES, HELLO_LANE, Goodbye, hello

SLOWEST_BYTES_PER_SECOND = 5e8  # some transports move data only while both sides poll
_WATCH_SECONDS = 0.001


class PendingTransfers:
    """The transfers of one message's host payloads, or of one native collective."""

    def __init__(self, owner: Any, lane: int, route: Route | None) -> None:
        self.owner = owner
        self.lane = lane
        self.route = route
        self.transfers: list[Transfer] = []
        self.staged: list[tuple[memoryview, memoryview]] = []  # (where to, where from)
        self._ended = 0

    def poll(self, polls: int) -> bool:
        """Polls each transfer in turn, at most this often. True if all have ended."""
        while self._ended < len(self.transfers):
            if not transport.spin(self.transfers[self._ended].done, polls):
                return False
            self._ended += 1
        return True


class Connection:
    """Each direction starts on the backend, and may move to shared memory once."""

    def __init__(self, backend: P2PBackend, rank: int) -> None:
        self.rank = rank
        self.backend: Route = BackendRoute(backend, rank)
        # The routes of frames, and of the payloads whose serials are past these two.
        self.going: Route = self.backend
        self.coming: Route = self.backend
        self._going_after = self._coming_after = 0
        self.greeted = self.heard = False
        self.listening = False  # whether more frames are to come
        self.polled = False  # whether the driver lists it as active
        self.outgoing: list[PendingTransfers] = []  # which end in any order
        self.incoming: list[PendingTransfers] = []  # which end without this rank's help
        self.busy_until = 0.0

    def send_through(self, route: Route, serial: int) -> None:
        self.going, self._going_after = route, serial

    def receive_through(self, route: Route, serial: int) -> None:
        self.coming, self._coming_after = route, serial

    def send_payloads(self, owner: Any, serial: int, lane: int, payloads: list[memoryview]) -> None:
        route = self.going if serial > self._going_after else self.backend
        pending = PendingTransfers(owner, lane, route)
        self.outgoing.append(pending)
        for payload in payloads:
            for piece in transport.pieces(payload):
                pending.transfers.append(route.isend(piece, lane))
            self._expect(route, len(payload))

    def seal(self, pending: PendingTransfers) -> None:
        assert pending.route is not None
        pending.route.seal(pending.lane)
        self.outgoing.remove(pending)

    def receive_payloads(
        self, owner: Any, serial: int, lane: int, buffers: list[Any], isolates: bool
    ) -> None:
        """A backend cannot give up one peer, which could then write into `out` much later."""
        route = self.coming if serial > self._coming_after else self.backend
        pending = PendingTransfers(owner, lane, route)
        self.incoming.append(pending)
        for buffer in buffers:
            memory = primitives.memory_of(buffer)
            if isolates and not route.is_shared and type(buffer) is memoryview:
                pending.staged.append((memory, allocate((len(memory),), BYTE).data))
                memory = pending.staged[-1][1]
            for piece in transport.pieces(memory):
                pending.transfers.append(route.irecv(piece, lane))
            self._expect(route, len(memory))
        route.await_seal(lane, pending.transfers)

    def _expect(self, route: Route, nbytes: int) -> None:
        """Shared memory needs no polling meanwhile, as it wakes whoever has something to do."""
        seconds = 0.0 if route.is_shared else nbytes / SLOWEST_BYTES_PER_SECOND
        self.busy_until = max(self.busy_until, primitives.clock()) + seconds

    def has_payloads(self) -> bool:
        return len(self.outgoing) + len(self.incoming) > 0

    def is_sending(self) -> bool:
        return self.backend.is_sending() or self.going.is_sending() or self.coming.is_sending()

    def reap(self) -> None:
        for route in (self.backend, self.going, self.coming):
            if route.is_sending():
                route.reap()

    def memory(self) -> object:
        """Gives all that the transport may still touch."""
        return self.backend, self.outgoing, self.incoming

    def is_idle(self) -> bool:
        return not (self.listening or self.is_sending() or self.has_payloads())


class Hellos:
    """First contact comes through one any-source receive, however large the world.

    A rank that `watches` has a receive for each peer instead, and posts it again after the hello.
    That one never ends, but raises if the peer dies, which a large transfer may never do.
    """

    def __init__(self, backend: P2PBackend, address: bytes, watches: bool) -> None:
        self._backend, self._address = backend, address
        others = [rank for rank in range(backend.world_size) if rank != backend.rank]
        sources = others if watches or not others else [ANY_SOURCE]
        self._buffers = {source: np.empty(HELLO_BYTES, np.uint8).data for source in sources}
        self._unheard, self._next_watch = len(others), 0.0
        self.arrivals: dict[int, Transfer | None] = dict.fromkeys(sources)
        self.sending: deque[tuple[int, Transfer]] = deque()  # by the peer's rank

    def send(self, connection: Connection, goodbye: Goodbye | None) -> None:
        frame = hello(self._backend.rank, goodbye, self._address)
        connection.greeted = True
        self.sending.append((connection.rank, connection.backend.isend(frame, HELLO_LANE)))

    def due(self) -> list[tuple[int, Transfer | None]]:
        """Lists the receives to poll now. Those that only watch can wait a little."""
        if not self._unheard:
            if primitives.clock() < self._next_watch:
                return []
            self._next_watch = primitives.clock() + _WATCH_SECONDS
        return list(self.arrivals.items())

    def listen(self, source: int) -> None:
        try:
            self.arrivals[source] = self._backend.irecv(self._buffers[source], source, HELLO_LANE)
        except Exception as error:
            raise TransportError(error) from error

    def memory(self) -> object:
        return self._buffers, dict(self.arrivals), self.sending

    def take(self, source: int) -> memoryview:
        self.arrivals[source] = None
        self._unheard -= 1
        if source == ANY_SOURCE and not self._unheard:
            del self.arrivals[source]
        return self._buffers[source]
