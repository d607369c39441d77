"""A whole message in one host buffer, so that collectives on bytes can carry any message.

A blob is the message's frame and then its host payloads, each starting at a multiple of 64 bytes,
so that arrays can be used where they land. GPU payloads travel beside it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from commlib._kernel import Message, read_frame
from commlib.arrays.dtypes import Array
from commlib.collectives.agreement import host_only
from commlib.collectives.task import Task
from commlib.errors import ProtocolError
from commlib.gpu.destination import GpuDestination
from commlib.protocol import Bytes, Span
from commlib.trees.packing import PackedMessage
from commlib.trees.unpacking import Destination, HostBuffer


def _padded(nbytes: int) -> int:
    return -(-nbytes // 64) * 64


class Blob:
    def __init__(self, packed: PackedMessage) -> None:
        self.spans = packed.spans
        frame, payloads = packed.frame()
        self._parts: list[Bytes] = [frame, *payloads]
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


def read(blob: Array, limit: int) -> tuple[Message, list[Array]]:
    """Gives the message's frame, and its host payloads as views."""
    message = read_frame(blob, limit)
    start, payloads = _padded(message.length), []
    for size in message.host_sizes or ():
        payloads.append(blob[start : start + size])
        start += _padded(size)
    if start != len(blob):
        raise ProtocolError("a collective's message does not match its header")
    return message, payloads


def allowed(task: Task, destination: Destination) -> Destination:
    """Gives the destination of a message that has come. Only a blocking task may use a GPU."""
    if isinstance(destination, GpuDestination) and not task.blocking:
        raise host_only(task)
    return destination


def deliver(
    destination: Destination,
    frame: Any,
    scalars: list[Any],
    host: Sequence[HostBuffer],
    spans: Sequence[Span],
) -> Any:
    """Delivers a message whose GPU payloads are ready on only some of the caller's streams."""
    if spans:
        assert isinstance(destination, GpuDestination)
        destination.enter_streams()
        destination.streams.tie()
    return destination.deliver(frame, scalars, host, spans)
