"""The records that the protocol keeps, their named states, and the moves between those."""

from __future__ import annotations

from collections import OrderedDict, deque
from itertools import count
from typing import Any

from commlib.errors import CommError, PeerError
from commlib.wire import frames
from commlib.wire.frames import (
    FIRST_CHANNEL_TAG,
    FIRST_PAYLOAD_LANE,
    PULL_LANE,
    Envelope,
    Goodbye,
    Key,
)

WINDOW = 2 << 20  # bytes of frames that a peer may send before it hears back
CHANNEL_WINDOW = 512 << 10
OVERHEAD = 1024  # what a waiting message costs its receiver, beyond its frame
_OVERHEAD, _FIRST_CHANNEL_TAG, _PULL_LANE = OVERHEAD, FIRST_CHANNEL_TAG, PULL_LANE  # in C
_BITS = count()


class State:
    """Has one bit of its own, so that a move is checked against the tables in one step."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.bit = 1 << next(_BITS)
        self.moves = 0

    def __repr__(self) -> str:
        return self.name


NEW = State("new")

QUEUED = State("queued")  # a send that waits for credit
POSTED = State("posted")  # a receive that waits for a message
MATCHED = State("matched")  # a receive that has been offered a message, and may still refuse it
TRANSFERRING = State("transferring")  # too late to cancel
DONE = State("done")
FAILED = State("failed")
CANCELLED = State("cancelled")

REQUEST_MOVES = {
    NEW: {QUEUED, POSTED, MATCHED, TRANSFERRING, FAILED, CANCELLED},
    QUEUED: {TRANSFERRING, FAILED, CANCELLED},
    POSTED: {MATCHED, FAILED, CANCELLED},
    MATCHED: {TRANSFERRING, DONE, FAILED, CANCELLED},
    TRANSFERRING: {DONE, FAILED},
    DONE: {CANCELLED},  # a receive whose message is put back
    FAILED: set[State](),
    CANCELLED: set[State](),
}

UNMET = State("unmet")
OPEN = State("open")
CLOSING = State("closing")  # this rank has said goodbye, and the peer has not
LEAVING = State("leaving")  # the peer has said goodbye, and this rank has not
CLOSED = State("closed")
LOST = State("lost")  # the transport has failed

PEER_MOVES = {
    UNMET: {OPEN, CLOSING, LEAVING, LOST},
    OPEN: {CLOSING, LEAVING, LOST},
    CLOSING: {CLOSED, LOST},
    LEAVING: {CLOSED, LOST},
    CLOSED: {LOST},
    LOST: set[State](),
}


for _state, _next in (REQUEST_MOVES | PEER_MOVES).items():
    _state.moves = sum([each.bit for each in _next])


class IllegalMove(AssertionError):
    """commlib has a bug."""


class Group:
    """A communicator's ranks. Outside this class, a rank is its number in the whole one."""

    def __init__(self, id: int, members: tuple[int, ...], own: int) -> None:
        self.id = id  # 0 for the whole communicator
        self.members = members
        self.size = len(members)
        self._places = {member: place for place, member in enumerate(members)} if id else None
        self.rank = self.rank_of(own)
        self.collectives_started = self.collectives_finished = self.elections = 0
        self.unreported: list[Peer] = []  # losses that a receive from any rank has yet to raise

    def rank_of(self, member: int) -> int:
        return member if self._places is None else self._places[member]

    def error_like(self, error: CommError) -> CommError:
        """Copies an error of the whole communicator's, to blame a rank by its number here."""
        if not isinstance(error, PeerError):
            return type(error)(*error.args)
        if error.rank is None or error.rank not in self.members:
            return PeerError(*error.args)
        return PeerError(*error.args, rank=self.rank_of(error.rank))


class Flow:
    """The credit for the frames to and from one peer. Each channel has a flow of its own."""

    def __init__(self, id: int) -> None:
        self.id = id  # the channel's tag, or 0
        self.window = CHANNEL_WINDOW if id else WINDOW
        self.credit = self.window  # what this rank may still send
        self.backlog: OrderedDict[Request, None] = OrderedDict()
        self.asked_for: Request | None = None  # a send that needs more than the window
        self.owed = 0  # what the peer may have back
        self.held = 0  # what it may not have back yet, as its messages are unclaimed
        self.advance = 0  # what it was lent beyond the window


