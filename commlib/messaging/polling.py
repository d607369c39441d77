"""Waiting a moment for one transfer, without driving the whole engine.

Each gives False where the general path must take over, which it also does to report an error.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from commlib.messaging.endpoint import Endpoint
from commlib.messaging.engine import Engine
from commlib.messaging.link import FRAME_LANE, Link
from commlib.protocol import Transfer

_SPINS = range(64)  # polls before the first yield: about as long as a reply takes
_PATIENCE = 0.001  # then the general path takes over, and serves the other peers too
_LONG_PATIENCE = 0.004  # for a transport that moves data by itself


def linger(endpoint: Endpoint, done: Callable[[], bool]) -> bool:
    """Waits briefly for one transfer, if the engine has nothing else to do."""
    engine = endpoint.engine
    lock, idle = engine.lock, engine.backend.idle
    patience, nap = (_LONG_PATIENCE, _LONG_PATIENCE) if engine.wakes else (_PATIENCE, 0)
    if engine.moving or engine.chores:
        return False
    start = now = monotonic()
    try:
        while now - start < patience:
            idle(nap)
            now = monotonic()
            with lock:
                if engine.failure is not None:
                    return False
                if done():
                    return True
    except Exception:
        pass
    finally:
        endpoint.wait_seconds += now - start
    return False


def spin(transfer: Transfer) -> bool:
    done = transfer.done
    for _ in _SPINS:  # noqa: SIM110 - a generator would slow each poll
        if done():
            return True
    return False


def briefly(endpoint: Endpoint, transfer: Transfer, array: Any) -> bool:
    """`linger`, for a transfer that uses the array and cannot be taken back."""
    try:
        with endpoint.engine.lock:
            if transfer.done():
                return True
        return linger(endpoint, transfer.done)
    except Exception:
        return False
    except BaseException:
        with endpoint.engine.lock:
            endpoint.engine.interrupted((transfer, array))
        raise


def no_frame(engine: Engine, link: Link) -> bool:
    """A sender that gave up meanwhile may have changed its array, and says so in a frame."""
    with engine.lock, suppress(Exception):
        if link.open and link.overflow is None:
            if link.arrival is None:
                link.arrival = link.irecv(link.buffer, link.rank, FRAME_LANE)
            return not link.arrival.done()
    return False
