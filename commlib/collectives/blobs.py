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
from commlib.messaging.endpoint import Endpoint
from commlib.messaging.landing import Landing
from commlib.messaging.parcel import Parcel
from commlib.messaging.site import Site
from commlib.protocol import Bytes, Span
from commlib.wire import frames
from commlib.wire.frames import Envelope
from commlib.wire.header import Layout
from commlib.wire.tree import Flat


def parcel(obj: Any, name: str, endpoint: Endpoint, site: Site, call: str) -> Parcel:
    packed = Parcel(Flat(obj, name), site, endpoint.engine.limit, call)
    if packed.staging:
        endpoint.engine.gpu.catch_up(packed.staging)
    return packed


def head(packed: Parcel) -> bytes:
    layout = packed.layout
    flags = layout.has_payload, bool(layout.gpu_sizes)
    return bytes(frames.tree_frame((0, 0), layout, packed.scalars, packed.inline(), *flags))


def read_head(data: memoryview, limit: int) -> tuple[Envelope, int]:
    envelope, length = frames.read_frame(data, limit)
    if not isinstance(envelope, Envelope):
        raise ProtocolError("a collective carried something other than a message")
    return envelope, length


def _padded(nbytes: int) -> int:
    return -(-nbytes // 64) * 64


class Blob:
    def __init__(self, packed: Parcel) -> None:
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
    """The message, and its host payloads as views."""
    envelope, length = read_head(blob.data, limit)
    start, payloads = _padded(length), []
    for size in envelope.layout.host_sizes:
        payloads.append(blob[start : start + size])
        start += _padded(size)
    if start != len(blob):
        raise ProtocolError("a collective's message does not match its header")
    return envelope, typed(envelope.layout, payloads)


def typed(layout: Layout, payloads: Sequence[Array]) -> list[Array]:
    large = zip(layout.large, payloads[layout.bundled :])
    arrays = [flat.view(layout.dtypes[i]).reshape(layout.specs[i][2]) for i, flat in large]
    return [*payloads[: layout.bundled], *arrays]


def deliver(
    landing: Landing,
    inline: Bytes,
    host: Sequence[Array],
    spans: Sequence[Span],
    scalars: list[Any],
    site: Site,
) -> Any:
    """Delivers a message whose GPU payloads are ready on only some of the site's streams."""
    if spans:
        landing.enter_streams(site)
        site.tie()
    return landing.deliver(inline, host, spans, scalars, site)
