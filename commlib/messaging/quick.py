"""The short path: one small host array, sent or received while nothing else is going on.

It makes no operation, header or layout, so a new shape costs no more than an old one. Whenever
anything is unusual, errors included, it changes nothing and leaves the call to the general path.
"""

from __future__ import annotations

from collections.abc import Callable
from struct import error as StructError
from time import monotonic
from typing import Any

import numpy as np

from commlib.arrays import ADAPTERS, adapter_named
from commlib.arrays.dtypes import BY_NAME, NAMES, NUMERIC
from commlib.errors import CommError
from commlib.messaging.endpoint import Endpoint
from commlib.messaging.link import FRAME_LANE, OVERHEAD, WINDOW, reap
from commlib.protocol import Transfer
from commlib.wire.frames import ARRAY, ARRAY_PREFIX, FRAMEWORK_NAMES, MAX_TAG
from commlib.wire.header import SMALL

_CODES = {name: code for code, name in enumerate(NUMERIC)}
_PACK = [prefix.pack for prefix in ARRAY_PREFIX]
_UNPACK = [prefix.unpack_from for prefix in ARRAY_PREFIX]
_START = [prefix.size for prefix in ARRAY_PREFIX]
_HALF_WINDOW = WINDOW // 2
_UNASKED_SENDS = 16
_SPINS = range(64)  # polls before the first yield: about as long as a reply takes
_PATIENCE = 0.001  # then the general path takes over, and serves the other peers too

ndarray = np.ndarray


def linger(endpoint: Endpoint, done: Callable[[], bool]) -> bool:
    """Waits briefly for one transfer, if the engine has nothing else to do."""
    engine = endpoint.engine
    lock, idle, nap = engine.lock, engine.backend.idle, _PATIENCE * engine.wakes
    if engine.moving or engine.chores:
        return False
    start = now = monotonic()
    try:
        while now - start < _PATIENCE:
            idle(nap)
            now = monotonic()
            with lock:
                if engine.failure is not None:
                    return False
                if done():
                    return True
    except Exception:  # the general path will meet it again, and report it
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


def send(endpoint: Endpoint, obj: Any, dst: int, tag: int) -> bool:
    """True if the array has been sent."""
    try:
        link = endpoint.ready_links[dst]
        if type(dst) is not int or type(tag) is not int or tag > MAX_TAG:
            return False
        if type(obj) is ndarray:
            framework, code, shape, adapter = 0, _CODES[NAMES[obj.dtype]], obj.shape, None
        elif (adapter := ADAPTERS.get(type(obj))) is not None:
            name, dtype, shape, on_gpu = adapter.describe(obj)
            if on_gpu:
                return False
            framework, code = FRAMEWORK_NAMES.index(name), _CODES[dtype]
        else:
            return False
        nbytes, engine = obj.nbytes, endpoint.engine
        if nbytes > SMALL or nbytes > engine.limit:
            return False
        ndim = len(shape)
        frame = _PACK[ndim](ARRAY, framework, code, ndim, tag, endpoint.group, *shape) + (
            obj.tobytes() if adapter is None else adapter.tobytes(obj)
        )
    except (LookupError, TypeError, StructError):
        return False
    with engine.lock:
        if link.backlog or link.credit <= 0 or not link.open:
            return False
        try:
            sending = link.sending
            sending.append(link.isend(frame, link.rank, FRAME_LANE))
            # The rest happens while the frame is on its way.
            link.credit -= len(frame) + OVERHEAD
            if link.arrival is None and link.overflow is None:
                link.arrival = link.irecv(link.buffer, link.rank, FRAME_LANE)
            if len(sending) > _UNASKED_SENDS:
                reap(sending)
        except Exception as error:
            engine.broke(link, error)
            engine.check()
        endpoint.messages_sent += 1
        endpoint.bytes_sent += nbytes
    engine.calls += 1
    if engine.dozing:
        engine.kick()
    return True


def receive(endpoint: Endpoint, src: int, tag: int, out: Any, again: bool = False) -> Any:
    """The array, or None."""
    if type(src) is not int or type(tag) is not int or tag > MAX_TAG:
        return None
    link = endpoint.ready_links.get(src)
    if link is None:
        return None
    engine, group = endpoint.engine, endpoint.group
    with engine.lock:
        if (
            link.posted
            or link.overflow
            or not link.open
            or engine.matcher.posted_any
            or (link.inbox and (group, tag) in link.inbox)
        ):
            return None
        buffer, arrival = link.buffer, link.arrival
        try:
            if arrival is None:
                arrival = link.arrival = link.irecv(buffer, link.rank, FRAME_LANE)
            arrived = arrival.done() if engine.wakes else spin(arrival)
        except Exception:
            return None
        if arrived:
            if buffer[0] != ARRAY:
                return None
            try:
                ndim = buffer[3]
                fields = _UNPACK[ndim](buffer)
                if fields[4] != tag or fields[5] != group:
                    return None
                values = ndarray(fields[6:], BY_NAME[NUMERIC[fields[2]]], buffer, _START[ndim])
                nbytes = values.nbytes
                if nbytes > SMALL:
                    return None
                if out is None and not fields[1]:
                    result = values.copy()
                else:
                    result = convert(values, FRAMEWORK_NAMES[fields[1]], NUMERIC[fields[2]], out)
                    if result is None:
                        return None
            except (LookupError, TypeError, ValueError):
                return None
            link.arrival = None
            endpoint.messages_received += 1
            endpoint.bytes_received += nbytes
            engine.calls += 1
            link.owed += _START[ndim] + nbytes + OVERHEAD
            if link.owed + link.held >= _HALF_WINDOW:
                engine.attempt(link, link.settle)
            return result
    if again or link.backlog or not linger(endpoint, arrival.done):
        return None
    return receive(endpoint, src, tag, out, True)


def convert(values: Any, framework: str, dtype: str, out: Any) -> Any:
    """A copy of a host array in `out` or else in its framework, or None if that is not simple."""
    if type(out) is ndarray and out.flags.carray:
        if out.shape != values.shape or out.dtype != values.dtype:
            return None
        out[...] = values
        return out
    try:
        if out is None:
            adapter = adapter_named(framework)
            usable = adapter.on_host and adapter.holds(dtype) is None
            return adapter.wrap(values.copy()) if usable else None
        own = ADAPTERS.get(type(out))
        if not own or own.describe(out)[1:] != (dtype, values.shape, False) or own.unwritable(out):
            return None
    except CommError:
        return None
    own.target(out)[...] = values
    own.changed(out)
    return out
