"""The receiver's half of flow control: what `max_buffered_bytes` lets in, and the credit for it.

An unexpected message is first *held*: its credit is not returned, and its payloads stay with the
sender. Once it is *admitted* to the budget, its credit goes back and its payloads are parked here.
So neither this rank's queues nor a transport's hidden ones grow without bound.
"""

from __future__ import annotations

from commlib.core.actions import Actions
from commlib.core.state import Flow, Message, Peer
from commlib.wire.frames import Credit

_SLACK = 64 << 10  # arrays that add up to exactly the budget must fit, with their headers


class Budget:
    def __init__(self, actions: Actions, capacity: int) -> None:
        self._actions = actions
        self.capacity = capacity
        self.used = 0
        self.held: dict[Message, None] = {}  # in order of arrival

    def fits(self, nbytes: int) -> bool:
        return nbytes <= self.capacity + _SLACK - self.used

    def charge(self, message: Message) -> None:
        """Notes that a message has arrived and has spent its sender's credit."""
        flow = message.flow
        flow.held += message.cost
        self.used -= flow.advance
        flow.advance = 0

    def hold(self, message: Message) -> None:
        """Keeps a message that no receive has claimed."""
        if message.admitted:
            return
        if message.credited or (not message.parts and self.fits(message.size())):
            self.admit(message)
        else:
            self.held[message] = None
            self._settle(message.peer, message.flow)

    def admit(self, message: Message) -> None:
        message.admitted = True
        self.used += message.size()
        self._credit(message)

    def release(self, message: Message) -> None:
        """Lets go of a message that has been claimed or discarded."""
        if message.admitted:
            message.admitted = False
            self.used -= message.size()
        self._credit(message)

    def lend(self, peer: Peer, flow: Flow, nbytes: int) -> None:
        """Gives credit beyond the window. The peer repays it out of what it would get back."""
        flow.advance += nbytes
        flow.owed -= nbytes
        self.used += nbytes
        self._actions.tell(peer, Credit(flow.id, nbytes, []))

    def _credit(self, message: Message) -> None:
        if not message.credited:
            message.credited = True
            if self.held:
                self.held.pop(message, None)
            message.flow.held -= message.cost
            message.flow.owed += message.cost
            self._settle(message.peer, message.flow)

    def _settle(self, peer: Peer, flow: Flow) -> None:
        """Returns credit in large steps, or at once if the peer has run out."""
        if 2 * flow.owed >= flow.window or (flow.owed > 0 and flow.owed + flow.held >= flow.window):
            self._actions.tell(peer, Credit(flow.id, flow.owed, peer.finished_lanes))
            flow.owed, peer.finished_lanes = 0, []
