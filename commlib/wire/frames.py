# cython: overflowcheck=True
"""The frames that two ranks exchange. docs/wire-format.md lays them out."""

from __future__ import annotations

from collections.abc import Sequence
from struct import Struct, pack
from typing import Annotated, Any, Literal

import msgspec

from commlib import primitives
from commlib.errors import ProtocolError
from commlib.protocol import LANES
from commlib.wire.layout import VAST
from commlib.wire.scalars import DECODE_ERRORS, encode, unreadable

VERSION = 5
FRAME_BYTES = 256 << 10  # the rest of a longer frame travels on the overflow lane
HELLO_BYTES = 32 << 10
MAX_REASON = 4000  # characters, so that a goodbye always fits in a hello
FREE_HEADER_BYTES = 256  # so that an array of exactly max_message_bytes can travel

FRAME_LANE, HELLO_LANE, OVERFLOW_LANE, PULL_LANE = range(4)
FIRST_PAYLOAD_LANE = 4

# The tags above the user's number the collectives, open channels, and name each channel.
MAX_TAG = (1 << 31) - 1
OPEN_CHANNEL_TAG = (1 << 32) - 1
FIRST_CHANNEL_TAG = 1 << 32

_EAGER, _RENDEZVOUS, _CONTROL, _PACED = 1, 2, 3, 4

# Every version starts its hello alike, so that any two can tell that they differ.
_HELLO = Struct("<4sHI?")  # magic, version, rank, whether a goodbye follows
_MAGIC = b"CMLB"
_KIND_AT, _LENGTH_AT, _GROUP_AT, _TAG_AT, _HEADER_AT, _SCALARS_AT, _PREFIX_BYTES = range(0, 56, 8)
_TAG_BITS = 33
_PULL_LANE, _LANES, _VAST_BITS = PULL_LANE, LANES, VAST.bit_length() - 1  # C numbers, once compiled
PREFIX_BYTES = _PREFIX_BYTES
_NONE: Sequence[int] = ()

Key = int  # a group and a tag in one number
Count = Annotated[int, msgspec.Meta(ge=0, lt=VAST)]
Lane = Annotated[int, msgspec.Meta(ge=FIRST_PAYLOAD_LANE, lt=LANES)]
GroupId = Annotated[int, msgspec.Meta(ge=0)]


class Control(msgspec.Struct, array_like=True):
    pass


class Credit(Control, tag=0):
    """The peer may send this many more bytes of frames on a flow, and use these lanes again."""

    flow: Count
    nbytes: Count
    lanes: list[Lane]


class Leave(Control, tag=1):
    """The sender closed a sub-group, after finishing this many of its collectives."""

    group: GroupId
    collectives: Count
    how: str  # follows "rank N"


class Goodbye(Control, tag=2):
    """The last frame to a peer."""

    reason: str
    failed: bool
    collectives: Count = 0  # finished in the whole communicator
    blames: Count | None = None  # the rank whose fault a failure is


class Stamp(Control, tag=3):
    """A step in agreeing when a message's GPU payloads move."""

    serial: Count
    stamp: Count  # 0 declines
    from_receiver: bool
    final: bool


class RollCall(Control, tag=4):
    """Asks, or says, how many collectives a rank has entered in a group."""

    group: GroupId
    entered: Count | None = None  # None asks


class Pull(Control, tag=5):
    """The receiver is ready for the host payloads of a message that named no lane."""

    serial: Count


class Ask(Control, tag=6):
    """The sender's next frame is longer than its flow's window, so it needs this much credit."""

    group: GroupId
    channel_or_tag: Count
    nbytes: Count


class Attached(Control, tag=7):
    """The sender has mapped the receiver's shared memory."""


class Switch(Control, tag=8):
    """Later frames come through shared memory, and so do the payloads after this serial."""

    serial: Count


class Broken(Control, tag=9):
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


class Shrink(Control, tag=10):
    """A step in a group's election of this number."""

    group: GroupId
    election: Count
    vote: Vote


