"""`listen`, `accept` and `connect`. Rank 0 talks to the other job, and tells its own ranks."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from time import monotonic, sleep
from typing import Any

from commlib import errors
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
from commlib.protocol import MeetingPlace
from commlib.start import launch, registry
from commlib.start.attempt import Attempt
from commlib.start.door import Caller, Door, Line
from commlib.start.opening import opening_of

_LEAST_JOIN_SECONDS = 10.0  # for a caller that comes just before the timeout


def _together(comm: Communicator, name: str, step: Callable[[], Any], seconds: float = 0) -> Any:
    """Takes a step on every rank, and lists the results. Any rank's error is raised on all."""
    comm._view.check()
    try:
        own: tuple[str | None, Any] = None, step()
    except CommError as error:
        own = type(error).__name__, str(error)
    outcomes = comm.all_gather(own, name=name, timeout=seconds + comm._view.engine.timeout)
    for kind, text in outcomes:
        if kind is not None:
            raise getattr(errors, kind, CommError)(text)
    return [result for _, result in outcomes]


def _check(comm: Communicator) -> None:
    comm._view.check()
    if lost := sorted(comm.lost):
        raise PeerError(f"rank {lost[0]} is lost", rank=lost[0])


def _secret(secret: object) -> bytes:
    if not isinstance(secret, str | bytes | None):
        raise UsageError(f"secret must be a str or bytes, not {type(secret).__name__}")
    return os.fsencode(os.environ.get("COMMLIB_SECRET", "") if secret is None else secret)


def _settings(comm: Communicator, options: dict[str, Any]) -> Config:
    """A joined communicator has its parent's options, except for those that are given."""
    settings, options = opening_of(comm).settings, dict(options)
    if (config := options.pop("config", None)) is not None:
        settings = amended(resolve(config, {}), {"device": settings.device})
    settings = amended(settings, options)
    if options.get("backend") is not None and settings.backend not in ("auto", "torch"):
        raise ConfigError(f"jobs join through backend 'torch', not {settings.backend!r}")
    try:
        import_module("torch.distributed")  # now, so that the other job need not wait for it
    except ImportError as error:
        raise BackendUnavailable(f"joining jobs needs PyTorch ({error})") from error
    return settings


@dataclass
class _Join:
    """One try with one other job. Only rank 0 has a line to it, and the listener's a place."""

    comm: Communicator
    line: Line | None = None
    place: MeetingPlace | None = None

    def run(
        self, settings: Config, is_first: bool, facts: tuple[str, int, int], end: float
    ) -> Communicator | str:
        """Gives the joined communicator on every rank, or else why there is none."""
        comm, (host, port, others) = self.comm, facts
        size = comm.world_size + others
        seat = comm.rank + (0 if is_first else others), size
        backends, address = ("torch", "torch"), (host, port)
        attempt = Attempt(comm._session, backends, settings, seat, address, self.place, end)
        with ExitStack() as undo:
            undo.callback(attempt.call_off, "the join was given up")
            start = monotonic()
            while True:
                states = _together(comm, "join", partial(self._state, attempt, end))
                if failures := [state for state in states if isinstance(state, str)]:
                    return failures[0]
                if all(states):
                    break
                sleep(min(0.002 + (monotonic() - start) / 16, 0.05))
            undo.pop_all()
        self.hang_up(True)
        assert attempt.comm is not None
        attempt.comm.remote_ranks = range(comm.world_size, size) if is_first else range(others)
        return comm._adopt(
            attempt.comm, {seat[0] - comm.rank + r: r for r in range(comm.world_size)}
        )

    def _state(self, attempt: Attempt, end: float) -> bool | str:
        if isinstance(attempt.error, ConfigError | BackendUnavailable):
            raise attempt.error
        if attempt.error is not None:
            return f"{type(attempt.error).__name__}: {attempt.error}"
        if self.line is not None and self.line.has_given_up():
            return "the other job has gone"
        return attempt.is_over or ("it took too long" if monotonic() > end else False)

    def hang_up(self, has_joined: bool = False) -> None:
        if self.line is not None:
            self.line.close(has_joined)
        self.line = None


