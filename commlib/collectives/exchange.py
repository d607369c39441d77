"""all_gather, gather, scatter and all_to_all: any messages, of any sizes.

The agreement carries each blob's size to the rank that will get it, or the blob itself if it is
small. So small calls end there, after log P messages, and no rank learns of all pairs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, repeat
from math import prod
from typing import Any

import msgspec
import numpy as np

from commlib._kernel import Leaf
from commlib.arrays.adapter import show
from commlib.arrays.dtypes import BYTE, Array, readable
from commlib.arrays.memory import allocate
from commlib.collectives import algorithms, blobs
from commlib.collectives.agreement import (
    Agreement,
    Signature,
    agree,
    decoded,
    refuse,
    refuse_message,
)
from commlib.collectives.blobs import Blob
from commlib.collectives.native import device_collectives, host_collectives
from commlib.collectives.task import Steps, Task
from commlib.errors import CommError, MismatchError, ProtocolError, UsageError
from commlib.gpu.destination import destination_for
from commlib.gpu.packing import adapter_of, enter_streams, pack_now
from commlib.gpu.streams import CallStreams, ordered_streams
from commlib.interrupts import reraise_interrupt
from commlib.protocol import MAX_TRANSFER, DeviceCollectives, Span
from commlib.runtime.view import GroupView, integer
from commlib.trees.flat import JOIN, Flat, build
from commlib.trees.layout import Layout, read_message
from commlib.trees.out_containers import Filled
from commlib.trees.out_tree import OutTree
from commlib.trees.sharing import Conflict, check_parts
from commlib.wire.outline import paths, statics
from commlib.wire.scalars import encode

_SMALL_BYTES, _SMALL_BYTES_EACH = 8 << 10, 256  # what a rank's blobs may add to the agreement
_FITS = Signature("accepted the messages")


class _Note(msgspec.Struct, array_like=True):
    """What a rank tells all the others."""

    on_gpu: bool  # whether any of its payloads is
    has_out: bool
    total: int  # the bytes that it sends after the agreement
    largest: int  # the most of those that go to one rank
    blob: bytes  # in an all_gather, if that is small


_decode_note = msgspec.msgpack.Decoder(_Note).decode
_decode_letter = msgspec.msgpack.Decoder(bytes | int).decode  # a blob, or its size


class _Arrival:
    """One rank's message. If it cannot land here, the error waits until the others are served."""

    def __init__(self, blob: Array, limit: int, streams: CallStreams) -> None:
        self.message, self._host = blobs.read(blob, limit)
        self.spans: Sequence[Span] = ()
        self._streams = streams
        self.error: CommError | None = None

    def aim(self, task: Task, out: Any, framework: str | None) -> None:
        """Chooses where the message will be delivered, or notes why it cannot be."""
        try:
            layout, self._scalars = read_message(self.message)
            destination = destination_for(layout, out, self._streams, framework)
            self.destination = blobs.allowed(task, destination)
            self.destination.stage()  # as `out` may be an array that is still being sent
        except ProtocolError:
            raise
        except CommError as error:
            reraise_interrupt(error)
            self.error = error

    def host_values(self) -> dict[int, Array]:
        return self.destination.host_values(self.message.frame, self._host)

    def make_room(self) -> Sequence[Span]:
        if self.error is None:
            self.spans = self.destination.gpu_buffers(True, False)
        else:
            self.spans = [self._streams.allocate(nbytes) for nbytes in self.message.gpu_sizes or ()]
        return self.spans

    def deliver(self) -> Any:
        if self.error is not None:
            raise self.error
        return blobs.deliver(
            self.destination, self.message.frame, self._scalars, self._host, self.spans
        )


def _check_together(arrivals: list[_Arrival]) -> None:
    """Makes sure that no rank's message will overwrite another's, as it would in `[x] * size`."""
    filled: Filled = {}
    parts = []
    for arrival in arrivals:
        layout, out = arrival.destination.layout, arrival.destination.out
        parts.append((layout, [] if out is None else out.targets))
        if out is not None:
            out.filled = filled
    check_parts(parts, lambda src: arrivals[src].host_values())


