"""Transfers between threads of one process: the `local` backend."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence

from commlib.interrupts import release_if_held
from commlib.protocol import ANY_SOURCE, Bytes


class Wakeup:
    """An `idle` that returns as soon as a transfer ends, for every thread that is in it."""

    def __init__(self) -> None:
        self._count = 0
        self._seen = threading.local()
        self._sleepers: dict[threading.Lock, bool] = {}

    def notify(self) -> None:
        self._count += 1
        for bell in list(self._sleepers):
            if self._sleepers.pop(bell, False):  # or another notifier took it
                bell.release()

    def idle(self, seconds: float) -> None:
        if seconds <= 0:
            time.sleep(0)
            return
        bell = threading.Lock()
        bell.acquire()
        self._sleepers[bell] = True
        # A transfer that ended since this thread last woke may have been missed by its poll.
        if getattr(self._seen, "count", 0) != self._count or not bell.acquire(True, seconds):
            self._sleepers.pop(bell, False)
        self._seen.count = self._count


class _Half:
    """A send or a receive that waits for its other half."""

    __slots__ = ("data", "finished")

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.finished = False

    def done(self) -> bool:
        return self.finished


_Waiting = dict[tuple[int, int], deque[_Half]]


class Mailbox:
    """The unmatched sends to one rank, and its unmatched receives, by (source, lane)."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sends: _Waiting = {}
        self.receives: _Waiting = {}
        self.wakeup = Wakeup()


def _first(waiting: _Waiting, key: tuple[int, int]) -> _Half | None:
    """Gives the oldest unfinished half under a key, and drops the finished ones before it."""
    queue = waiting.get(key)
    while queue and queue[0].finished:
        queue.popleft()
    if queue:
        return queue[0]
    waiting.pop(key, None)
    return None


def _match(box: Mailbox, send_key: tuple[int, int], receive_key: tuple[int, int]) -> bool:
    """Copies the oldest send into the oldest receive. Neither leaves its queue until then."""
    send, receive = _first(box.sends, send_key), _first(box.receives, receive_key)
    if send is None or receive is None:
        return False
    memoryview(receive.data)[: len(send.data)] = send.data
    send.finished = receive.finished = True
    send.data = receive.data = b""
    _first(box.sends, send_key), _first(box.receives, receive_key)
    return True


class ThreadBackend:
    """A `P2PBackend` that copies each send into its receive once both are posted."""

    idle_wakes = True

    def __init__(self, rank: int, mailboxes: Sequence[Mailbox]) -> None:
        self.rank = rank
        self.world_size = len(mailboxes)
        self._mailboxes = mailboxes
        self._own = mailboxes[rank]

    def isend(self, data: Bytes, dst: int, lane: int) -> _Half:
        send, box, key = _Half(data), self._mailboxes[dst], (self.rank, lane)
        try:
            with box.lock:
                box.sends.setdefault(key, deque()).append(send)
                matched = _match(box, key, key) or _match(box, key, (ANY_SOURCE, lane))
        except BaseException:
            release_if_held(box.lock)
            raise
        if matched:
            box.wakeup.notify()
        return send

    def irecv(self, into: memoryview, src: int, lane: int) -> _Half:
        receive, box, key = _Half(into), self._own, (src, lane)
        try:
            with box.lock:
                box.receives.setdefault(key, deque()).append(receive)
                if src == ANY_SOURCE:
                    src = next((rank for rank, on in box.sends if on == lane), ANY_SOURCE)
                matched = _match(box, (src, lane), key)
        except BaseException:
            release_if_held(box.lock)
            raise
        if matched:
            self._mailboxes[src].wakeup.notify()
        return receive

    def idle(self, seconds: float) -> None:
        self._own.wakeup.idle(seconds)

    def close(self) -> None:
        with self._own.lock:
            self._own.receives = {}

    def disconnect(self) -> None:
        self.close()

    def abort(self, reason: str) -> None:
        self.close()
