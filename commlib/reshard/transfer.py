"""Carries out one rank's share of a plan.

A pair's pieces travel in *batches*, one message each. The receiver asks for batches once it has
posted their receives, so nothing is ever parked. It asks ahead, and for several at a time, so that
a sender seldom waits. A batch is *staged* if it takes memory beside the caller's arrays, and each
side has only a few of those.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import zip_longest
from typing import Any

from commlib._kernel import Operation
from commlib.arrays.runtime import Event
from commlib.collectives.task import Steps, Task
from commlib.reshard.claims import Piece
from commlib.reshard.pieces import Arrays
from commlib.reshard.planner import PACKED_BYTES, Orders
from commlib.runtime.tasks import Condition

PIECE_BYTES = 4 << 20
BATCH_BYTES, _BATCH_STAGED = 64 << 20, 2 * PIECE_BYTES  # the most in a batch, and of that, staged
MOST_PIECES = 1024  # in a batch
_MOST_BATCHES, _MOST_STAGED = 8, 3 * _BATCH_STAGED  # in flight, in each direction

Batch = list[Piece]


def _cost(piece: Piece) -> int:
    """Gives a piece's bytes. A GPU's count twice, as its memory is scarcer."""
    return piece.nbytes * (2 if piece.on_gpu else 1)


def _bytes_in(pieces: list[Piece]) -> int:
    return sum([piece.nbytes for piece in pieces])


def _grouped(pieces: list[Piece], most_bytes: int) -> list[Batch]:
    batches: list[Batch] = []
    room = 0
    for piece in pieces:
        if not batches or _cost(piece) > room or len(batches[-1]) == MOST_PIECES:
            batches.append([])
            room = most_bytes
        batches[-1].append(piece)
        room -= _cost(piece)
    return batches


def batched(pieces: list[Piece], most_bytes: int) -> list[Batch]:
    """Groups a pair's pieces into few messages, as each message costs the transport time.

    The pieces that need no staging are spread evenly over the batches of those that do. The route
    is then busy with one batch while the sender packs the next.
    """
    staged = _grouped([each for each in pieces if each.is_staged], min(most_bytes, _BATCH_STAGED))
    direct = [each for each in pieces if not each.is_staged]
    share = min(_bytes_in(direct) // max(len(staged), 1) + PIECE_BYTES, most_bytes)
    batches: list[Batch] = []
    for one, other in zip_longest(staged, _grouped(direct, share), fillvalue=Batch()):
        batches += [one + other] if _bytes_in(one + other) <= most_bytes else [one, other]
    return batches


def by_peer(lists: Iterable[dict[int, list[Any]]]) -> dict[int, list[Any]]:
    """Joins the lists that several homes have for each peer."""
    joined: dict[int, list[Any]] = {}
    for each in lists:
        for peer, items in each.items():
            joined.setdefault(peer, []).extend(items)
    return joined


class Schedule:
    """One rank's batches. It takes them from its sources in turn, and starts with its own next."""

    def __init__(self, rank: int, orders: list[Orders], most: int) -> None:
        sends, receives = by_peer(o.sends for o in orders), by_peer(o.receives for o in orders)
        self.sends = {peer: batched(pieces, most) for peer, pieces in sends.items()}
        peers = sorted(receives)
        peers = peers[rank % max(len(peers), 1) :] + peers[: rank % max(len(peers), 1)]
        queues = [[(peer, batch) for batch in batched(receives[peer], most)] for peer in peers]
        self.receives = [entry for turn in zip_longest(*queues) for entry in turn if entry]


class _Window:
    """Counts the batches in flight in one direction."""

    def __init__(self) -> None:
        self.batches = self._staged = 0
        self._on_gpu: deque[tuple[list[Event], int]] = deque()  # which the host is done with

    def has_room(self) -> bool:
        return self.batches < _MOST_BATCHES and self._staged + _BATCH_STAGED <= _MOST_STAGED

    def enter(self, batch: Batch, arrays: list[tuple[Any, bool]]) -> int:
        """Counts a batch, given each array and whether it is a view. Gives its staged bytes."""
        staged = sum(
            _cost(piece)
            for piece, (array, is_view) in zip(batch, arrays)
            if piece.on_gpu
            or piece.nbytes <= PACKED_BYTES
            or not (is_view and array.flags.c_contiguous)
        )
        self.batches += 1
        self._staged += staged
        return staged

    def leave(self, staged: int, events: list[Event]) -> None:
        """A GPU transfer ends on the host once it is launched, but holds memory until `events`."""
        self.batches -= 1
        if events:
            self._on_gpu.append((events, staged))
        else:
            self._staged -= staged

    def catch_up(self) -> bool:
        """Stops counting the batches that the GPU has finished. True if there were any."""
        before = len(self._on_gpu)
        while self._on_gpu and all(event.done() for event in self._on_gpu[0][0]):
            self._staged -= self._on_gpu.popleft()[1]
        return len(self._on_gpu) < before