class _Exchange:
    """`_outgoing` has a blob for some ranks. With `_to_all`, this rank's own goes to everyone."""

    _outgoing: dict[int, Blob]
    _signature: Signature
    _to_all = False
    _is_out_listed = False  # whether the caller has given an `out` for each rank's message
    _framework: str | None = None

    def __init__(self, view: GroupView, call: str, out: Any) -> None:
        self._view, self._call, self._out = view, call, out
        self.must_block = False
        self._streams = ordered_streams(view)
        self._streams.pin()
        self._streams.refuse_capture(call)
        self._arrivals: dict[int, _Arrival] = {}

    def _blob(self, obj: Any, name: str) -> Blob:
        flat = Flat(obj, name)
        self.must_block |= flat.on_gpu
        return Blob(pack_now(flat, self._streams, self._call))

    def _check_one_each(self, objs: Any, where: str = "") -> None:
        size = self._view.size
        if not isinstance(objs, list | tuple) or len(objs) != size:
            given = len(objs) if isinstance(objs, list | tuple) else f"a {type(objs).__name__}"
            raise UsageError(
                f"{self._call} takes a list of {size} messages{where}, but got {given}"
            )

    def _list_out(self) -> None:
        self._check_one_each(self._out, " as out")
        self._is_out_listed = True

    def _one_each(self, objs: Any) -> dict[int, Blob]:
        self._check_one_each(objs)
        return {rank: self._blob(obj, f"objs[{rank}]") for rank, obj in enumerate(objs)}

    def _outs(self) -> Sequence[Any]:
        """Gives the part of `out` for each message that has arrived."""
        return list(self._out)

    def exchange(self, task: Task) -> Steps[None]:
        notes = yield from self._exchange_on_host(task)
        yield from self._aim(task, any(note.has_out for note in notes))
        if any(note.on_gpu for note in notes):
            link = yield from device_collectives(task)
            self._exchange_on_gpu(task, link)

    def _exchange_on_host(self, task: Task) -> Steps[list[_Note]]:
        rank, size, outgoing = task.rank, task.size, self._outgoing
        room = max(_SMALL_BYTES, _SMALL_BYTES_EACH * len(outgoing))
        small = sum(blob.nbytes for blob in outgoing.values()) <= room
        going = [0 if small or r not in outgoing else outgoing[r].nbytes for r in range(size)]
        said = {r: blob.tobytes() if small else blob.nbytes for r, blob in outgoing.items()}
        shared = said.pop(rank) if self._to_all else b""
        on_gpu = any(blob.spans for blob in outgoing.values())
        has_out = self._out is not None
        note = encode((on_gpu, has_out, sum(going), max(going), shared if small else b""))
        agreement = Agreement(
            task,
            self._signature,
            note if on_gpu or has_out or self._to_all or not small else None,
            {dst: encode(entry) for dst, entry in said.items()},
        )
        notes = yield from agreement.rounds()
        letters = agreement.letters()
        told = {src: decoded(_decode_note, note) for src, note in notes.items()}
        entries: dict[int, bytes | int]
        if self._to_all:
            entries = {src: note.total or note.blob for src, note in told.items()}
        else:
            entries = {src: decoded(_decode_letter, letter) for src, letter in letters.items()}
        coming = [n if isinstance(n := entries.get(src), int) else 0 for src in range(size)]
        parts: list[Array] = []
        if most_sent := max((note.total for note in told.values()), default=0):
            buffer = allocate((sum(coming),), BYTE, aligned=True)
            parts = algorithms.blocks(buffer, coming)
            if self._to_all:
                if not small:
                    outgoing[rank].write(parts[rank])
                yield from _all_gather_host(task, buffer, coming)
            else:
                data = allocate((sum(going),), BYTE)
                for dst, part in enumerate(algorithms.blocks(data, going)):
                    if len(part):
                        outgoing[dst].write(part)
                most_received = sum(note.largest for note in told.values())  # at worst
                fits = max(most_sent, most_received) <= MAX_TRANSFER
                yield from _all_to_all_host(task, data, going, buffer, coming, fits)

        limit = self._view.engine.limit
        for src, entry in sorted(entries.items()):
            blob = np.frombuffer(entry, BYTE) if isinstance(entry, bytes) else parts[src]
            self._arrivals[src] = _Arrival(blob, limit, self._streams)
        return list(told.values())

    def _aim(self, task: Task, any_has_out: bool) -> Steps[None]:
        """Finds each message's destination. If any rank's `out` does not fit, all ranks raise."""
        try:
            outs = repeat(None) if self._out is None else self._outs()
        except CommError as error:
            reraise_interrupt(error)
            yield from refuse(task, type(error)(f"{task}: {task.name}: {error}"))
        for (src, arrival), out in zip(self._arrivals.items(), outs):
            arrival.aim(task, out, self._framework if out is None else None)
            if any_has_out and arrival.error is not None:
                yield from refuse_message(task, src, arrival.error)
        try:
            if self._is_out_listed:
                _check_together(list(self._arrivals.values()))
        except Conflict as error:
            yield from refuse(task, MismatchError(f"{task}: {task.name}: {error}"))
        if any_has_out:
            yield from agree(task, _FITS)

    def _exchange_on_gpu(self, task: Task, link: DeviceCollectives) -> None:
        streams, card, rank = self._streams, self._streams.card, task.rank
        own = self._outgoing.get(rank)
        if own is not None:
            self._arrivals[rank].spans = own.spans
        others = {src: arrival for src, arrival in self._arrivals.items() if src != rank}
        shapes = {tuple(each.message.gpu_sizes or ()) for each in self._arrivals.values()}
        outgoing = self._outgoing
        if self._to_all and own is not None:
            outgoing = dict.fromkeys(range(task.size), own)
        if self._to_all and own is not None and len(shapes) == 1 and len(own.spans) == 1:
            runtime, nbytes = card.runtime, own.spans[0].nbytes
            assert runtime is not None
            whole = streams.allocate(nbytes * task.size)
            for src, arrival in others.items():
                arrival.spans = [whole.part(src * nbytes, nbytes)]
            with task.calling(link, streams, (whole, own)) as stream:
                with runtime.using(card.own_device(), stream):
                    block = runtime.alias(whole.part(rank * nbytes, nbytes))
                    runtime.assign(block, runtime.alias(own.spans[0]))
                link.all_gather(whole, stream)
            return
        sends = [(dst, span) for dst, b in outgoing.items() if dst != rank for span in b.spans]
        receives = [(src, span) for src, arrival in others.items() for span in arrival.make_room()]
        if sends or receives:
            with task.calling(link, streams, (sends, receives)) as stream:
                link.exchange(sends, receives, stream)

    def _messages(self) -> list[Any]:
        # This rank's own comes first, as its GPU arrays may be a part of `out`.
        order = sorted(self._arrivals, key=lambda src: src != self._view.rank)
        delivered = {src: self._arrivals[src].deliver() for src in order}
        return [delivered[src] for src in self._arrivals]

    def _listed(self) -> list[Any]:
        """Gives the messages by rank, in `out` itself if that is a list."""
        messages: list[Any] = self._out if isinstance(self._out, list) else []
        messages[:] = self._messages()
        return messages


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


