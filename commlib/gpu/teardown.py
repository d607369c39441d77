"""Ends links on threads of their own, since NCCL's destroy and abort can wait without limit."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, sleep
from weakref import WeakSet

from commlib.arrays import imported_runtimes
from commlib.arrays.capture import set_capture_mode
from commlib.interrupts import never_free
from commlib.protocol import DeviceLink

GOODBYE_SECONDS = 0.5  # for the peers to be told, before an abort or the process's end
_JOIN_SECONDS = 3.0  # for a thread that is inside NCCL
_GRACE_SECONDS = 0.1  # for members that close at about the same time, and for the last bytes


class Ending(threading.Thread):
    """Ends links, one after another."""

    def __init__(self, links: Sequence[DeviceLink], end: Callable[[Ending, DeviceLink], None]):
        super().__init__(name="commlib-gpu-close", daemon=True)
        self.links, self._end = links, end
        self.waits_since = inf  # for the link's other members, outside NCCL

    def run(self) -> None:
        set_capture_mode()
        for link in self.links:
            with suppress(Exception):  # the link is being given up either way
                self._end(self, link)


_THREADS: WeakSet[Ending] = WeakSet()
_OTHERS: WeakSet[threading.Thread] = WeakSet()
_EXITING = threading.Event()


def _forsake(links: Sequence[DeviceLink]) -> None:
    """Leaves links to the process's end, which may take seconds. No peer must wait for them."""
    never_free(links)  # a destructor could block
    for link in links:
        with suppress(OSError):
            getattr(link, "forsake", lambda: None)()


def await_at_exit(thread: threading.Thread) -> None:
    """Has the exit wait a little for a thread that may be inside NCCL."""
    _OTHERS.add(thread)


def _start(thread: Ending) -> list[Ending]:
    try:
        thread.start()
    except RuntimeError:  # some Python versions start no threads at exit, which frees the link too
        _forsake(thread.links)
        return []
    _THREADS.add(thread)
    return [thread]


def close(links: Sequence[DeviceLink]) -> None:
    """Closes links that are idle. If their other members are still at work, that happens later."""
    if links:
        join(_start(Ending(links, _close)))


def _close(thread: Ending, link: DeviceLink) -> None:
    thread.waits_since = monotonic()
    try:
        are_all_here = getattr(link, "leave", lambda: True)()
    finally:
        thread.waits_since = inf
    if _EXITING.is_set():
        _forsake([link])
    elif are_all_here:
        link.close()
    else:
        _abort(_GRACE_SECONDS, thread, link)


def abort(links: Sequence[DeviceLink], pause: float) -> list[Ending]:
    """Aborts links all at once, since one's abort waits for the kernels stuck in another."""
    return [each for link in links for each in _start(Ending([link], partial(_abort, pause)))]


def _abort(pause: float, _: Ending, link: DeviceLink) -> None:
    sleep(pause)
    link.abort()


def join(threads: Sequence[Ending]) -> None:
    end = monotonic() + _JOIN_SECONDS
    for thread in threads:
        while thread.is_alive() and monotonic() < min(end, thread.waits_since + _GRACE_SECONDS):
            thread.join(0.01)


@atexit.register
def _finish_before_python_does() -> None:
    """Leaves no thread inside torch, where one that woke during the exit would end in SIGABRT."""
    _EXITING.set()
    threads = [thread for thread in _THREADS if thread.is_alive()]
    never_free([thread.links for thread in threads])
    inside = [thread for thread in threads if thread.waits_since == inf]
    _forsake([link for thread in threads if thread not in inside for link in thread.links])
    if inside:
        for runtime in imported_runtimes():
            runtime.destroy_graphs()  # an abort waits for the graphs that captured its link
        join(inside)
    end = monotonic() + _JOIN_SECONDS
    for thread in list(_OTHERS):
        thread.join(max(end - monotonic(), 0))
