"""The short path: one host array, or a tree of small ones, while nothing else is going on.

It makes no layout, so a new shape costs no more than an old one. Whenever anything is
unusual, errors included, it changes nothing and leaves the call to the general path.
"""

from __future__ import annotations

from math import prod
from struct import error as StructError
from typing import Any

import numpy as np

from commlib.arrays import ADAPTERS, wrapper
from commlib.arrays.dtypes import BY_NAME, NAMES, NUMERIC, Array, bytes_of
from commlib.arrays.memory import allocate
from commlib.messaging.endpoint import Endpoint
from commlib.messaging.link import FRAME_LANE, OVERHEAD, WINDOW, Link, lane_of, reap
from commlib.messaging.operations import ArrayReceive, ArraySend
from commlib.messaging.polling import briefly, linger, no_frame, spin
from commlib.protocol import MAX_TRANSFER, Bytes
from commlib.wire import compact
from commlib.wire.frames import ARRAY, ARRAY_PREFIX, FRAMEWORK_NAMES, MAX_TAG, SERIAL
from commlib.wire.header import SMALL
from commlib.wire.tree import Flat

_CODES = {name: code for code, name in enumerate(NUMERIC)}
_FRAMEWORKS = {name: code for code, name in enumerate(FRAMEWORK_NAMES)}
_PACK = [prefix.pack for prefix in ARRAY_PREFIX]
_UNPACK = [prefix.unpack_from for prefix in ARRAY_PREFIX]
_START = [prefix.size for prefix in ARRAY_PREFIX]
_HALF_WINDOW = WINDOW // 2
_UNASKED_SENDS = 16
_TINY = 4096  # above this, an extra copy or a frame kept for long costs more than avoiding it

ndarray = np.ndarray


def send(endpoint: Endpoint, obj: Any, dst: int, tag: int, top: int = MAX_TAG) -> bool:
    """True if the array has been sent. `top` is the highest tag allowed."""
    try:
        link = endpoint.ready_links[dst]
        if type(dst) is not int or type(tag) is not int or tag > top:
            return False
        data: Bytes
        if type(obj) is ndarray and (nbytes := obj.nbytes) <= _TINY:
            framework, dtype, shape, data = 0, NAMES[obj.dtype], obj.shape, obj.tobytes()
        else:
            adapter = ADAPTERS.get(type(obj))
            if adapter is None or (plain := adapter.plain(obj)) is None:
                return False
            framework, (dtype, shape, data) = _FRAMEWORKS[adapter.name], plain
            nbytes = len(data)
        ndim, engine = len(shape), endpoint.engine
        frame = _PACK[ndim](ARRAY, framework, _CODES[dtype], ndim, tag, endpoint.group, *shape)
    except (LookupError, TypeError, StructError):
        return False
    small = nbytes <= SMALL
    if nbytes > engine.limit or not (small or nbytes <= MAX_TRANSFER):
        return False
    if small:
        return _post(endpoint, link, frame + data, nbytes)
    return _send_large(endpoint, link, tag, frame, data, obj)


def send_tree(endpoint: Endpoint, flat: Flat, dst: int, tag: int) -> bool:
    """True if the message has been sent."""
    link = endpoint.ready_links.get(dst) if type(dst) is int else None
    if link is None:
        return False
    frame = compact.pack(flat, (endpoint.group, tag), endpoint.engine.limit)
    return frame is not None and _post(endpoint, link, frame, flat.small_bytes)


def _post(endpoint: Endpoint, link: Link, frame: Bytes, nbytes: int) -> bool:
    engine = endpoint.engine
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
            if len(sending) > _UNASKED_SENDS or (nbytes > _TINY and not engine.wakes):
                reap(sending)
        except Exception as error:
            engine.broke(link, error)
            engine.check()
        except BaseException:
            engine.interrupted()
            raise
        endpoint.messages_sent += 1
        endpoint.bytes_sent += nbytes
    engine.calls += 1
    if engine.dozing:
        engine.kick()
    return True


def _send_large(
    endpoint: Endpoint, link: Link, tag: int, prefix: bytes, data: Bytes, array: Any
) -> bool:
    engine, nbytes = endpoint.engine, len(data)
    with engine.lock:
        if link.backlog or link.credit <= 0 or not link.open:
            return False
        try:
            serial = link.serial = link.serial + 1
            frame = prefix + SERIAL.pack(serial)
            link.sending.append(link.isend(frame, link.rank, FRAME_LANE))
            transfer = link.isend(data, link.rank, lane_of(serial))
            link.credit -= len(frame) + OVERHEAD
            if link.arrival is None and link.overflow is None:
                link.arrival = link.irecv(link.buffer, link.rank, FRAME_LANE)
            if len(link.sending) > _UNASKED_SENDS:
                reap(link.sending)
        except Exception as error:
            engine.broke(link, error)
            engine.check()
        except BaseException:
            engine.interrupted(array)
            raise
        endpoint.messages_sent += 1
        endpoint.bytes_sent += nbytes
    engine.calls += 1
    if not (briefly(endpoint, transfer, array) and link.open):
        op = ArraySend(endpoint, link, tag, transfer, array)
        op.serial = serial
        _finish(endpoint, op, nbytes)
    return True


