"""A subscriber rank's background thread, which connects, and receives each version.

The ranks go through the same steps together: the first gets an offer and shares it, all plan if
the layout is new, each pulls its chunks, and they vote. They talk over the link, so when the link
fails, all of them stop wherever they are, and connect again.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from commlib.communicator import Communicator
from commlib.errors import CommError, CommTimeout, MismatchError, PeerError
from commlib.reshard import reports
from commlib.reshard.claims import Claim
from commlib.weights import jobs, messages, plans, streams
from commlib.weights.catalog import Catalog
from commlib.weights.jobs import LOG, Fault
from commlib.weights.messages import HEARTBEAT, Applied, Hello, Mark, Offer, decode, encode
from commlib.weights.plans import Pulls, Terms
from commlib.weights.pulling import BrokenOff, Pull, Sink
from commlib.weights.staging import Receipt, Staging
from commlib.weights.streams import Arrivals

_MOST_SILENT_SECONDS = 30.0  # after which the publisher's host may have vanished
_RETRY_SECONDS, _PAUSE_SECONDS = 1.0, 0.005


@dataclass(frozen=True)
class Goal:
    """What the caller wants. Its `number` rises with each new one, alike on all ranks."""

    number: int
    claims: list[Claim] | None = None  # of `out`
    outline: bytes | None = None  # of the only tree that the claims suit, if a function made `out`
    arrivals: Arrivals | None = None  # of a stream
    after: Mark | None = None  # for a stream, a version that is not wanted again
    on_disk: bool = False  # whether versions are staged in temporary files


class Unmatched(NamedTuple):
    """A published tree for which the caller's function has not made an `out` yet."""

    outline: bytes
    catalog: Catalog
    scalars: dict[str, bytes]


@dataclass(eq=False)
class Problem:
    """Why versions do not arrive, for `update` and `stream` to raise."""

    fault: Fault
    mark: Mark | None = None  # of the version that was refused
    is_new: bool = True


@dataclass(eq=False)
class _Link:
    """One connection to a publisher, and what lasts only as long as that."""

    both: Communicator
    layout: bytes = b""
    outline: bytes = b""
    catalog: Catalog = field(default_factory=lambda: Catalog([], {}))
    planned: object = None  # what `pulls` was made for
    pulls: Pulls | MismatchError | None = None
    refusal: str = ""

    def __post_init__(self) -> None:
        self.ranks = range(len(self.both.remote_ranks), self.both.world_size)
        self.is_first = self.both.rank == self.ranks[0]

    def trade(self, letters: Sequence[Any], kind: Any) -> list[Any]:
        """An all-to-all among the subscriber's ranks."""
        both, sealed = self.both, dict(zip(self.ranks, map(encode, letters)))
        others = [rank for rank in self.ranks if rank != both.rank]
        for rank in others:
            both.isend(sealed[rank], rank, tag=messages.VOTES)
        for rank in others:
            sealed[rank] = both.recv(rank, tag=messages.VOTES, timeout=math.inf)
        return [decode(data, kind) for data in sealed.values()]

    def vote(self, own: Any, kind: Any) -> list[Any]:
        return self.trade([own] * len(self.ranks), kind)

    def tell(self, message: messages.Refusal | messages.Verdict) -> None:
        self.both.isend(encode(message), 0, tag=messages.REQUESTS)

    def tell_all(self, message: Hello | Applied) -> None:
        for rank in self.both.remote_ranks if self.is_first else ():
            self.both.isend(encode(message), rank, tag=messages.REQUESTS)


