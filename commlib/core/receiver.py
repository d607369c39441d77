"""Matches messages with receives, and takes in their payloads.

- For one peer and key, messages are offered to receives one at a time, each in its order.
- The runtime checks an offer outside the lock. A receive that declines ends alone, and the message
  goes on to the next receive, or back to the head of the unexpected queue.
- A payload that stays unclaimed is parked, if it fits the budget. One that nobody can claim any
  more is taken in and discarded, so that its send ends.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from commlib.core.actions import CHECK, RECEIVE_PAYLOADS, Actions
from commlib.core.budget import Budget
from commlib.core.departures import Departures
from commlib.core.gpu_order import GpuOrder
from commlib.core.state import (
    CANCELLED,
    CLOSING,
    DONE,
    FAILED,
    MATCHED,
    OPEN,
    POSTED,
    TRANSFERRING,
    Flow,
    Group,
    Message,
    Peer,
    Request,
    Slot,
    State,
    blaming,
)
from commlib.errors import PeerError, UsageError
from commlib.wire.frames import PULL_LANE, Ask, Envelope, Key, Pull, group_of, key_of

# Parking costs a copy, so a receive that is about to come gets the time that the copy would take.
_PARK_AFTER = 0.002
_PARK_BYTES_PER_SECOND = 1e9
_PARK_WHEN_STALLED = 0.01
_PARK_PACED_AFTER = 0.5  # so only once the receiver has stopped reading


class Receiver:
    def __init__(
        self,
        peers: dict[int, Peer],
        own: Peer,
        actions: Actions,
        budget: Budget,
        departures: Departures,
        order: GpuOrder,
    ) -> None:
        self._peers = peers
        self._own = own
        self._actions = actions
        self._budget = budget
        self._departures = departures
        self._gpu_order = order
        self._count = 0
        self.posted_any: dict[Key, Request] = {}  # the first of each ring of receives
        self.senders: dict[Peer, None] = {}  # the peers that have unexpected messages
        self.discards: dict[Message, None] = {}  # unwanted, and in need of scratch memory
        self.asks: dict[Flow, tuple[Peer, Ask]] = {}

    def post(self, receive: Request) -> None:
        key, peer = receive.key, receive.peer
        if self._departures.is_closing(receive.group.id):
            self._actions.finish(receive, FAILED, closed_before(receive))
            return
        if peer is None and receive.group.unreported:
            self._fail_for(receive, receive.group.unreported.pop(0))
            return
        if peer is None:
            peer = self._oldest_sender(key)
        if (
            peer is not None
            and peer.unexpected
            and key in peer.unexpected
            and key not in peer.offered
        ):
            self._offer(self._dequeue(peer, key), receive)
            return
        error = self._why_no_message(receive)
        if error is not None:
            self._actions.finish(receive, FAILED, error)
            return
        self._count += 1
        receive.order = self._count
        receive.move(POSTED)
        table = self.posted_any if receive.peer is None else receive.peer.posted
        first = table.get(key)
        if first is None:
            table[key] = receive
        else:
            last = first.earlier or first
            receive.earlier, receive.later = last, first
            last.later = first.earlier = receive

    def arrive(self, peer: Peer, envelope: Envelope, now: float) -> None:
        message, key = Message.__new__(Message), envelope.key
        message.set_up(peer, envelope)
        self._count += 1
        message.arrived, message.order = now, self._count
        self._budget.charge(message)
        if self.asks:
            self.asks.pop(message.flow, None)  # the send that asked was cancelled
        if message.parts:
            peer.receiving[message] = None
        if self._departures.broken and self._departures.is_broken(key):
            self._discard(message)  # even if it is awaited, as earlier ones have gone
            return
        receive = None if peer.offered and key in peer.offered else self._next_receive(peer, key)
        if receive is not None:
            self._offer(message, receive)
        elif self._is_wanted(peer, key):
            self._enqueue(message, False)
        else:
            self._discard(message)

    def accept(self, receive: Request, room: Any, slot: Slot | None) -> None:
        """The matched receive claims its message. `room` is for payloads that are not parked."""
        message = receive.message
        assert message is not None
        del message.peer.offered[receive.key]
        self._budget.release(message)
        if message.parts:
            receive.move(TRANSFERRING)
            if message.room is None:
                self._take_payloads(message, room, slot)
        else:
            message.receive = None
            self._actions.finish(receive, DONE, None)
        self._match(message.peer, receive.key)

    def decline(self, receive: Request, state: State, error: BaseException | None) -> None:
        """Ends a receive that is posted or matched, or puts a finished one's message back."""
        message = receive.message
        if message is None:
            self._unpost(receive)
        self._actions.finish(receive, state, error)
        if message is not None:
            peer, key = message.peer, receive.key
            if peer.offered.get(key) is message:
                del peer.offered[key]
            if state is not DONE:  # a probe, which keeps what it saw
                receive.message = None
            message.receive = None
            self._enqueue(message, True)
            self._match(peer, key)

    def part_received(self, message: Message, on_host: bool) -> None:
        if on_host and message.envelope.lane != PULL_LANE:
            message.peer.finished_lanes.append(message.envelope.lane)
        message.parts -= 1
        if not message.parts:
            del message.peer.receiving[message]
            receive = message.receive
            if receive is not None and receive.state is TRANSFERRING:
                message.receive = None
                self._actions.finish(receive, DONE, None)

    def due(self, now: float, stalled: bool) -> list[Message]:
        """Admits what it can, and lists the messages that `park` now needs memory for.

        `stalled` says that a caller is waiting, and no payload is on its way in.
        """
        budget, due, planned = self._budget, list(self.discards), 0
        for flow, (peer, ask) in list(self.asks.items()):
            key = key_of(ask.group, ask.channel_or_tag)
            if budget.fits(ask.nbytes) or self._is_awaited(peer, key) or self._is_unwanted(key):
                del self.asks[flow]
                budget.lend(peer, flow, ask.nbytes)
        for message in list(budget.held):
            if message.receive is not None or message.peer.state is CLOSING:
                continue
            if not message.parts:
                if budget.fits(planned + message.size()):
                    budget.admit(message)
            elif message.peer.goodbye is not None:
                due.append(message)  # only the transport holds its payloads, and is about to go
            elif now - message.arrived >= _patience(message, stalled):
                if message.may_park and budget.fits(planned + message.size()):
                    planned += message.size()
                    due.append(message)
                elif message.envelope.stamp:
                    self._gpu_order.decline(message.peer, message.envelope.serial)
        return due

    def park(self, message: Message, room: Any, slot: Slot | None, scratch: bool) -> None:
        """Takes a message's payloads into `room`, unless things have changed since `due`."""
        if scratch:
            if message not in self.discards:
                return
            del self.discards[message]
        elif (
            message not in self._budget.held
            or message.receive is not None
            or message.peer.state is CLOSING
        ):
            return
        elif self._budget.fits(message.size()) or message.peer.goodbye is not None:
            self._budget.admit(message)
        else:
            return
        self._take_payloads(message, room, slot)

    def _take_payloads(self, message: Message, room: Any, slot: Slot | None) -> None:
        peer, envelope = message.peer, message.envelope
        message.room = room
        if envelope.host_sizes:
            if envelope.lane == PULL_LANE and peer.state is not OPEN:
                self.part_received(message, False)  # they will never be sent
            else:
                self._actions.add(RECEIVE_PAYLOADS, peer, message)
                if envelope.lane == PULL_LANE:
                    self._actions.tell(peer, Pull(envelope.serial))
        if envelope.gpu_sizes:
            if slot is None or peer.state is not OPEN or self._departures.gpu_failure is not None:
                self.part_received(message, False)
            else:
                slot.owner, message.slot = message, slot
                self._gpu_order.accept(slot, peer, envelope.serial, envelope.stamp)

    def _offer(self, message: Message, receive: Request) -> None:
        peer = message.peer
        peer.offered[receive.key] = message
        message.receive, receive.message, receive.peer = receive, message, peer
        receive.move(MATCHED)
        if not receive.blocking:
            self._actions.add(CHECK, peer, receive)

    def _match(self, peer: Peer, key: Key) -> None:
        """Goes on after an offer, with the next message and the next receive."""
        if peer.offered and key in peer.offered:
            return
        if peer.unexpected and key in peer.unexpected:
            receive = self._next_receive(peer, key)
            if receive is not None:
                self._offer(self._dequeue(peer, key), receive)
                return
            self.drop_unwanted(peer, [key])
        if self._departures.gone or self._departures.notices:
            self.end_hopeless(_ring(peer.posted.get(key)) + _ring(self.posted_any.get(key)))

    def _oldest_sender(self, key: Key) -> Peer | None:
        oldest, lowest = None, 0
        for peer in self.senders:
            if key in peer.unexpected and key not in peer.offered:
                message = peer.unexpected[key][0]
                if oldest is None or message.order < lowest:
                    oldest, lowest = peer, message.order
        return oldest

    def _next_receive(self, peer: Peer, key: Key) -> Request | None:
        """Removes and gives the earliest receive that a message from this peer would match."""
        receive = peer.posted.get(key)
        if self.posted_any and key in self.posted_any:
            other = self.posted_any[key]
            if receive is None or other.order < receive.order:
                receive = other
        if receive is not None:
            self._unpost(receive)
        return receive

    def _unpost(self, receive: Request) -> None:
        table = self.posted_any if receive.peer is None else receive.peer.posted
        earlier, later = receive.earlier, receive.later
        if earlier is None or later is None:
            del table[receive.key]
            return
        if table[receive.key] is receive:
            table[receive.key] = later
        receive.earlier = receive.later = None
        if earlier is later:
            later.earlier = later.later = None
        else:
            earlier.later, later.earlier = later, earlier

    def _enqueue(self, message: Message, first: bool) -> None:
        peer, key = message.peer, message.envelope.key
        queue = peer.unexpected.get(key)
        if queue is None:
            queue = peer.unexpected[key] = deque()
            self.senders[peer] = None
        if first:
            queue.appendleft(message)
        else:
            queue.append(message)
        self._budget.hold(message)

    def _dequeue(self, peer: Peer, key: Key) -> Message:
        queue = peer.unexpected[key]
        if len(queue) == 1:
            self._forget_queue(peer, key)
        return queue.popleft()

    def _forget_queue(self, peer: Peer, key: Key) -> None:
        del peer.unexpected[key]
        if not peer.unexpected:
            del self.senders[peer]

    def _is_awaited(self, peer: Peer, key: Key) -> bool:
        return key in peer.posted or key in self.posted_any

    def _is_unwanted(self, key: Key) -> bool:
        departures = self._departures
        return departures.is_closing(group_of(key)) or (
            bool(departures.broken) and departures.is_broken(key)
        )

    def _is_wanted(self, peer: Peer, key: Key) -> bool:
        if self._departures.broken and self._departures.is_broken(key):
            return False
        # A peer must hear this rank's goodbye first, or it would think its message received.
        return not self._is_unwanted(key) or peer.state is CLOSING or self._is_awaited(peer, key)

    def _discard(self, message: Message) -> None:
        self._budget.release(message)
        if message.parts and message.room is None:
            self.discards[message] = None

    def drop_unwanted(self, peer: Peer, keys: list[Key]) -> None:
        for key in keys:
            if not self._is_wanted(peer, key):
                for message in peer.unexpected[key]:
                    self._discard(message)
                self._forget_queue(peer, key)

    def _why_no_message(self, receive: Request) -> PeerError | None:
        departures, key, peer = self._departures, receive.key, receive.peer
        if not (departures.gone or departures.notices):
            return None
        if peer is not None:
            reason = None if key in peer.offered else departures.reason(receive.group, peer)
            if reason is not None:
                return blaming(receive, peer, f"no message will come, as {reason}")
        elif departures.all_others_left(receive.group):
            coming = [send.key for send in self._own.flow.backlog]
            coming += [key for sender in self._peers.values() if key in sender.offered]
            if key not in coming:
                how = "closed" + " or is lost" * bool(departures.lost)
                return PeerError(f"{receive}: no message will come, as every other rank has {how}")
        return None

    def posted(self, peers: list[Peer]) -> list[Request]:
        """Lists the receives that these peers' messages could match."""
        tables = [self.posted_any, *[peer.posted for peer in peers]]
        return [receive for table in tables for first in table.values() for receive in _ring(first)]

    def end_hopeless(self, receives: list[Request]) -> None:
        """Fails those of the posted receives for which no message can come any more."""
        for receive in receives:
            if (error := self._why_no_message(receive)) is not None:
                self.decline(receive, FAILED, error)

    def forget(self, peer: Peer, reason: str) -> list[Group]:
        """Drops a lost peer's partial messages, and those behind them. Whole ones stay.

        Gives the groups in which a receive from any rank has failed of it.
        """
        groups: list[Group] = []
        for message in list(peer.receiving):
            key, receive = message.envelope.key, message.receive
            if peer.offered.get(key) is message:
                del peer.offered[key]
            if receive is not None:
                error = blaming(receive, peer, f"the message broke off, as {reason}")
                self._actions.finish(receive, FAILED, error)
                groups += [receive.group] * receive.from_any
            if message.slot is not None:
                message.slot.owner = None
            self.discards.pop(message, None)
            self._budget.release(message)
            while key in peer.unexpected and peer.unexpected[key][-1].order >= message.order:
                self._budget.release(peer.unexpected[key].pop())
                if not peer.unexpected[key]:
                    self._forget_queue(peer, key)
        peer.receiving.clear()
        for flow in [peer.flow, *peer.channel_flows.values()]:
            self.asks.pop(flow, None)
            self._budget.used -= flow.advance
        return groups

    def report_loss(self, group: Group, peer: Peer, is_reported: bool) -> None:
        """Fails the group's receives from any rank, or else has the next one fail."""
        pending = [receive for receive in self.posted([]) if receive.group is group]
        for receive in pending:
            self._unpost(receive)
            self._fail_for(receive, peer)
        if not (pending or is_reported):
            group.unreported.append(peer)

    def _fail_for(self, receive: Request, peer: Peer) -> None:
        assert peer.goodbye is not None
        self._actions.finish(receive, FAILED, blaming(receive, peer, peer.goodbye.reason))

    def fail_gpu(self) -> None:
        """Stops waiting for GPU payloads. The runtime hands over none after a failure."""
        for message in [message for peer in self._peers.values() for message in peer.receiving]:
            if message.slot is not None and message.slot.owner is not None:
                message.slot.owner = None
                self.part_received(message, False)

    def withdraw(self, receive: Request, error: BaseException | None) -> None:
        self.decline(receive, CANCELLED, error)


def _ring(first: Request | None) -> list[Request]:
    receives, receive = [], first
    while receive is not None:
        receives.append(receive)
        receive = None if receive.later is first else receive.later
    return receives


def closed_before(receive: Request) -> UsageError:
    return UsageError(f"{receive}: the communicator was closed before a message came")


def _patience(message: Message, stalled: bool) -> float:
    if message.envelope.paced:
        return _PARK_PACED_AFTER
    seconds = _PARK_AFTER + sum(message.envelope.host_sizes) / _PARK_BYTES_PER_SECOND
    return min(seconds, _PARK_WHEN_STALLED) if stalled else seconds
