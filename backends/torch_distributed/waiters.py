"""Turns gloo's blocking waits into transfers that can be polled.

A gloo `Work` cannot be polled, must be waited on exactly once, and ignores Ctrl-C. So pooled
threads wait: one for each transfer that commlib is asking about, and so a few for each peer. Only
for a receive that has landed whole does the asking thread wait by itself.

The asking thread may be interrupted at any line, so it takes no lock and starts no thread.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from copy import copy
from datetime import timedelta
from itertools import chain, starmap
from operator import methodcaller
from queue import SimpleQueue
from time import monotonic
from typing import Any

from commlib.errors import CommError
from commlib.inprocess import Wakeup
from commlib.interrupts import reraise_interrupt

from . import aborting

# An expired wait closes all of a rank's connections, so gloo never gets a real deadline.
FOREVER = timedelta(days=3650)
_WAIT = methodcaller("wait", FOREVER)
_FIRST_THREADS = 4  # some Python versions start no threads at exit, where closing needs a few
_MOST_IDLE_THREADS = 16
_STARVED_SECONDS = 2.0


class Waiting:
    """A `Transfer`. Nobody waits for it until it is asked about, which saves a send a wake-up."""

    __slots__ = ("_waiters", "asked", "ends", "error", "held", "key", "next", "works")

    def __init__(self, key: Hashable, waiters: Waiters) -> None:
        self.key, self._waiters = key, waiters
        self.works: list[Any] = []  # its one `Work`, until a thread takes that
        self.held: Any = None  # that `Work`, while the thread waits for it
        self.next: Waiting | None = None  # the one after it on its lane, which ends later
        self.ends: list[Any] = []  # what that `Work`'s wait has returned, once it has
        self.asked = False
        self.error: Exception | None = None

    def done(self) -> bool:
        if self.ends:
            return True
        if self.error is not None:
            # A kept error's traceback would keep every caller's frame, and so the communicator.
            raise copy(self.error)
        if not self.asked:
            self._waiters.jobs.put(self)
            self.asked = True
        elif self._waiters.shortage is not None and self.works:
            self._waiters.check_shortage()
        return False

    def take_landed(self) -> bool:
        """As `done`, for a receive whose last byte has come. The caller waits, and wakes nobody."""
        # No signal and no thread can come between finding the `Work`, taking it and waiting.
        self.ends.extend(map(_WAIT, map(list.pop, filter(None, (self.works,)))))
        if self.ends:
            self._waiters.forget(self)
        return self.done()


class Waiters:
    def __init__(self) -> None:
        self.wakeup = Wakeup()
        self.wake: Callable[[], None] = self.wakeup.notify
        self.jobs: SimpleQueue[Waiting | None] = SimpleQueue()
        self.shortage: tuple[str, float] | None = (
            None  # while every thread waits, and none can start
        )
        self._unfinished: set[Waiting] = set()  # gloo loses the message of a `Work` that is dropped
        self._last: dict[Hashable, Waiting] = {}
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._stopped = False
        for _ in range(_FIRST_THREADS):
            self._hire()

    def starting(
        self, key: Hashable, call: Callable[..., Any], *arguments: Any
    ) -> Iterator[Waiting]:
        """Gives an iterator that calls gloo, and then yields the transfer.

        Unpacking the iterator runs no signal handler. Returning from a method could, once
        torch.compile or a debugger has hooked Python's calls. The transfers of one key must end in
        the order of their starts.
        """
        waiting = Waiting(key, self)
        self._unfinished.add(waiting)
        before = self._last.get(key)
        self._last[key] = waiting
        if before is not None:
            before.next = waiting
        started = map(waiting.works.append, starmap(call, (arguments,)))
        return chain(filter(None, started), (waiting,))

    def forget(self, waiting: Waiting) -> None:
        self._unfinished.discard(waiting)
        if self._last.get(waiting.key) is waiting:
            self._last.pop(waiting.key, None)  # at worst, its successor is asked about apart

    def check_shortage(self) -> None:
        shortage = self.shortage
        if shortage is not None and monotonic() - shortage[1] > _STARVED_SECONDS:
            raise CommError(
                f"gloo needs more than the {len(self._threads)} threads that it has, and no more "
                f"can start ({shortage[0]}). Raise the limit on threads or on address space"
            )

    def _hire(self) -> None:
        thread = threading.Thread(target=self._run, name="commlib-gloo", daemon=True)
        try:
            thread.start()
        except (RuntimeError, MemoryError) as error:
            reraise_interrupt(error)
            if "shutdown" not in str(error):  # at exit, a job waits for a thread to come free
                self.shortage = str(error), monotonic()
            return
        self._threads.add(thread)
        self._idle += 1

    def _run(self) -> None:
        while (waiting := self.jobs.get()) is not None:
            with self._lock:
                self._idle -= 1
                if self._idle <= 0 and not self._stopped:
                    self._hire()
            self._wait_from(waiting)
            del waiting
            with self._lock:
                self.shortage = None
                if self._idle >= _MOST_IDLE_THREADS:
                    self._threads.discard(threading.current_thread())
                    return
                self._idle += 1

    def _wait_from(self, waiting: Waiting | None) -> None:
        while waiting is not None:
            try:
                work = waiting.held = waiting.works.pop()
            except IndexError:  # another thread has it
                return
            waiting.asked = True
            try:
                waiting.ends.append(_WAIT(work))
            except Exception as error:
                waiting.error = error.with_traceback(None)
            work = waiting.held = None
            self.forget(waiting)
            following, waiting.next = waiting.next, None
            self.wake()
            waiting = following

    def stop(self, seconds: float) -> bool:
        """Call it once the connections are closed. False if some thread is still in gloo."""
        with self._lock:
            self._stopped = True
            threads = list(self._threads)
        for _ in threads:
            self.jobs.put(None)
        end = monotonic() + seconds
        for thread in threads:
            while thread.is_alive() and monotonic() < end:
                for waiting in list(self._unfinished):
                    aborting.abort(waiting.held)
                thread.join(0.005)
        if any(thread.is_alive() for thread in threads):
            return False
        for waiting in self._unfinished:
            waiting.works.clear()  # a `Work` keeps gloo's port and thread, whoever holds `waiting`
            waiting.error = RuntimeError("gloo's connections have closed")
        self._unfinished.clear()
        self._last.clear()
        return True
