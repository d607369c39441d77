"""What a publisher's job and a subscriber's job both do among their own ranks."""

from __future__ import annotations

import logging
import operator
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from commlib import errors
from commlib.communicator import Communicator
from commlib.config import amended, resolve
from commlib.errors import CommError, MismatchError, UsageError
from commlib.interrupts import reraise_interrupt
from commlib.start.opening import opening_of

LOG = logging.getLogger("commlib")
CLOSE_SECONDS = 5.0  # for the other job to take the last messages
_LEAST_JOIN_SECONDS = 10.0  # even where a short timeout is meant to find silent peers soon

Fault = tuple[str, str]  # an error's class and text


def fault_of(error: BaseException) -> Fault:
    kind = type(error).__name__
    return kind, str(error) if isinstance(error, CommError) else f"{kind}: {error}"


def error_of(fault: Fault) -> CommError:
    error: CommError = getattr(errors, fault[0], CommError)(fault[1])
    return error


def _to_everyone(results: list[Any]) -> list[Any]:
    return [results] * len(results)


def agree(
    comm: Communicator,
    name: str,
    step: Callable[[], Any],
    judge: Callable[[list[Any]], Sequence[Any]] = _to_everyone,
    timeout: float | None = None,
) -> Any:
    """Takes a step on every rank. Rank 0 judges the results, and each rank gets its own verdict.

    A rank whose step fails raises that error, and the others raise MismatchError. Every rank
    raises the judge's error. By default, the verdict is the list of all the results.
    """
    failure, own = None, None
    try:
        own = step()
    except Exception as error:
        reraise_interrupt(error)
        failure = error
    text = failure and f"{name} failed, as rank {comm.rank} raised {': '.join(fault_of(failure))}"
    gathered = comm.gather((text, own), name=name)
    verdicts: list[tuple[Fault | None, Any]] | None = None
    if gathered is not None:
        try:
            if texts := [text for text, _ in gathered if text is not None]:
                raise MismatchError(texts[0])
            verdicts = [(None, each) for each in judge([own for _, own in gathered])]
        except CommError as error:
            verdicts = [(fault_of(error), None)] * comm.world_size
    fault, verdict = comm.scatter(verdicts, name=name, timeout=timeout)
    if fault is not None:
        raise failure or error_of(fault)
    return verdict


def same(values: Sequence[Any], what: str) -> Any:
    """Gives the value that every rank has passed, or raises MismatchError."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise MismatchError(f"rank 0 has {what}={values[0]}, but rank {rank} has {value}")
    return values[0]


def checked_version(value: Any, what: str) -> int | None:
    with suppress(TypeError):
        if value is None:
            return None
        if not isinstance(value, bool) and abs(number := operator.index(value)) < 2**63:
            return number
    raise UsageError(f"{what} must be None or an int of at most 63 bits, not {value!r}")


def link_options(comm: Communicator, options: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Gives the options for the links to other jobs, and their timeout. Raises ConfigError."""
    options = {"device": "cpu", "on_peer_loss": "fail"} | options
    plain = {key: value for key, value in options.items() if key != "config"}
    config = options.get("config")
    settings = opening_of(comm).settings if config is None else resolve(config, {})
    timeout = amended(settings, plain).timeout
    return options | {"timeout": max(timeout, _LEAST_JOIN_SECONDS)}, timeout


def private_copy(comm: Communicator, name: str) -> Communicator:
    """Gives the same ranks, for collectives in the background. Every rank calls it."""
    copy = comm.split(0, name=name)
    assert copy is not None
    return copy


def start(name: str, run: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=run, name=f"commlib-{name}", daemon=True)
    thread.start()
    return thread


def bounded(seconds: float) -> float:
    """Gives a timeout that `threading` accepts, which `math.inf` is not."""
    return min(seconds, threading.TIMEOUT_MAX)


def new_identity() -> bytes:
    return os.urandom(8)
