"""Ends links on threads of their own, since NCCL's destroy and abort can wait without limit."""

from __future__ import annotations

import atexit
import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from weakref import WeakSet

from commlib.arrays import imported_runtimes
from commlib.arrays.capture import set_capture_mode

_JOIN_SECONDS = 3.0  # NCCL's destroy may wait for ranks that are still at work

_THREADS: WeakSet[threading.Thread] = WeakSet()


def never_free(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def in_background(calls: Sequence[Callable[[], None]]) -> list[threading.Thread]:
    """Makes the calls one after another, and gives the thread that does so, if one started."""

    def run() -> None:
        set_capture_mode()
        for call in calls:
            with suppress(Exception):  # the link is being given up either way
                call()

    thread = threading.Thread(target=run, name="commlib-gpu-close", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # some Python versions start no threads at exit, which frees the link too
        never_free(calls)  # its destructor could block
        return []
    _THREADS.add(thread)
    return [thread]


def join(threads: Sequence[threading.Thread]) -> None:
    end = monotonic() + _JOIN_SECONDS
    for thread in threads:
        thread.join(max(end - monotonic(), 0))


@atexit.register
def _finish_before_python_does() -> None:
    """An abort waits for the graphs that captured its link.

    If they died with the interpreter, its thread would wake inside torch and end in SIGABRT.
    """
    threads = [thread for thread in _THREADS if thread.is_alive()]
    if threads and any([runtime.destroy_graphs() for runtime in imported_runtimes()]):
        join(threads)
