"""Sends messages as far as credit allows, and gives each one's host payloads a lane.

A few messages' payloads are posted at once, each on a lane of its own, so that the receiver can
take them in any order without a word. The rest wait until the receiver *pulls* them, and share one
lane in the order of the pulls. So what a transport holds is bounded, however much is in flight.
"""

from __future__ import annotations

from commlib.core.actions import SEND_FRAME, SEND_PAYLOADS, Actions
from commlib.core.departures import Departures
from commlib.core.gpu_order import GpuOrder
from commlib.core.state import (
    CANCELLED,
    DONE,
    FAILED,
    QUEUED,
    TRANSFERRING,
    Flow,
    Peer,
    Request,
    blaming,
)
from commlib.errors import CommError, ProtocolError
from commlib.protocol import LANES
from commlib.wire.frames import PULL_LANE, Ask, Credit

MOST_UNPULLED = 16  # messages whose payloads are posted before the receiver asks, to all peers
_MOST_UNPULLED, _PULL_LANE = MOST_UNPULLED, PULL_LANE  # C numbers, once compiled


class Sender:
    def __init__(
        self,
        actions: Actions,
        departures: Departures,
        order: GpuOrder,
        snapshot_budget: int,
        pull_from: int,
    ) -> None:
        self._actions = actions
        self._departures = departures
        self._gpu_order = order
        self._snapshot_budget = snapshot_budget
        self._pull_from = pull_from  # this many bytes of payloads always wait to be pulled
        self._unpulled = 0
        self._snapshots: dict[Request, None] = {}  # sends that wait only for the GPU
        self.unfinished: dict[Request, None] = {}  # queued, or with payloads in flight

    def submit(self, send: Request) -> None:
        peer = send.peer
        assert peer is not None
        reason = self._departures.reason(send.group, peer)
        if reason is not None:
            self._actions.finish(send, FAILED, blaming(send, peer, f"cannot send, as {reason}"))
            return
        if send.slot is not None and (failure := self._departures.gpu_failure) is not None:
            self._actions.finish(send, FAILED, send.group.error_like(failure))
            return
        flow = peer.flow_of(send.tag)
        if flow.backlog or not _may_start(send, flow):
            send.move(QUEUED)
            flow.backlog[send] = self.unfinished[send] = None
            self.advance(peer, flow)
        else:
            self._start(send, peer, flow)

    def advance(self, peer: Peer, flow: Flow) -> None:
        """Starts the queued sends that can start now."""
        while flow.backlog:
            send = next(iter(flow.backlog))
            if not _may_start(send, flow):
                if send.cost > flow.window and flow.credit > 0 and flow.asked_for is not send:
                    flow.asked_for = send
                    self._actions.tell(peer, Ask(send.group.id, send.tag, send.cost))
                return
            self._unqueue(send, flow)
            self._start(send, peer, flow)

    def _unqueue(self, send: Request, flow: Flow) -> None:
        del flow.backlog[send], self.unfinished[send]
        if flow.asked_for is send:
            flow.asked_for = None

    def _start(self, send: Request, peer: Peer, flow: Flow) -> None:
        send.move(TRANSFERRING)
        flow.credit -= send.cost
        self._actions.add(SEND_FRAME, peer, send)
        if not send.host_bytes and send.slot is None:
            return
        send.serial = peer.serial = peer.serial + 1
        peer.sending[send.serial] = send
        self.unfinished[send] = None
        if send.slot is not None:
            send.parts += 1
            send.slot.owner = send
            send.stamp = self._gpu_order.propose(send.slot, peer, send.serial)
        if send.host_bytes:
            send.parts += 1
            if self._unpulled < _MOST_UNPULLED and send.host_bytes < self._pull_from:
                send.lane = _take_lane(peer)
            if send.lane != _PULL_LANE:
                self._unpulled += 1
                self._actions.add(SEND_PAYLOADS, peer, send)

    def frame_sent(self, send: Request) -> None:
        if not send.serial:
            self._actions.finish(send, DONE, None)
        elif not send.host_bytes:
            self._await_gpu(send)

    def hear_credit(self, peer: Peer, credit: Credit) -> None:
        flow = peer.flow_of(credit.flow)
        flow.credit += credit.nbytes
        peer.free_lanes += credit.lanes
        self.advance(peer, flow)

    def hear_pull(self, peer: Peer, serial: int) -> None:
        send = peer.sending.get(serial)
        if send is None or send.lane != _PULL_LANE or not send.host_bytes:
            raise ProtocolError("it pulled payloads that were never announced")
        peer.pulled.append(send)
        if len(peer.pulled) == 1:
            self._actions.add(SEND_PAYLOADS, peer, send)

    def part_sent(self, send: Request, on_host: bool) -> None:
        peer = send.peer
        assert peer is not None
        if on_host and send.lane != _PULL_LANE:
            self._unpulled -= 1
        elif on_host:
            peer.pulled.popleft()
            if peer.pulled:
                self._actions.add(SEND_PAYLOADS, peer, peer.pulled[0])
        send.parts -= 1
        if send.parts:
            if on_host:
                self._await_gpu(send)
            return
        del peer.sending[send.serial], self.unfinished[send]
        if not send.finished:
            self._actions.finish(send, DONE, None)
        if send.slot is not None:
            self._snapshots.pop(send, None)
            self._release_snapshots()

    def _await_gpu(self, send: Request) -> None:
        if send.snapshot:
            self._snapshots[send] = None
            self._release_snapshots()

    def _release_snapshots(self) -> None:
        """Ends the sends whose GPU payloads are copies, unless too many such copies wait."""
        if self._gpu_order.unsent_bytes <= self._snapshot_budget:
            for send in self._snapshots:
                if not send.finished:
                    self._actions.finish(send, DONE, None)
            self._snapshots.clear()

    def withdraw(self, send: Request, error: BaseException | None) -> None:
        peer = send.peer
        assert peer is not None
        flow = peer.flow_of(send.tag)
        self._unqueue(send, flow)
        self._actions.finish(send, CANCELLED, error)
        self.advance(peer, flow)

    def hear_goodbye(self, peer: Peer, reason: str, unagreed: list[Request]) -> None:
        """Fails the sends that the peer has not taken. `unagreed` have lost their GPU part.

        A peer says goodbye only after the seal of every host payload that it wanted.
        """
        self._fail_queued(peer, reason)
        lost_on_gpu = set(unagreed)
        for send in list(peer.sending.values()):
            on_host = send.parts > (send.slot is not None and send.slot.owner is not None)
            if on_host or send in lost_on_gpu:
                self.not_received(send, reason)
            if send in lost_on_gpu:
                self.part_sent(send, False)
            if on_host and send.lane == PULL_LANE and send not in peer.pulled:
                self.part_sent(send, False)

    def _fail_queued(self, peer: Peer, reason: str) -> None:
        for flow in [peer.flow, *peer.channel_flows.values()]:
            for send in list(flow.backlog):
                self._unqueue(send, flow)
                self.not_received(send, reason)

    def forget(self, peer: Peer, reason: str) -> None:
        """Fails every send to a lost peer."""
        self._fail_queued(peer, reason)
        for send in peer.sending.values():
            self.not_received(send, reason)
            on_gpu = send.slot is not None and send.slot.owner is not None
            self._unpulled -= send.parts > on_gpu and send.lane != _PULL_LANE
            if send.slot is not None:
                send.slot.owner = None
            self._snapshots.pop(send, None)
            del self.unfinished[send]
        peer.sending.clear()
        peer.pulled.clear()

    def fail_gpu(self, error: CommError) -> None:
        """Fails every send whose GPU payloads have yet to go."""
        for send in list(self.unfinished)[::-1]:  # so that withdrawing one starts no other
            if send.slot is not None and send.state is QUEUED:
                self.withdraw(send, send.group.error_like(error))
            elif send.slot is not None and send.slot.owner is not None:
                send.slot.owner = None
                if not send.finished:
                    self._actions.finish(send, FAILED, send.group.error_like(error))
                self.part_sent(send, False)

    def not_received(self, send: Request, reason: str) -> None:
        if not send.finished and send.peer is not None:
            error = blaming(send, send.peer, f"the message was not received, as {reason}")
            self._actions.finish(send, FAILED, error)


def _may_start(send: Request, flow: Flow) -> bool:
    """A frame may overdraw the credit, unless it is longer than the whole window."""
    return send.cost > 0 and flow.credit >= (send.cost if send.cost > flow.window else 1)


def _take_lane(peer: Peer) -> int:
    if peer.free_lanes:
        return peer.free_lanes.pop()
    if peer.next_lane == LANES:
        return PULL_LANE
    peer.next_lane += 1
    return peer.next_lane - 1