AnyControl = Credit | Leave | Goodbye | Stamp | RollCall | Pull | Ask | Broken | Shrink
_decode_control = msgspec.msgpack.Decoder(AnyControl | Attached | Switch).decode


def key_of(group: int, tag: int) -> Key:
    return group << _TAG_BITS | tag if group else tag


def collective_of(key: Key) -> int:
    """Gives the number of the collective whose messages have this key, or -1."""
    tag = key - key_of(group_of(key), 0)
    return tag - MAX_TAG - 1 if MAX_TAG < tag < OPEN_CHANNEL_TAG else -1


def group_of(key: Key) -> int:
    return key >> _TAG_BITS


class Envelope:
    """A message's frame, decoded only as far as matching and flow control need."""

    def set_up(self, frame: Any, length: int) -> None:
        self.frame = frame
        self.length = length
        self.tag = primitives.read_word(frame, _TAG_AT)
        if self.tag >> _TAG_BITS:
            raise ValueError("its tag is out of range")
        self.key = key_of(primitives.read_word(frame, _GROUP_AT), self.tag)
        self.header_start = self.scalars_start = self.inline_start = _PREFIX_BYTES
        self.serial = 0  # counts the sender's messages with payloads to this rank
        self.stamp = self.lane = 0  # its proposal for the GPU order, and its host payloads' lane
        self.host_sizes = self.gpu_sizes = _NONE
        self.payload_bytes = 0
        self.paced = False  # whether the sender would rather wait than have its payloads parked

    def header(self) -> bytes:
        start = self.header_start
        return primitives.read_bytes(self.frame, start, self.scalars_start - start)

    def _find_parts(self, header_bytes: int, scalar_bytes: int, limit: int, ranks: int) -> None:
        self.scalars_start = self.header_start + header_bytes
        self.inline_start = self.scalars_start + scalar_bytes
        if self.inline_start > self.length:
            raise ProtocolError("a frame's length does not match its parts")
        nbytes = self.length - self.header_start + self.payload_bytes
        if nbytes > limit:
            check_size(nbytes - min(header_bytes, FREE_HEADER_BYTES), self.tag, limit, ranks)

    def _read_payloads(self) -> None:
        serial, stamp = self._next_word(), self._next_word()
        lane, host, gpu = self._next_word(), self._next_word(), self._next_word()
        if not (serial and _PULL_LANE <= lane < _LANES and host + gpu and (gpu > 0) == (stamp > 0)):
            raise ValueError("its list of payloads is not valid")
        self.serial, self.stamp, self.lane = serial, stamp, lane
        self.host_sizes, self.gpu_sizes = self._next_sizes(host), self._next_sizes(gpu)

    def _next_word(self) -> int:
        word = primitives.read_word(self.frame, self.header_start)
        self.header_start += 8
        if self.header_start > self.length or word >> _VAST_BITS:
            raise ValueError("its list of payloads is too long, or has too large a number")
        return word

    def _next_sizes(self, count: int) -> list[int]:
        sizes: list[int] = []
        while len(sizes) < count:
            size = self._next_word()
            self.payload_bytes += size
            if not size or self.payload_bytes >> _VAST_BITS:
                raise ValueError("a payload's size is not valid")
            sizes.append(size)
        return sizes


def payload_section(host_sizes: Sequence[int], gpu_sizes: Sequence[int]) -> bytes:
    """Lists a message's payloads. `set_route` fills in the first three words as it is sent."""
    words = [1, len(gpu_sizes) > 0, _PULL_LANE, len(host_sizes), len(gpu_sizes)]
    words.extend(host_sizes)
    words.extend(gpu_sizes)
    section = primitives.new_buffer(8 * len(words))
    for place, word in enumerate(words):
        primitives.write_word(section, 8 * place, word)
    return primitives.read_bytes(section, 0, len(section))


