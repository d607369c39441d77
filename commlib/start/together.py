"""Keeps one job's ranks in step while they listen or connect."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from commlib.collectives import calls
from commlib.collectives.agreement import Signature, agree
from commlib.collectives.task import Steps, Task
from commlib.communicator import Communicator
from commlib.errors import CommError, CommTimeout
from commlib.interrupts import reraise_interrupt
from commlib.runtime.closing import Deadline
from commlib.runtime.guard import guarded
from commlib.runtime.tasks import name_ranks
from commlib.start.line import Failure, error_of

_LEAST_ARRIVAL_SECONDS = 2.0  # ranks never make a call at quite the same time
_ANSWER_SECONDS = 10.0  # past the deadline, for a rank that is known to be in the call


def together(
    comm: Communicator, name: str, step: Callable[[], Any], deadline: Deadline | None = None
) -> list[Any]:
    """Takes a step on every rank, and lists the results. Any rank's error is raised on all."""
    comm._view.check()
    try:
        own: tuple[str | None, Any] = None, step()
    except CommError as error:
        reraise_interrupt(error)
        own = type(error).__name__, str(error)
    seconds = None if deadline is None else deadline.left() + _ANSWER_SECONDS
    try:
        outcomes = comm.all_gather(own, name=name, timeout=seconds)
    except CommTimeout as error:
        reraise_interrupt(error)
        if deadline is None:
            raise
        _, _, details = str(error).partition(" s. ")
        raise timed_out(
            comm, name, deadline, f"a rank of this job has stopped. {details}"
        ) from None
    for kind, text in outcomes:
        if kind is not None:
            raise error_of(Failure(text, kind))
    return [result for _, result in outcomes]


def timed_out(comm: Communicator, name: str, deadline: Deadline, why: str) -> CommTimeout:
    return CommTimeout(f"rank {comm.rank}: {name} timed out after {deadline.seconds:g} s, as {why}")


class _Arrival:
    """A collective that a rank may stop waiting for. It goes on, and tells the latecomers so."""

    def __init__(self, name: str) -> None:
        self._signature = Signature(f"{name}()")
        self._verdict: dict[None, bool] = {}

    def leaves(self, wants_to: bool) -> bool:
        """Decides, once and for all, whether this rank has stopped waiting."""
        return self._verdict.setdefault(None, wants_to)

    def exchange(self, task: Task) -> Steps[None]:
        yield from agree(task, self._signature, None)
        self._left = yield from agree(task, self._signature, b"" if self.leaves(False) else None)

    def finish(self, waiter: bool) -> list[int]:
        return sorted(self._left)


def arrive(comm: Communicator, name: str, deadline: Deadline) -> None:
    """Waits until every rank has made the call. A timeout leaves the communicator working."""
    arrival = _Arrival(name)
    request = guarded(calls.start, comm._view, name, lambda: arrival, False, True, None)
    try:
        left = request.wait(max(deadline.left(), _LEAST_ARRIVAL_SECONDS))
    except BaseException as error:
        has_left = arrival.leaves(True)
        reraise_interrupt(error)
        if not isinstance(error, CommTimeout):
            raise
        if has_left:
            raise timed_out(
                comm, name, deadline, "some rank of this job has not called it"
            ) from None
        left = request.wait(_ANSWER_SECONDS)
    if left:
        raise timed_out(
            comm, name, deadline, f"{name_ranks(left)} had stopped waiting for the rest"
        )
