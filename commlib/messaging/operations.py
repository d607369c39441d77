"""Sends and receives in progress. Only `result` runs outside the engine's lock."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from commlib.arrays.adapter import ArraySpec
from commlib.arrays.runtime import Event
from commlib.errors import CommError, PeerError, UsageError
from commlib.messaging.landing import Landing, Wanted
from commlib.messaging.link import OVERHEAD, Link, lane_of, pieces, reap
from commlib.messaging.matching import Intake, Message
from commlib.messaging.parcel import Parcel
from commlib.messaging.site import Site
from commlib.protocol import Transfer
from commlib.wire import frames
from commlib.wire.frames import CHANNEL_TAG, MAX_TAG, Goodbye, Key
from commlib.wire.header import Layout
from commlib.wire.tree import build

if TYPE_CHECKING:
    from commlib.messaging.endpoint import Endpoint
    from commlib.messaging.gpu_order import Slot

_NAMING_SECONDS = 1.0


def tag_name(tag: int) -> str:
    return f"tag {tag}" if tag <= MAX_TAG else "a channel" if tag == CHANNEL_TAG else "a collective"


class Operation:
    """Anything that a caller can wait for."""

    finished = False
    error: CommError | None = None
    direction: str | None = None  # "in" or "out", if it has one peer
    link: Link | None = None
    tag: int | None = None
    layout: Layout | None = None

    def __init__(self, endpoint: Endpoint, call: str) -> None:
        self.endpoint = endpoint
        self.call = call
        if endpoint.trace is not None:
            endpoint.trace.begin(self)

    def end(self, error: CommError | None = None) -> None:
        if not self.finished:
            self.error = error
            self.finished = True
            if self.endpoint.trace is not None:
                self.endpoint.trace.end(self)

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error

    def awaited(self) -> str:
        """For a timeout: whom the operation waits for, if its own name does not say."""
        return ""

    def withdraw(self) -> bool:
        """Undoes the operation, if nothing of it has started."""
        return False

    def result(self, site: Site | None) -> Any:
        """The outcome, ordered on the site's streams. None means those of the call itself."""
        return None

    def __str__(self) -> str:
        endpoint = self.endpoint
        if self.direction is None:
            return f"rank {endpoint.rank}"
        arrow = "->" if self.direction == "out" else "<-"
        peer = "any rank" if self.link is None else f"rank {endpoint.rank_of(self.link)}"
        tag = "" if self.tag is None else f", {tag_name(self.tag)}"
        return f"rank {endpoint.rank} {arrow} {peer}{tag}"


class Flight(Operation):
    """Transfers that are already posted. With no link, they are a native collective's."""

    call = "transfer"
    _fault: tuple[Exception, float] | None = None

    def __init__(
        self, endpoint: Endpoint, link: Link | None, transfers: Sequence[Transfer]
    ) -> None:
        self.endpoint, self.link = endpoint, link  # not traced, as its caller is
        self.transfers = deque(transfers)

    def advance(self) -> bool:
        if self._fault is None:
            try:
                if over := reap(self.transfers):
                    self.finished = True
                return over
            except Exception as error:
                if self.link is not None:
                    raise
                # A collective's error names no rank. The link to that rank is about to.
                self._fault = error, monotonic() + _NAMING_SECONDS
        elif monotonic() > self._fault[1]:
            raise self._fault[0]
        return False


class Outgoing(Operation):
    link: Link
    direction = "out"
    serial = 0  # of its payloads

    def taken_before(self, goodbye: Goodbye) -> bool:
        return 0 < self.serial <= goodbye.seen and self.serial not in goodbye.dropped

    def end_if_dropped(self, goodbye: Goodbye) -> None:
        if not self.taken_before(goodbye):
            self.end(PeerError(f"{self}: the message was not received, as {goodbye.reason}"))


class Send(Outgoing):
    layout: Layout
    started = False
    slot: Slot | None = None

    def __init__(
        self, endpoint: Endpoint, call: str, link: Link, key: Key, parcel: Parcel, site: Site
    ) -> None:
        self.link, self.key, self.tag, self.layout = link, key, key[1], parcel.layout
        self.parcel = parcel
        self.ready: list[Event] = site.record() if parcel.spans else []
        self.transfers: deque[Transfer] = deque()
        self._site = site
        super().__init__(endpoint, call)

    def can_start(self) -> bool:
        staging = self.parcel.staging
        return self.link.credit > 0 and (not staging or all(event.done() for event in staging))

    def start(self) -> None:
        engine, link, parcel, layout = self.endpoint.engine, self.link, self.parcel, self.layout
        self.started = True
        if layout.has_payload:
            self.serial = link.serial = link.serial + 1
        if parcel.spans:
            self.slot = engine.gpu.order.propose(link, self.serial, parcel.spans, self.ready)
        stamp = 0 if self.slot is None else self.slot.stamp
        frame = frames.tree_frame(
            self.key, layout, parcel.scalars, parcel.inline(), self.serial, stamp
        )
        link.credit -= len(frame) + OVERHEAD
        link.transmit(frame)
        self.endpoint.messages_sent += 1
        self.endpoint.bytes_sent += layout.nbytes
        if not layout.has_payload:
            self.end()
            reap(link.sending)
            return
        lane = lane_of(self.serial)
        for payload in parcel.host_payloads():
            for piece in pieces(payload):
                self.transfers.append(link.isend(piece, link.rank, lane))
        engine.start(self, sum(layout.host_sizes))

    def advance(self) -> bool:
        if not reap(self.transfers):
            return False
        if self.slot is None or self.slot.event is not None or self.slot.cancelled:
            self.end()
            del self.parcel
            return True
        gpu = self.endpoint.engine.gpu
        if self.call != "isend" and gpu.order.unsent_bytes <= gpu.budget:
            self.end()  # it sends a snapshot, so the caller need not wait
        return False

    def taken_before(self, goodbye: Goodbye) -> bool:
        return super().taken_before(goodbye) and not (self.slot and self.slot.cancelled)

    def withdraw(self) -> bool:
        if not self.started:
            self.link.backlog.remove(self)
        return not self.started

    def result(self, site: Site | None) -> None:
        if self.call == "isend" and self.slot is not None and self.slot.event is not None:
            self._site.hold(self.slot.event)
            if site is not None:
                site.follow(self._site)
                site.hold(self.slot.event)