class Peer:
    """All that this rank knows of one other rank, or of itself as a destination."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.state = UNMET
        self.goodbye: Goodbye | None = None
        self.roll_call: int | None = None  # its last answer
        self.connection: Any = None  # the runtime's own
        self.flow = Flow(0)
        self.channel_flows: dict[int, Flow] = {}
        self.channels_opened = 0

        self.serial = 0
        self.sending: dict[int, Request] = {}  # sends with payloads in flight, by serial
        self.pulled: deque[Request] = deque()  # those whose turn on the pull lane has been set
        self.free_lanes: list[int] = []
        self.next_lane = FIRST_PAYLOAD_LANE

        self.posted: dict[Key, Request] = {}  # the first of each ring of receives
        self.unexpected: dict[Key, deque[Message]] = {}
        self.offered: dict[Key, Message] = {}  # the messages behind such a one wait for its fate
        self.receiving: dict[Message, None] = {}  # messages with payloads still to come
        self.finished_lanes: list[int] = []  # to go back with the next credit

    def move(self, state: State) -> None:
        if not state.bit & self.state.moves:
            raise IllegalMove(f"a peer cannot go from {self.state} to {state}")
        self.state = state

    def flow_of(self, tag: int) -> Flow:
        if tag < _FIRST_CHANNEL_TAG:
            return self.flow
        if tag not in self.channel_flows:
            self.channel_flows[tag] = Flow(tag)
        return self.channel_flows[tag]


class Slot:
    """One message's GPU payloads on one side, and their place in the GPU order."""

    peer: Peer
    serial: int

    def __init__(self, sending: bool, nbytes: int) -> None:
        self.sending = sending
        self.nbytes = nbytes
        self.owner: Request | Message | None = None
        self.stamp = 0  # 0 while declined
        self.agreed = False
        self.gated = False
        self.answers_next = False  # whether it must propose a stamp once its gate opens


class Request:
    """A send, a receive or anything else that a caller waits for."""

    def __init__(self, group: Group, tag: int) -> None:
        self.set_up(group, tag)

    def set_up(self, group: Group, tag: int) -> None:
        """Is `__init__` for subclasses, as a compiled call to a method costs far less."""
        self.group = group
        self.tag = tag
        self.key = frames.key_of(group.id, tag)
        self.peer: Peer | None = None  # None for a receive from any rank, until it is matched
        self.from_any = False
        self.state = NEW
        self.finished = False
        self.error: BaseException | None = None
        self.blocking = False  # whether its caller stays to do its work, and so needs no action
        self.observed = False  # whether its end is reported as an action

        self.cost = 0  # a send's frame, in credit; 0 until the frame is ready
        self.host_bytes = 0  # its host payloads
        self.slot: Slot | None = None  # its GPU payloads
        self.snapshot = False  # whether those are a copy, so that the caller need not wait
        self.serial = self.stamp = 0
        self.lane = _PULL_LANE
        self.parts = 0  # host and GPU, as far as they are still in flight

        self.order = 0  # a receive's place among the posted ones
        self.earlier: Request | None = None  # its neighbours in a ring of those with one key
        self.later: Request | None = None
        self.message: Message | None = None

    def move(self, state: State) -> None:
        if not state.bit & self.state.moves:
            raise IllegalMove(f"a request cannot go from {self.state} to {state}")
        self.state = state


class Message:
    """A message that has arrived, though perhaps without its payloads."""

    def set_up(self, peer: Peer, envelope: Envelope) -> None:
        self.peer = peer
        self.envelope = envelope
        self.flow = peer.flow_of(envelope.tag)
        self.cost = envelope.length + _OVERHEAD
        self.parts = 0  # host and GPU payloads, as far as they are still to come
        if envelope.serial:
            self.parts = bool(envelope.host_sizes) + bool(envelope.gpu_sizes)
        self.room: Any = None  # the runtime's memory for the payloads, once they are on their way
        self.slot: Slot | None = None
        self.receive: Request | None = None
        self.credited = False  # whether its credit is on its way back
        self.admitted = False  # whether it counts towards the budget
        self.may_park = True
        self.arrived = 0.0
        self.order = 0

    def size(self) -> int:
        return self.cost + self.envelope.payload_bytes


def blaming(request: Request, peer: Peer, text: str) -> PeerError:
    return PeerError(f"{request}: {text}", rank=request.group.rank_of(peer.rank))
