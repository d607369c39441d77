"""`connect`, and what the two sides of a join have in common.

Rank 0 talks to the other job, and tells its own ranks. Every rank then builds the communicator on a
thread, and the ranks of each job compare notes until all have it, or one has failed.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from threading import Event
from time import monotonic
from typing import Any

from commlib.arrays import parse_device
from commlib.communicator import Communicator
from commlib.config import Config, amended, resolve
from commlib.errors import (
    BackendUnavailable,
    CommError,
    CommTimeout,
    ConfigError,
    PeerError,
    UsageError,
)
from commlib.interrupts import ignoring, reraise_interrupt
from commlib.network.blocking import SLICE
from commlib.network.descriptors import Shortage
from commlib.protocol import MeetingPlace
from commlib.runtime.closing import Deadline
from commlib.start import generations, launch, registry
from commlib.start.attempt import Attempt
from commlib.start.line import GONE, Caller, Failure, Line, Success, error_of
from commlib.start.opening import Opening, opening_of
from commlib.start.together import arrive, timed_out, together
from commlib.wire.frames import fitted

Facts = tuple[int, list[str], int]  # the other job's size, and the hosts and port to meet at
State = bool | tuple[str, str | None]  # whether a rank is ready, or the fields of its `Failure`

_MEETING_SECONDS = 30.0  # for ranks that are all known to be on their way


def check_job(comm: Communicator) -> None:
    comm._view.check()
    if lost := sorted(comm.lost):
        raise PeerError(f"rank {lost[0]} is lost", rank=lost[0])


def secret_of(secret: object) -> bytes:
    if not isinstance(secret, str | bytes | None):
        raise UsageError(f"secret must be a str or bytes, not {type(secret).__name__}")
    return os.fsencode(os.environ.get("COMMLIB_SECRET", "") if secret is None else secret)


def settings_for(comm: Communicator, options: dict[str, Any]) -> Config:
    """A joined communicator has its parent's options, except for those that are given."""
    settings, options = opening_of(comm).settings, dict(options)
    if (config := options.pop("config", None)) is not None:
        settings = amended(resolve(config, {}), {"device": settings.device})
    settings = amended(settings, options)
    if options.get("backend") is not None and settings.backend not in ("auto", "torch"):
        raise ConfigError(f"jobs join through backend 'torch', not {settings.backend!r}")
    if settings.device is not None:
        parse_device(settings.device)
    try:
        import_module("torch.distributed")  # now, so that the other job need not wait for it
    except ImportError as error:
        reraise_interrupt(error)
        raise BackendUnavailable(f"joining jobs needs PyTorch ({error})") from error
    registry.installed()["torch"].load()
    return settings


class Join:
    """One try with one other job. Only rank 0 has a line to it, and the listener's a place."""

    def __init__(self, comm: Communicator, is_listener: bool, news: Event) -> None:
        self._comm, self._is_listener, self._news = comm, is_listener, news
        self.line: Line | None = None
        self.place: MeetingPlace | None = None
        self._attempt: Attempt | None = None
        self._heard: Success | Failure | None = None
        self.started = monotonic()

    def start(self, settings: Config, facts: Facts, seconds: float) -> None:
        comm, (others, hosts, port) = self._comm, facts
        self._first, self._others = 0 if self._is_listener else others, others
        seat = self._first + comm.rank, comm.world_size + others, comm.local_rank
        here = launch.Launch("address", *seat, False, (hosts[0], port), other_hosts=(*hosts[1:],))
        self._end = monotonic() + seconds
        opening = Opening("torch", "torch", settings, here, None, _MEETING_SECONDS, self._end)
        self._attempt, self.place = Attempt(opening, self.place, self._news.set), None

    @property
    def is_built(self) -> bool:
        return self._attempt is not None and self._attempt.is_over

    def state(self, seconds: float = 0) -> State:
        """Rank 0 first waits that long for a word from the other job."""
        assert self._attempt is not None
        is_over, error = self._attempt.is_over, self._attempt.error
        if self.line is not None and self._heard is None:
            note = self.line.read(seconds)
            self._heard = note if isinstance(note, Success | Failure | None) else GONE
        if isinstance(self._heard, Failure):
            if self._heard.error is not None and not self._is_listener:
                return self._heard.reason, self._heard.error
            return GONE.reason + f" ({self._heard.reason})" * (self._heard != GONE), None
        if isinstance(error, Shortage):
            return f"rank {self._comm.rank}: {error}", "CommError"
        if isinstance(error, ConfigError | BackendUnavailable):
            return str(error), type(error).__name__
        if error is not None:
            return f"{type(error).__name__}: {error}", None
        if not is_over and self._is_listener and monotonic() > self._end:
            return "it took too long", None
        return is_over and (self._is_listener or self.line is None or self._heard is not None)

    def finish(self) -> Communicator:
        assert self._attempt is not None
        comm, joined = self._comm, self._attempt.take()
        start = comm.world_size if self._is_listener else 0
        joined.remote_ranks = range(start, start + self._others)
        generations.adopt(comm, joined, {self._first + r: r for r in range(comm.world_size)})
        self._hang_up(Success())
        return joined

    def give_up(self, failure: Failure) -> None:
        """It never waits, and does nothing after `finish`."""
        told = Failure(fitted(failure.reason), failure.error)
        if told.error == "CommError":  # this job's own shortage
            told = Failure(f"the other job cannot join, as on its {told.reason}", "PeerError")
        self._hang_up(told)
        if self._attempt is not None:
            self._attempt.call_off(f"the join was given up, as {failure.reason}")
        elif self.place is not None:
            self.place.close()

    def _hang_up(self, note: Success | Failure) -> None:
        line, self.line = self.line, None
        if line is not None:
            if self._is_listener or isinstance(note, Failure):
                line.send(note)
            line.close()


