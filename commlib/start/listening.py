"""`listen`, `poll` and `accept`. Each poll is one small collective, and waits for no caller."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import partial
from threading import Event
from time import monotonic
from typing import Any

from commlib.communicator import Communicator, Listener
from commlib.errors import CommError, ConfigError, UsageError
from commlib.network import addresses
from commlib.network.blocking import SLICE
from commlib.runtime.closing import Deadline
from commlib.start import generations, launch, registry
from commlib.start.door import Door
from commlib.start.joining import Facts, Join, State, check_job, failure_in, secret_of, settings_for
from commlib.start.line import Failure, Invitation, error_of
from commlib.start.opening import opening_of
from commlib.start.port_check import hosts_for
from commlib.start.together import arrive, timed_out, together

_HEAD_START_SECONDS = 1.0  # for one join before the next begins, which keeps callers in order
_JOIN_SECONDS = 150.0  # which leaves GPU links a minute
_MOST_JOINS = 16  # at a time
_IDLE_SECONDS = 0.25  # between two rounds of `accept`, while nobody calls
_UNKNOWN = "a rank of the listener was interrupted", None  # and so lacks a join that others have


def listen(
    comm: Communicator, address: object, secret: object, options: dict[str, Any]
) -> Listener:
    reception = Reception(comm)
    try:
        opened = together(comm, "listen", partial(reception.open, address, secret, options))
    except BaseException:
        reception.close()
        raise
    reception.address = opened[0]
    listener = Listener(reception)
    reception.forget = generations.when_dropped(listener, lambda exiting: reception.close())
    return listener


class Reception:
    """What stands behind a `Listener`. The ranks know each join by the port of its store."""

    address: str

    def __init__(self, comm: Communicator) -> None:
        self._comm: Communicator | None = comm  # until it is closed
        self._door: Door | None = None
        self._joins: dict[int, Join] = {}  # those under way, oldest first
        self._news, self._pid = Event(), os.getpid()
        self._last = ""  # why the last join failed
        self.forget: Callable[[], object] = lambda: None  # that a dropped listener is to be closed
        self._siblings = comm._dependants()
        self._siblings[self] = lambda error, deadline: self.close()

    def _job(self) -> Communicator:
        if self._comm is None:
            raise UsageError("the listener is closed")
        return self._comm

    def open(self, address: object, secret: object, options: dict[str, Any]) -> str | None:
        comm = self._job()
        self._settings = settings_for(comm, options)
        if comm.rank:
            return None
        host, port = launch.parse_address(address, 0)
        self._door = Door(host, port, secret_of(secret), self._news)
        networks = opening_of(comm).networks
        if (
            addresses.is_loopback(self._door.bound)
            and len({networks[r] for r in comm._view.members}) > 1
        ):
            raise ConfigError(
                f"{address} is loopback, which this job's other hosts cannot reach. Listen at "
                "0.0.0.0 or at one of this host's addresses, with a secret"
            )
        return self._door.address

    def poll(self) -> Communicator | None:
        return self._round(None)[0]

    def accept(self, timeout: Any) -> Communicator:
        comm = self._job()
        deadline, self._last = Deadline(comm._view.seconds(timeout)), ""
        arrive(comm, "accept", deadline)
        while True:
            joined, is_late = self._round(deadline)
            if joined is not None:
                return joined
            if is_late:
                why = f"no job joined at {self.address}. The listener still works."
                why += " A join is under way." * bool(self._joins)
                why += f" A job did not join: {self._last}" * bool(self._last)
                raise timed_out(comm, "accept", deadline, why)
            self._wait(deadline)

    def _wait(self, deadline: Deadline) -> None:
        """A rank with nothing of its own to wait for goes on, and waits in the next round."""
        if any(not join.is_built for join in self._joins.values()):
            self._news.wait(min(SLICE, deadline.left()))
        elif self._door is not None and not self._joins:
            self._news.wait(min(_IDLE_SECONDS, deadline.left()))

    def _round(self, deadline: Deadline | None) -> tuple[Communicator | None, bool]:
        """Gives a join that every rank has built, and whether some rank's time is up."""
        comm, joins, new = self._job(), self._joins.copy(), Join(self._job(), True, self._news)

        def report() -> tuple[dict[int, State], Facts | None, bool]:
            check_job(comm)
            self._news.clear()
            is_late = deadline is not None and not deadline.left()
            return {port: join.state() for port, join in joins.items()}, self._invite(new), is_late

        try:
            states, invited, late = zip(*together(comm, "accept", report, deadline))
            if invited[0] is not None:
                new.start(self._settings, invited[0], _JOIN_SECONDS)
                self._joins[invited[0][-1]] = new
        except BaseException as error:
            self._give_up(new, Failure(f"the listener raised {error!r}"))
            raise
        by_join = {
            join: [each.get(port, _UNKNOWN) for each in states] for port, join in joins.items()
        }
        return self._settle(by_join), any(late)

    def _settle(self, states: dict[Join, list[State]]) -> Communicator | None:
        for join, theirs in states.items():
            if (failure := failure_in(theirs)) is not None:
                self._give_up(join, failure)
                if failure.error == "CommError":  # a shortage here, which is no caller's fault
                    raise error_of(failure)
                self._last = failure.reason
                if self._door is not None:
                    logging.getLogger("commlib").warning(
                        "commlib: a job did not join: %s", self._last
                    )
        for join, theirs in states.items():
            if all(state is True for state in theirs):
                self._remove(join)
                return join.finish()
        return None

    def _give_up(self, join: Join, failure: Failure) -> None:
        self._remove(join)
        join.give_up(failure)

    def _remove(self, join: Join) -> None:
        self._joins = {port: each for port, each in self._joins.items() if each is not join}

    def _invite(self, join: Join) -> Facts | None:
        """On rank 0, invites the next caller, unless it is another join's turn."""
        door, comm, recent = self._door, self._job(), monotonic() - _HEAD_START_SECONDS
        is_busy = any(not each.is_built and each.started > recent for each in self._joins.values())
        if door is None or is_busy or len(self._joins) >= _MOST_JOINS:
            return None
        if (line := door.next_caller()) is None:
            return None
        join.line = line
        try:
            hosts = hosts_for(line, door.bound)
            join.place = registry.meeting_place("torch", host=door.bound)
        except CommError as error:
            join.give_up(Failure(f"rank 0: {error}", "CommError"))
            raise
        line.send(Invitation(comm.world_size, hosts, join.place.port))
        return line.size, hosts, join.place.port

    def close(self) -> None:
        door, self._door, self._comm = self._door, None, None
        self._siblings.pop(self, None)
        self.forget()
        if door is not None:
            door.close()
        for join in self._joins.values() if self._pid == os.getpid() else ():
            self._give_up(join, Failure("the listener has closed"))
