"""How a rank's peers meet it, part from it and fail.

A peer's stream of frames starts with a hello and ends with a goodbye. A closing rank says goodbye
once its own transfers are over. The peer answers with its own goodbye once it has all it needs,
and only then may the closing rank free its transport.

The kernel calls `hear_hello`, `hear` and `answer_goodbyes` again if a signal cuts them short. So
each of their steps can be repeated, or else runs inside `engine.change`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from commlib._kernel import Engine, Group, Message, Operation, Peer, Receive, State
from commlib.errors import CommError, PeerError, ProtocolError, UsageError
from commlib.faults import TransportError
from commlib.peers import isolation, queues
from commlib.peers.departures import Departures
from commlib.peers.neighbours import Neighbours
from commlib.wire import frames
from commlib.wire.frames import Broken, Goodbye, Leave, RollCall, Shrink, Stamp, fitted


class Membership:
    def __init__(self, engine: Engine, shares: bool) -> None:
        self._engine, self._rank = engine, engine.rank
        self.groups: dict[int, Group] = {}
        self.departures = Departures(engine)
        self.neighbours = Neighbours(engine, shares)
        self.given_up: set[int] = set()  # the lost ranks that may be alive, though silent
        self.votes: deque[tuple[int, Shrink]] = deque()  # with their senders, until `shrink` asks
        self._unreadable: dict[Peer, ProtocolError] = {}
        engine.greeting = frames.hello(self._rank, None, self.neighbours.address())

    def add_group(self, group: Group) -> None:
        self.groups[group.id] = group
        for rank in self._engine.lost if self._engine.isolates else ():
            isolation.note_loss(group, self._engine.peers[rank], False)

    def hear_hello(self, data: memoryview) -> None:
        engine = self._engine
        try:
            rank, version, goodbye, address = frames.read_hello(data)
            if rank >= engine.size or rank == self._rank:
                raise ProtocolError(f"a hello names rank {rank}, which cannot have sent it")
        except ProtocolError as error:
            self.refuse(None, error)
            return
        peer = engine.peer(rank)
        peer.heard = True
        if version != frames.VERSION:
            engine.contact(rank)  # so that it finds out too
            text = f"rank {rank} speaks wire version {version} but rank {self._rank} speaks"
            self.lose(
                peer, ProtocolError(f"{text} {frames.VERSION}; install the same commlib everywhere")
            )
        elif peer in self._unreadable:
            self.refuse(peer, self._unreadable[peer])
        elif peer.state == State.LOST:
            pass
        elif goodbye is not None:
            self._hear_goodbye(peer, goodbye)
        else:
            engine.listen(peer)
            if peer.state == State.OPEN and peer.ring is None:
                self.neighbours.meet(peer, address)

    def hear(self, peer: Peer, body: bytes) -> None:
        engine, control = self._engine, frames.read_control(body)
        if isinstance(control, Goodbye):
            self._hear_goodbye(peer, control)
        elif engine.failure is not None:
            pass
        elif isinstance(control, Stamp):
            if peer.state == State.OPEN and engine.link_failure is None:
                engine.change(engine.gpu_order.hear, peer, control)
        elif isinstance(control, Broken):
            isolation.hear(engine, control)
        elif isinstance(control, Shrink):
            self.votes.append((peer.rank, control))
        elif isinstance(control, Leave):
            engine.notices.setdefault(control.group, {})[peer.rank] = control
            engine.review(peer)
            self.departures.cross_off(peer.rank, [control.group])
        elif control.entered is not None:
            peer.roll_call = control.entered
        else:
            group = self.groups.get(control.group)
            entered = 0 if group is None else group.collectives_started
            engine.tell(peer, frames.control_frame(RollCall(control.group, entered)))

    def call_roll(self, group: Group) -> list[Peer]:
        """Asks every other member how many of the group's collectives it has entered."""
        peers = [self._engine.contact(rank) for rank in group.members if rank != self._rank]
        for peer in peers:
            peer.roll_call = None
            self._engine.tell(peer, frames.control_frame(RollCall(group.id)))
        return peers

    def stop_wanting(self, group: Group) -> None:
        """Discards the group's unexpected messages from now on, so that their sends can end."""
        self.departures.begin_closing(group)
        for peer in list(self._engine.senders):
            self._engine.review(peer)

    def close(self, group: Group, how: str) -> None:
        """Ends a quiet group's receives, and tells its members. `how` follows "rank N"."""
        engine = self._engine
        for receive in queues.posted(engine):
            if not group.id or receive.group is group:
                receive.end(closed_before(receive))
        others = [rank for rank in group.members if rank != self._rank]
        if not group.id:
            self._say_goodbye(others, Goodbye(fitted(f"rank {self._rank} {how}"), False))
        self.stop_wanting(group)
        if group.id:
            leave = frames.control_frame(Leave(group.id, group.collectives_finished, fitted(how)))
            for rank in others:
                engine.tell(engine.contact(rank), leave)
            self.departures.end_closing(group)

    def _say_goodbye(self, ranks: Iterable[int], goodbye: Goodbye) -> None:
        goodbye.collectives = self.groups[0].collectives_finished
        frame, hello = frames.control_frame(goodbye), frames.hello(self._rank, goodbye)
        for rank in ranks:
            self._engine.say_goodbye(self._engine.peer(rank), frame, hello)

    def _hear_goodbye(self, peer: Peer, goodbye: Goodbye) -> None:
        engine = self._engine
        if goodbye.failed and engine.isolates and engine.failure is None:
            whose = "" if goodbye.blames == peer.rank else f"rank {peer.rank} failed, as "
            self.lose(
                peer, PeerError(whose + goodbye.reason), Goodbye(f"rank {self._rank} closed", False)
            )
            return
        engine.hear_goodbye(peer, goodbye)
        self.departures.cross_off(peer.rank, list(engine.closing))
        if goodbye.failed:
            self.fail(PeerError(goodbye.reason, rank=goodbye.blames), False)  # it tells everyone
        if engine.failure is None:
            if engine.gpu_in_use:
                engine.change(self._forget_on_gpu, peer)
            engine.end_sends(peer, goodbye.reason)
            engine.review(peer)

    def _forget_on_gpu(self, peer: Peer) -> None:
        """Ends the GPU transfers whose place a departed peer will never agree."""
        for owner in [slot.owner for slot in self._engine.gpu_order.forget(peer)]:
            if isinstance(owner, Operation):
                text = f"{owner}: the message was not received, as {peer.goodbye.reason}"
                owner.end(PeerError(text, rank=owner.group.rank_of(peer.rank)))
            if isinstance(owner, Operation | Message):
                self._engine.end_gpu_part(owner)

    def answer_goodbyes(self) -> None:
        """Lets each departed peer go once this rank needs nothing more of its transport."""
        engine = self._engine
        ready = list(engine.unanswered)
        if engine.failure is None:
            on_gpu = engine.gpu.peers_in_use()
            ready = [peer for peer in ready if not (peer.receiving or peer.rank in on_gpu)]
            ready = [peer for peer in ready if all(s.finished for s in peer.sending.values())]
        if ready:
            self._say_goodbye(
                [peer.rank for peer in ready], Goodbye(f"rank {self._rank} closed", False)
            )

    def blame(self, peer: Peer | None, error: TransportError) -> None:
        """Acts on a transport's error."""
        engine = self._engine
        for _ in range(64 if peer is not None and peer.ring is not None else 0):
            progress = engine.progress
            engine.sweep()  # for what it has left in shared memory, such as its last words
            if progress == engine.progress:
                break
        who = "a peer" if peer is None else f"rank {peer.rank}"
        text = f"{who} died or cannot be reached from rank {self._rank} ({error.detail})"
        if error.local:
            self.fail(error.shortage(self._rank))
        elif peer is None:
            self.fail(PeerError(text))
        else:
            self.lose(peer, PeerError(text, rank=peer.rank))

    def refuse(self, peer: Peer | None, error: ProtocolError) -> None:
        """Fails the communicator, as a peer has sent something invalid."""
        if peer is not None and not peer.heard:
            self._unreadable[peer] = error  # its hello may yet show another wire version
        else:
            who = "a peer" if peer is None else f"rank {peer.rank}"
            self.fail(ProtocolError(f"rank {self._rank} <- {who}: {error}"))

    def cut_off(self, peer: Peer, why: str) -> None:
        """Gives up a peer that may be alive, and tells it so."""
        reason = fitted(f"rank {self._rank} gave up rank {peer.rank}: {why}")
        self.given_up.add(peer.rank)
        self.lose(peer, PeerError(reason), Goodbye(reason, True, 0, self._rank))

    def lose(self, peer: Peer, error: CommError, farewell: Goodbye | None = None) -> None:
        """Gives up a peer. That is no failure if the two were parting, and needed no more."""
        if peer.state != State.LOST:
            self._engine.change(self._lose, peer, error, farewell)

    def _lose(self, peer: Peer, error: CommError, farewell: Goodbye | None) -> None:
        engine, was_parting = self._engine, peer.state not in (State.UNMET, State.OPEN)
        if farewell is not None:
            self._say_goodbye([peer.rank], farewell)
        engine.lose(peer)
        broke_off = f"rank {peer.rank} closed in mid-transfer"
        if engine.isolates and engine.failure is None and isinstance(error, PeerError):
            isolation.forget(engine, self.groups.values(), peer, str(error))
            self.departures.cross_off(peer.rank, list(engine.closing))
        elif not was_parting:
            self.fail(error)
        elif 0 not in engine.closing and peer.receiving:
            self.fail(PeerError(broke_off, rank=peer.rank))
        elif engine.failure is None:
            engine.end_sends(peer, broke_off)
            engine.drop_partial(peer, broke_off)

    def fail(self, error: CommError, tell: bool = True) -> None:
        """Ends the communicator for good. Every wait and later call raises this error."""
        if self._engine.failure is None:
            self._engine.change(self.stop, error, tell)

    def stop(self, error: CommError, tell: bool) -> None:
        engine = self._engine
        engine.failure = error
        if isinstance(error, PeerError) and error.rank not in (None, self._rank):
            engine.lost.add(error.rank or 0)
        engine.stop_copies()
        if tell:
            self.tell_failure()
        engine.gpu.abort(error)
        for observer, operation in list(engine.awaited.items()):
            observer(operation)

    def tell_failure(self) -> None:
        error = self._engine.failure
        reason, blames = str(error), getattr(error, "rank", self._rank)
        if not isinstance(error, PeerError):  # that names its rank already
            reason = f"rank {self._rank} failed with {type(error).__name__}: {error}"
        others = [rank for rank in range(self._engine.size) if rank != self._rank]
        self._say_goodbye(others, Goodbye(fitted(reason), True, 0, blames))

    def unparted(self) -> list[int]:
        """Lists the ranks whose goodbye is still to come, or with which transfers are left."""
        engine = self._engine
        return [rank for rank in range(engine.size) if not engine.has_parted(engine.peer(rank))]

    def has_parted(self) -> bool:
        engine = self._engine
        if engine.failure is None and engine.discards:
            return False
        return all(engine.has_parted(engine.peer(rank)) for rank in range(engine.size))


def closed_before(receive: Receive) -> UsageError:
    return UsageError(f"{receive}: the communicator was closed before a message came")
