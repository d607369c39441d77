"""Carries out one rank's share of a plan.

A pair's pieces travel in *batches*, one message each. The receiver asks for a batch once it has
posted the receive, so nothing is ever parked, and each side has only a few batches in flight.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from commlib.arrays.dtypes import BY_NAME
from commlib.collectives.task import Steps, Task
from commlib.reshard import runs
from commlib.reshard.leaves import Local
from commlib.reshard.planner import Piece
from commlib.runtime.operation import Operation
from commlib.runtime.view import Condition, GroupView

PIECE_BYTES = 4 << 20
_MOST_PIECES = 1024  # in a batch
_IN_FLIGHT = 3  # batches, in each direction

Batch = list[Piece]


def batched(pieces: list[Piece], most_bytes: int) -> list[Batch]:
    batches: list[Batch] = [[]]
    room = most_bytes
    for piece in pieces:
        if batches[-1] and (piece.nbytes > room or len(batches[-1]) == _MOST_PIECES):
            batches.append([])
            room = most_bytes
        batches[-1].append(piece)
        room -= piece.nbytes
    return batches


class Schedule:
    """One rank's batches. It takes them from its sources in turn, and starts with its own next."""

    def __init__(
        self, rank: int, sends: dict[int, list[Piece]], receives: dict[int, list[Piece]], most: int
    ) -> None:
        self.sends = {peer: batched(pieces, most) for peer, pieces in sends.items()}
        peers = sorted(receives)
        peers = peers[rank % max(len(peers), 1) :] + peers[: rank % max(len(peers), 1)]
        queues = [[(peer, batch) for batch in batched(receives[peer], most)] for peer in peers]
        self.receives = [entry for turn in zip_longest(*queues) for entry in turn if entry]


class Arrays:
    """Reads and writes pieces of parts: through NumPy on the host, and as they are on a GPU."""

    def __init__(self, view: GroupView, parts: list[Local], is_out: bool) -> None:
        self.parts, self._stream, self._is_out = parts, view.choice.stream, is_out
        self._views: dict[int, Any] = {}

    def _view(self, part: Local) -> Any:
        adapter, number = part.adapter, part.claim.number
        assert adapter is not None
        if number not in self._views:
            if not part.on_gpu:
                self._views[number] = (adapter.target if self._is_out else adapter.read)(part.value)
            elif (runtime := adapter.runtime(None)) is not None:
                self._views[number] = adapter.lower(part.value, runtime)
            else:
                self._views[number] = part.value
        return self._views[number]

    def _on_stream(self, part: Local) -> AbstractContextManager[object]:
        """Kernels must run on the stream with which the transfers are ordered."""
        if self._stream is None or part.adapter is None or not part.on_gpu:
            return nullcontext()
        runtime, device = part.adapter.runtime(None), part.adapter.device_of(part.value)
        return nullcontext() if runtime is None else runtime.using(device, self._stream)

    def take(self, piece: Piece) -> Any:
        """Gives a view where it can."""
        part = self.parts[piece.number]
        if part.adapter is None:
            return None if self._is_out else part.value
        with self._on_stream(part):
            values = self._view(part)[runs.subscript(piece.cut)[0]]
            if piece.dtype == part.claim.dtype:
                return values
            if part.on_gpu and (runtime := part.adapter.runtime(None)) is not None:
                return runtime.astype(values, piece.dtype)
            with np.errstate(all="ignore"):
                return values.astype(BY_NAME[piece.dtype])

    def put(self, piece: Piece, values: Any) -> None:
        """Takes back what `take` gave, once it is filled."""
        part = self.parts[piece.number]
        subscript, is_view = runs.subscript(piece.cut)
        if part.adapter is None:
            part.value = values
        elif not is_view:
            with self._on_stream(part):
                self._view(part)[subscript] = values


class Transfer:
    """Is a `Collective`. Receivers ask under `asking_tag`, as a pair may trade both ways."""

    def __init__(
        self, schedule: Schedule, sources: Arrays, targets: Arrays, asking_tag: int
    ) -> None:
        self._sources, self._targets, self._asking_tag = sources, targets, asking_tag
        self._unsent = {peer: deque(batches) for peer, batches in schedule.sends.items()}
        self._unasked = deque(schedule.receives)
        self._asked: deque[int] = deque()  # the peers that wait for a batch
        self._sending = self._receiving = 0
        self._running: dict[Operation, Callable[[Any], None]] = {}
        self._ended: deque[Operation] = deque()

    def exchange(self, task: Task) -> Steps[None]:
        self._task, task.on_gpu = task, any([part.on_gpu for part in self._targets.parts])
        for part in self._targets.parts:
            if part.adapter is not None:
                part.adapter.changed(part.value)
        for peer in self._unsent:
            self._await_asking(peer)
        while True:
            while self._unasked and self._receiving < _IN_FLIGHT:
                self._ask(*self._unasked.popleft())
            while self._asked and self._sending < _IN_FLIGHT:
                self._send(self._asked.popleft())
            if not self._running:
                return
            yield [Condition(task.group, self._ended.__len__)]  # type: ignore[arg-type]
            while self._ended:
                if (
                    then := self._running.pop(operation := self._ended.popleft(), None)
                ) is not None:
                    then(task.collect(operation))

    def _watch(self, operation: Operation, then: Callable[[Any], None]) -> None:
        self._running[operation] = then
        self._task.view.engine.inspect(operation.observe, self._ended.append)
        if operation.finished:
            self._ended.append(operation)

    def _await_asking(self, peer: int) -> None:
        def asked(_: None) -> None:
            self._asked.append(peer)

        self._watch(self._task.receive(peer, None, self._asking_tag), asked)

    def _ask(self, peer: int, batch: Batch) -> None:
        self._receiving += 1
        out = list(map(self._targets.take, batch))
        self._watch(self._task.receive(peer, out), partial(self._received, batch))
        self._watch(self._task.send(None, peer, self._asking_tag), lambda _: None)

    def _received(self, batch: Batch, message: list[Any]) -> None:
        self._receiving -= 1
        for piece, values in zip(batch, message):
            self._targets.put(piece, values)

    def _send(self, peer: int) -> None:
        self._sending += 1
        message = list(map(self._sources.take, self._unsent[peer].popleft()))
        self._watch(self._task.send(message, peer), self._sent)
        if self._unsent[peer]:
            self._await_asking(peer)

    def _sent(self, _: None) -> None:
        self._sending -= 1

    def finish(self, waiter: bool) -> None:
        return None
