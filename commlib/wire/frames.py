"""The frames that `commlib.peers` trades: hellos and controls. See docs/wire-format.md."""

from __future__ import annotations

from struct import Struct
from typing import Annotated, Literal

import msgspec

from commlib.errors import ProtocolError
from commlib.protocol import Bytes
from commlib.wire.scalars import DECODE_ERRORS, encode, unreadable

VERSION = 8
VAST = 1 << 62  # no array and no message has this many bytes
MAX_REASON = 4000  # characters, so that a goodbye always fits in a hello

# The tags above the user's number the collectives, open channels, and name each channel.
MAX_TAG = (1 << 31) - 1
OPEN_CHANNEL_TAG = (1 << 32) - 1
FIRST_CHANNEL_TAG = 1 << 32

# Every version starts its hello alike, so that any two can tell that they differ.
_HELLO = Struct("<4sHI?")  # magic, version, rank, whether a goodbye follows
_MAGIC = b"CMLB"
_HEAD, _CONTROL = Struct("<QB23x"), 3  # a frame's length and kind

Count = Annotated[int, msgspec.Meta(ge=0, lt=VAST)]
GroupId = Annotated[int, msgspec.Meta(ge=0)]


class Control(msgspec.Struct, array_like=True):
    pass


class Leave(Control, tag=0):
    """The sender closed a sub-group, after finishing this many of its collectives."""

    group: GroupId
    collectives: Count
    how: str  # follows "rank N"


class Goodbye(Control, tag=1):
    """The last frame to a peer."""

    reason: str
    failed: bool
    collectives: Count = 0  # finished in the whole communicator
    blames: Count | None = None  # the rank whose fault a failure is


class Stamp(Control, tag=2):
    """A step in agreeing when a message's GPU payloads move."""

    serial: Count
    stamp: Count  # 0 declines
    from_receiver: bool
    final: bool


class RollCall(Control, tag=3):
    """Asks, or says, how many collectives a rank has entered in a group."""

    group: GroupId
    entered: Count | None = None  # None asks


class Broken(Control, tag=4):
    """A group's collectives cannot finish, from the one of this number on."""

    group: GroupId
    first: Count
    reason: str
    blames: Count | None


class Roster(msgspec.Struct, array_like=True, frozen=True):
    """The members of a shrunk communicator, and where the first of them has them meet."""

    members: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
    host: str
    port: Count
    attempt: Count


class Vote(msgspec.Struct, array_like=True):
    kind: Literal["beat", "resign", "report", "invite", "built", "propose", "accept", "decide"]
    roster: Roster | None = None
    ballot: int = -1
    failure: str | None = None
    waited: float = 0  # in a beat: the seconds since the first rank that it knows of began


class Shrink(Control, tag=5):
    """A step in a group's election of this number."""

    group: GroupId
    election: Count
    vote: Vote


AnyControl = Leave | Goodbye | Stamp | RollCall | Broken | Shrink
_decode_control = msgspec.msgpack.Decoder(AnyControl).decode


def control_frame(control: Control) -> bytearray:
    body = encode(control)
    return bytearray(_HEAD.pack(_HEAD.size + len(body), _CONTROL) + body)


def read_control(body: Bytes) -> AnyControl:
    """Reads what follows a control frame's head, or raises ProtocolError."""
    try:
        control: AnyControl = _decode_control(body)
    except DECODE_ERRORS as error:
        raise unreadable("a frame", error) from None
    return control


def fitted(reason: str) -> str:
    """Makes any text short and valid enough for a control frame."""
    if len(reason) > MAX_REASON:
        reason = f"{reason[: MAX_REASON // 2]}\n...\n{reason[-MAX_REASON // 2 :]}"
    return reason.encode(errors="replace").decode()


def hello(rank: int, goodbye: Goodbye | None, address: bytes = b"") -> bytearray:
    """`address` is that of the sender's shared memory."""
    first = bytearray(_HELLO.pack(_MAGIC, VERSION, rank, goodbye is not None))
    return first + (bytes([len(address)]) + address if goodbye is None else control_frame(goodbye))


def read_hello(data: memoryview) -> tuple[int, int, Goodbye | None, bytes]:
    """Gives the sender's rank, its wire version, its goodbye if it is closing, and its address."""
    magic, version, rank, final = _HELLO.unpack_from(data)
    if magic != _MAGIC:
        raise ProtocolError("a peer's first frame is not commlib's")
    rest = data[_HELLO.size :]
    if version != VERSION or not final:
        return rank, version, None, bytes(rest[1 : 1 + rest[0]]) if version == VERSION else b""
    goodbye = read_control(rest[_HEAD.size : _HEAD.unpack_from(rest)[0]])
    if not isinstance(goodbye, Goodbye):
        raise ProtocolError("a peer's hello holds something other than a goodbye")
    return rank, version, goodbye, b""
