"""A whole message in one host buffer, so that collectives on bytes can carry any message.

A blob is the message's frame and then its host payloads, each starting at a multiple of 64 bytes,
so that arrays can be used where they land. GPU payloads travel beside it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from commlib.arrays.dtypes import Array
from commlib.errors import ProtocolError
from commlib.gpu.destination import GpuDestination
from commlib.protocol import Bytes, Span
from commlib.wire.frames import Envelope, read_frame
from commlib.wire.packing import PackedMessage
from commlib.wire.unpacking import Destination, HostBuffer, read_scalars


def head(packed: PackedMessage) -> bytes:
    return bytes(packed.frame(0, 0))


def read_head(data: Bytes, limit: int) -> Envelope:
    envelope = read_frame(data, limit)
    if not isinstance(envelope, Envelope):
        raise ProtocolError("a collective carried something other than a message")
    return envelope


def _padded(nbytes: int) -> int:
    return -(-nbytes // 64) * 64


class Blob:
    def __init__(self, packed: PackedMessage) -> None:
        self.spans = packed.spans
        self._parts: list[Bytes] = [head(packed), *packed.host_payloads()]
        self.nbytes = sum(_padded(len(part)) for part in self._parts)

    def write(self, into: Array) -> Array:
        start, view = 0, into.data
        for part in self._parts:
            view[start : start + len(part)] = part
            into[start + len(part) : start + _padded(len(part))] = 0
            start += _padded(len(part))
        return into

    def tobytes(self) -> bytes:
        return self.write(np.empty(self.nbytes, np.uint8)).tobytes()


def read(blob: Array, limit: int) -> tuple[Envelope, list[Array]]:
    """Gives the message's frame, and its host payloads as views."""
    envelope = read_head(blob.data, limit)
    start, payloads = _padded(envelope.length), []
    for size in envelope.host_sizes:
        payloads.append(blob[start : start + size])
        start += _padded(size)
    if start != len(blob):
        raise ProtocolError("a collective's message does not match its header")
    return envelope, payloads


def deliver(
    destination: Destination, envelope: Envelope, host: Sequence[HostBuffer], spans: Sequence[Span]
) -> Any:
    """Delivers a message whose GPU payloads are ready on only some of the caller's streams."""
    if spans:
        assert isinstance(destination, GpuDestination)
        destination.enter_streams()
        destination.streams.tie()
    return destination.deliver(envelope, read_scalars(envelope, destination.layout), host, spans)
