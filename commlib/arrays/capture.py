"""Keeps commlib's own CUDA calls from spoiling a graph that some thread is capturing.

torch captures in CUDA's global mode. Querying an event or allocating memory is then an error in
every thread that has not relaxed its own mode.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:  # not NVIDIA's
        return None


def set_capture_mode(mode: int = _RELAXED) -> int:
    """Sets this thread's mode, and gives the old one."""
    exchanged = ctypes.c_int(mode)
    if (driver := _driver()) is not None:
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(exchanged))
    return exchanged.value


def query_event(event: int) -> int | None:
    """Gives the driver's status for an event, if there is a driver. It lets other threads run."""
    query = getattr(_driver(), "cuEventQuery", None)
    return None if query is None else int(query(ctypes.c_void_p(event)))


@contextmanager
def relaxed_capture() -> Iterator[None]:
    mode = set_capture_mode()
    try:
        yield
    finally:
        set_capture_mode(mode)