def _all_to_all_host(
    task: Task, data: Array, going: list[int], into: Array, coming: list[int], fits: bool
) -> Steps[None]:
    native = yield from host_collectives(task)
    flight = None
    if native and fits:
        start = partial(native.all_to_all, data.data, going, into.data, coming)
        flight = task.native(start, len(data) + len(into))
    if flight is not None:
        yield [flight]
    else:
        outgoing, incoming = algorithms.blocks(data, going), algorithms.blocks(into, coming)
        yield from algorithms.all_to_all(task, outgoing, incoming)


class Gather(_Exchange):
    """With no root, an all_gather."""

    def __init__(
        self, view: GroupView, call: str, obj: Any, root: int | None, dim: int | None, out: Any
    ) -> None:
        super().__init__(view, call, out)
        self._to_all = call == "all_gather"
        options = [] if self._to_all else [f"root={(root := view.checked_rank(root, 'root'))}"]
        self._dim = None if dim is None else integer(dim, "dim")
        if not self._to_all and root != view.rank:
            self._out = None
        if self._out is not None and self._dim is None:
            self._list_out()
        lines = []
        if self._dim is not None:
            options.append("dim")
            self._flat = Flat(obj, "obj", JOIN)
            self._tree = self._flat.tree
            self._order = sorted(paths(self._tree, "obj"))
            lines = self._joinable(self._dim)
            obj = [self._flat.arrays[leaf] for _, leaf in self._order]
        self._signature = Signature(f"{call}({', '.join(options)})", *lines)
        self._outgoing = {
            view.rank if self._to_all or root is None else root: self._blob(obj, "obj")
        }

    def _joinable(self, dim: int) -> list[str]:
        flat = self._flat
        frameworks = {leaf.format.framework for leaf in flat.leaves}
        if len(frameworks) == 1:  # then other ranks may use another
            self._framework = flat.leaves[0].format.framework
        lines = []
        for path, leaf in self._order:
            if leaf < 0:
                raise UsageError(f"{path} is not an array, so it cannot be joined along dim={dim}")
            framework, dtype, shape, on_gpu = spec = flat.leaves[leaf].spec
            if not -len(shape) <= dim < len(shape):
                raise UsageError(f"{path} is {show(spec)}, which has no dim={dim}")
            free = ", ".join("*" if i == dim % len(shape) else str(n) for i, n in enumerate(shape))
            owner = f"{framework} " * (len(frameworks) > 1)
            lines.append(f"{path}\t{owner}{readable(dtype)}[{free}]{' on a GPU' * on_gpu}")
        own = sorted(statics(self._tree, "obj"))
        return lines + [f"the static fields {static} in {path}" for path, static in own]

    def _outs(self) -> Sequence[Any]:
        """With `dim`, checks `out` against the joined tree, and cuts its arrays up by rank."""
        if self._dim is None:
            return super()._outs()
        layouts: list[Any] = [
            read_message(arrival.message)[0] for arrival in self._arrivals.values()
        ]
        joined, cuts = list(self._flat.leaves), []
        for place, (_, index) in enumerate(self._order):
            format, shape = joined[index].format, list(joined[index].shape)
            lengths = [each.leaves[each.tree.items[place]].shape[self._dim] for each in layouts]
            shape[self._dim], before = sum(lengths), (slice(None),) * (self._dim % len(shape))
            joined[index] = Leaf(format, tuple(shape), prod(shape) * format.itemsize)
            ends = zip(lengths, accumulate(lengths))
            cuts.append((index, [(*before, slice(end - length, end)) for length, end in ends]))
        out = OutTree(Layout(self._tree, joined, False), self._out)
        if out.sharing is not None:
            raise UsageError(
                "the arrays of out share memory, so they cannot hold the joined arrays"
            )
        return [
            [out.targets[index].array[parts[src]] for index, parts in cuts]
            for src in self._arrivals
        ]

    def finish(self, waiter: bool) -> Any:
        if self._dim is None or not self._arrivals:
            return self._listed() or None
        messages = self._messages()
        if self._out is not None:
            return self._out
        for message in messages:
            enter_streams(Flat(message), self._streams)
        own = self._flat
        joined: list[Any] = [None] * len(own.arrays)
        for (_, leaf), *parts in zip(self._order, *messages):
            adapter = adapter_of(own.leaves[leaf])
            runtime = adapter.runtime(None) if adapter.describe(parts[0])[3] else None
            if runtime is None:
                whole = adapter.concatenate(parts, self._dim)
            else:
                with self._streams.on(runtime, adapter.device_of(parts[0])):
                    whole = adapter.concatenate(parts, self._dim)
            joined[leaf] = adapter.beside(whole, own.arrays[leaf])
        return build(self._tree, joined, [], own.make())


class Scatter(_Exchange):
    def __init__(self, view: GroupView, objs: Any, root: int, out: Any) -> None:
        super().__init__(view, "scatter", out)
        root = view.checked_rank(root, "root")
        self._signature = Signature(f"scatter(root={root})")
        if view.rank == root:
            self._outgoing = self._one_each(objs)
        elif objs is None:
            self._outgoing = {}
        else:
            raise UsageError(f"rank {view.rank} is not the root, so it must pass objs=None")

    def _outs(self) -> Sequence[Any]:
        return [self._out]

    def finish(self, waiter: bool) -> Any:
        return self._messages()[0]


class AllToAll(_Exchange):
    _signature = Signature("all_to_all()")

    def __init__(self, view: GroupView, objs: Any, out: Any) -> None:
        super().__init__(view, "all_to_all", out)
        if out is not None:
            self._list_out()
        self._outgoing = self._one_each(objs)

    def finish(self, waiter: bool) -> list[Any]:
        return self._listed()
