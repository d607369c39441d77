"""A publisher rank's background: a thread that admits subscribers, and a few for each of them.

No thread serves two subscribers, and none holds the lock while it waits for one. So a subscriber
that is slow or frozen holds up only its own threads.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from commlib.communicator import Communicator, Listener
from commlib.errors import CommError, PeerError, UnsupportedType
from commlib.runtime.requests import Request, wait_any
from commlib.weights import jobs, messages
from commlib.weights.jobs import LOG
from commlib.weights.messages import (
    HEARTBEAT,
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
    decode,
    encode,
)
from commlib.weights.scheduler import Scheduler
from commlib.weights.snapshots import Snapshots, Wanted

_POLL_SECONDS = 0.05
_MOST_SENDS = 3  # batches of whole chunks in flight to one subscriber
_MOST_UNREAD = 64  # messages from one subscriber. More wait in its link's `max_buffered_bytes`.


@dataclass(frozen=True, slots=True)
class SubscriberInfo:
    """One of `Publisher.subscribers()`."""

    name: str
    version: int | None  # the one that it has applied, of this publisher's
    bytes_sent: int  # by this rank, since the subscriber connected


class Server:
    """`changed` guards all that the threads share, and is notified of every change."""

    def __init__(
        self, private: Communicator, listener: Listener, feed: bytes, deltas: bool, timeout: float
    ) -> None:
        self._private, self._listener = private, listener
        self.feed, self.timeout = feed, timeout
        self.snapshots = Snapshots(deltas)
        self.changed = threading.Condition()
        self.links: list[Link] = []
        self.applied: dict[bytes, int | None] = {}  # by identity, also of some that have left
        self.failure: CommError | None = None  # of this rank's own job
        # Only on rank 0:
        self.scheduler = Scheduler()
        self.offers: dict[int, Offer] = {}  # by version
        self.mail: deque[tuple[Link, Any]] = deque()
        self._stopping = threading.Event()
        self._thread = jobs.start("admit", self._admit)

    def _admit(self) -> None:
        try:
            while not self._private.all_reduce(
                self._stopping.wait(_POLL_SECONDS), op="max", timeout=math.inf
            ):
                if (both := self._listener.poll()) is not None:
                    with self.changed:
                        self.links.append(Link(self, both))
        except CommError as error:
            with self.changed:
                self.failure = error
                self.changed.notify_all()
            self._listener.close()
            self._end_links(f"the publisher failed: {error}")

    def _end_links(self, reason: str) -> list[Link]:
        with self.changed:
            links = list(self.links)
        for link in links:
            link.end(reason)
        return links

    def commit(self, offer: Offer | None) -> None:
        """Offers a version that every rank has copied. None gives the claimed slot up."""
        with self.changed:
            self.scheduler.commit(None if offer is None else offer.mark[1], monotonic())
            if offer is not None:
                self.offers[offer.mark[1]] = offer
            self.offers = {v: each for v, each in self.offers.items() if v in self.scheduler.slots}
            self.changed.notify_all()

    def forget_those_who_left(self) -> None:
        with self.changed:
            here = {link.identity for link in self.links}
            self.applied = {who: version for who, version in self.applied.items() if who in here}

    def subscribers(self) -> list[SubscriberInfo]:
        with self.changed:
            return [
                SubscriberInfo(link.name, self.applied.get(link.identity), link.bytes_sent())
                for link in self.links
                if link.identity and not link.has_ended
            ]

    def close(self, is_collective: bool) -> None:
        self._stopping.set()
        if not is_collective:
            self._private.abort("the publisher was closed")
        self._thread.join()
        self._listener.close()
        end = monotonic() + jobs.CLOSE_SECONDS
        for link in self._end_links("the publisher has closed"):
            link.thread.join(max(end - monotonic(), 0))
        self.snapshots.free()
        self._private.close()


class Link:
    """One subscriber, as one of the publisher's ranks sees it."""

    def __init__(self, server: Server, both: Communicator) -> None:
        self._server, self._both = server, both
        self.name, self.identity = "", b""
        self.unread = 0
        self.has_ended = False
        self._batches: dict[int, list[list[Wanted]]] = {}  # by the subscriber's rank
        self._sends: deque[Request] = deque()
        self.thread = jobs.start("serve", self._run)

    def bytes_sent(self) -> int:
        return self._both.stats().bytes_sent

    def end(self, reason: str) -> None:
        self._both.abort(reason)
        self._mark_ended()

    def _mark_ended(self) -> None:
        with self._server.changed:
            self.has_ended = True
            self._server.scheduler.leave(self, monotonic())
            self._server.changed.notify_all()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            log = LOG.info if isinstance(error, PeerError) or self.has_ended else LOG.warning
            log("commlib: dropped the subscriber %s: %s", self.name, jobs.fault_of(error)[1])
            self.end(f"the publisher dropped this subscriber: {error}")

    def _run(self) -> None:
        self._guarded(self._serve)
        with suppress(CommError):
            self._both.close(timeout=jobs.CLOSE_SECONDS)
        with self._server.changed:
            self._server.links.remove(self)
        self._batches.clear()  # as its unread messages keep this object alive
        self._sends.clear()

    def _serve(self) -> None:
        server, both = self._server, self._both
        hello = decode(both.recv(both.remote_ranks[0], tag=messages.REQUESTS), Hello)
        with server.changed:
            former = [link for link in server.links if link.identity == hello.identity]
            self.name, self.identity = hello.name, hello.identity
        for link in former:
            link.end("the subscriber has connected again")
        works = {"leases": self._lease, "mail": self._collect_mail} if both.rank == 0 else {}
        threads = [jobs.start(name, partial(self._guarded, work)) for name, work in works.items()]
        self._guarded(self._answer_requests)
        self._mark_ended()
        for thread in threads:
            thread.join()

    def _incoming(self, tag: int, timeout: float = math.inf) -> Iterator[tuple[int, Any]]:
        """Gives the subscriber's messages with their senders, until all its ranks have gone."""
        both, device = self._both, "cpu" if tag == messages.MAIL else None
        pending: dict[Request, int] = {}
        senders = list(both.remote_ranks)
        while True:
            for sender in senders:
                with suppress(PeerError):
                    pending[both.irecv(sender, tag=tag, device=device)] = sender
            if not pending:
                return
            senders = []
            for request in wait_any(pending, timeout)[0]:
                sender = pending.pop(request)
                try:
                    message = request.wait()
                except PeerError:
                    continue
                except CommError:  # its arrays are CuPy's, or of a framework that is not here
                    message = both.recv(sender, tag=tag, framework="numpy")
                senders.append(sender)
                yield sender, message

    def _own_version(self, mark: Mark | None) -> int | None:
        return mark[1] if mark is not None and mark[0] == self._server.feed else None

    def _answer_requests(self) -> None:
        for rank, data in self._incoming(messages.REQUESTS):
            with suppress(PeerError):  # a rank that has closed may have said more before that
                self._answer(rank, decode(data, Ask | Fetch | Batches | Applied))

    def _answer(self, rank: int, request: Ask | Fetch | Batches | Applied) -> None:
        server, both = self._server, self._both
        if isinstance(request, Ask):
            chunks = self._batches[rank][request.batch]
            answer = server.snapshots.answer(request.version, chunks, request.bases)
            both.isend(encode(answer), rank, tag=messages.ANSWERS)
        elif isinstance(request, Fetch):
            if len(self._sends) == _MOST_SENDS:
                self._sends.popleft().wait()
            chunks = [self._batches[rank][request.batch][number] for number in request.chunks]
            wholes = server.snapshots.wholes(request.version, chunks)
            self._sends.append(both.isend(wholes, rank, tag=messages.WHOLES))
        elif isinstance(request, Batches):
            wanted = partial(Wanted, request.layout)
            self._batches[rank] = [list(map(wanted, batch)) for batch in request.batches]
        else:
            with server.changed:
                server.applied[self.identity] = self._own_version(request.mark)
                server.changed.notify_all()

    def _lease(self) -> None:
        server = self._server
        for rank, data in self._incoming(messages.LEASES, max(server.timeout, 4 * HEARTBEAT)):
            message = decode(data, Next | Busy | Refusal)
            if isinstance(message, Next):
                with suppress(PeerError):
                    self._both.isend(encode(self._offer(message)), rank, tag=messages.LEASES)
            elif isinstance(message, Busy):
                with server.changed:
                    server.scheduler.note_progress(self, monotonic())
            else:
                LOG.warning("commlib: %s", message.text)

    def _offer(self, ask: Next) -> Offer | None:
        server, scheduler = self._server, self._server.scheduler
        after = self._own_version(ask.after)
        bounds = [ask.at_least, None if after is None else after + 1]
        least = max([bound for bound in bounds if bound is not None], default=-math.inf)
        with server.changed:
            if self.has_ended:
                return None
            base = self._own_version(ask.base)
            scheduler.ask(self, base, least if ask.is_wanted else None, monotonic())
            server.changed.notify_all()  # as the end of this lease may have started another
            if ask.is_wanted and ask.waits:
                server.changed.wait_for(lambda: scheduler.lease(self) is not None, HEARTBEAT)
            if (version := scheduler.lease(self)) is None:
                return None
            offer = server.offers[version]
        return msgspec.structs.replace(offer, catalog=b"") if offer.layout == ask.layout else offer

    def _collect_mail(self) -> None:
        try:
            for _, message in self._incoming(messages.MAIL):
                self._post(message)
        except UnsupportedType as error:  # no later message can pass it, so the link must end
            self._post(Unreadable(error))
            raise

    def _post(self, message: Any) -> None:
        changed = self._server.changed
        with changed:
            self._server.mail.append((self, message))
            self.unread += 1
            changed.notify_all()
            changed.wait_for(lambda: self.unread < _MOST_UNREAD or self.has_ended)


@dataclass
class Unreadable:
    """Stands in the mail for a message that this process cannot rebuild."""

    error: UnsupportedType
