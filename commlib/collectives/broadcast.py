"""barrier and broadcast. The header rides on the agreement; large arrays move with no copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from commlib.arrays.dtypes import Array, as_bytes
from commlib.collectives import algorithms, blobs
from commlib.collectives.agreement import Signature, agree, refuse
from commlib.collectives.native import device_collectives, host_collectives
from commlib.collectives.task import Steps, Task
from commlib.errors import UsageError
from commlib.messaging.endpoint import Endpoint
from commlib.messaging.landing import Landing, Wanted
from commlib.messaging.link import pieces
from commlib.messaging.site import Site
from commlib.protocol import Span

_BARRIER = Signature("barrier()")
_READY = Signature("accepted the broadcast message")


class Barrier:
    def exchange(self, task: Task) -> Steps[None]:
        yield from agree(task, _BARRIER)

    def finish(self, site: Site | None) -> None:
        return None


class Broadcast:
    def __init__(self, endpoint: Endpoint, obj: Any, root: int, out: Any) -> None:
        self._root = root = endpoint.checked_rank(root, "root")
        self._site = site = endpoint.ordered_site()
        self._limit = endpoint.engine.limit
        self._is_root = endpoint.rank == root
        self._obj, self._out = out if obj is None else obj, out
        self._landing: Landing | None = None
        site.pin()
        site.refuse_capture("broadcast")
        if self._is_root:
            self._parcel = blobs.parcel(self._obj, "obj", endpoint, site, "broadcast")
            if out is not None and out is not self._obj:
                self._landing = Landing(self._parcel.layout, Wanted(out), site)
        elif obj is not None and obj is not out:
            raise UsageError(
                f"rank {endpoint.rank} is not the root, so its obj would be ignored; pass None, "
                "or pass it as out= to have it filled in place"
            )

    def exchange(self, task: Task) -> Steps[None]:
        root, site, is_root = self._root, self._site, self._is_root
        note = blobs.head(self._parcel) if is_root else None if self._out is None else b""
        notes = yield from agree(task, Signature(f"broadcast(root={root})"), note)
        self._envelope, _ = blobs.read_head(memoryview(notes[root]), self._limit)
        layout = self._envelope.layout
        self._host: list[Array]
        self._spans: Sequence[Span]
        if is_root:
            self._host = [np.asarray(payload) for payload in self._parcel.host_payloads()]
            self._spans = self._parcel.spans
        else:
            try:
                self._landing = landing = Landing(layout, Wanted(self._out), site)
                self._host = landing.host_targets()
                self._spans = landing.gpu_targets(site, may_allocate=True, own=False)
            except Exception as error:
                yield from refuse(task, error)
        yield from agree(task, _READY)
        if self._spans and task.size > 1:
            link = yield from device_collectives(task)
            gpu, members = task.endpoint.engine.gpu, task.endpoint.members
            with gpu.calling(link, "broadcast", members, site, self._spans, task.horizon) as stream:
                for span in self._spans:
                    link.broadcast(span, root, stream)
        if self._host:
            yield from _broadcast_host(task, [as_bytes(array) for array in self._host], root)

    def finish(self, site: Site | None) -> Any:
        if self._landing is None:
            return self._obj
        _, layout, scalars, inline, *_ = self._envelope
        host = blobs.typed(layout, self._host) if self._is_root else self._host
        return blobs.deliver(self._landing, inline, host, self._spans, scalars, self._site)


def _broadcast_host(task: Task, arrays: list[Array], root: int) -> Steps[None]:
    native = yield from host_collectives(task)
    flights, declined = [], []
    for piece in (piece for array in arrays for piece in pieces(array.data)):
        flight = native and task.native(partial(native.broadcast, piece, root), len(piece))
        if flight:
            flights.append(flight)
        else:
            declined.append(np.asarray(piece))
    yield from algorithms.broadcast(task, declined, root)
    yield flights
