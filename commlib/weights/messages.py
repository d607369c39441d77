"""What a publisher and a subscriber say on the communicator that joins them, their *link*.

The subscriber asks, and the publisher answers. Its ranks come first on the link.

| from the subscriber's      | to the publisher's | answer                          |
|----------------------------|--------------------|---------------------------------|
| first rank: Hello, Applied | every rank         |                                 |
| first rank: Next           | rank 0             | an Offer or None, under ANSWERS |
| first rank: Refusal        | rank 0             |                                 |
| first rank: Verdict        | rank 0             |                                 |
| every rank: Busy           | rank 0             |                                 |
| every rank: Batches        | every rank         |                                 |
| every rank: Ask            | every rank         | an Answer, under ANSWERS        |
| every rank: Fetch          | every rank         | arrays, under WHOLES            |

All of those go under REQUESTS. What the caller sends goes under MAIL, and the subscriber's ranks
talk to each other under VOTES.
"""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

import msgspec

from commlib.arrays.dtypes import dtype_named
from commlib.errors import ProtocolError
from commlib.reshard import runs
from commlib.reshard.claims import Piece

REQUESTS, ANSWERS, WHOLES, MAIL, VOTES = range(5)
HEARTBEAT = 0.25  # seconds, the longest that a healthy side of a link stays silent

Mark = tuple[bytes, int]  # a publisher's identity, and one of its versions
Chunk = list[Piece]  # pieces of one dtype, whose bytes are hashed and encoded together


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Hello(_Message):
    name: str
    identity: bytes  # which stays the same when the subscriber connects again
    counts_when_gone: bool = True  # in `Publisher.wait`, if it has applied the newest version
    is_named: bool = False  # by the user, so that an earlier subscriber of this name is its past


class Applied(_Message):
    mark: Mark | None


class Next(_Message):
    """Ends the last lease, and may ask for another."""

    base: Mark | None  # the version that the subscriber has staged
    is_wanted: bool
    waits: bool  # whether the answer may wait for a version, for up to a heartbeat
    after: Mark | None
    at_least: int | None
    layout: bytes  # the digest of the catalog that the subscriber has


class Busy(_Message):
    """Says that the leased version is still being received."""


class Refusal(_Message):
    text: str


class Verdict(_Message):
    """Says how a server that applies versions by itself is faring. The latest one counts."""

    mark: Mark | None = None  # of a version that the server cannot apply
    fault: tuple[str, str] | None = None  # the class and text of the error that says why


class Offer(_Message):
    """A lease on a version. It brings the version's scalars."""

    mark: Mark
    layout: bytes
    catalog: bytes  # empty if the subscriber has it
    scalars: dict[str, bytes]  # by path
    differing: list[str]  # the paths of the scalars on which the publisher's ranks differ


class Batches(_Message):
    """Lists the chunks that a rank will ask for, in the groups in which it will."""

    layout: bytes
    batches: list[list[Chunk]]


class Ask(_Message):
    version: int
    batch: int
    bases: list[int | None]  # the hash of each chunk as the subscriber has it


class Fetch(_Message):
    version: int
    batch: int
    chunks: list[int]


# Each chunk's hash, and its delta unless it must be fetched. None if the version is overwritten.
Answer = list[tuple[int, bytes | None]] | None

encode = msgspec.msgpack.encode


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


def decode(data: Any, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(data)
    except (msgspec.MsgspecError, TypeError) as error:
        raise ProtocolError(f"the other job does not speak as a feed of weights: {error}") from None


def bytes_in(piece: Piece) -> int:
    """Gives a piece's size on the wire. Its `nbytes` is the most that it takes at either end."""
    return prod(runs.shape_of(piece.cut)) * dtype_named(piece.dtype).itemsize