def new_frame(
    group: int, tag: int, payloads: bytes, header_bytes: int, scalars: bytes, inline_bytes: int
) -> bytearray:
    """Gives a message's frame, in which the header and the inline arrays are yet to be written."""
    scalars_start = _PREFIX_BYTES + len(payloads) + header_bytes
    frame = primitives.new_buffer(scalars_start + len(scalars) + inline_bytes)
    primitives.write_word(frame, _KIND_AT, _RENDEZVOUS if payloads else _EAGER)
    primitives.write_word(frame, _LENGTH_AT, len(frame))
    primitives.write_word(frame, _GROUP_AT, group)
    primitives.write_word(frame, _TAG_AT, tag)
    primitives.write_word(frame, _HEADER_AT, header_bytes)
    primitives.write_word(frame, _SCALARS_AT, len(scalars))
    if payloads:
        primitives.copy(frame, _PREFIX_BYTES, payloads, 0, len(payloads))
    if scalars:
        primitives.copy(frame, scalars_start, scalars, 0, len(scalars))
    return frame


def length_of(frame: Any) -> int:
    return primitives.read_word(frame, _LENGTH_AT)


def check_long_frame(head: Any, limit: int, ranks: int) -> None:
    """Refuses a frame that is past the limit, before the rest of it is received."""
    slack = _PREFIX_BYTES + 4 * FREE_HEADER_BYTES  # for the bytes that do not count
    check_size(int(length_of(head)) - slack, primitives.read_word(head, _TAG_AT), limit, ranks)


def set_paced(frame: bytearray) -> None:
    primitives.write_word(frame, _KIND_AT, _PACED)


def set_route(frame: bytearray, serial: int, stamp: int, lane: int) -> None:
    primitives.write_word(frame, _PREFIX_BYTES, serial)
    primitives.write_word(frame, _PREFIX_BYTES + 8, stamp)
    primitives.write_word(frame, _PREFIX_BYTES + 16, lane)


def check_size(nbytes: int, tag: int, limit: int, ranks: int) -> None:
    # A collective may widen a message, or pass on every rank's.
    collective = MAX_TAG < tag < OPEN_CHANNEL_TAG
    if nbytes > limit and not (collective and nbytes <= (4 * limit + FRAME_BYTES) * ranks):
        raise ProtocolError(f"a message of {nbytes:,} bytes is past max_message_bytes")


def read_frame(frame: Any, limit: int, ranks: int = 1) -> Envelope | Control:
    """Reads the frame at the start of a buffer, but not its header, scalars or arrays.

    Any bytes give a valid frame of at most `limit` message bytes, or raise ProtocolError.
    """
    try:
        kind, length = primitives.read_word(frame, _KIND_AT), length_of(frame)
        header_bytes = primitives.read_word(frame, _HEADER_AT)
        scalar_bytes = primitives.read_word(frame, _SCALARS_AT)
        if length > len(frame) or header_bytes > length or scalar_bytes > length:
            raise ValueError("it is shorter than it says")
        if kind == _CONTROL:
            control: Control = _decode_control(frame[PREFIX_BYTES:length])
            return control
        envelope = Envelope.__new__(Envelope)
        envelope.set_up(frame, length)
        envelope.paced = kind == _PACED
        if kind == _RENDEZVOUS or envelope.paced:
            envelope._read_payloads()
        elif kind != _EAGER:
            raise ValueError(f"it has the unknown kind {kind}")
    except DECODE_ERRORS as error:
        raise unreadable("a frame", error) from None
    envelope._find_parts(header_bytes, scalar_bytes, limit, ranks)
    return envelope


def control_frame(control: Control) -> bytearray:
    body = encode(control)
    return bytearray(pack("<6Q", _CONTROL, PREFIX_BYTES + len(body), 0, 0, 0, 0) + body)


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
    goodbye = read_frame(rest, 0)
    if not isinstance(goodbye, Goodbye):
        raise ProtocolError("a peer's hello holds something other than a goodbye")
    return rank, version, goodbye, b""
