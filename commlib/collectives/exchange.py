"""all_gather, gather, scatter and all_to_all: any messages, of any sizes.

Each rank's note in the agreement gives the sizes of what it sends, or the blobs themselves if they
are small. So small calls end there, after log P messages.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from commlib.arrays.adapter import show
from commlib.arrays.dtypes import BYTE, Array
from commlib.arrays.memory import allocate
from commlib.collectives import algorithms, blobs
from commlib.collectives.agreement import Signature, agree, decoded
from commlib.collectives.blobs import Blob
from commlib.collectives.native import device_collectives, host_collectives
from commlib.collectives.task import Steps, Task
from commlib.errors import CommError, UsageError
from commlib.messaging.endpoint import Endpoint, integer
from commlib.messaging.landing import Landing, Wanted
from commlib.messaging.parcel import enter_streams
from commlib.messaging.site import Site
from commlib.protocol import MAX_TRANSFER, DeviceCollectives, Span
from commlib.wire.frames import Envelope
from commlib.wire.header import leaves
from commlib.wire.scalars import encode
from commlib.wire.tree import Flat, build

_SMALL_NOTE = 8 << 10
# Whether any payload is on the GPU, and for each blob its bytes or its size.
_decode_note = msgspec.msgpack.Decoder(tuple[bool, list[bytes | int]]).decode


class _Arrival:
    """One rank's message. If it cannot land here, the error waits until the others are served."""

    def __init__(self, blob: Array, limit: int, wanted: Wanted, site: Site) -> None:
        self.envelope: Envelope
        self.envelope, self._host = blobs.read(blob, limit)
        self.spans: Sequence[Span] = ()
        self._site = site
        self._landing: Landing | CommError
        try:
            self._landing = Landing(self.envelope.layout, wanted, site)
        except CommError as error:
            self._landing = error

    def make_room(self) -> Sequence[Span]:
        site, sizes = self._site, self.envelope.layout.gpu_sizes
        if isinstance(self._landing, Landing):
            self.spans = self._landing.gpu_targets(site, may_allocate=True, own=False)
        else:
            self.spans = [site.gpu.allocate(nbytes, site) for nbytes in sizes]
        return self.spans

    def deliver(self) -> Any:
        if isinstance(self._landing, CommError):
            raise self._landing
        _, _, scalars, inline, *_ = self.envelope
        return blobs.deliver(self._landing, inline, self._host, self.spans, scalars, self._site)


