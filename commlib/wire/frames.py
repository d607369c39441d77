"""The frames that two ranks exchange. docs/wire-format.md lays them out."""

from __future__ import annotations

from collections.abc import Sequence
from struct import Struct
from struct import error as StructError
from typing import Annotated, Any, NamedTuple

import msgspec

from commlib.arrays import FRAMEWORKS
from commlib.arrays.dtypes import NUMERIC
from commlib.errors import ProtocolError
from commlib.protocol import Bytes
from commlib.wire.header import MAX_DIMS, Layout, layout_of
from commlib.wire.scalars import DECODE_ERRORS, decode_scalars, encode

VERSION = 1
FRAME_BYTES = 256 << 10  # a longer frame continues in further transfers
HELLO_BYTES = 32 << 10
MAX_REASON = 4000  # characters, so that a goodbye always fits in a hello

MAX_TAG = (1 << 31) - 1  # the tags above it are commlib's own
CHANNEL_TAG = (1 << 32) - 1

ARRAY, TREE, CONTROL = 1, 2, 3
FRAMEWORK_NAMES = tuple(FRAMEWORKS)

# Every version starts its hello alike, so that any two can tell that they differ.
_HELLO = Struct("<4sHI?")  # magic, version, rank, whether a goodbye follows
_MAGIC = b"CMLB"
# kind, framework, dtype, dimensions, tag, group, shape
ARRAY_PREFIX = [Struct(f"<BBBBIQ{ndim}I") for ndim in range(MAX_DIMS + 1)]
SERIAL = Struct("<Q")  # follows that in place of a large array's bytes
_PREFIX = Struct("<B3xIQQ")  # kind, tag, group, the frame's length
TREE_PREFIX = Struct("<B3xIQQQQQQ")  # then serial, stamp, the header's and the scalars' lengths

Key = tuple[int, int]  # (group, tag)
Count = Annotated[int, msgspec.Meta(ge=0)]


class Control(msgspec.Struct, array_like=True):
    pass


class Credit(Control, tag=0):
    """The peer may send this many more bytes of frames."""

    nbytes: Count


class Leave(Control, tag=1):
    """The sender closed a sub-group, after finishing this many of its collectives."""

    group: Count
    collectives: Count
    how: str  # follows "rank N"


class Goodbye(Control, tag=2):
    """The last frame to a peer."""

    reason: str
    failed: bool
    collectives: Count = 0  # finished in the whole communicator
    seen: Count = 0  # the serial of the peer's last message with a payload
    dropped: list[Count] = []  # serials up to that one whose payloads were never wanted
    channel_messages: Count = 0  # sent to the peer


class Stamp(Control, tag=3):
    """A step in agreeing when a message's GPU payloads move."""

    serial: Count
    stamp: Count  # 0 declines
    from_receiver: bool
    final: bool


class RollCall(Control, tag=4):
    """After a collective's timeout: how many has the peer entered in this group?"""

    group: Count
    entered: Count | None = None  # None asks


AnyControl = Credit | Leave | Goodbye | Stamp | RollCall
_decode_control = msgspec.msgpack.Decoder(AnyControl).decode


class Envelope(NamedTuple):
    """A message, but for its payloads."""

    key: Key
    layout: Layout
    scalars: list[Any]
    inline: Bytes
    serial: int = 0  # counts the sender's messages with payloads to this rank
    stamp: int = 0


def fitted(reason: str) -> str:
    """Any text, made short and valid enough for a control frame."""
    if len(reason) > MAX_REASON:
        reason = f"{reason[: MAX_REASON // 2]}\n...\n{reason[-MAX_REASON // 2 :]}"
    return reason.encode(errors="replace").decode()


def hello(rank: int, goodbye: Goodbye | None) -> bytearray:
    first = bytearray(_HELLO.pack(_MAGIC, VERSION, rank, goodbye is not None))
    return first if goodbye is None else first + control_frame(goodbye)


def read_hello(data: memoryview) -> tuple[int, int, memoryview | None]:
    """The sender's rank, its wire version, and the goodbye frame if there is one."""
    magic, version, rank, final = _HELLO.unpack_from(data)
    if magic != _MAGIC:
        raise ProtocolError("a peer's first frame is not commlib's")
    return rank, version, data[_HELLO.size :] if final else None


def control_frame(control: Control) -> bytearray:
    body = encode(control)
    return bytearray(_PREFIX.pack(CONTROL, 0, 0, _PREFIX.size + len(body))) + body


def tree_frame(
    key: Key, layout: Layout, scalars: bytes, inline: Sequence[Bytes], serial: int, stamp: int
) -> bytearray:
    header = layout.header
    length = TREE_PREFIX.size + len(header) + len(scalars) + layout.inline_bytes
    prefix = TREE_PREFIX.pack(
        TREE, key[1], key[0], length, serial, stamp, len(header), len(scalars)
    )
    return bytearray().join([prefix, header, scalars, *inline])


def frame_length(data: memoryview) -> int:
    """The length of the frame that starts here, or 0 for an ARRAY, which never overflows."""
    return 0 if data[0] == ARRAY else int(_PREFIX.unpack_from(data)[3])


def read_frame(data: memoryview, limit: int, ranks: int = 1) -> tuple[Envelope | AnyControl, int]:
    """The frame at the start of `data`, and its length.

    Any bytes give a valid frame of at most `limit` message bytes, or ProtocolError.
    """
    try:
        kind = data[0]
        if kind == CONTROL:
            length = frame_length(data)
            if length > len(data):
                raise ProtocolError("a control frame is longer than its transfer")
            return _decode_control(data[_PREFIX.size : length]), length
        if kind == ARRAY:
            prefix = ARRAY_PREFIX[data[3]]
            _, framework, dtype, _, tag, group, *shape = prefix.unpack_from(data)
            spec = (FRAMEWORK_NAMES[framework], NUMERIC[dtype], shape, False)
            layout = layout_of(encode((0, [spec], False)))
            scalars, serial, stamp, scalar_bytes = [], 0, 0, 0
            start = prefix.size
            if layout.has_payload:
                (serial,) = SERIAL.unpack_from(data, start)
                start += SERIAL.size
            length = start + layout.inline_bytes
        elif kind == TREE:
            _, tag, group, length, serial, stamp, size, scalar_bytes = TREE_PREFIX.unpack_from(data)
            middle = TREE_PREFIX.size + size
            start = middle + scalar_bytes
            layout = layout_of(bytes(data[TREE_PREFIX.size : middle]))
            scalars = decode_scalars(data[middle:start], layout.scalar_count)
        else:
            raise ProtocolError(f"a frame has the unknown kind {kind}")
    except (*DECODE_ERRORS, StructError, IndexError) as error:
        raise ProtocolError(f"a frame cannot be read: {error}") from None
    if length > len(data) or length != start + layout.inline_bytes:
        raise ProtocolError("a frame's length does not match its header")
    if layout.has_payload != bool(serial) or bool(layout.gpu_sizes) != bool(stamp):
        raise ProtocolError("a frame's payloads do not match its header")
    if tag > MAX_TAG:  # a collective may widen a message, or pass on every rank's
        limit = (4 * limit + FRAME_BYTES) * ranks
    if layout.nbytes + scalar_bytes > limit:
        raise ProtocolError(f"a message of {layout.nbytes:,} bytes is past max_message_bytes")
    return Envelope((group, tag), layout, scalars, data[start:length], serial, stamp), length