def failure_in(states: Sequence[State]) -> Failure | None:
    """Gives the failure that the ranks act on. If the other job has gone, the rest is an echo."""
    failures = [Failure(*state) for state in states if not isinstance(state, bool)]
    return min(
        failures,
        key=lambda each: (not each.reason.startswith(GONE.reason), each.error is None),
        default=None,
    )


class _Connecting:
    def __init__(
        self, comm: Communicator, address: object, secret: object, options: dict[str, Any]
    ) -> None:
        self._comm, self._news = comm, Event()
        self._last = ""  # why the last try failed

        def prepare() -> float:
            host, port = launch.parse_address(address)
            self._caller = Caller(host, port, secret_of(secret), comm.world_size, self._check)
            self._settings = settings_for(comm, options)
            return self._settings.timeout

        seconds = comm._view.engine.timeout
        with ignoring(CommError):  # which every rank raises below
            seconds = prepare()
        self._deadline = Deadline(seconds)
        arrive(comm, "connect", self._deadline)
        self._together(prepare)

    def _together(self, step: Callable[[], Any]) -> list[Any]:
        return together(self._comm, "connect", step, self._deadline)

    def _check(self) -> None:
        check_job(self._comm)
        if not self._deadline.left():
            before = f". An earlier try failed: {self._last}" if self._last else ""
            raise timed_out(self._comm, "connect", self._deadline, self._caller.obstacle + before)

    def run(self) -> Communicator:
        while True:
            join, failure = Join(self._comm, False, self._news), Failure("the caller has stopped")
            try:
                facts = self._together(partial(self._call, join))[0]
                join.start(self._settings, facts, self._deadline.left())
                while not (
                    found := failure_in(states := self._together(partial(self._wait, join)))
                ):
                    if all(states):
                        return join.finish()
                failure = found
            except CommTimeout:
                failure = Failure("the caller's time ran out")
                raise
            finally:
                join.give_up(failure)
            if failure.error is not None:
                raise error_of(failure)
            self._last = failure.reason

    def _call(self, join: Join) -> Facts | None:
        if self._comm.rank:
            return None
        join.line, invitation = self._caller.call()
        return invitation.size, invitation.hosts, invitation.port

    def _wait(self, join: Join) -> State:
        """Waits a little for this rank's part of the join, and gives its state."""
        if not join.is_built:
            self._news.wait(SLICE)
            self._news.clear()
        state = join.state(SLICE * join.is_built)
        if state is False and self._comm.rank == 0:
            what = "has not called accept or poll again" if join.is_built else "has not connected"
            self._caller.obstacle = f"the listener at {self._caller.dialler.name} {what}"
        if state is False:
            self._check()
        return state


def connect(
    comm: Communicator, address: object, secret: object, options: dict[str, Any]
) -> Communicator:
    return _Connecting(comm, address, secret, options).run()
