"""Tells an exception that a signal handler raised from one that the interrupted code raised.

A handler may raise any type at any point, so every `except` clause that turns an error into
something else asks here first.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from traceback import walk_tb
from types import FrameType
from typing import Any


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


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, but it lets a signal handler's exception pass."""
    try:
        yield
    except kinds as error:
        # The traceback starts here, and `is_interrupt` expects it to start in the caller.
        trace = error.__traceback__
        if is_interrupt(error.with_traceback(trace and trace.tb_next)):
            raise
