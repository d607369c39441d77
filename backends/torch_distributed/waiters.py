"""Turning gloo's blocking waits into transfers that can be polled.

A gloo `Work` cannot be polled, must be waited on exactly once, and ignores Ctrl-C. So pooled
threads wait. Works that end in order share a line, which takes one thread while it is not empty.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

from commlib.inprocess import Wakeup

# An expired wait closes all of a rank's connections, so gloo never gets a real deadline.
FOREVER = timedelta(days=3650)
_FIRST_THREADS = 4  # some Python versions start no threads at exit, where closing needs a few
_MOST_IDLE_THREADS = 16


class Waiting:
    """A `Transfer`. Nobody waits for a send until it is asked about, which saves a wake-up."""

    __slots__ = ("_line", "_waiters", "error", "finished", "work")

    def __init__(self, work: Any, line: _Line, waiters: Waiters) -> None:
        self.work, self._line, self._waiters = work, line, waiters
        self.finished = False
        self.error: Exception | None = None

    def done(self) -> bool:
        if self.finished:
            return True
        if self.error is not None:
            raise self.error
        if not self._line.served:
            self._waiters.serve(self._line)
        return False


class _Line(deque[Waiting]):
    served = False
    key: Hashable


class Waiters:
    def __init__(self) -> None:
        self.wakeup = Wakeup()
        self._lock = threading.Lock()
        self._lines: dict[Hashable, _Line] = {}
        self._jobs: SimpleQueue[_Line | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        for _ in range(_FIRST_THREADS):
            self._hire()

    def _hire(self) -> None:
        thread = threading.Thread(target=self._run, name="commlib-gloo", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the line waits for a thread to come free
            return
        self._threads.add(thread)
        self._idle += 1

    def add(self, work: Any, key: Hashable) -> Waiting:
        with self._lock:
            line = self._lines.get(key)
            if line is None:
                line = self._lines[key] = _Line()
                line.key = key
            waiting = Waiting(work, line, self)
            line.append(waiting)
        return waiting

    def serve(self, line: _Line) -> None:
        with self._lock:
            if line.served or not line:
                return
            line.served = True
            if self._idle <= 0:
                self._hire()
            self._idle -= 1
        self._jobs.put(line)

    def _run(self) -> None:
        while (line := self._jobs.get()) is not None:
            more = True
            while more:
                waiting = line[0]
                try:
                    waiting.work.wait(FOREVER)
                    waiting.finished = True
                except Exception as error:
                    waiting.error = error.with_traceback(None)
                waiting.work = None
                with self._lock:
                    line.popleft()
                    if not (more := bool(line)):
                        del self._lines[line.key]
                        retire = self._idle >= _MOST_IDLE_THREADS
                        self._idle += not retire
                self.wakeup.notify()
            if retire:
                self._threads.discard(threading.current_thread())
                return

    def stop(self, seconds: float) -> bool:
        """Call it once the connections are closed. False if some thread is still in gloo."""
        with self._lock:
            threads = list(self._threads)
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join(seconds)
        return not any(thread.is_alive() for thread in threads)
