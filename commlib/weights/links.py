"""One subscriber, as one of the publisher's ranks sees it, with the thread that answers it.

No such thread serves two subscribers, or holds the lock while it waits for one. So a subscriber
that is slow or frozen holds up nothing else.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from commlib.communicator import Communicator
from commlib.errors import CommError, PeerError, UnsupportedType
from commlib.runtime.requests import Request, wait_any
from commlib.weights import jobs
from commlib.weights.jobs import LOG
from commlib.weights.messages import (
    ANSWERS,
    HEARTBEAT,
    MAIL,
    REQUESTS,
    WHOLES,
    Applied,
    Ask,
    Batches,
    Busy,
    Fetch,
    Hello,
    Mark,
    Next,
    Offer,
    Refusal,
    Verdict,
    decode,
    encode,
)
from commlib.weights.scheduler import Scheduler
from commlib.weights.snapshots import Snapshots, Wanted

_MOST_SENDS = 3  # batches of whole chunks in flight to one subscriber
_MOST_UNREAD = 256  # messages from one subscriber. More wait in its link's `max_buffered_bytes`.

_Request = Hello | Applied | Next | Busy | Refusal | Verdict | Batches | Ask | Fetch


@dataclass
class Standing:
    """How one subscriber counts in `Publisher.wait`. It may outlast the subscriber's link."""

    version: int | None = None  # the one that it has applied, of this publisher's
    name: str | None = None  # if the subscriber has chosen one
    counts_when_gone: bool = True


@dataclass
class Shared:
    """What a publisher rank's threads share. `changed` guards it, and is told of each change."""

    feed: bytes  # the publisher's identity
    snapshots: Snapshots
    timeout: float
    changed: threading.Condition = field(default_factory=threading.Condition)
    links: list[Link] = field(default_factory=list)
    standings: defaultdict[bytes, Standing] = field(default_factory=lambda: defaultdict(Standing))
    # Only on rank 0:
    absences: dict[str, str] = field(default_factory=dict)  # why a vLLM server is not connected
    scheduler: Scheduler = field(default_factory=Scheduler)
    offers: dict[int, Offer] = field(default_factory=dict)  # by version
    mail: deque[tuple[Link, Any]] = field(default_factory=deque)

    def connected(self) -> dict[bytes, Link]:
        """Gives the working links, by subscriber's identity. The caller holds the lock."""
        return {link.identity: link for link in self.links if link.identity and not link.has_ended}

    def holders(self, version: int | None) -> list[bytes]:
        """Gives the subscribers that count as having a version. The caller holds the lock."""
        here = self.connected()
        return [
            who
            for who, own in self.standings.items()
            if own.version == version and (own.counts_when_gone or who in here)
        ]


@dataclass
class Unreadable:
    """Stands in the mail for a message that this process cannot rebuild."""

    error: UnsupportedType