class Redistribution:
    """Is a `Collective`. Receivers ask under `asking_tag`, as a pair may trade both ways.

    `seconds` is the caller's timeout, of which this collective may have been given only the rest.
    """

    def __init__(
        self, schedule: Schedule, sources: Arrays, targets: Arrays, asking_tag: int, seconds: float
    ) -> None:
        self._sources, self._targets = sources, targets
        self._asking_tag, self._seconds = asking_tag, seconds
        self._unsent = {peer: deque(batches) for peer, batches in schedule.sends.items()}
        self._unasked = deque(schedule.receives)
        self._asked: dict[int, int] = {}  # how many batches each peer waits for, in turn
        self._sending, self._receiving = _Window(), _Window()
        self._running: dict[Operation, Callable[[Any], None]] = {}
        self._ended: deque[Operation] = deque()
        self._has_room = False  # whether the GPU has made some since the last turn

    def exchange(self, task: Task) -> Steps[None]:
        self._task, task.on_gpu = task, any(part.claim.on_gpu for part in self._targets.parts)
        task.stated_seconds = self._seconds
        for peer in self._unsent:
            self._await_asking(peer)
        self._targets.mark_changed()
        while True:
            self._ask()
            self._send()
            if not (self._running or self._unasked or self._asked):
                del self._task  # which refers to this, and so would keep the caller's arrays alive
                return
            self._has_room = False
            yield [Condition(task.group, self._can_go_on)]
            while self._ended:
                operation = self._ended.popleft()
                if (then := self._running.pop(operation, None)) is not None:
                    then(task.take(operation))

    def _can_go_on(self) -> bool:
        self._has_room |= self._sending.catch_up() | self._receiving.catch_up()
        return self._has_room or bool(self._ended)

    def _watch(self, operation: Operation, then: Callable[[Any], None]) -> None:
        self._running[operation] = then
        self._task.group.engine.locked(operation.observe, self._ended.append)
        if operation.finished:
            self._ended.append(operation)

    def _ask(self) -> None:
        if self._receiving.batches > _MOST_BATCHES // 2:
            return
        counts: Counter[int] = Counter()
        while self._unasked and self._receiving.has_room():
            peer, batch = self._unasked.popleft()
            rooms = list(map(self._targets.room, batch))
            received = partial(self._received, batch, rooms, self._receiving.enter(batch, rooms))
            self._watch(self._task.receive(peer, [array for array, _ in rooms]), received)
            counts[peer] += 1
        for peer, count in counts.items():
            self._watch(self._task.send(count, peer, self._asking_tag), lambda _: None)

    def _received(self, batch: Batch, rooms: list[tuple[Any, bool]], staged: int, _: Any) -> None:
        for piece, (array, is_view) in zip(batch, rooms):
            if not is_view:
                self._targets.put(piece, array)
        self._receiving.leave(staged, self._targets.events(batch))

    def _await_asking(self, peer: int) -> None:
        def asked(count: int) -> None:
            self._asked[peer] = self._asked.get(peer, 0) + count
            if self._asked[peer] < len(self._unsent[peer]):
                self._await_asking(peer)

        self._watch(self._task.receive(peer, None, self._asking_tag), asked)

    def _send(self) -> None:
        while self._asked and self._sending.has_room():
            peer = next(iter(self._asked))
            if left := self._asked.pop(peer) - 1:
                self._asked[peer] = left
            batch = self._unsent[peer].popleft()
            arrays = list(map(self._sources.read, batch))
            sent = partial(self._sent, batch, self._sending.enter(batch, arrays))
            self._watch(self._task.send([array for array, _ in arrays], peer), sent)

    def _sent(self, batch: Batch, staged: int, _: None) -> None:
        self._sending.leave(staged, self._sources.events(batch))

    def finish(self, waiter: bool) -> None:
        return None