class _Exchange:
    """`_outgoing` has a blob or None for each rank, or one blob that goes to all."""

    _outgoing: list[Blob | None]
    _signature: Signature
    _to_all = False
    _wanted = Wanted()

    def __init__(self, endpoint: Endpoint, call: str) -> None:
        self._endpoint, self._call = endpoint, call
        self._site = endpoint.ordered_site()
        self._site.pin()
        self._site.refuse_capture(call)
        self._arrivals: dict[int, _Arrival] = {}

    def _blob(self, obj: Any, name: str) -> Blob:
        return Blob(blobs.parcel(obj, name, self._endpoint, self._site, self._call))

    def _one_each(self, objs: Any) -> list[Blob | None]:
        size = len(self._endpoint.members)
        if not isinstance(objs, list | tuple) or len(objs) != size:
            given = len(objs) if isinstance(objs, list | tuple) else f"a {type(objs).__name__}"
            raise UsageError(f"{self._call} takes a list of {size} messages, but got {given}")
        return [self._blob(obj, f"objs[{rank}]") for rank, obj in enumerate(objs)]

    def exchange(self, task: Task) -> Steps[None]:
        rank, mine = task.rank, [blob for blob in self._outgoing if blob is not None]
        small = sum(blob.nbytes for blob in mine) <= _SMALL_NOTE
        entries = [0 if b is None else b.tobytes() if small else b.nbytes for b in self._outgoing]
        note = encode((any(blob.spans for blob in mine), entries))
        notes = yield from agree(task, self._signature, note)
        told = [decoded(_decode_note, notes[src]) for src in range(task.size)]
        sizes = [[0 if isinstance(e, bytes) else e for e in row] for _, row in told]
        column = 0 if self._to_all else rank
        coming = [row[column] for row in sizes]
        buffer = allocate((sum(coming),), BYTE, aligned=True)
        parts = algorithms.blocks(buffer, coming)
        if self._to_all and any(coming):
            if not small:
                mine[0].write(parts[rank])
            yield from _all_gather_host(task, buffer, coming)
        elif any(map(any, sizes)):
            data = allocate((sum(sizes[rank]),), BYTE)
            for blob, part in zip(self._outgoing, algorithms.blocks(data, sizes[rank])):
                if blob is not None and not small:
                    blob.write(part)
            yield from _all_to_all_host(task, data, buffer, sizes)

        limit = self._endpoint.engine.limit
        for src, (_, row) in enumerate(told):
            if entry := row[column]:
                blob_bytes = np.frombuffer(entry, BYTE) if isinstance(entry, bytes) else parts[src]
                self._arrivals[src] = _Arrival(blob_bytes, limit, self._wanted, self._site)
        if any(on_gpu for on_gpu, _ in told):
            link = yield from device_collectives(task)
            self._exchange_on_gpu(task, link)

    def _exchange_on_gpu(self, task: Task, link: DeviceCollectives) -> None:
        gpu, site, rank = self._endpoint.engine.gpu, self._site, task.rank
        own = self._outgoing[0 if self._to_all else rank]
        if own is not None:
            self._arrivals[rank].spans = own.spans
        others = {src: arrival for src, arrival in self._arrivals.items() if src != rank}
        shapes = {tuple(each.envelope.layout.gpu_sizes) for each in self._arrivals.values()}
        if self._to_all and own is not None and len(shapes) == 1 and len(own.spans) == 1:
            runtime, nbytes = gpu.runtime, own.spans[0].nbytes
            assert runtime is not None
            whole = gpu.allocate(nbytes * task.size, site)
            for src, arrival in others.items():
                arrival.spans = [whole.part(src * nbytes, nbytes)]
            with gpu.calling(
                link, self._call, self._endpoint.members, site, (whole, own), task.horizon
            ) as stream:
                with runtime.using(gpu.own_device(), stream):
                    block = runtime.alias(whole.part(rank * nbytes, nbytes))
                    runtime.assign(block, runtime.alias(own.spans[0]))
                link.all_gather(whole, stream)
            return
        outgoing = self._outgoing * task.size if self._to_all else self._outgoing
        sends = [
            (dst, span) for dst, b in enumerate(outgoing) if b and dst != rank for span in b.spans
        ]
        receives = [(src, span) for src, arrival in others.items() for span in arrival.make_room()]
        if sends or receives:
            members, memory = self._endpoint.members, (sends, receives)
            with gpu.calling(link, self._call, members, site, memory, task.horizon) as stream:
                link.exchange(sends, receives, stream)

    def _messages(self) -> list[Any]:
        return [arrival.deliver() for arrival in self._arrivals.values()]


def _all_gather_host(task: Task, buffer: Array, sizes: list[int]) -> Steps[None]:
    native = yield from host_collectives(task)
    fits = len(buffer) <= MAX_TRANSFER
    if (
        native
        and fits
        and (flight := task.native(lambda: native.all_gather(buffer.data, sizes), len(buffer)))
    ):
        yield [flight]
    else:
        yield from algorithms.all_gather(task, algorithms.blocks(buffer, sizes))


def _all_to_all_host(task: Task, data: Array, into: Array, sizes: list[list[int]]) -> Steps[None]:
    going, coming = sizes[task.rank], [row[task.rank] for row in sizes]
    native = yield from host_collectives(task)
    fits = max(map(sum, (*sizes, *zip(*sizes)))) <= MAX_TRANSFER
    if (
        native
        and fits
        and (
            flight := task.native(
                lambda: native.all_to_all(data.data, going, into.data, coming),
                len(data) + len(into),
            )
        )
    ):
        yield [flight]
    else:
        outgoing, incoming = algorithms.blocks(data, going), algorithms.blocks(into, coming)
        yield from algorithms.all_to_all(task, outgoing, incoming)


