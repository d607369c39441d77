"""`Subscriber`."""

from __future__ import annotations

import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, Self

from commlib.communicator import Communicator
from commlib.eager import eager
from commlib.errors import CommError, CommTimeout, MismatchError, PeerError, UsageError
from commlib.reshard import reports
from commlib.start import launch
from commlib.weights import jobs, messages, targets
from commlib.weights.following import Follower, Goal, Problem, Unmatched
from commlib.weights.jobs import Fault
from commlib.weights.messages import HEARTBEAT, Hello, Mark, Offer
from commlib.weights.plans import Pulls, Terms
from commlib.weights.staging import Copy, Receipt
from commlib.weights.streams import Arrivals, Stream
from commlib.weights.targets import Target
from commlib.weights.walks import Walker


class _Vote(NamedTuple):
    """What one rank knows, as the ranks decide what a call does next."""

    at_least: int | None
    is_late: bool
    fault: Fault | None
    is_refusal: bool  # whether the fault is that a version does not fit
    is_urgent: bool  # whether the fault is a reason to stop waiting
    state: Any


@eager
class Subscriber:
    """Follows the `Publisher` at `address`, and receives each version in the background.

    Every rank of the server's communicator `comm` makes a subscriber, and calls each method except
    `send`. `out`, `cast` and `strict` are as in `Communicator.reshard`. `out` may also be a
    function that gets the published tree as `ArraySpec`s, and returns the tree to fill. With no
    `out`, use `stream`. The publisher knows this job by `name`. `secret` must be the publisher's.
    `options` are `init`'s, for the link to the publisher.
    """

    def __init__(
        self,
        comm: Communicator,
        address: str,
        *,
        out: Any = None,
        cast: bool = False,
        strict: bool | None = None,
        name: str | None = None,
        secret: str | bytes | None = None,
        **options: Any,
    ) -> None:
        self._comm, self._address, self._strict = comm, address, strict
        self._make: Callable[[Any], Any] | None = out if targets.is_function(out) else None
        self.out: Any = None if self._make else out
        self.version: int | None = None  # the one that `out` holds, or that `stream` gave last
        self._made: list[Any] = []  # the function's target, until it has been filled
        self._walker = Walker("out", comm.rank, comm._view.engine.limit // 2)
        self._digest = b""  # of the claims that the background plans for
        self._receipt: Receipt | None = None  # of the version in `out`
        self._is_intact = False  # whether `out` is taken to hold that still
        self._streamed: Mark | None = None
        self._warned: set[str] = set()
        self._is_closed = False
        goal = Goal(0, [], b"") if self._make else Goal(0)

        def check() -> tuple[bool, bool, bool]:
            nonlocal goal
            launch.parse_address(address)
            reports.check_strict(strict)
            if not isinstance(name, str | None):
                raise UsageError(f"name must be a str, not {name!r}")
            if not isinstance(secret, str | bytes | None):
                raise UsageError(f"secret must be a str or bytes, not {type(secret).__name__}")
            if self._make is None:
                target = Target(out, self._walker)
                goal, self._digest = Goal(0, target.claims), target.digest
            return bool(cast), self._make is not None, out is not None

        def judge(facts: list[tuple[bool, bool, bool]]) -> list[Any]:
            casts, functions, outs = zip(*facts)
            jobs.same(casts, "cast"), jobs.same(functions, "callable(out)")
            chosen = f"{socket.gethostname()}:{os.getpid()}" if name is None else name
            return [(chosen, jobs.new_identity(), any(outs))] * len(facts)

        chosen, identity, self._has_out = jobs.agree(comm, "Subscriber", check, judge)
        self.name: str = chosen
        options, timeout = jobs.link_options(comm, options)
        self._timeout, self._dependants = timeout, comm._dependants()
        self._private = private = jobs.private_copy(comm, "Subscriber")
        connect = partial(private.connect, address, secret=secret, **options)
        hello, terms = Hello(chosen, identity, is_named=name is not None), Terms(bool(cast), strict)
        goal = goal if self._has_out else Goal(0)
        self._follower = Follower(private, connect, hello, terms, timeout, goal)
        self._dependants[self] = lambda error, deadline: self._close(error is None, False)

    def update(self, *, at_least: int | None = None, timeout: float | None = None) -> int | None:
        """Writes the newest version that every rank has received whole into `out`.

        Returns the version that `out` now holds, or None if it holds none yet. The call waits only
        if that version would be below `at_least`. Raises `CommTimeout` after `timeout` seconds, and
        `MismatchError` if the published weights do not fit. `out` is unchanged after either error.
        """
        self._check_open()
        if not self._has_out:
            raise UsageError("update needs a subscriber with out=. This one can only stream")
        follower, seconds = self._follower, self._comm._view.seconds(timeout)
        end, least = monotonic() + seconds, jobs.checked_version(at_least, "at_least")
        unmatched: Unmatched | None = None
        has_looked = False  # at whether a refused `out` has been changed since

        def state() -> tuple[int, bytes | None]:
            nonlocal unmatched
            unmatched = follower.unmatched
            return follower.staging.number, unmatched and unmatched.outline

        def is_enough(version: int | None) -> bool:
            return least is None or (version is not None and version >= least)

        while True:
            with follower.pinned():
                votes, own = self._vote("update", least, end, state)
                if not has_looked and self._digest and any(vote.is_refusal for vote in votes):
                    has_looked = True
                    if self._fitting_target() is None:
                        continue
                self._raise_urgent(votes, own[0])
                numbers, outlines = zip(*[vote.state for vote in votes])
                if unmatched is not None and len(set(outlines)) == 1:
                    self._make_target(unmatched)
                    continue
                with follower.changed:
                    copy = follower.staging.find(max(numbers))
                if copy and (new := copy.receipt) and self._is_new(new) and is_enough(new.version):
                    self._apply(copy, new)
                is_outdated = self._has_new_publisher(copy)
            if not self._is_intact:  # `verify` has failed, and nothing has been written since
                self.version = None
            if is_enough(self.version) and (least is None or not is_outdated):
                return self.version
            self._wait("update", votes, seconds, end, state, own)

    def _has_new_publisher(self, copy: Copy | None) -> bool:
        """True if `out` is from an earlier publisher, whose numbers no longer mean anything."""
        new, held = copy and copy.receipt, self._receipt
        return bool(new and held and new.offer.mark[0] != held.offer.mark[0])

    def _is_new(self, receipt: Receipt) -> bool:
        is_held = receipt is self._receipt and self._is_intact
        return receipt.goal == self._follower.goal.number and not is_held

    def _vote(
        self, call: str, least: int | None, end: float, state: Callable[[], Any]
    ) -> tuple[list[_Vote], Any]:
        """Gives every rank's vote, and what this rank saw: its problem, and its state."""
        with self._follower.changed:
            problem, own = self._follower.problem, state()
        # A refusal that has been raised before does not end a wait for a later version.
        is_urgent = problem is not None and (
            problem.is_new or least is None or problem.mark is None or problem.mark[1] >= least
        )
        is_refusal = problem is not None and problem.mark is not None
        vote = least, monotonic() >= end, problem and problem.fault, is_refusal, is_urgent, own
        votes = [_Vote(*each) for each in self._comm.all_gather(vote, name=call)]
        jobs.same([each.at_least for each in votes], "at_least")
        return votes, (problem, own)

    @staticmethod
    def _raise_urgent(votes: list[_Vote], problem: Problem | None) -> None:
        """Raises a problem that any rank has. `problem` is this rank's own."""
        for each in votes:
            if each.fault is not None and each.is_urgent:
                if problem is not None:
                    problem.is_new = False
                raise jobs.error_of(each.fault)

    def _wait(
        self,
        call: str,
        votes: list[_Vote],
        seconds: float,
        end: float,
        state: Callable[[], Any],
        seen: Any,
    ) -> None:
        """Waits a moment for something to change on this rank, or raises if the time is up."""
        follower = self._follower
        if any(vote.is_late for vote in votes):
            for vote in votes:
                if vote.fault is not None:
                    raise jobs.error_of(vote.fault)
            receipt = follower.staging.receipt
            newest = "none" if receipt is None else f"version {receipt.version}"
            why = f"it has received {newest}" if self._has_out else "the publisher offered none"
            raise CommTimeout(
                f"{call} timed out after {seconds:g} s, waiting for version {votes[0].at_least} or "
                f"later: {why if follower.link else f'no publisher is at {self._address}'}. "
                "The subscriber still works."
            )
        if len({vote.state for vote in votes}) > 1:
            end = min(end, monotonic() + 0.002)  # some rank is about to see what this one has
        with follower.changed:
            left = min(end - monotonic(), HEARTBEAT)
            follower.changed.wait_for(lambda: (follower.problem, state()) != seen, left)

    def _make_target(self, unmatched: Unmatched) -> None:
        """Has the caller's function make a target for the tree that the publisher now has."""
        assert self._make is not None
        make, made = self._make, []

        def step() -> None:
            out = make(unmatched.catalog.specs(unmatched.scalars))
            made.append((out, Target(out, self._walker)))

        jobs.agree(self._comm, "update", step)
        [(out, target)] = made
        self._made, self._digest = [out], target.digest
        self._follower.aim(claims=target.claims, outline=unmatched.outline)

    def _fitting_target(self, copy: Copy | None = None) -> Target | None:
        """Gives `out` as it is now, ready to be written from `copy`.

        If the caller has given `out` another layout on any rank, it has the background plan for
        that layout, and gives None.
        """
        comm, found = self._comm, list[Target]()

        def prepare() -> bool:
            found.append(target := Target(self._made[0] if self._made else self.out, self._walker))
            if copy is not None:
                target.prepare(copy, comm, self._private)
            return target.digest == self._digest

        is_alike, target = all(jobs.agree(comm, "update", prepare)), found[0]
        if is_alike:
            return target
        self._digest = target.digest
        self._follower.aim(claims=target.claims, outline=self._follower.goal.outline)
        return None

    def _apply(self, copy: Copy, receipt: Receipt) -> None:
        comm = self._comm
        if (target := self._fitting_target(copy)) is None:
            return
        self.version, self._is_intact = None, False
        try:
            target.write()
        except BaseException:  # an interrupt must not leave a mixture of versions
            target.write()
            self._note_written(target, receipt)
            if comm.world_size == 1:  # and otherwise nobody knows how far the other ranks are
                self._follower.report(receipt.offer.mark)
            raise
        self._note_written(target, receipt)
        comm.barrier(name="update")
        self._follower.report(receipt.offer.mark)
        self._warn(receipt.offer, receipt.pulls, 4)

    def _note_written(self, target: Target, receipt: Receipt) -> None:
        self.out, self._made, self._receipt = target.result, [], receipt
        self.version, self._is_intact = receipt.version, True

    def _warn(self, offer: Offer, pulls: Pulls, stacklevel: int) -> None:
        texts = [reports.unwanted(pulls.unwanted)] if pulls.unwanted else []
        if differing := offer.differing and pulls.among_wanted(offer.differing):
            texts.append(
                f"the publisher's {reports.differing(differing)}, and the lowest's is taken"
            )
        for text in texts if self._strict is None else ():
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(reports.warning("Subscriber", text), stacklevel=stacklevel)

    def stream(self, *, at_least: int | None = None, timeout: float | None = None) -> Stream:
        """Returns an iterator over the newest version's (name, whole array) pairs.

        A name is a path joined by dots, and the iterator's `version` says which version it yields.
        With `at_least`, the call waits for such a version, and raises `CommTimeout` after `timeout`
        seconds. Without `at_least`, the iterator is empty unless there is a new version. The
        iterator raises `PeerError` if the transfer breaks off.
        """
        self._check_open()
        if self._has_out:
            raise UsageError("stream needs a subscriber with no out=. This one has update")
        seconds = self._comm._view.seconds(timeout)
        end, least = monotonic() + seconds, jobs.checked_version(at_least, "at_least")
        # If some rank did not read the last stream to its end, that version is wanted again.
        is_whole = all(self._comm.all_gather(self._streamed is not None, name="stream"))
        arrivals = self._ask_for_stream(least, self._streamed if is_whole else None)

        def state() -> tuple[bool, bool]:
            return arrivals.offer is not None, arrivals.is_over

        try:
            while True:
                votes, own = self._vote("stream", least, end, state)
                self._raise_urgent(votes, own[0])
                if all(vote.state[0] for vote in votes):
                    break
                if any(vote.state[1] for vote in votes):
                    arrivals.end()
                    if least is None:
                        return Stream(None, iter(()), arrivals.end)
                    arrivals = self._ask_for_stream(least)  # it broke off before it had begun
                self._wait("stream", votes, seconds, end, state, own)
            assert arrivals.offer is not None and arrivals.pulls is not None
            self._warn(arrivals.offer, arrivals.pulls, 3)
        except BaseException:
            arrivals.end()
            raise
        self.version, self._streamed = arrivals.offer.mark[1], None
        close = partial(self._abandon, arrivals, "the stream was closed before its end")
        return Stream(self.version, self._read(arrivals, arrivals.offer.mark, seconds), close)

    def _ask_for_stream(self, least: int | None, after: Mark | None = None) -> Arrivals:
        self._end_stream("another stream has begun")
        follower = self._follower
        arrivals = Arrivals(least, follower.changed)
        with follower.changed:
            follower.aim(arrivals=arrivals, after=after if least is None else None)
            if least is None and follower.link is None:
                arrivals.end()
        return arrivals

    def _read(self, arrivals: Arrivals, mark: Mark, seconds: float) -> Iterator[tuple[str, Any]]:
        try:
            yield from arrivals.items(seconds)
        except BaseException as error:
            arrivals.end(error if isinstance(error, CommError) else None)
            self._abandon(arrivals, "the stream broke off")
            raise
        self._streamed = mark
        self._follower.report(mark)

    def _end_stream(self, why: str) -> None:
        if (arrivals := self._follower.goal.arrivals) is not None:
            self._abandon(arrivals, f"this stream has ended, as {why}")

    def _abandon(self, arrivals: Arrivals, why: str) -> None:
        """Ends a stream. Unless it was read to its end, the loader holds no whole version."""
        arrivals.abandon(UsageError(why))
        if self._follower.goal.arrivals is arrivals and self._streamed is None:
            self.version = None

    def verify(self) -> None:
        """Raises MismatchError, naming the path, unless `out` holds exactly its version."""
        self._check_open()
        if (receipt := self._receipt) is None:
            raise UsageError("verify needs a version in `out`; call update first")

        def step() -> str | None:
            try:
                targets.verify(self.out, receipt, self._comm, self._private)
            except MismatchError as error:
                return str(error)
            return None

        for text in filter(None, jobs.agree(self._comm, "verify", step)):
            self._is_intact = False
            self._follower.report(None)
            raise MismatchError(text)

    def send(self, obj: Any) -> None:
        """Sends the message `obj` to the publisher's rank 0, and returns None.

        Raises `PeerError` while no publisher is connected.
        """
        self._check_open()
        if (link := self._follower.link) is None:
            raise PeerError(f"the message was not sent, as no publisher is at {self._address}")
        try:
            link.both.send(obj, 0, tag=messages.MAIL, timeout=self._timeout)
        except UsageError:
            if self._follower.link is link:
                raise
            raise PeerError("the message was not sent, as the publisher was lost") from None

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("the subscriber is closed")

    def close(self) -> None:
        """Delivers the messages that were sent, and frees the staged copies. `out` stays."""
        self._close(True, True)

    def _close(self, drains: bool, is_collective: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._dependants.pop(self, None)
        self._end_stream("the subscriber was closed")
        self._follower.stop()
        try:
            if is_collective:  # so that no rank takes another's leaving for a fault
                with suppress(PeerError):
                    self._comm.barrier(name="Subscriber.close")
        finally:
            self._follower.close(drains)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *raised: object) -> None:
        self._close(kind is None, kind is None)

    def __repr__(self) -> str:
        state = ", closed" * self._is_closed
        return f"<commlib.weights.Subscriber {self.name}, version {self.version}{state}>"