class Reception:
    """What stands behind a `Listener`."""

    def __init__(
        self, comm: Communicator, address: object, secret: object, options: dict[str, Any]
    ) -> None:
        self._comm, self._is_closed = comm, False
        self._door: Door | None = None
        try:
            opened = _together(comm, "listen", partial(self._open, address, secret, options))
        except BaseException:
            self.close()
            raise
        self.address: str = opened[0]

    def _open(self, address: object, secret: object, options: dict[str, Any]) -> str | None:
        self._settings = _settings(self._comm, options)
        if self._comm.rank:
            return None
        host, port = launch.parse_address(address, 0)
        self._door = Door(host, port, _secret(secret))
        hosts = opening_of(self._comm).hosts
        if self._door.is_loopback and len({hosts[r] for r in self._comm._view.members}) > 1:
            raise ConfigError(f"{host} is loopback, which this job's other hosts cannot reach")
        return f"{str(address).rpartition(':')[0]}:{self._door.port}"

    def accept(self, timeout: Any) -> Communicator:
        seconds = self._comm._view.seconds(timeout)
        end = monotonic() + seconds
        joined = self._admit(end, seconds, lambda: max(end, monotonic() + _LEAST_JOIN_SECONDS))
        if joined is None:
            raise CommTimeout(
                f"rank {self._comm.rank}: accept timed out after {seconds:g} s, as no job joined "
                f"at {self.address}. The listener still works."
            )
        return joined

    def poll(self) -> Communicator | None:
        return self._admit(0, 0, lambda: monotonic() + self._settings.timeout)

    def _admit(self, end: float, seconds: float, limit: Callable[[], float]) -> Communicator | None:
        if self._is_closed:
            raise UsageError("the listener is closed")
        while True:
            join = _Join(self._comm)
            try:
                facts = _together(self._comm, "accept", partial(self._invite, join, end), seconds)
                if facts[0] is None:
                    return None
                outcome = join.run(self._settings, True, facts[0], limit())
            finally:
                join.hang_up()
            if not isinstance(outcome, str):
                return outcome
            if self._door is not None:
                logging.getLogger("commlib").warning("commlib: a job did not join: %s", outcome)
            if self._comm.broadcast(None if self._comm.rank else monotonic() > end):
                return None

    def _invite(self, join: _Join, end: float) -> tuple[str, int, int] | None:
        door, check = self._door, partial(_check, self._comm)
        while door is not None and (line := door.next_caller(end, check)) is not None:
            join.line = line
            if not line.has_given_up():
                join.place = registry.meeting_place("torch", host=line.own_host)
                if line.invite(self._comm.world_size, join.place.port):
                    return line.own_host, join.place.port, line.size
            join.hang_up()
        return None

    def close(self) -> None:
        door, self._door, self._is_closed = self._door, None, True
        if door is not None:
            door.close()


def connect(
    comm: Communicator, address: object, secret: object, options: dict[str, Any]
) -> Communicator:
    def prepare() -> Config:
        launch.parse_address(address), _secret(secret)
        return _settings(comm, options)

    seconds = _together(comm, "connect", lambda: prepare().timeout)[0]
    settings, end, last = prepare(), monotonic() + seconds, ""
    host, port = launch.parse_address(address)
    caller = Caller(host, port, _secret(secret), comm.world_size, partial(_check, comm))

    def call(join: _Join) -> tuple[str, int, int] | None:
        if comm.rank:
            return None
        try:
            if last and monotonic() > end:
                raise CommTimeout(f"the join failed: {last}")
            join.line, met_host, met_port = caller.call(end)
        except CommTimeout as error:
            raise CommTimeout(f"connect timed out after {seconds:g} s, as {error}") from None
        return met_host, met_port, join.line.size

    while True:
        join = _Join(comm)
        try:
            facts = _together(comm, "connect", partial(call, join), seconds)[0]
            outcome = join.run(settings, False, facts, max(end, monotonic() + _LEAST_JOIN_SECONDS))
        finally:
            join.hang_up()
        if not isinstance(outcome, str):
            return outcome
        last = outcome
