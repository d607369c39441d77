"""Fixed-shape channels: the header travels once, when the channel opens.

Each channel has a lane. A message is a lead transfer (inline arrays, then any scalars) and the
host payloads. GPU payloads go to the collectives' link, in the caller's order. A message that is
all on the GPU has no lead, so the host takes no part and a CUDA graph can capture it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import numpy as np

from commlib.arrays import ADAPTERS, wrapper
from commlib.arrays.adapter import Spec, show
from commlib.arrays.dtypes import as_bytes
from commlib.errors import (
    CommError,
    CommTimeout,
    MismatchError,
    PeerError,
    ProtocolError,
    UsageError,
)
from commlib.messaging import quick
from commlib.messaging.endpoint import Endpoint
from commlib.messaging.landing import Landing, Wanted
from commlib.messaging.link import FIRST_CHANNEL_LANE, Link, pieces, reap
from commlib.messaging.operations import Operation
from commlib.messaging.parcel import Parcel, enter_streams
from commlib.messaging.polling import briefly, linger, no_frame, spin
from commlib.messaging.site import Site
from commlib.protocol import LANES, MAX_TRANSFER, Bytes, Span, Transfer
from commlib.wire.frames import CHANNEL_TAG
from commlib.wire.header import Layout, layout_of, leaves
from commlib.wire.scalars import decode_scalars, encode
from commlib.wire.tree import Flat

_UNCONFIRMED_SENDS = 8  # small sends return early, up to this many per peer
_SPARE_SCALAR_BYTES = 4096
_NO_SCALARS = bytes(4)
_GRACE_SECONDS = 0.5  # a departed peer's last transfers may still be landing


class _Channel:
    _direction: str

    def __init__(self, endpoint: Endpoint, link: Link, lane: int, layout: Layout, room: int):
        self._endpoint, self._engine, self._link = endpoint, endpoint.engine, link
        self._lane, self._layout, self._room = lane, layout, room
        self._has_lead = bool(not layout.gpu_sizes or layout.packed_bytes or layout.large or room)
        # One host array needs none of the general steps.
        lone = layout.tree == 0 and 0 < layout.nbytes <= MAX_TRANSFER and not layout.specs[0][3]
        self._spec = layout.specs[0] if lone and endpoint.trace is None else None
        self._large = bool(layout.large)
        self._lone_on_gpu = bool(layout.tree == 0 and layout.gpu_sizes and endpoint.trace is None)

    def _operation(self, call: str) -> Operation:
        op = Operation(self._endpoint, call)
        op.link, op.direction, op.tag = self._link, self._direction, CHANNEL_TAG
        op.layout = self._layout
        return op

    def _wait(
        self, op: Operation, done: Callable[[], bool], seconds: float, memory: object = None
    ) -> None:
        """`memory` is what a payload in flight uses. With none, giving up does no harm."""
        harmless = memory is None
        endpoint, engine, link = self._endpoint, self._engine, self._link
        start, gone_since = monotonic(), 0.0

        def ready() -> bool:
            nonlocal gone_since
            with engine.lock:
                engine.check()
                try:
                    if not link.broken and done():
                        return True
                except Exception as error:
                    engine.broke(link, error)
                reason = endpoint.departure(link)
            if reason is not None:
                gone_since = gone_since or monotonic()
                if link.broken or monotonic() - gone_since > _GRACE_SECONDS:
                    raise PeerError(f"{op}: {op.call} cannot finish, as {reason}")
            return False

        try:
            nbytes = 0 if harmless else self._layout.nbytes
            # A payload counts only once the frames are read; see `no_frame`.
            if not ((harmless and ready()) or engine.wait(ready, start + seconds, nbytes)):
                outcome = "Nothing was transferred." if harmless else "The communicator has failed."
                raise endpoint.timeout_error(op, seconds, outcome)
        except BaseException as error:
            interrupted = UsageError(f"{op}: {op.call} was interrupted in mid-transfer")
            failure = error if isinstance(error, CommError) else interrupted
            op.end(failure)
            if not harmless:
                engine.abandon((done, memory))
                engine.fail_now(failure)
            raise
        finally:
            endpoint.wait_seconds += monotonic() - start

    def _move_in_place(self, array: Any, call: str, seconds: float) -> bool:
        """The short path for one contiguous GPU array. False leaves the call to the general one."""
        endpoint, gpu, agreed = self._endpoint, self._engine.gpu, self._layout.specs[0]
        adapter = ADAPTERS.get(type(array))
        runtime = None if adapter is None else adapter.runtime(None)
        if (
            adapter is None
            or runtime is None
            or not self._link.open
            or self._engine.partings.groups
        ):
            return False
        try:
            spec = adapter.describe(array)
        except CommError:
            return False
        fits = spec == agreed if self._direction == "out" else spec[1:] == agreed[1:]
        device = gpu.own_device()
        if not (fits and runtime.is_flat(array) and adapter.device_of(array) == device):
            return False
        site = Site(gpu, endpoint.choice.stream, True)
        site.use(runtime, device)
        span = runtime.span(runtime.flat(adapter.lower(array, runtime)))
        self._on_gpu(call, [span], site, seconds)
        if self._direction == "out":
            endpoint.messages_sent += 1
            endpoint.bytes_sent += span.nbytes
        else:
            adapter.changed(array)
            endpoint.messages_received += 1
            endpoint.bytes_received += span.nbytes
        return True

    def _on_gpu(self, call: str, spans: list[Span], site: Site, seconds: float) -> None:
        whole, peer = self._endpoint.whole, self._link.rank
        assert whole.gpu_link is not None
        # Collectives that have started use the same link, and came first.
        if whole.tasks and not self._engine.wait(lambda: not whole.tasks, monotonic() + seconds):
            self._engine.fail_now(
                CommTimeout(
                    f"rank {self._endpoint.rank}: {call} timed out after {seconds:g} s behind an "
                    "unfinished collective. The communicator has failed."
                )
            )
        transfers = [(peer, span) for span in spans]
        sends, receives = (transfers, []) if self._direction == "out" else ([], transfers)
        what = f"{call} with rank {peer}"
        with self._engine.gpu.calling(whole.gpu_link, what, (peer,), site, spans) as stream:
            whole.gpu_link.exchange(sends, receives, stream)


class SendChannel(_Channel):
    """The sending end of a channel, from `Communicator.send_channel`."""

    _direction = "out"

    def send(self, obj: Any, *, timeout: float | None = None) -> None:
        """Returns when the caller may change `obj`, which may mean waiting for the receive."""
        spec, link, endpoint, engine = self._spec, self._link, self._endpoint, self._engine
        if spec is None or timeout is not None or endpoint.closed:
            pass
        elif self._large:
            if self._send_large(obj, spec):
                return
        else:
            data = None
            if type(obj) is np.ndarray and spec[0] == "numpy":
                if obj.shape == spec[2] and obj.dtype is self._layout.dtypes[0]:
                    data = obj.tobytes()
            elif (adapter := ADAPTERS.get(type(obj))) and adapter.name == spec[0]:
                plain = adapter.plain(obj)
                data = bytes(plain[2]) if plain and plain[:2] == spec[1:3] else None
            with engine.lock:
                sending = link.channel_sending
                if data and link.open and len(sending) < _UNCONFIRMED_SENDS:
                    try:
                        sending.append(link.isend(data, link.rank, self._lane))
                        if len(sending) > _UNCONFIRMED_SENDS // 2:
                            reap(sending)
                    except Exception as error:
                        engine.broke(link, error)
                        engine.check()
                    link.channel_sent += 1
                    endpoint.messages_sent += 1
                    endpoint.bytes_sent += len(data)
                    engine.calls += 1
                    return
        self._send(obj, endpoint.seconds(timeout))

    def _send_large(self, array: Any, spec: Spec) -> bool:
        link, endpoint, engine = self._link, self._endpoint, self._engine
        adapter = ADAPTERS.get(type(array))
        plain = adapter.plain(array) if adapter is not None and adapter.name == spec[0] else None
        if plain is None or plain[:2] != spec[1:3]:
            return False
        sending = link.channel_sending
        with engine.lock:
            if len(sending) >= _UNCONFIRMED_SENDS or not link.open or engine.partings.groups:
                return False
            posts = (link.isend(data, link.rank, self._lane) for data in (_NO_SCALARS, plain[2]))
            engine.attempt(link, sending.extend, posts)
            engine.check()
            link.channel_sent += 1
            flight = sending[-1]
        engine.calls += 1
        if briefly(endpoint, flight, array):
            with engine.lock:
                engine.attempt(link, reap, sending)
        else:
            self._wait(
                self._operation("channel.send"), lambda: reap(sending), engine.timeout, array
            )
        engine.check()
        endpoint.messages_sent += 1
        endpoint.bytes_sent += len(plain[2])
        return True

    def _send(self, obj: Any, seconds: float) -> None:
        endpoint, engine, link, layout = self._endpoint, self._engine, self._link, self._layout
        endpoint.check()
        if self._lone_on_gpu and self._move_in_place(obj, "channel.send", seconds):
            return
        site = Site(engine.gpu, endpoint.choice.stream, bool(layout.gpu_sizes))
        call = "a channel with host arrays or scalars" if self._has_lead else None
        parcel = Parcel(Flat(obj), site, engine.limit, call)
        if parcel.layout.header != layout.header:
            raise MismatchError(f"rank {endpoint.rank}: {_difference(layout, parcel.layout)}")
        if len(parcel.scalars) > self._room:
            raise UsageError(f"this channel has room for {self._room:,} bytes of scalars")
        op = self._operation("channel.send")
        if (reason := endpoint.departure(link)) is not None:
            op.end(error := PeerError(f"{op}: cannot send, as {reason}"))
            raise error
        if self._has_lead:
            if parcel.staging:
                engine.gpu.catch_up(parcel.staging)
            sending = link.channel_sending
            if len(sending) >= _UNCONFIRMED_SENDS:
                self._wait(op, lambda: reap(sending) or len(sending) < _UNCONFIRMED_SENDS, seconds)
            length = len(parcel.scalars).to_bytes(4, "little")
            transfers: list[Bytes] = [bytearray().join([*parcel.inline(), length, parcel.scalars])]
            transfers += [piece for data in parcel.host_payloads() for piece in pieces(data)]
            with engine.lock:
                posts = (link.isend(data, link.rank, self._lane) for data in transfers)
                engine.attempt(link, sending.extend, posts)
                link.channel_sent += 1
            engine.kick()
        if parcel.spans:
            self._on_gpu(op.call, parcel.spans, site, seconds)
        if layout.large:
            self._wait(op, lambda: reap(sending), seconds, parcel)
        engine.check()
        endpoint.messages_sent += 1
        endpoint.bytes_sent += layout.nbytes
        op.end()


def _difference(agreed: Layout, given: Layout) -> str:
    def lines(layout: Layout) -> list[str]:
        def text(leaf: int) -> str:
            if leaf < 0:
                return "a scalar"
            spec = layout.specs[leaf]
            return f"{spec[0]} {show(spec)} on the {'GPU' if spec[3] else 'host'}"

        return [f"{path} = {text(leaf)}" for path, leaf in leaves(layout.tree, "obj")] + ["no more"]

    for expected, found in zip(lines(agreed), lines(given)):
        if expected != found:
            return f"the channel carries {expected}, but the message has {found}. Nothing was sent."
    return "the message's containers, ties or GPU differ from the channel's. Nothing was sent."


class RecvChannel(_Channel):
    """The receiving end of a channel, from `Communicator.recv_channel`."""

    _direction = "in"

    def __init__(self, endpoint: Endpoint, link: Link, lane: int, layout: Layout, room: int):
        super().__init__(endpoint, link, lane, layout, room)
        # The lead lands here, never in `out`, so that a receive that times out changes nothing.
        self._lead = np.empty(layout.inline_bytes + 4 + room, np.uint8).data
        self._arrival: Transfer | None = None
        if self._spec is not None and not self._large:
            self._values = np.ndarray(self._spec[2], layout.dtypes[0], self._lead)
            self._wrap = None
            with suppress(LookupError, CommError):
                self._wrap = wrapper(*self._spec[:2])

    def recv(self, out: Any = None, *, timeout: float | None = None) -> Any:
        """The next message, in `out` if that is given."""
        spec, link, endpoint, engine = self._spec, self._link, self._endpoint, self._engine
        if spec is not None and timeout is None and link.open and not endpoint.closed:
            with engine.lock:
                try:
                    arrival = self._arrival
                    if arrival is None:
                        arrival = self._arrival = link.irecv(self._lead, link.rank, self._lane)
                    arrived = arrival.done() if engine.wakes else spin(arrival)
                except Exception:  # the general path will meet it again, and report it
                    arrival, arrived = None, False
            if arrived or (arrival is not None and linger(endpoint, arrival.done)):
                if self._large:
                    if (result := self._receive_large(out, spec)) is not None:
                        return result
                elif out is not None:
                    result = quick.fill(out, self._values, spec[1])
                elif spec[0] == "numpy":
                    result = self._values.copy()
                else:
                    result = self._wrap and self._wrap(self._values.copy())
                if result is not None:
                    self._arrival = None
                    link.channel_received += 1
                    endpoint.messages_received += 1
                    endpoint.bytes_received += self._layout.nbytes
                    engine.calls += 1
                    return result
        return self._receive(out, endpoint.seconds(timeout))

    def _receive_large(self, out: Any, spec: Spec) -> Any:
        """The array whose lead has come, or None."""
        link, endpoint, engine = self._link, self._endpoint, self._engine
        try:
            result, into = quick.room(*spec[:3], out)
        except (LookupError, CommError):
            return None
        posted: list[Transfer] = []
        with engine.lock:
            engine.check()
            engine.attempt(link, lambda: posted.append(link.irecv(into, link.rank, self._lane)))
            engine.check()
            self._arrival = None
            link.channel_received += 1
        engine.calls += 1
        if not (briefly(endpoint, posted[0], result) and no_frame(engine, link)):
            self._wait(self._operation("channel.recv"), posted[0].done, engine.timeout, result)
        if out is not None:
            ADAPTERS[type(out)].changed(out)
        endpoint.messages_received += 1
        endpoint.bytes_received += len(into)
        return result

    def _lead_arrived(self) -> bool:
        if self._arrival is None:
            self._arrival = self._link.irecv(self._lead, self._link.rank, self._lane)
        return self._arrival.done()

    def _receive(self, out: Any, seconds: float) -> Any:
        endpoint, engine, link, layout = self._endpoint, self._engine, self._link, self._layout
        endpoint.check()
        if self._lone_on_gpu and self._move_in_place(out, "channel.recv", seconds):
            return out
        site = endpoint.site()
        try:
            landing = Landing(layout, Wanted(out), site)
        except CommError as error:
            raise type(error)(f"rank {endpoint.rank}: {error}. Nothing was received.") from None
        if self._has_lead:
            site.pin()
            site.refuse_capture("a channel with host arrays or scalars")
        host = landing.host_targets()
        spans = landing.gpu_targets(site, may_allocate=True, own=False)
        op = self._operation("channel.recv")
        scalars: list[Any] = []
        transfers: deque[Transfer] = deque()
        if self._has_lead:
            self._wait(op, self._lead_arrived, seconds)
            self._arrival = None
            with engine.lock:
                targets = [piece for array in host for piece in pieces(as_bytes(array).data)]
                posts = (link.irecv(piece, link.rank, self._lane) for piece in targets)
                engine.attempt(link, transfers.extend, posts)
                link.channel_received += 1
            start = layout.inline_bytes + 4
            length = int.from_bytes(self._lead[start - 4 : start], "little")
            scalars = decode_scalars(self._lead[start : start + length], layout.scalar_count)
        elif (reason := endpoint.departure(link)) is not None:
            op.end(gone := PeerError(f"{op}: no message will come, as {reason}"))
            raise gone
        if spans:
            landing.enter_streams(site)
            self._on_gpu(op.call, spans, site, seconds)
        if host:
            self._wait(op, lambda: reap(transfers), seconds, host)
        endpoint.messages_received += 1
        endpoint.bytes_received += layout.nbytes
        op.end()
        return landing.deliver(self._lead, host, spans, scalars, site)


def open_sender(endpoint: Endpoint, dst: int, like: Any, timeout: float | None) -> SendChannel:
    endpoint.check()
    engine, link, seconds = endpoint.engine, endpoint.link(dst, "dst"), endpoint.seconds(timeout)
    flat = Flat(like, "like")
    site = endpoint.ordered_site(direct=link.rank != engine.rank)
    layout = flat.layout(any(spec[3] for spec in flat.specs) and enter_streams(flat, site))
    site.refuse_capture("opening a channel")
    room = 2 * len(encode(flat.scalars)) + _SPARE_SCALAR_BYTES if flat.scalars else 0
    if layout.nbytes + room > engine.limit:
        raise UsageError(f"like holds {layout.nbytes:,} bytes, which is past max_message_bytes")
    with engine.lock:
        lane = link.channel_lane
        if lane == LANES:
            raise UsageError(f"a rank can open {LANES - FIRST_CHANNEL_LANE:,} channels to one peer")
        link.channel_lane += 1
    send = endpoint.prepare_send(
        "send_channel", Flat((lane, layout.header, room)), dst, CHANNEL_TAG
    )
    endpoint.complete(endpoint.submit(send), seconds)
    return SendChannel(endpoint, link, lane, layout, room)


def open_receiver(endpoint: Endpoint, src: int, timeout: float | None) -> RecvChannel:
    seconds = endpoint.seconds(timeout)
    receive = endpoint.prepare_receive("recv_channel", src, CHANNEL_TAG, Wanted())
    match endpoint.complete(endpoint.post(receive), seconds):
        case (int(lane), bytes(header), int(room)) if FIRST_CHANNEL_LANE <= lane < LANES:
            layout = layout_of(header)
            if room >= 0 and layout.nbytes + room <= endpoint.engine.limit:
                return RecvChannel(endpoint, endpoint.link(src, "src"), lane, layout, room)
    raise ProtocolError(f"{receive}: the channel's description cannot be read")