class Follower:
    """`changed` guards all that is shared with the caller's thread."""

    def __init__(
        self,
        private: Communicator,
        connect: Callable[[], Communicator],
        hello: Hello,
        terms: Terms,
        timeout: float,
        goal: Goal,
    ) -> None:
        self._private, self._connect, self._hello, self._terms = private, connect, hello, terms
        self._patience = max(min(timeout, _MOST_SILENT_SECONDS), 4 * HEARTBEAT)
        self.changed = threading.Condition()
        self.goal = goal
        self.staging = Staging()
        self.problem: Problem | None = None
        self.unmatched: Unmatched | None = None
        self.link: _Link | None = None
        self._applied: Mark | None = None
        self._settled: tuple[int, Mark] | None = None  # the last goal and version taken or refused
        self._is_closing = False
        self._thread = jobs.start("follow", self._run)

    def aim(self, **facts: Any) -> None:
        with self.changed:
            self.goal = Goal(self.goal.number + 1, **facts)
            if self.unmatched is not None and self.unmatched.outline == self.goal.outline:
                self.unmatched = None
            self.problem = self.problem if self.link is None else None
            self.changed.notify_all()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the newest staged version, and any later one, from being overwritten."""
        try:
            with self.changed:
                self.staging.pin = self.staging.number
            yield
        finally:
            with self.changed:
                self.staging.pin = None
                self.changed.notify_all()

    def report(self, applied: Mark | None) -> None:
        """Tells the publisher which version the caller has applied."""
        with self.changed, suppress(CommError):
            self._applied = applied
            if self.link is not None:
                self.link.tell_all(Applied(applied))

    def stop(self) -> None:
        """Ends the work in the background, and leaves the link open for `close`."""
        with self.changed:
            self._is_closing = True
            self.changed.notify_all()

    def close(self, drains: bool) -> None:
        self.stop()
        if (link := self.link) is not None:
            if not drains:
                link.both.abort("the subscriber was closed after an error")
            with suppress(CommError):
                link.both.close(timeout=jobs.CLOSE_SECONDS)
        self._private.abort("the subscriber was closed")
        self._thread.join(jobs.CLOSE_SECONDS)
        self._private.close()
        with self.changed:
            self.link = None
            self.staging.free()

    def _set_problem(self, problem: Problem | None) -> None:
        with self.changed:
            self.problem = problem
            self.changed.notify_all()

    def _run(self) -> None:
        try:
            while not self._is_closing:
                # A vote may have ended on some ranks only, as the link failed.
                numbers = self._private.all_gather(self.staging.number, timeout=math.inf)
                with self.changed:
                    self.staging.promote(max(numbers))
                    self.changed.notify_all()
                self._try_link()
        except Exception as error:  # the subscriber's own job has failed, or is closing
            self._set_problem(Problem(jobs.fault_of(error)))

    def _try_link(self) -> None:
        try:
            both = self._connect()
        except CommError as error:  # if this job itself has failed, its next collective says so
            return self._rest_after(error)
        try:
            self._follow(_Link(both))
        except Exception as error:
            with self.changed:
                if self._is_closing and self.link is not None:
                    return
                self.link, arrivals = None, self.goal.arrivals
                self.changed.notify_all()
            LOG.info("commlib: %s lost its publisher: %s", self._hello.name, error)
            if arrivals is not None and arrivals.offer is not None:
                arrivals.end(_broken(arrivals.offer, f"the publisher was lost: {error}"))
            elif arrivals is not None and arrivals.at_least is None:
                arrivals.end()
            both.abort(f"the subscriber {self._hello.name} left: {error}")
            with suppress(CommError):
                both.close(timeout=jobs.CLOSE_SECONDS)
            self._rest_after(error)

    def _rest_after(self, error: Exception) -> None:
        """A publisher that is gone or silent is no reason for `update` to raise."""
        is_lost = isinstance(error, PeerError | CommTimeout)
        self._set_problem(None if is_lost else Problem(jobs.fault_of(error)))
        with self.changed:
            seconds = _PAUSE_SECONDS if is_lost else _RETRY_SECONDS
            self.changed.wait_for(lambda: self._is_closing, seconds)

    def _check_open(self) -> None:
        if self._is_closing:
            raise PeerError("the subscriber is closing")

    def _follow(self, link: _Link) -> None:
        with self.changed:
            self._check_open()
            link.tell_all(self._hello)
            link.tell_all(Applied(self._applied))
            self.link, self.problem, self.unmatched, self._settled = link, None, None, None
            self.changed.notify_all()
        while True:
            offer = link.vote(self._next_offer(link) if link.is_first else None, Offer | None)[0]
            if offer.layout != link.layout:
                link.layout, link.catalog = offer.layout, decode(offer.catalog, Catalog)
                link.outline = link.catalog.outline()
            offer.catalog = b""
            goal = self._goal_for(offer, link)
            numbers = link.vote(goal and goal.number, int | None)
            if goal is not None and len(set(numbers)) == 1:
                self._receive(link, offer, goal)
            elif link.is_first and self._is_wanted():  # another rank's caller is a moment behind
                with self.changed:
                    self.changed.wait(_PAUSE_SECONDS)

    def _is_wanted(self) -> bool:
        if (arrivals := self.goal.arrivals) is not None:
            return not arrivals.is_over
        return self.goal.claims is not None and self.unmatched is None

    def _next_offer(self, link: _Link) -> Offer:
        """Asks until there is a version to receive. The asking is also the link's heartbeat."""
        while True:
            with self.changed:
                self._check_open()
                goal, receipt, settled = self.goal, self.staging.receipt, self._settled
                is_wanted, stream = self._is_wanted(), goal.arrivals
            base, after = None if receipt is None else receipt.offer.mark, goal.after
            if settled is not None and settled[0] == goal.number:
                after = settled[1]
            elif receipt is not None and receipt.goal == goal.number:
                after = base
            at_least = None if stream is None else stream.at_least
            waits = stream is None or at_least is not None
            ask = messages.Next(base, is_wanted, waits, after, at_least, link.layout)
            link.both.isend(encode(ask), 0, tag=messages.REQUESTS)
            answer = link.both.irecv(0, tag=messages.ANSWERS).wait(self._patience)
            if (offer := decode(answer, Offer | None)) is not None:
                return offer  # type: ignore[no-any-return]
            if stream is not None and is_wanted and not waits:
                stream.end()
            with self.changed:
                self.changed.wait_for(lambda: self._is_wanted() or self._is_closing, HEARTBEAT)

    def _goal_for(self, offer: Offer, link: _Link) -> Goal | None:
        """Gives None if this rank cannot take the offer now."""
        with self.changed:
            goal = self.goal
            if goal.outline not in (None, link.outline):
                self.unmatched = Unmatched(link.outline, link.catalog, offer.scalars)
                self.changed.notify_all()
            least = None if goal.arrivals is None else goal.arrivals.at_least
            return goal if self._is_wanted() and (least is None or offer.mark[1] >= least) else None

    def _plan(self, link: _Link, goal: Goal) -> Pulls:
        both, key = link.both, (link.layout, None if goal.claims is None else goal.number)
        if link.planned != key:
            link.planned, link.pulls = key, None
            claims = streams.whole_claims(link.catalog) if goal.claims is None else goal.claims
            span = streams.SPAN_BYTES if goal.claims is None else math.inf
            terms = replace(self._terms, most=both._view.engine.limit // 2, span=span)
            home = link.ranks.index(both.rank)
            try:
                link.pulls = plans.plan(
                    link.catalog, claims, terms, home, link.trade, len(link.ranks)
                )
            except MismatchError as error:
                link.pulls = error
            else:
                for rank, batches in link.pulls.by_source.items():
                    listed = [[chunk.sources for chunk in batch.chunks] for batch in batches]
                    both.isend(
                        encode(messages.Batches(link.layout, listed)), rank, tag=messages.REQUESTS
                    )
        if not isinstance(link.pulls, Pulls):
            raise MismatchError(str(link.pulls))
        return link.pulls

    def _receive(self, link: _Link, offer: Offer, goal: Goal) -> None:
        refusal = broken = None
        number = self.staging.number + 1
        try:
            self._pull(link, offer, goal, number)
        except MismatchError as error:
            refusal = str(error)
        except BrokenOff as error:
            broken = str(error)
        refusals, breaks = zip(*link.vote((refusal, broken), tuple[str | None, str | None]))
        refusal, broken = next(filter(None, refusals), None), next(filter(None, breaks), None)
        failure: CommError | None = None
        with self.changed:
            if refusal is not None:
                failure = MismatchError(
                    f"the subscriber {self._hello.name} cannot take version {offer.mark[1]}, as "
                    f"{refusal} (the publisher's ranks count first, and the subscriber's from "
                    f"{link.ranks[0]})"
                )
                if self.goal is goal:
                    self.problem = Problem(jobs.fault_of(failure), offer.mark)
            elif broken is not None:
                failure = _broken(offer, broken)
            elif goal.arrivals is None:
                self.staging.promote(number)
                self.problem = None
            self._settled = self._settled if broken and not refusal else (goal.number, offer.mark)
            if goal.arrivals is not None:
                goal.arrivals.end(failure)
            self.changed.notify_all()
        if link.is_first and refusal not in (None, link.refusal):
            link.tell(messages.Refusal(str(failure)))
        link.refusal = refusal or ""

    def _pull(self, link: _Link, offer: Offer, goal: Goal, number: int) -> None:
        pulls = self._plan(link, goal)
        if pulls.is_strict and (paths := pulls.among_wanted(offer.differing)):
            raise MismatchError(reports.refusal(reports.differing(paths)))

        def run(sink: Sink) -> None:
            Pull(link.both, offer.mark[1], sink, self._patience).run(pulls, self._check_open)

        if goal.arrivals is not None:
            goal.arrivals.begin(offer, pulls)
            with self.changed:
                self.changed.notify_all()
            return run(goal.arrivals)
        with self.changed:
            self.changed.wait_for(self.staging.is_free)
            copy = self.staging.begin(pulls, goal.on_disk)
        try:
            run(copy)
        finally:
            copy.older = None
        copy.receipt = Receipt(number, goal.number, offer, pulls, list(copy.hashes))


def _broken(offer: Offer, why: str) -> PeerError:
    return PeerError(
        f"the stream of version {offer.mark[1]} broke off, as {why}. Whatever was loaded from it "
        "is part of a model; stream again before serving"
    )
