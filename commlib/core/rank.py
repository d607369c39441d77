"""One rank's side of the protocol: its peers, and how they meet, part and fail.

A peer's stream of frames starts with a hello and ends with a goodbye. A closing rank says goodbye
once its own transfers are over. The peer answers with its own goodbye once it has all it needs,
and only then may the closing rank free its transport.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Container

from commlib.core.actions import FAIL, GREET, TELL, Actions
from commlib.core.budget import Budget
from commlib.core.departures import Departures
from commlib.core.gpu_order import GpuOrder
from commlib.core.isolation import Isolation
from commlib.core.receiver import Receiver, closed_before
from commlib.core.sender import Sender
from commlib.core.state import (
    CANCELLED,
    CLOSED,
    CLOSING,
    FAILED,
    LEAVING,
    LOST,
    MATCHED,
    NEW,
    OPEN,
    POSTED,
    QUEUED,
    UNMET,
    Group,
    Message,
    Peer,
    Request,
    Slot,
)
from commlib.errors import CommError, PeerError
from commlib.wire.frames import (
    AnyControl,
    Ask,
    Broken,
    Credit,
    Goodbye,
    Leave,
    Pull,
    RollCall,
    Shrink,
    Stamp,
    fitted,
)
from commlib.wire.layout import VAST


class Rank:
    def __init__(
        self, rank: int, size: int, budget: int, pull_from: int = VAST, isolates: bool = False
    ) -> None:
        self.isolates = isolates  # whether it outlives a peer
        self.rank, self.size = rank, size
        self.own = Peer(rank)
        self.own.move(OPEN)
        self.peers = {rank: self.own}
        self.whole = Group(0, tuple(range(size)), rank)
        self.groups = {0: self.whole}
        self.failure: CommError | None = None
        self.lost = 0  # how many peers are lost
        self.unanswered: dict[Peer, None] = {}  # the peers whose goodbye awaits this rank's

        self.actions = actions = Actions()
        self.departures = departures = Departures(rank)
        self.budget = Budget(actions, budget)
        self.gpu_order = GpuOrder(rank, actions)
        self.sender = Sender(actions, departures, self.gpu_order, budget, pull_from)
        self.receiver = Receiver(
            self.peers, self.own, actions, self.budget, departures, self.gpu_order
        )
        self.isolation = Isolation(
            self.groups,
            self.contact,
            actions,
            departures,
            self.sender,
            self.receiver,
            self.gpu_order,
        )
        self.votes: deque[tuple[int, Shrink]] = deque()  # with their senders, until `shrink` asks

    def add_group(self, number: int, members: tuple[int, ...]) -> Group:
        group = self.groups[number] = Group(number, members, self.rank)
        for rank in self.departures.lost if self.isolates else ():
            self.isolation.note_loss(group, self.peers[rank])
        return group

    def peer(self, rank: int) -> Peer:
        if rank not in self.peers:
            self.peers[rank] = Peer(rank)
        return self.peers[rank]

    def contact(self, rank: int) -> Peer:
        """Gives the peer, and greets it if this is the first contact."""
        peer = self.peer(rank)
        if peer.state is UNMET:
            peer.move(OPEN)
            self.actions.add(GREET, peer, None)
        return peer

    def hear(self, peer: Peer, control: AnyControl) -> None:
        if isinstance(control, Goodbye):
            self._hear_goodbye(peer, control)
        elif self.failure is not None:
            pass
        elif isinstance(control, Credit):
            self.sender.hear_credit(peer, control)
        elif isinstance(control, Pull):
            self.sender.hear_pull(peer, control.serial)
        elif isinstance(control, Ask):
            self.receiver.asks[peer.flow_of(control.channel_or_tag)] = peer, control
        elif isinstance(control, Stamp):
            if peer.state is OPEN and self.departures.gpu_failure is None:
                self.gpu_order.hear(peer, control)
        elif isinstance(control, Broken):
            self.isolation.hear(control)
        elif isinstance(control, Shrink):
            self.votes.append((peer.rank, control))
        elif isinstance(control, Leave):
            self.departures.hear_leave(peer, control)
            self.receiver.end_hopeless(self.receiver.posted([peer]))
        elif control.entered is not None:
            peer.roll_call = control.entered
        else:
            group = self.groups.get(control.group)
            entered = 0 if group is None else group.collectives_started
            self.actions.tell(peer, RollCall(control.group, entered))

    def withdraw(self, request: Request, error: BaseException | None) -> bool:
        """Cancels a request of which nothing has been sent or consumed. False if it is too late."""
        if request.state is NEW:
            self.actions.finish(request, CANCELLED, error)
        elif request.state is QUEUED:
            self.sender.withdraw(request, error)
        elif request.state is POSTED or request.state is MATCHED:
            self.receiver.withdraw(request, error)
        return request.state is CANCELLED

    def launched(self, slot: Slot) -> None:
        owner, slot.owner = slot.owner, None
        if isinstance(owner, Message):
            self.receiver.part_received(owner, False)
        elif owner is not None:
            self.sender.part_sent(owner, False)

    def call_roll(self, group: Group) -> list[Peer]:
        peers = [self.contact(rank) for rank in group.members if rank != self.rank]
        for peer in peers:
            peer.roll_call = None
            self.actions.tell(peer, RollCall(group.id))
        return peers

    def in_flight(self, group: Group) -> list[Request]:
        """Lists the sends and the matched receives that closing this group must wait for."""
        requests = list(self.sender.unfinished)
        for peer in self.peers.values():
            messages = [*peer.offered.values(), *peer.receiving]
            requests += [each.receive for each in messages if each.receive is not None]
        return [request for request in requests if not group.id or request.group is group]

    def is_quiet(self, group: Group) -> bool:
        if group.id:
            return not self.in_flight(group)
        if self.sender.unfinished or self.receiver.discards:
            return False
        return not any([peer.offered or _is_taking_payloads(peer) for peer in self.peers.values()])

    def stop_wanting(self, group: Group) -> None:
        """Discards the group's unexpected messages from now on, so that their sends can end."""
        self.departures.begin_closing(group)
        for peer in list(self.receiver.senders):
            self.receiver.drop_unwanted(peer, list(peer.unexpected))

    def close(self, group: Group, how: str) -> None:
        """Ends a quiet group's receives, and tells its members. `how` follows "rank N"."""
        for receive in self.receiver.posted(list(self.peers.values())):
            if not group.id or receive.group is group:
                self.receiver.decline(receive, FAILED, closed_before(receive))
        others = [rank for rank in group.members if rank != self.rank]
        if not group.id:
            self._say_goodbye(others, Goodbye(fitted(f"rank {self.rank} {how}"), False))
            self.stop_wanting(group)
            return
        self.stop_wanting(group)
        for rank in others:
            leave = Leave(group.id, group.collectives_finished, fitted(how))
            self.actions.tell(self.contact(rank), leave)
        self.departures.end_closing(group)

    def _say_goodbye(self, ranks: list[int], goodbye: Goodbye) -> None:
        goodbye.collectives = self.whole.collectives_finished
        for peer in map(self.peer, ranks):
            if peer.state in (UNMET, OPEN, LEAVING):
                self.actions.add(TELL, peer, goodbye)
                peer.move(CLOSED if peer.state is LEAVING else CLOSING)
                self.unanswered.pop(peer, None)

    def _hear_goodbye(self, peer: Peer, goodbye: Goodbye) -> None:
        if goodbye.failed and self.isolates and self.failure is None:
            whose = "" if goodbye.blames == peer.rank else f"rank {peer.rank} failed, as "
            answer = None if peer.state is CLOSING else Goodbye(f"rank {self.rank} closed", False)
            self.lose(peer, PeerError(whose + goodbye.reason), answer)
            return
        peer.move(CLOSED if peer.state is CLOSING else LEAVING)
        peer.goodbye = goodbye
        if peer.state is LEAVING:
            self.unanswered[peer] = None
        self.departures.hear_goodbye(peer)
        if goodbye.failed:
            error = PeerError(goodbye.reason, rank=goodbye.blames)
            self.fail(error, tell=False)  # the peer tells everyone itself
        if self.failure is not None:
            return
        owners = [slot.owner for slot in self.gpu_order.forget(peer)]
        self.sender.hear_goodbye(
            peer, goodbye.reason, [o for o in owners if isinstance(o, Request)]
        )
        for message in [owner for owner in owners if isinstance(owner, Message)]:
            self.receiver.part_received(message, False)
        self.receiver.end_hopeless(self.receiver.posted([peer]))
        self.receiver.drop_unwanted(peer, list(peer.unexpected))

    def answer_goodbyes(self, busy_on_gpu: Container[int]) -> None:
        """Lets each departed peer go once this rank needs nothing more of its transport."""
        ready = [
            peer.rank
            for peer in self.unanswered
            if self.failure is not None or not (peer.receiving or peer.rank in busy_on_gpu)
            if self.failure is not None or all([send.finished for send in peer.sending.values()])
        ]
        if ready:
            self._say_goodbye(ready, Goodbye(f"rank {self.rank} closed", False))

    def cut_off(self, peer: Peer, why: str) -> None:
        """Gives up a peer that may be alive, and tells it so."""
        reason = fitted(f"rank {self.rank} gave up rank {peer.rank}: {why}")
        self.departures.given_up.add(peer.rank)
        has_said_goodbye = peer.state in (CLOSING, CLOSED)
        self.lose(
            peer,
            PeerError(reason),
            None if has_said_goodbye else Goodbye(reason, True, 0, self.rank),
        )

    def lose(self, peer: Peer, error: CommError, farewell: Goodbye | None = None) -> None:
        """Gives up a peer. That is no failure if the two were parting, and needed no more."""
        if peer.state is LOST:
            return
        parting = peer.state not in (UNMET, OPEN)
        peer.move(LOST)
        self.lost += 1
        self.unanswered.pop(peer, None)
        if self.isolates and self.failure is None and isinstance(error, PeerError):
            self.isolation.forget(peer, str(error), farewell)
        elif not parting:
            self.fail(error)
        elif not self.departures.is_closing(0) and peer.receiving:
            self.fail(PeerError(f"rank {peer.rank} closed in mid-transfer", rank=peer.rank))
        else:
            self.sender.forget(peer, f"rank {peer.rank} closed in mid-transfer")
            for message in peer.receiving:
                self.receiver.discards.pop(message, None)
            peer.receiving.clear()

    def fail(self, error: CommError, tell: bool = True) -> None:
        """Ends the communicator for good. Every wait and later call raises this error."""
        if self.failure is None:
            self.actions.add(FAIL, None, error)
            self.failure = error
            if isinstance(error, PeerError) and error.rank not in (None, self.rank):
                self.departures.lost.add(error.rank or 0)
            if tell:
                self.tell_failure()

    def tell_failure(self) -> None:
        error = self.failure
        reason, blames = str(error), getattr(error, "rank", self.rank)
        if not isinstance(error, PeerError):  # that names its rank already
            reason = f"rank {self.rank} failed with {type(error).__name__}: {error}"
        others = [rank for rank in range(self.size) if rank != self.rank]
        self._say_goodbye(others, Goodbye(fitted(reason), True, 0, blames))


def _is_taking_payloads(peer: Peer) -> bool:
    return any([message.room is not None for message in peer.receiving])
