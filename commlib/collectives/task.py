"""Running a collective, blocking or not.

A collective has three phases. *Preparing* runs in the caller and may refuse an argument. The
*exchange* is a generator that yields the operations it waits for, so any thread can advance it.
*Finishing* runs in the caller again, when no other rank depends on this one any more.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Sequence
from time import monotonic
from typing import Any, Protocol, TypeVar

import numpy as np

from commlib.errors import CommError, MismatchError, PeerError, UsageError
from commlib.messaging import quick
from commlib.messaging.endpoint import Endpoint
from commlib.messaging.gpu_order import OPEN_ENDED
from commlib.messaging.landing import Wanted
from commlib.messaging.operations import Flight, Operation, Receive, Send
from commlib.messaging.parcel import Parcel
from commlib.messaging.site import Site
from commlib.protocol import DeviceCollectives, HostCollectives, Transfer
from commlib.wire.frames import MAX_TAG, RollCall
from commlib.wire.header import SMALL
from commlib.wire.tree import Flat

T = TypeVar("T")
Steps = Generator[list[Operation], list[Any], T]

_ROLL_CALL_SECONDS = 0.5


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


class Collective(Protocol):
    """What preparing gives."""

    def exchange(self, task: Task) -> Steps[None]: ...

    def finish(self, site: Site | None) -> Any: ...


class Refusal(Exception):
    """Ends an exchange on every rank alike, so that the communicator still works."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Group:
    """What an endpoint's collectives share."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.started = 0
        self.host: HostCollectives | None = None
        self.host_opened = len(endpoint.members) == 1 or not hasattr(
            endpoint.engine.backend, "open_collectives"
        )

    def close(self) -> None:
        engine = self.endpoint.engine
        host, self.host = self.host, None
        if host is not None:
            with engine.lock:
                if engine.failure is None:
                    host.close()


class _Elsewhere(Operation):
    """A blocking call, made on a thread of its own so that the engine and the deadline go on."""

    def __init__(self, endpoint: Endpoint, call: Callable[[], Any]) -> None:
        self.endpoint, self.call = endpoint, "opening the group"

        def run() -> None:
            try:
                self._value = call()
            except Exception as error:
                self.error = PeerError(f"{self}: the group's transport did not start: {error}")
            self.finished = True

        if endpoint.engine.threaded:
            threading.Thread(target=run, name="commlib-open", daemon=True).start()
        else:
            run()

    def result(self, site: Site | None) -> Any:
        return self._value


class Task(Operation):
    def __init__(self, group: Group, call: str, collective: Collective) -> None:
        super().__init__(group.endpoint, call)
        self.group = group
        self.rank, self.size = self.endpoint.rank, len(self.endpoint.members)
        self.refusal: Exception | None = None
        self.horizon = OPEN_ENDED  # until the ranks have agreed; see gpu_order
        self._collective = collective
        self._attended = False
        self._number = group.started
        self._key = (self.endpoint.group, MAX_TAG + 1 + self._number % MAX_TAG)
        self._steps = collective.exchange(self)
        self._waiting: list[Operation] | None = None
        self._site = Site(self.endpoint.engine.gpu, None, False)
        group.started += 1
        self.endpoint.tasks.append(self)

    def send(self, obj: Any, dst: int) -> Operation:
        endpoint = self.endpoint
        parcel = Parcel(Flat(obj), self._site, 1 << 62, None)
        link = endpoint.link(dst % self.size, "dst")
        return endpoint.submit(Send(endpoint, self.call, link, self._key, parcel, self._site))

    def receive(self, src: int, out: Any = None) -> Operation:
        endpoint = self.endpoint
        link = endpoint.link(src % self.size, "src")
        return endpoint.post(Receive(endpoint, self.call, link, self._key, Wanted(out), self._site))

    def trade(self, data: bytes, dst: int, src: int) -> Steps[bytes]:
        """One small exchange, on the short path if the caller is here to wait for it."""
        endpoint, (_, tag), array = self.endpoint, self._key, np.frombuffer(data, np.uint8)
        dst, src, short = dst % self.size, src % self.size, len(data) <= SMALL
        sent = short and quick.send(endpoint, array, dst, tag, tag)
        sends = [] if sent else [self.send(array, dst)]
        reply = None
        if sent and self._attended:
            reply = quick.receive(endpoint, src, tag, None, tag, largest=SMALL)
        if reply is None:
            *_, reply = yield [*sends, self.receive(src)]
        return bytes(reply)

    def elsewhere(self, call: Callable[[], T]) -> Steps[T]:
        value: T
        (value,) = yield [_Elsewhere(self.endpoint, call)]
        return value

    def native(self, start: Callable[[], Transfer | None], nbytes: int) -> Operation | None:
        """Starts one of the backend's own collectives, unless it declines."""
        engine = self.endpoint.engine
        with engine.lock:
            engine.check()
            transfer = start()
            if transfer is None:
                return None
            flight = Flight(self.endpoint, None, [transfer])
            engine.start(flight, 2 * nbytes)
        return flight

    @property
    def gpu_link(self) -> DeviceCollectives:
        assert self.endpoint.gpu_link is not None
        return self.endpoint.gpu_link

    def advance(self) -> bool:
        """True once the exchange is over."""
        endpoint = self.endpoint
        if self.finished or endpoint.engine.failure is not None:
            return self.finished
        if endpoint.tasks[0] is not self:
            return False
        try:
            if self._waiting is None:
                self._waiting = next(self._steps)
            while all(op.finished for op in self._waiting):
                results = [endpoint.outcome(op, None) for op in self._waiting]
                self._waiting = self._steps.send(results)
            self._check_members()
            return False
        except StopIteration:
            self._end(None)
        except Refusal as refusal:
            self.refusal = refusal.error
            self._end(MismatchError(str(refusal.error)))
        except PeerError as error:
            self._abandon(error)
        except BaseException as error:
            text = f"{self}: {self.call} broke off in mid-transfer: {error!r}"
            endpoint.engine.fail_now(error if isinstance(error, CommError) else CommError(text))
            if not isinstance(error, Exception):
                raise
        return self.finished

    def _end(self, error: CommError | None) -> None:
        self.endpoint.tasks.popleft()
        self.endpoint.collectives += 1
        self._waiting = []
        self.end(error)

    def _check_members(self) -> None:
        """Raises if a member has left without doing its part, even one not awaited directly."""
        endpoint, engine = self.endpoint, self.endpoint.engine
        for op in self._waiting or ():
            if op.error is not None:
                raise op.error
        if endpoint.group == 0:
            counts = {
                link.rank: link.goodbye.collectives
                for link in engine.partings.departed
                if link.goodbye
            }
        else:
            departures = engine.partings.groups.get(endpoint.group)
            notices = {} if departures is None else departures.notices.copy()
            counts = {rank: notice.collectives for rank, notice in notices.items()}
        for rank, count in counts.items():
            if count <= self._number:
                reason = endpoint.departure(engine.links[rank])
                raise PeerError(f"{self}: {self.call} cannot finish, as {reason}")

    def _abandon(self, error: PeerError) -> None:
        engine = self.endpoint.engine
        with engine.lock:
            if engine.failure is None and not all(
                op.finished or op.withdraw() for op in self._waiting or ()
            ):
                engine.fail(error)
        self.endpoint.tasks.popleft()  # but not counted, so that the others do not wait for it
        self.end(error)

    def awaited(self) -> str:
        links = {op.link for op in self._waiting or () if not op.finished and op.link is not None}
        ranks = sorted(map(self.endpoint.rank_of, links))
        return f"It is waiting for {name_ranks(ranks)}. " if ranks else ""

    def result(self, site: Site | None) -> Any:
        return self._collective.finish(site)

    def raise_error(self) -> None:
        if self.refusal is not None:
            raise self.refusal
        super().raise_error()

    def run(self, seconds: float) -> Any:
        """Blocks until the collective is over. A timeout leaves the ranks out of step for good."""
        endpoint, engine = self.endpoint, self.endpoint.engine
        start, self._attended = monotonic(), True
        try:
            in_time = self.advance() or engine.wait(self.advance, start + seconds)
        except CommError:
            raise
        except BaseException:
            engine.fail_now(UsageError(f"{self}: {self.call} was interrupted"))
            raise
        finally:
            endpoint.wait_seconds += monotonic() - start
        if not in_time:
            error = endpoint.timeout_error(
                self, seconds, "The communicator has failed.", self._roll_call
            )
            engine.fail_now(error)
            raise error
        return endpoint.outcome(self, None)

    def _roll_call(self) -> str:
        """The awaited rank may itself be waiting, so ask every member where it is."""
        endpoint, engine = self.endpoint, self.endpoint.engine
        with engine.lock:
            links = list(endpoint.other_links())
            for link in links:
                link.answer = None
                engine.attempt(link, link.tell, RollCall(endpoint.group))
        try:
            engine.wait(
                lambda: all(link.answer for link in links), monotonic() + _ROLL_CALL_SECONDS
            )
        except CommError as heard:
            return f"\nMeanwhile, {heard}"
        counts = {endpoint.rank_of(link): link.answer and link.answer.entered for link in links}
        silent = [rank for rank, count in counts.items() if count is None]
        absent = [
            r for r, count in counts.items() if isinstance(count, int) and count <= self._number
        ]
        findings = ((absent, "Not in this collective"), (silent, "Stopped or cut off"))
        return "".join(f"\n{what}: {name_ranks(ranks)}." for ranks, what in findings if ranks)

    def detach(self) -> None:
        """Leaves the exchange to whichever thread drives the engine."""
        engine = self.endpoint.engine
        if not self.advance():
            engine.chores.append(lambda: self.advance() or engine.failure is not None)
            engine.kick()
