"""Transfers between threads of one process: the `local` backend, and sends to self."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from commlib.protocol import ANY_SOURCE, Bytes

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class Wakeup:
    """An `idle` that returns as soon as a transfer ends, for every thread that is in it."""

    def __init__(self) -> None:
        self._count = 0
        self._seen = threading.local()
        self._sleepers: list[threading.Lock] = []

    def notify(self) -> None:
        self._count += 1
        while self._sleepers:
            try:
                self._sleepers.pop().release()
            except IndexError:  # another notifier took it
                return

    def idle(self, seconds: float) -> None:
        if seconds <= 0:
            time.sleep(0)
            return
        bell = threading.Lock()
        bell.acquire()
        self._sleepers.append(bell)
        # A transfer that ended since this thread last woke may have been missed by its poll.
        if getattr(self._seen, "count", 0) != self._count or not bell.acquire(True, seconds):
            try:
                self._sleepers.remove(bell)
            except ValueError:
                pass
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
        self.lock = threading.Lock()
        self.sends: _Waiting = {}
        self.receives: _Waiting = {}
        self.wakeup = Wakeup()


def pop_first(waiting: dict[_Key, deque[_Item]], key: _Key) -> _Item | None:
    """The oldest item under a key. No queue is ever left empty."""
    queue = waiting.get(key)
    if queue is None:
        return None
    if len(queue) == 1:
        del waiting[key]
    return queue.popleft()


class ThreadBackend:
    """A `P2PBackend` that copies each send into its receive once both are posted."""

    idle_wakes = True

    def __init__(self, rank: int, mailboxes: Sequence[Mailbox]) -> None:
        self.rank = rank
        self.world_size = len(mailboxes)
        self._mailboxes = mailboxes
        self._own = mailboxes[rank]

    def isend(self, data: Bytes, dst: int, lane: int) -> _Half:
        send, box = _Half(data), self._mailboxes[dst]
        with box.lock:
            receive = pop_first(box.receives, (self.rank, lane)) or pop_first(
                box.receives, (ANY_SOURCE, lane)
            )
            if receive is None:
                box.sends.setdefault((self.rank, lane), deque()).append(send)
                return send
        self._copy(send, receive, dst)
        return send

    def irecv(self, into: memoryview, src: int, lane: int) -> _Half:
        receive, box = _Half(into), self._own
        with box.lock:
            if src == ANY_SOURCE:
                src = next((rank for rank, on in box.sends if on == lane), ANY_SOURCE)
            send = pop_first(box.sends, (src, lane))
            if send is None:
                box.receives.setdefault((src, lane), deque()).append(receive)
                return receive
        self._copy(send, receive, src)
        return receive

    def _copy(self, send: _Half, receive: _Half, peer: int) -> None:
        memoryview(receive.data)[: len(send.data)] = send.data
        send.data = receive.data = b""
        send.finished = receive.finished = True
        self._mailboxes[peer].wakeup.notify()

    def idle(self, seconds: float) -> None:
        self._own.wakeup.idle(seconds)

    def close(self) -> None:
        with self._own.lock:
            self._own.receives.clear()

    def abort(self, reason: str) -> None:
        self.close()
