"""Joins the protocol to a transport: it performs the one's actions and reports the other's events.

Everything here runs under the engine's lock.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from commlib import primitives
from commlib.core.actions import (
    CHECK,
    DROP,
    FAIL,
    FAIL_GPU,
    FINISHED,
    GREET,
    LAUNCH,
    RECEIVE_PAYLOADS,
    SEND_FRAME,
    SEND_PAYLOADS,
)
from commlib.core.rank import Rank
from commlib.core.state import DONE, LOST, OPEN, POSTED, Message, Peer
from commlib.errors import CommError, PeerError, ProtocolError
from commlib.inprocess import Mailbox, ThreadBackend
from commlib.protocol import ANY_SOURCE, Bytes, P2PBackend, Transfer
from commlib.runtime import transport
from commlib.runtime.connection import (
    SLOWEST_BYTES_PER_SECOND,
    Connection,
    Hellos,
    PendingTransfers,
)
from commlib.runtime.devices import Devices
from commlib.runtime.neighbours import Neighbours
from commlib.runtime.operation import Operation
from commlib.runtime.transport import TransportError
from commlib.wire import frames
from commlib.wire.frames import Attached, Envelope, Goodbye, Switch, control_frame

_FRAMES_PER_POLL = 64  # from one peer
_POLLS_PER_SPIN = 16  # of the one transfer that a waiter needs, with nothing in between
_NAMING_SECONDS = 1.0  # a native collective's error names no rank, but that rank's connection will

ABANDONED: list[object] = []  # memory that a failed transport may still touch


class Driver:
    def __init__(
        self, backend: P2PBackend, core: Rank, limit: int, shares: bool, watches: bool
    ) -> None:
        self.gpu: Devices  # which the engine attaches
        self.backend = backend
        self.core = core
        self.limit = limit
        self.wakes: bool = getattr(backend, "idle_wakes", False)
        self.changing = False  # whether an exception now would leave the state half changed
        self.torn = False  # whether one has, so that the state cannot be trusted
        self.progress = 0  # counts events, so that a waiter can tell that something has moved
        self.deferred: dict[Operation, None] = {}  # those with work due that no caller stays for
        self.awaited: dict[Callable[[Operation], None], Operation] = {}  # by asyncio tasks
        self.active: list[Peer] = []  # the peers that have transfers to poll
        self.natives: list[PendingTransfers] = []
        self.natives_until = 0.0
        self.neighbours = Neighbours(backend, core.actions, shares)
        self.segment = self.neighbours.segment
        self.idle = backend.idle if self.segment is None else self.segment.idle
        self._nudge = self.neighbours.nudge
        self.hellos = Hellos(backend, self.neighbours.address(), watches)
        self._pending = core.actions.pending
        self._unreadable: dict[Peer, ProtocolError] = {}
        self._native_fault: tuple[TransportError, float] | None = None

    def connection(self, peer: Peer) -> Connection:
        connection: Connection | None = peer.connection
        if connection is None:
            backend: Any = self.backend
            if peer is self.core.own:
                backend = ThreadBackend(peer.rank, [Mailbox()] * (peer.rank + 1))
            connection = peer.connection = Connection(backend, peer.rank)
            if peer is self.core.own:
                self.active.append(peer)
        return connection

    def commit(self) -> None:
        """Performs the actions that the last events have caused, and so ends a change."""
        pending, position = self._pending, 0
        while position < len(pending):
            kind, peer, subject = pending[position]
            position += 1
            if peer is None or kind is CHECK:
                self._notice(kind, subject)
                continue
            if peer.state is not LOST:
                try:
                    self._perform(kind, peer, subject)
                except TransportError as error:
                    self.blame(peer, error)
            if peer.state is LOST and kind is SEND_FRAME and peer.goodbye is not None:
                self.core.sender.not_received(subject, peer.goodbye.reason)
        if position:
            pending.clear()
        self.progress += 1
        self.changing = False

    def commit_quietly(self) -> None:
        """Ends a change that counts as progress only if it has caused an action."""
        if self._pending:
            self.commit()
        self.changing = False

    def recover(self, error: CommError) -> None:
        """Fails the communicator, whose state is half changed, and gets its goodbyes out."""
        self.torn = True
        self._pending[:] = [action for action in self._pending if isinstance(action[2], Goodbye)]
        self.core.failure = self.core.failure or error
        self.core.actions.add(FAIL, None, self.core.failure)
        self.core.tell_failure()
        self.commit()

    def _notice(self, kind: str, subject: Any) -> None:
        if kind is DROP:
            self._drop(*subject)
            return
        if kind is FAIL_GPU:
            self.gpu.abort(subject)
            return
        if kind is FAIL:
            self.neighbours.give_up()
            self.gpu.abort(subject)
            for observer, operation in list(self.awaited.items()):
                observer(operation)
            return
        operation = subject
        if kind is FINISHED:
            for observer in operation.observers:
                observer(operation)
            if operation.fills_out and operation.state is DONE:
                self.deferred[operation] = None
        else:
            self.deferred[operation] = None

    def _drop(self, peer: Peer, farewell: Goodbye | None) -> None:
        connection = self.connection(peer)
        try:
            if farewell is not None and connection.greeted:
                connection.going.send_frame(control_frame(farewell))
            elif farewell is not None:
                self.hellos.send(connection, farewell)
        except TransportError:
            pass
        self.neighbours.forget(peer)
        connection.outgoing.clear()
        connection.incoming.clear()

    def _perform(self, kind: str, peer: Peer, subject: Any) -> None:
        core, connection = self.core, self.connection(peer)
        if kind is GREET:
            self.hellos.send(connection, None)
            self._start_listening(peer, connection)
        elif core.failure is not None and not isinstance(subject, Goodbye):
            pass
        elif kind is SEND_FRAME:
            self._send_message(peer, connection, subject)
        elif kind is SEND_PAYLOADS:
            send = subject
            connection.send_payloads(send, send.serial, send.lane, send.payloads)
        elif kind is RECEIVE_PAYLOADS:
            message, room = subject, subject.room
            envelope = message.envelope
            connection.receive_payloads(
                message, envelope.serial, envelope.lane, room.host, core.isolates
            )
            self._activate(peer)
        elif kind is LAUNCH:
            self.gpu.launch(subject)
        elif peer is core.own:
            core.hear(peer, subject)
        elif connection.greeted:
            connection.going.send_frame(control_frame(subject))
            if type(subject) is Switch:
                connection.send_through(self.neighbours.route(peer), subject.serial)
            self._activate(peer)
        else:
            self.hellos.send(connection, subject)

    def _send_message(self, peer: Peer, connection: Connection, send: Operation) -> None:
        frame = send.frame
        assert frame is not None and send.layout is not None
        if send.serial:
            frames.set_route(frame, send.serial, send.stamp, send.lane)
        if peer is self.core.own:
            self._read(peer, frame)
        else:
            connection.going.send_frame(frame)
        send.frame = None
        send.counts.messages_sent += 1
        send.counts.bytes_sent += send.layout.nbytes
        self.core.sender.frame_sent(send)
        if connection.coming.is_deaf and connection.listening and not send.serial:
            connection.coming.listen()  # while the frame is on its way, so that it delays no reply

    def _start_listening(self, peer: Peer, connection: Connection) -> None:
        if peer.goodbye is None:
            connection.listening = True
            self._activate(peer)

    def _activate(self, peer: Peer) -> None:
        connection: Connection = peer.connection
        if not connection.polled and peer is not self.core.own:
            self.active.append(peer)
            connection.polled = True

    def blame(self, peer: Peer | None, error: TransportError) -> None:
        core = self.core
        self.changing = True
        if error.local:
            core.fail(error.shortage(core.rank))
            return
        who = "a peer" if peer is None else f"rank {peer.rank}"
        text = f"{who} died or cannot be reached from rank {core.rank} ({error.detail})"
        if peer is None:
            core.fail(PeerError(text))
        else:
            core.lose(peer, PeerError(text, rank=peer.rank))
            self.neighbours.forget(peer)

    def refuse(self, peer: Peer | None, error: ProtocolError) -> None:
        """Fails the communicator, as a peer has sent something invalid."""
        who = "a peer" if peer is None else f"rank {peer.rank}"
        self.core.fail(ProtocolError(f"rank {self.core.rank} <- {who}: {error}"))

    def _read(self, peer: Peer, data: Bytes) -> None:
        core = self.core
        frame = frames.read_frame(data, self.limit, core.size)
        if type(frame) is Envelope:
            envelope: Envelope = frame
            if core.failure is None:
                core.receiver.arrive(peer, envelope, primitives.clock() if envelope.serial else 0.0)
        elif isinstance(frame, (Attached, Switch)):
            self.neighbours.hear(peer, frame)
        else:
            core.hear(peer, frame)  # type: ignore[arg-type]
            peer.connection.listening = peer.goodbye is None

    def sleeps(self, awaited: Operation | None) -> bool:
        """True if a waiter should not spin, because the backend's own threads will wake it."""
        if not self.wakes or self.segment is None:
            return self.wakes
        connection: Connection | None
        if awaited is not None and awaited.peer is not None:
            connection = awaited.peer.connection
            return connection is None or not connection.coming.is_shared
        for peer in self.active:
            connection = peer.connection
            if connection is not None and connection.listening and not connection.coming.is_shared:
                return True
        return bool(self.natives)

    def poll_peer(self, peer: Peer, awaited: Operation | None, spin: bool) -> None:
        """Reads the peer's frames, up to the one that matches `awaited`, and moves its payloads."""
        connection: Connection | None = peer.connection
        if connection is None or peer.state is LOST:
            return
        unmatched = awaited is not None and awaited.state is POSTED
        polls = _POLLS_PER_SPIN if spin and unmatched else 1
        try:
            for _ in range(_FRAMES_PER_POLL):
                if not (connection.listening and self._poll_frame(peer, connection, polls)):
                    break
                if unmatched and awaited is not None and awaited.state is not POSTED:
                    return
            if connection.has_payloads() and self.core.failure is None:
                alone = spin and len(connection.outgoing) + len(connection.incoming) == 1
                polls = _POLLS_PER_SPIN if alone and not unmatched else 1
                self._poll_outgoing(connection, polls)
                self._poll_incoming(connection, polls)
        except TransportError as error:
            self.blame(peer, error)
            self.commit()
        except ProtocolError as error:
            connection.listening = False
            if connection.heard or peer is self.core.own:
                self.refuse(peer, error)
            else:
                self._unreadable[peer] = error  # its hello may yet show another wire version
            self.commit()

    def _poll_frame(self, peer: Peer, connection: Connection, polls: int) -> bool:
        route = connection.coming
        if route.is_deaf:
            self.changing = True
            route.listen()
            self.changing = False
        if not route.has_frame(polls):
            return False
        if connection.outgoing and connection.going.is_shared:
            self._poll_outgoing(connection, 1)  # a goodbye may follow what the peer has taken
        self.changing = True
        frame = route.take_frame(self.limit, self.core.size)
        if frame is not None:
            self._read(peer, frame)
        self.commit()
        return peer.state is not LOST

    def _poll_outgoing(self, connection: Connection, polls: int) -> None:
        place = 0
        while place < len(connection.outgoing) and self.core.failure is None:
            pending = connection.outgoing[place]
            if not pending.poll(polls):
                place += 1
                continue
            self.changing = True
            connection.seal(pending)
            self.core.sender.part_sent(pending.owner, True)
            pending.owner.packed = pending.owner.payloads = None
            self.commit()

    def _poll_incoming(self, connection: Connection, polls: int) -> None:
        while connection.incoming and self.core.failure is None:
            pending = connection.incoming[0]
            if not pending.poll(polls):
                break
            self.changing = True
            del connection.incoming[0]
            for target, source in pending.staged:
                primitives.copy(target, 0, source, 0, len(source))
            message: Message = pending.owner
            self.core.receiver.part_received(message, True)
            self.commit()

    def poll_all(self, awaited: Operation | None, hurried: bool, spin: bool = False) -> None:
        """Polls everything. A `hurried` caller leaves finished sends for later."""
        core = self.core
        if self.hellos.arrivals or self.hellos.sending:
            self._poll_hellos()
        elif not hurried and self._nudge is not None:
            self._nudge()
        parted = False
        for peer in self.active:
            self.poll_peer(peer, awaited, spin and len(self.active) == 1)
            connection: Connection = peer.connection
            if peer.state is not OPEN:
                parted = True
            elif hurried:
                continue
            if connection.is_sending() and peer.state is not LOST:
                self._reap_sends(peer, connection)
        if parted:
            self._drop_idle_peers()
        if self.natives and core.failure is None:
            self._poll_natives()
        if core.unanswered:
            self.changing = True
            core.answer_goodbyes(self.gpu.peers_in_use())
            self.commit_quietly()

    def _reap_sends(self, peer: Peer, connection: Connection) -> None:
        try:
            connection.reap()
        except TransportError as error:
            self.blame(peer, error)
            self.commit()

    def _drop_idle_peers(self) -> None:
        self.changing = True
        for peer in self.active:
            peer.connection.polled = peer.state is OPEN or not (
                peer.state is LOST or peer.connection.is_idle()
            )
        self.active = [peer for peer in self.active if peer.connection.polled]
        self.changing = False

    def _poll_hellos(self) -> None:
        hellos = self.hellos
        while hellos.sending:
            rank, transfer = hellos.sending[0]
            try:
                if self.core.peers[rank].state is not LOST and not transport.is_done(transfer):
                    break
            except TransportError as error:
                self.blame(self.core.peers[rank], error)
                self.commit()
            hellos.sending.popleft()
            self.progress += 1
        for source, arrival in hellos.due():
            try:
                while source in hellos.arrivals:
                    if arrival is None:
                        self.changing = True
                        hellos.listen(source)
                        arrival, self.changing = hellos.arrivals[source], False
                    if arrival is None or not transport.is_done(arrival):
                        break
                    self.changing, arrival = True, None
                    self._read_hello(hellos.take(source))
                    self.commit()
                continue
            except TransportError as error:
                peer = None if source == ANY_SOURCE else self.core.peer(source)
                if peer is not None:
                    self.poll_peer(peer, None, False)  # for what it sent before
                self.blame(peer, error)
            except ProtocolError as error:
                self.refuse(None, error)
            hellos.arrivals.pop(source, None)
            self.commit()

    def _read_hello(self, data: memoryview) -> None:
        core = self.core
        rank, version, goodbye, address = frames.read_hello(data)
        if rank >= core.size or rank == core.rank or self.connection(core.peer(rank)).heard:
            raise ProtocolError(f"a hello names rank {rank}, which cannot have sent it")
        peer = core.peer(rank)
        connection = self.connection(peer)
        connection.heard = True
        if version != frames.VERSION:
            core.contact(rank)  # so that it finds out too
            self.commit()
            self.changing = True
            text = f"rank {rank} speaks wire version {version} but rank {core.rank} speaks"
            advice = "install the same commlib everywhere"
            core.lose(peer, ProtocolError(f"{text} {frames.VERSION}; {advice}"))
        elif peer in self._unreadable:
            self.refuse(peer, self._unreadable.pop(peer))
        elif peer.state is LOST:
            pass
        elif goodbye is None:
            core.contact(rank)
            self._start_listening(peer, connection)
            if peer.state is OPEN:
                self.neighbours.meet(peer, address)
        else:
            core.hear(peer, goodbye)
            connection.listening = False

    def add_native(self, operation: Operation, transfer: Transfer, nbytes: int) -> None:
        pending = PendingTransfers(operation, 0, None)
        pending.transfers.append(transfer)
        self.natives.append(pending)
        self.natives_until = (
            max(self.natives_until, primitives.clock()) + nbytes / SLOWEST_BYTES_PER_SECOND
        )

    def _poll_natives(self) -> None:
        if self._native_fault is not None:
            error, deadline = self._native_fault
            if error.local or primitives.clock() > deadline:
                self.blame(None, error)
                self.commit()
            return
        occupied = set()  # a group's collectives end in order
        for pending in self.natives[:]:
            try:
                ended = pending.owner.group not in occupied and pending.poll(1)
            except TransportError as fault:
                self._native_fault = fault, primitives.clock() + _NAMING_SECONDS
                return
            if not ended:
                occupied.add(pending.owner.group)
                continue
            self.changing = True
            self.natives.remove(pending)
            self.core.actions.finish(pending.owner, DONE, None)
            self.commit()

    def busy_until(self) -> float:
        """Gives the time until which payloads are likely to be moving, or 0 if there are none."""
        until = self.natives_until if self.natives else 0.0
        for peer in self.active:
            connection: Connection = peer.connection
            if connection.has_payloads():
                until = max(until, connection.busy_until)
        return until

    def is_receiving(self) -> bool:
        return any([peer.connection.incoming for peer in self.active])

    def has_parted(self) -> bool:
        """True once every peer has said goodbye, and no transfer is left."""
        core = self.core
        if self.hellos.sending or len(core.departures.gone) + core.lost < core.size - 1:
            return False
        if core.failure is None and core.receiver.discards:
            return False
        return not self.unparted()

    def unparted(self) -> list[int]:
        return [rank for rank, peer in self.core.peers.items() if not self._has_parted(peer)]

    def _has_parted(self, peer: Peer) -> bool:
        connection = self.connection(peer)
        if peer.state is LOST or peer is self.core.own:
            return True
        if peer.goodbye is None or not connection.heard or connection.is_sending():
            return False
        return self.core.failure is not None or connection.is_idle()

    def stop(self) -> None:
        """Makes sure that nothing calls the transport again."""
        self.hellos.arrivals, self.active, self.natives = {}, [], []
        self.hellos.sending, self._nudge = deque(), None
        self.core.unanswered.clear()
        for peer in self.core.peers.values():
            if peer.state is not LOST:
                peer.move(LOST)

    def shut_down(self) -> None:
        """Frees the transport, or gives it up if it may still hold anything."""
        core = self.core
        clean = core.failure is None and not core.lost
        if not (clean or getattr(self.backend, "keeps_memory", False)):
            connections = [peer.connection for peer in core.peers.values() if peer.connection]
            memory = [connection.memory() for connection in connections]
            ABANDONED.append((self.hellos.memory(), self.natives, memory))
        self.stop()
        self.neighbours.close()
        if clean:
            self.backend.close()
        else:
            self.backend.abort(str(core.failure or "closed with transfers in flight"))
