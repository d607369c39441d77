"""Threads for calls that cannot be interrupted, and their end before Python's own.

A thread that comes back from C++ while Python is finalising kills the process with SIGABRT.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterable
from time import monotonic, sleep
from typing import TypeVar

_T = TypeVar("_T")
Check = Callable[[], None]  # raises if a wait should end

SLICE = 0.02  # seconds between two checks
_STOP_SECONDS, _CALL_OFF_SECONDS = 0.5, 5.0
_EXIT_SECONDS = 15.0  # torch's last two tries to reach a store, and its pause between them
_RUNNING: set[Helper] = set()


class Helper(threading.Thread):
    """A thread that `release` makes return. It may be called many times, from any thread."""

    def __init__(self, name: str, work: Callable[[], object], release: Callable[[], object]):
        super().__init__(name=name, daemon=True, target=work)
        self.release = release

    def start(self) -> None:
        _RUNNING.add(self)
        try:
            super().start()
        except RuntimeError:
            _RUNNING.discard(self)
            raise

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.release = lambda: None  # which lets go of what the work used
            _RUNNING.discard(self)


def running(name: str) -> list[Helper]:
    return [helper for helper in list(_RUNNING) if helper.name == name]


def stop(helpers: Iterable[Helper], seconds: float = _CALL_OFF_SECONDS) -> None:
    """Releases the threads until they have ended, or the time is up."""
    helpers, start = set(helpers), monotonic()
    # An interrupted `join` would make Python 3.11 take a running thread for one that has ended.
    while (helpers := helpers & _RUNNING) and monotonic() - start < seconds:
        for helper in helpers:
            helper.release()
        pause(start, SLICE)


def interruptibly(
    function: Callable[[], _T], check: Check, release: Callable[[], object] | None = None
) -> _T:
    """Calls a function on a thread, while this one answers signals and heeds `check`.

    With no `release`, the function must be one that is harmless to leave behind.
    """
    outcome: list[tuple[_T] | Exception] = []
    running, is_wanted = threading.Lock(), True

    def work() -> None:
        try:
            outcome.append((function(),))
        except Exception as error:
            outcome.append(error)
        if not is_wanted:  # an error's traceback leads back here, and may hold sockets
            outcome.clear()
        running.release()

    name = "commlib-connect"
    helper = None if release is None else Helper(name, work, release)
    running.acquire()
    try:
        (helper or threading.Thread(target=work, name=name, daemon=True)).start()
        while not running.acquire(timeout=SLICE):
            check()
    except BaseException:
        is_wanted = False
        outcome.clear()
        stop([helper] if helper else [], _STOP_SECONDS)
        raise
    if isinstance(outcome[0], Exception):
        raise outcome.pop()  # type: ignore[misc]
    return outcome.pop()[0]  # type: ignore[index]


def pause(since: float, most: float = 0.05) -> None:
    """Sleeps for longer the longer a wait has lasted, so that lateness stays in proportion."""
    sleep(min(0.0005 + (monotonic() - since) / 16, most))


atexit.register(lambda: stop(list(_RUNNING), _EXIT_SECONDS))
os.register_at_fork(after_in_child=_RUNNING.clear)