class Gather(_Exchange):
    """With no root, an all_gather."""

    def __init__(
        self, endpoint: Endpoint, call: str, obj: Any, root: int | None, dim: int | None
    ) -> None:
        super().__init__(endpoint, call)
        self._to_all = call == "all_gather"
        options = [] if self._to_all else [f"root={(root := endpoint.checked_rank(root, 'root'))}"]
        self._dim = None if dim is None else integer(dim, "dim")
        lines = []
        if self._dim is not None:
            options.append("dim")
            self._flat = Flat(obj)
            lines = self._joinable(self._dim)
        self._signature = Signature(f"{call}({', '.join(options)})", *lines)
        blob = self._blob(obj, "obj")
        ranks = range(len(endpoint.members))
        self._outgoing = [blob] if self._to_all else [blob if r == root else None for r in ranks]

    def _joinable(self, dim: int) -> list[str]:
        flat = self._flat
        frameworks = {spec[0] for spec in flat.specs}
        if len(frameworks) == 1:  # then other ranks may use another
            self._wanted = Wanted(framework=flat.specs[0][0])
        lines = []
        for path, leaf in sorted(leaves(flat.layout(False).tree, "obj")):
            if leaf < 0:
                raise UsageError(f"{path} is not an array, so it cannot be joined along dim={dim}")
            framework, dtype, shape, on_gpu = spec = flat.specs[leaf]
            if not -len(shape) <= dim < len(shape):
                raise UsageError(f"{path} is {show(spec)}, which has no dim={dim}")
            free = ", ".join("*" if i == dim % len(shape) else str(n) for i, n in enumerate(shape))
            owner = f"{framework} " * (len(frameworks) > 1)
            lines.append(f"{path} {owner}{dtype}[{free}]{' on a GPU' * on_gpu}")
        return lines

    def finish(self, site: Site | None) -> Any:
        messages = self._messages()
        if not messages or self._dim is None:
            return messages or None
        by_path: dict[str, list[Any]] = {}
        for message in messages:
            flat = Flat(message)
            enter_streams(flat, self._site)
            for path, leaf in leaves(flat.layout(False).tree, ""):
                by_path.setdefault(path, []).append(flat.arrays[leaf])
        tree, own = self._flat.layout(False).tree, self._flat
        joined: list[Any] = [None] * len(own.arrays)
        for path, leaf in leaves(tree, ""):
            adapter, parts = own.adapters[leaf], by_path[path]
            runtime = adapter.runtime(None) if adapter.describe(parts[0])[3] else None
            if runtime is None:
                joined[leaf] = adapter.concatenate(parts, self._dim)
            else:
                with self._site.on(runtime, adapter.device_of(parts[0])):
                    joined[leaf] = adapter.concatenate(parts, self._dim)
        return build(tree, joined, [])


class Scatter(_Exchange):
    def __init__(self, endpoint: Endpoint, objs: Any, root: int) -> None:
        super().__init__(endpoint, "scatter")
        root = endpoint.checked_rank(root, "root")
        self._signature = Signature(f"scatter(root={root})")
        if endpoint.rank == root:
            self._outgoing = self._one_each(objs)
        elif objs is None:
            self._outgoing = [None] * len(endpoint.members)
        else:
            raise UsageError(f"rank {endpoint.rank} is not the root, so it must pass objs=None")

    def finish(self, site: Site | None) -> Any:
        return self._messages()[0]


class AllToAll(_Exchange):
    _signature = Signature("all_to_all()")

    def __init__(self, endpoint: Endpoint, objs: Any) -> None:
        super().__init__(endpoint, "all_to_all")
        self._outgoing = self._one_each(objs)

    def finish(self, site: Site | None) -> list[Any]:
        return self._messages()
