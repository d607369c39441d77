"""Tells an exception that a signal handler raised from one that the interrupted code raised.

A handler may raise any type at any point, so every `except` clause that turns an error into
something else asks here first.
"""

from __future__ import annotations

import ctypes
import signal
import weakref
from contextlib import suppress
from functools import partial
from traceback import walk_tb
from types import FrameType
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


def _handler_code(handler: Any) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_a_frame(frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts."""
    code, values = frame.f_code, frame.f_locals
    for name in code.co_varnames[: code.co_argcount + 1]:
        value = values.get(name)
        if FrameType in map(type, value if type(value) is tuple else (value,)):
            return True
    return False


def is_interrupt(error: BaseException) -> bool:
    """True for Ctrl-C, `SystemExit` and anything that came out of a signal handler."""
    if not isinstance(error, Exception):
        return True
    # The first frame is the one that caught the error, which may itself be a handler.
    frames = [frame for frame, _ in walk_tb(error.__traceback__)][1:]
    if not frames:
        return False
    installed = filter(callable, map(signal.getsignal, signal.Signals))
    handlers = set(map(_handler_code, installed))
    return any(frame.f_code in handlers or _was_given_a_frame(frame) for frame in frames)


def reraise_interrupt(error: BaseException) -> None:
    if is_interrupt(error):
        raise error


def release_if_held(lock: Any) -> None:
    """Frees an `RLock` that this thread still holds, as it may after an interrupt."""
    while lock._is_owned():
        lock.release()


class ignoring(suppress):
    """As `contextlib.suppress`, but it lets a signal handler's exception pass."""

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        return bool(super().__exit__(kind, error, trace)) and not is_interrupt(error)


class WeakBag(Generic[_T]):
    """Holds things weakly. A `WeakSet` runs Python as one dies, and drops any exception there."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[_T]] = set()

    def add(self, thing: _T) -> None:
        self._references.add(weakref.ref(thing, self._references.discard))

    def items(self) -> list[_T]:
        return [thing for each in list(self._references) if (thing := each()) is not None]

    def take_all(self) -> list[_T]:
        things = self.items()
        self._references.clear()
        return things


def never_free(thing: object) -> None:
    """Keeps an object even past Python's exit, for one whose destructor would block or do harm."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