class Link:
    def __init__(self, shared: Shared, both: Communicator) -> None:
        self._shared, self._both = shared, both
        self.name, self.identity = "", b""
        self.unread = 0
        self.verdict: Verdict | None = None
        self._answered = self._offered = 0  # bytes, which two threads count
        self.has_ended = False
        self._batches: dict[int, list[list[Wanted]]] = {}  # by the subscriber's rank
        self._sends: deque[Request] = deque()
        self._asked: tuple[bytes, float] | None = None  # a waiting Next's layout, and its deadline
        self.thread = jobs.start("serve", self._run)

    def bytes_sent(self) -> int:
        return self._answered + self._offered

    def end(self, reason: str) -> None:
        self._both.abort(reason)
        self._mark_ended()

    def _mark_ended(self) -> None:
        with self._shared.changed:
            self.has_ended, self._asked = True, None
            self._shared.scheduler.leave(self, monotonic())
            self._shared.changed.notify_all()

    def _run(self) -> None:
        try:
            for rank, tag, message in self._incoming():
                with suppress(PeerError):  # a rank that has closed may have said more before that
                    self._post(message) if tag == MAIL else self._answer(rank, message)
            self._mark_ended()
        except Exception as error:
            log = LOG.info if self.has_ended else LOG.warning
            log("commlib: dropped the subscriber %s: %s", self.name, jobs.fault_of(error)[1])
            self.end(f"the publisher dropped this subscriber: {error}")
        with suppress(CommError):
            self._both.close(timeout=jobs.CLOSE_SECONDS)
        with self._shared.changed:
            self._shared.links.remove(self)
        self._batches.clear()  # as its unread messages keep this object alive
        self._sends.clear()

    def _incoming(self) -> Iterator[tuple[int, int, Any]]:
        """Gives each message with its sender and tag, until all the senders have gone."""
        both, first = self._both, self._both.remote_ranks[0]
        patience = max(self._shared.timeout, 4 * HEARTBEAT) if both.rank == 0 else math.inf
        yield first, REQUESTS, both.recv(first, tag=REQUESTS, timeout=patience)  # its Hello
        tags = (REQUESTS, MAIL) if both.rank == 0 else (REQUESTS,)
        unposted = [(rank, tag) for rank in both.remote_ranks for tag in tags]
        pending: dict[Request, tuple[int, int]] = {}
        while True:
            is_here = any(tag == REQUESTS for _, tag in [*unposted, *pending.values()])
            is_full = is_here and self.unread >= _MOST_UNREAD
            waiting, unposted = unposted, []
            for rank, tag in waiting:
                if tag == MAIL and is_full:
                    unposted.append((rank, tag))
                    continue
                with suppress(PeerError):
                    request = both.irecv(rank, tag=tag, device="cpu" if tag == MAIL else None)
                    pending[request] = rank, tag
            if not (pending or unposted):
                return
            for request in wait_any(pending, patience)[0]:
                rank, tag = pending.pop(request)
                with suppress(PeerError):
                    yield rank, tag, self._message(request, rank, tag)
                    unposted.append((rank, tag))

    def _message(self, request: Request, rank: int, tag: int) -> Any:
        try:
            return request.wait()
        except PeerError:
            raise
        except CommError:  # its arrays are CuPy's, or of a framework that is not here
            try:
                return self._both.recv(rank, tag=tag, framework="numpy")
            except UnsupportedType as error:  # no later message can pass it, so the link must end
                self._post(Unreadable(error))
                raise

    def _post(self, message: Any) -> None:
        with self._shared.changed:
            self._shared.mail.append((self, message))
            self.unread += 1
            self._shared.changed.notify_all()

    def _own_version(self, mark: Mark | None) -> int | None:
        return mark[1] if mark is not None and mark[0] == self._shared.feed else None

    def _answer(self, rank: int, data: Any) -> None:
        shared, both = self._shared, self._both
        match decode(data, _Request):
            case Ask(version, batch, bases):
                answer = shared.snapshots.answer(version, self._batches[rank][batch], bases)
                self._answered += len(data := encode(answer))
                both.isend(data, rank, tag=ANSWERS)
            case Fetch(version, batch, numbers):
                if len(self._sends) == _MOST_SENDS:
                    self._sends.popleft().wait()
                chunks = [self._batches[rank][batch][number] for number in numbers]
                wholes = shared.snapshots.wholes(version, chunks)
                self._answered += sum([each.nbytes for each in wholes])
                self._sends.append(both.isend(wholes, rank, tag=WHOLES))
            case Batches(layout, batches):
                wanted = partial(Wanted, layout)
                self._batches[rank] = [list(map(wanted, batch)) for batch in batches]
            case Next() as ask:
                self._ask(ask)
            case Busy():
                with shared.changed:
                    shared.scheduler.note_progress(self, monotonic())
            case Applied(mark):
                with shared.changed:
                    shared.standings[self.identity].version = self._own_version(mark)
                    shared.changed.notify_all()
            case Refusal(text):
                LOG.warning("commlib: %s", text)
            case Verdict() as verdict:
                with shared.changed:
                    self.verdict = verdict
                    shared.changed.notify_all()
            case Hello(name, identity, counts_when_gone, is_named):
                with shared.changed:
                    former = [link for link in shared.links if link.identity == identity]
                    self.name, self.identity = name, identity
                    own = shared.standings[identity]
                    own.name = name if is_named else None
                    for other in shared.standings.values():
                        if is_named and other.name == name and other is not own:
                            other.counts_when_gone = False  # as this one may be its successor
                    if not counts_when_gone:  # it may be another process, with other weights
                        own.version, own.counts_when_gone = None, False
                    shared.changed.notify_all()
                for link in former:
                    link.end("the subscriber has connected again")

    def _ask(self, ask: Next) -> None:
        shared, after, now = self._shared, self._own_version(ask.after), monotonic()
        bounds = [ask.at_least, None if after is None else after + 1]
        least = max([bound for bound in bounds if bound is not None], default=-math.inf)
        with shared.changed:
            if not self.has_ended:
                base = self._own_version(ask.base)
                shared.scheduler.ask(self, base, least if ask.is_wanted else None, now)
                self._asked = ask.layout, now + HEARTBEAT * (ask.is_wanted and ask.waits)
                shared.changed.notify_all()

    def due_at(self) -> float:
        """Says when the waiting `Next` must be answered. Call it, and `take_offer`, locked."""
        if self._asked is None:
            return math.inf
        return self._asked[1] if self._shared.scheduler.lease(self) is None else -math.inf

    def take_offer(self) -> Offer | None:
        assert self._asked is not None
        (layout, _), self._asked = self._asked, None
        if (version := self._shared.scheduler.lease(self)) is None:
            return None
        offer = self._shared.offers[version]
        return msgspec.structs.replace(offer, catalog=b"") if offer.layout == layout else offer

    def send_offer(self, offer: Offer | None) -> None:
        data = encode(offer)
        self._offered += 0 if offer is None else len(data)  # a heartbeat does not count
        with suppress(CommError):
            self._both.isend(data, self._both.remote_ranks[0], tag=ANSWERS)
