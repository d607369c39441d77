"""One group's view of the engine: its ranks, its deadlines, and the general path of a message."""

from __future__ import annotations

import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from time import monotonic
from typing import TYPE_CHECKING, Any

from commlib.errors import CommTimeout, PeerError, UsageError
from commlib.messaging.engine import Engine
from commlib.messaging.landing import Wanted
from commlib.messaging.link import Link
from commlib.messaging.operations import Operation, Probe, Receive, Send
from commlib.messaging.parcel import Parcel
from commlib.messaging.report import situation
from commlib.messaging.site import Site
from commlib.protocol import DeviceCollectives
from commlib.wire.frames import MAX_TAG
from commlib.wire.tree import Flat

if TYPE_CHECKING:
    from commlib.messaging.trace import Trace


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{name} must be an integer, not {value!r}")


def checked_tag(tag: Any) -> int:
    number = tag if type(tag) is int else integer(tag, "tag")
    if not 0 <= number <= MAX_TAG:
        raise UsageError(f"tag must be from 0 to {MAX_TAG}, not {tag}")
    return number


class _Choice(threading.local):
    stream: int | None = None
    direct = True


class Endpoint:
    def __init__(
        self,
        engine: Engine,
        group: int,
        members: tuple[int, ...],
        trace: Trace | None,
        whole: Endpoint | None = None,
    ) -> None:
        self.whole: Endpoint = whole or self
        self.engine = engine
        self.group = group  # 0 for the whole communicator
        self.members = members  # the engine's ranks, in this group's order
        self.rank = members.index(engine.rank)
        self.trace = trace
        self.closed = False
        self.ready_links: dict[int, Link] = {}  # peers that the short path may use
        self.choice = _Choice()
        self.gpu_link: DeviceCollectives | None = None  # for collectives
        self.collectives = 0  # finished
        self.tasks: deque[Operation] = deque()  # collectives that have started
        self.reset_counts()

    def reset_counts(self) -> None:
        self.messages_sent = self.messages_received = 0
        self.bytes_sent = self.bytes_received = 0
        self.wait_seconds = 0.0

    def check(self) -> None:
        if self.closed:
            raise UsageError("the communicator is closed")
        if self.engine.failure is not None:
            self.engine.check()

    def checked_rank(self, rank: Any, name: str) -> int:
        number = rank if type(rank) is int else integer(rank, name)
        if not 0 <= number < len(self.members):
            raise UsageError(
                f"rank {self.rank}: {name}={rank} is not a rank of this communicator, "
                f"which has ranks 0 to {len(self.members) - 1}"
            )
        return number

    def seconds(self, timeout: Any) -> float:
        if timeout is None:
            return self.engine.timeout
        if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) >= 0:
            raise UsageError(f"timeout must be None or seconds from 0 to math.inf, not {timeout!r}")
        return float(timeout)

    def link(self, rank: Any, name: str) -> Link:
        link = self.ready_links.get(rank) if type(rank) is int else None
        if link is None:
            rank = self.checked_rank(rank, name)
            with self.engine.lock:
                self.check()
                link = self.engine.link_to(self.members[rank])
                if self.trace is None and self.departure(link) is None:
                    self.ready_links[rank] = link
        return link

    def rank_of(self, link: Link) -> int:
        return self.members.index(link.rank) if self.group else link.rank

    def other_links(self) -> Iterator[Link]:
        return (self.engine.link_to(rank) for rank in self.members if rank != self.engine.rank)

    def departure(self, link: Link) -> str | None:
        """Why the peer takes no further part in this group, if so."""
        departures = self.engine.partings.groups.get(self.group)
        if departures is not None and link.rank in departures.notices:
            return f"rank {self.rank_of(link)} {departures.notices[link.rank].how}"
        return None if link.goodbye is None else link.goodbye.reason

    def site(self) -> Site:
        return Site(self.engine.gpu, self.choice.stream, self.choice.direct)

    def ordered_site(self, direct: bool = True) -> Site:
        """For collectives and channels, whose GPU arrays need a link of their own."""
        direct = direct and self.choice.direct and self.whole.gpu_link is not None
        return Site(self.engine.gpu, self.choice.stream, direct)

    @contextmanager
    def using(self, stream: int | None, direct: bool) -> Iterator[None]:
        choice = self.choice
        before = choice.stream, choice.direct
        choice.stream, choice.direct = stream, direct
        try:
            yield
        finally:
            choice.stream, choice.direct = before

    def prepare_send(
        self, call: str, flat: Flat, dst: Any, tag: int, may_change: Any = None
    ) -> Send:
        """Refuses whatever it will refuse, and sends nothing.

        `may_change` holds arrays that will be written to before the send is over.
        """
        self.check()
        link, site = self.link(dst, "dst"), self.site()
        parcel = Parcel(flat, site, self.engine.limit, call, snapshot=call != "isend")
        if may_change is not None and parcel.large:
            parcel.detach_from(Flat(may_change, "out"))
        return Send(self, call, link, (self.group, tag), parcel, site)

    def submit(self, send: Send) -> Send:
        engine, link = self.engine, send.link
        with engine.lock:
            self.check()
            if (not link.open or engine.partings.groups) and (reason := self.departure(link)):
                error = PeerError(f"{send}: cannot send, as {reason}")
                send.end(error)
                raise error
            if link.backlog or not send.can_start():
                link.backlog.append(send)
            else:
                engine.attempt(link, send.start)
        engine.kick()
        return send

    def prepare_receive(self, call: str, src: Any, tag: int, wanted: Wanted) -> Receive:
        self.check()
        link = None if call == "recv_any" else self.link(src, "src")
        site = self.site()
        site.pin()
        site.refuse_capture(call)
        kind = Probe if call == "probe" else Receive
        return kind(self, call, link, (self.group, tag), wanted, site)

    def post(self, receive: Receive) -> Receive:
        engine = self.engine
        with engine.lock:
            self.check()
            if receive.link is None:
                list(self.other_links())  # only a peer in contact is noticed if it dies
            engine.attempt(receive.link, engine.matcher.post, receive)
        engine.kick()
        return receive

    def wait(self, op: Operation, seconds: float) -> bool:
        """False if the time ran out. Raises if the communicator fails first."""
        if op.finished:
            return True
        start = monotonic()
        try:
            return self.engine.wait(lambda: op.finished, start + seconds)
        finally:
            self.wait_seconds += monotonic() - start

    def timeout_error(
        self, op: Operation, seconds: float, outcome: str, inquire: Callable[[], str] = str
    ) -> CommTimeout:
        """`inquire` adds what the peers say. It comes last, as their answers change things."""
        text = f"{op}: {op.call} timed out after {seconds:g} s. {op.awaited()}{outcome}"
        if self.trace is not None:
            self.trace.flush()
        details = situation(self, op)
        return CommTimeout(text + inquire() + details)

    def give_up(self, op: Operation, seconds: float | None) -> None:
        """Ends a blocking call's operation, whose time ran out or, with None, was interrupted."""
        engine = self.engine
        with engine.lock:
            if op.finished or engine.failure is not None:
                return
            harmless = op.withdraw()
            if harmless:
                op.end(CommTimeout("timed out" if seconds is not None else "interrupted"))
        if seconds is None:
            if not harmless:
                engine.fail_now(UsageError(f"{op}: {op.call} was interrupted in mid-transfer"))
            return
        outcome = "Nothing was transferred." if harmless else "The communicator has failed."
        error = self.timeout_error(op, seconds, outcome)
        if not harmless:
            engine.fail_now(error)
        raise error

    def complete(self, op: Operation, seconds: float) -> Any:
        """The rest of a blocking call."""
        if not op.finished:
            try:
                in_time = self.wait(op, seconds)
            except BaseException:
                self.give_up(op, None)
                raise
            if not in_time:
                self.give_up(op, seconds)
        return self.outcome(op, None)

    def outcome(self, op: Operation, site: Site | None) -> Any:
        op.raise_error()
        # Host data that has arrived is good whatever has failed since. GPU data may not be.
        if not op.finished or (op.layout is not None and op.layout.gpu_sizes):
            self.engine.check()
        return op.result(site)