def receive(
    endpoint: Endpoint,
    src: int,
    tag: int,
    out: Any,
    top: int = MAX_TAG,
    largest: int = MAX_TRANSFER,
    again: bool = False,
) -> Any:
    """The array, or None."""
    if type(src) is not int or type(tag) is not int or tag > top:
        return None
    link = endpoint.ready_links.get(src)
    if link is None:
        return None
    engine, group, transfer = endpoint.engine, endpoint.group, None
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
            try:
                kind, ndim = buffer[0], buffer[3]
                if kind == ARRAY:
                    fields = _UNPACK[ndim](buffer)
                    if fields[4] != tag or fields[5] != group:
                        return None
                    shape, name, length = fields[6:], NUMERIC[fields[2]], _START[ndim]
                    dtype = BY_NAME[name]
                    nbytes = prod(shape) * dtype.itemsize
                    if nbytes <= SMALL:
                        values = ndarray(shape, dtype, buffer, length)
                        if out is not None:
                            result = fill(out, values, name)
                        elif fields[1]:
                            result = wrapper(FRAMEWORK_NAMES[fields[1]], name)(values.copy())
                        else:
                            result = values.copy()
                        length += nbytes
                    else:
                        (serial,) = SERIAL.unpack_from(buffer, length)
                        lane, length = lane_of(serial), length + SERIAL.size
                        if nbytes > min(engine.limit, largest) or lane in link.unposted:
                            return None
                        result, into = room(FRAMEWORK_NAMES[fields[1]], name, shape, out)
                        transfer = link.irecv(into, link.rank, lane)
                        link.seen = serial
                elif out is None:
                    result, length, nbytes = compact.unpack(buffer, (group, tag), engine.limit)
                else:
                    return None
                if result is None:
                    return None
            except Exception:
                return None
            except BaseException:
                if buffer[0] == ARRAY:  # a tree's frame is only read
                    engine.interrupted(out)
                raise
            link.arrival = None
            endpoint.messages_received += 1
            endpoint.bytes_received += nbytes
            engine.calls += 1
            link.owed += length + OVERHEAD
            if link.owed + link.held >= _HALF_WINDOW:
                engine.attempt(link, link.settle)
            if transfer is None:
                return result
    if transfer is not None:
        if not (briefly(endpoint, transfer, result) and no_frame(engine, link)):
            _finish(endpoint, ArrayReceive(endpoint, link, tag, transfer, result), nbytes)
        if out is not None:
            ADAPTERS[type(out)].changed(out)
        return result
    if again or link.backlog or not linger(endpoint, arrival.done):
        return None
    return receive(endpoint, src, tag, out, top, largest, True)


def _finish(endpoint: Endpoint, op: ArraySend | ArrayReceive, nbytes: int) -> None:
    """Hands a large array's transfer over to the engine."""
    engine = endpoint.engine
    with engine.lock:
        if engine.failure is not None:
            engine.abandon(op)
            engine.check()
        if isinstance(op, ArraySend) and op.link.goodbye is not None:
            op.end_if_dropped(op.link.goodbye)
        engine.start(op, nbytes)
    endpoint.complete(op, engine.timeout)


def room(framework: str, dtype: str, shape: tuple[int, ...], out: Any) -> tuple[Any, memoryview]:
    """The result and its bytes, for a large array. LookupError if that is not simple."""
    if out is None:
        wrap, values = wrapper(framework, dtype), allocate(shape, BY_NAME[dtype])
        return wrap(values), bytes_of(values)
    plain = ADAPTERS[type(out)].plain(out)
    if plain is not None and plain[:2] == (dtype, shape) and not plain[2].readonly:
        return out, plain[2]
    raise LookupError


def fill(out: Any, values: Array, dtype: str) -> Any:
    """`out` with a small array's values in it, or None if that is not simple."""
    if type(out) is ndarray:
        if out.shape != values.shape or out.dtype != values.dtype or not out.flags.carray:
            return None
        out[...] = values
        return out
    own = ADAPTERS.get(type(out))
    if own is None or (plain := own.plain(out)) is None:
        return None
    if plain[0] != dtype or plain[1] != values.shape or plain[2].readonly:
        return None
    plain[2][:] = values.tobytes()
    own.changed(out)
    return out
