"""barrier and broadcast. The header rides on the agreement; large arrays move with no copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from commlib._kernel import read_frame
from commlib.arrays.memory import memory_of, pieces
from commlib.collectives import algorithms, blobs
from commlib.collectives.agreement import Signature, agree, refuse, refuse_message
from commlib.collectives.native import device_collectives, host_collectives
from commlib.collectives.task import Steps, Task
from commlib.errors import UnsupportedType, UsageError
from commlib.gpu.destination import GpuDestination, destination_for
from commlib.gpu.hooks import gpu_of
from commlib.gpu.packing import pack_now
from commlib.gpu.streams import ordered_streams
from commlib.interrupts import reraise_interrupt
from commlib.objects.classes import refusal
from commlib.protocol import Span
from commlib.runtime.view import GroupView
from commlib.trees.flat import FILL, Flat
from commlib.trees.layout import read_message
from commlib.trees.sharing import crossed
from commlib.trees.unpacking import Destination, HostBuffer

_BARRIER = Signature("barrier()")
_READY = Signature("accepted the broadcast message")


class Barrier:
    def exchange(self, task: Task) -> Steps[None]:
        gpu_of(task.group).links.verify()
        yield from agree(task, _BARRIER)

    def finish(self, waiter: bool) -> None:
        return None


class Broadcast:
    def __init__(self, view: GroupView, obj: Any, root: int, out: Any) -> None:
        self._root = root = view.checked_rank(root, "root")
        self._streams = streams = ordered_streams(view)
        self._limit = view.engine.limit
        self._is_root = view.rank == root
        self._obj, self._out = out if obj is None else obj, out
        self._destination: Destination | None = None
        self._host: list[HostBuffer] = []
        self._spans: Sequence[Span] = ()
        streams.pin()
        streams.refuse_capture("broadcast")
        if self._is_root:
            self._flat = Flat(self._obj, "obj", FILL)
            self._packed = pack_now(self._flat, streams, "broadcast")
            self._crossed = False
            if out is not None and out is not self._obj:
                self._take_own_out()
            self.must_block = self._flat.on_gpu or isinstance(self._destination, GpuDestination)
        elif obj is not None and obj is not out:
            raise UsageError(
                f"rank {view.rank} is not the root, so its obj would be ignored; pass None, "
                "or pass it as out= to have it filled in place"
            )

    def _take_own_out(self) -> None:
        layout = self._packed.layout
        self._destination = destination_for(layout, self._out, self._streams, takes_models=True)
        assert self._destination.out is not None
        everything = range(len(layout.leaves))
        self._crossed = bool(crossed(self._flat, layout, self._destination.out.targets, everything))
        if self._crossed and layout.gpu_sizes:
            raise UsageError(
                "out shares memory with other GPU arrays of obj than its own; pass a copy as obj"
            )

    def _prepare_to_receive(self, task: Task) -> None:
        layout, self._scalars = read_message(self._message)
        if self._out is None:
            for node in layout.classes:
                if node.static is not None:
                    raise UnsupportedType(
                        f"the root has not passed {node.name} to commlib.register, so this rank "
                        "must pass one like it in out="
                    )
        destination = destination_for(layout, self._out, self._streams, takes_models=True)
        self._destination, self._host = blobs.allowed(task, destination), destination.host_buffers()
        self._spans = destination.gpu_buffers(True, False)

    def exchange(self, task: Task) -> Steps[None]:
        root, streams, is_root = self._root, self._streams, self._is_root
        note, payloads = (
            self._packed.frame() if is_root else (None if self._out is None else b"", [])
        )
        notes = yield from agree(task, Signature(f"broadcast(root={root})"), note)
        self._message = read_frame(notes[root], self._limit)
        if is_root:
            if self._flat.unregistered is not None and len(notes) < task.size:
                advice = f"{refusal(self._flat.unregistered)}, or pass out= on every other rank"
                yield from refuse(task, UnsupportedType(f"obj holds {advice}"))
            self._host = [np.asarray(payload) for payload in payloads]
            self._spans = self._packed.spans
        else:
            try:
                self._prepare_to_receive(task)
            except Exception as error:
                reraise_interrupt(error)
                yield from refuse_message(task, root, error)
        yield from agree(task, _READY)
        if self._spans and task.size > 1:
            link = yield from device_collectives(task)
            with task.calling(link, streams, self._spans) as stream:
                for span in self._spans:
                    link.broadcast(span, root, stream)
        if self._host:
            yield from _broadcast_host(task, [memory_of(buffer) for buffer in self._host], root)

    def finish(self, waiter: bool) -> Any:
        if self._destination is None:
            return self._obj
        host = self._host
        if self._is_root and self._crossed:  # filling one array would change another's payload
            host = [np.array(payload) for payload in host]
        if self._is_root:
            self._destination.layout, self._scalars = read_message(self._message)
        return blobs.deliver(
            self._destination, self._message.frame, self._scalars, host, self._spans
        )


def _broadcast_host(task: Task, payloads: list[memoryview], root: int) -> Steps[None]:
    native = yield from host_collectives(task)
    flights, declined = [], []
    for piece in (piece for payload in payloads for piece in pieces(payload)):
        flight = native and task.native(partial(native.broadcast, piece, root), len(piece))
        if flight:
            flights.append(flight)
        else:
            declined.append(np.asarray(piece))
    yield from algorithms.broadcast(task, declined, root)
    yield flights