class ArrayFlight(Flight):
    """The payload of a large array on the short path."""

    link: Link

    def __init__(
        self, endpoint: Endpoint, link: Link, tag: int, transfer: Transfer, array: Any
    ) -> None:
        super().__init__(endpoint, link, [transfer])
        self.tag, self._array = tag, array


class ArraySend(ArrayFlight, Outgoing):
    call = "send"


class ArrayReceive(ArrayFlight):
    call, direction = "recv", "in"


class Receive(Operation):
    """With no link, it takes a message from any member."""

    direction = "in"
    order = 0
    message: Message | None = None

    def __init__(
        self,
        endpoint: Endpoint,
        call: str,
        link: Link | None,
        key: Key,
        wanted: Wanted,
        site: Site,
    ) -> None:
        self.link, self.key, self.tag = link, key, key[1]
        self._wanted, self._site = wanted, site
        # `out` is free from here on, whatever the caller queues before the message comes.
        self._early = call == "irecv"
        self._ready = site.record_pinned() if self._early and wanted.out is not None else []
        super().__init__(endpoint, call)

    def hopeless(self) -> PeerError | None:
        """The error to end with, if no message can come any more."""
        endpoint = self.endpoint
        if self.link is not None:
            reason = endpoint.departure(self.link)
        elif len(endpoint.members) > 1 and all(map(endpoint.departure, endpoint.other_links())):
            reason = "every other rank has closed"
        else:
            reason = None
        return None if reason is None else PeerError(f"{self}: no message will come, as {reason}")

    def take(self, message: Message) -> bool:
        """Claims the message, or ends in an error and leaves it."""
        layout, site = message.envelope.layout, self._site
        self.link, self.layout = message.link, layout
        parked = message.intake
        try:
            self._landing = landing = Landing(layout, self._wanted, site)
            if layout.has_payload and parked is None:
                host = landing.host_targets()
                spans = landing.gpu_targets(site, not self._early) if layout.gpu_sizes else []
        except (CommError, MemoryError) as error:
            kind = type(error) if isinstance(error, CommError) else UsageError
            how = "" if self._wanted.out is None else "; receive it without out="
            self.end(kind(f"{self}: {error}. The message is still waiting{how}."))
            return False
        self.message = message
        self.endpoint.messages_received += 1
        self.endpoint.bytes_received += layout.nbytes
        self._inline = bytes(message.envelope.inline)  # the link's buffer is about to be reused
        if layout.has_payload and parked is None:
            ready = self._ready if self._early or not spans else site.record()
            parked = Intake(self.endpoint.engine, message, host, spans, ready)
        if parked is None or parked.finished:
            self.end()
        else:
            parked.receive = self
        return True

    def withdraw(self) -> bool:
        if self.message is None:
            self.endpoint.engine.matcher.withdraw(self)
        return self.message is None

    def result(self, site: Site | None) -> Any:
        assert self.message is not None
        site = site or self._site
        if self._ready:
            site.start_after(self._ready)
        intake, scalars = self.message.intake, self.message.envelope.scalars
        if intake is None:
            return self._landing.deliver(self._inline, (), (), scalars, site)
        if intake.slot is not None:
            assert intake.slot.event is not None
            self._landing.enter_streams(site)
            site.hold(intake.slot.event)
            intake.slot.hand_over(site.thread)
        result = self._landing.deliver(self._inline, intake.host, intake.spans, scalars, site)
        intake.host, intake.spans = [], []
        return result


class Probe(Receive):
    def take(self, message: Message) -> bool:
        self.message, self.layout = message, message.envelope.layout
        self.end()
        return False

    def result(self, site: Site | None) -> Any:
        assert self.message is not None
        _, layout, scalars, *_ = self.message.envelope
        specs = [
            ArraySpec(shape, dtype, framework, "cuda" if gpu else "cpu")
            for framework, dtype, shape, gpu in layout.specs
        ]
        return build(layout.tree, specs, scalars)
