"""What becomes of a collective that a member has left, that raises, or that times out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from commlib._kernel import Group, Operation, Task, current_call
from commlib.errors import CommError, CommTimeout, PeerError
from commlib.interrupts import is_interrupt, reraise_interrupt
from commlib.peers import isolation
from commlib.runtime.deadlines import HAS_FAILED, timeout_error
from commlib.runtime.report import error_in

_ROLL_CALL_SECONDS = 0.5


class Refusal(Exception):
    """Ends a collective on every rank alike, so that the communicator still works."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Condition(Operation):
    """Lets the wait loop wait for anything that a function can test."""

    def __init__(self, group: Group, test: Callable[[], object]) -> None:
        super().__init__(group, "a wait")
        self._test = test

    def advance(self, may_block: bool) -> bool:
        if not self.finished and self._test():
            self.end()
        return self.finished


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def obstacle(task: Task) -> CommError | None:
    """Gives the error if a member has left, or has given the task up."""
    group, engine = task.group, task.group.engine
    broken = engine.broken.get(group.id)
    if broken is not None and broken.first <= task.number:
        reason, rank = broken.reason, broken.blames
    elif (rank := engine.membership.departures.left_before(group, task.number)) is not None:
        reason = str(engine.departure(group, engine.peers[rank]))
    else:
        return None
    return error_in(group, PeerError(f"{task}: {task.name} cannot finish, as {reason}", rank=rank))


def fail(task: Task, error: BaseException) -> None:
    """Acts on an exception from a task's steps. It raises those that are not commlib's."""
    group, engine = task.group, task.group.engine
    if isinstance(error, Refusal):
        task.conclude(error.error, True)
        return
    if is_interrupt(error) or not isinstance(error, CommError):
        engine.break_off(task.name, error)
        raise error
    failure, blames = error, None
    if isinstance(error, PeerError):
        blames = None if error.rank is None else group.members[error.rank]
        failure = PeerError(*error.args, rank=blames)
    if engine.isolates and isinstance(error, PeerError | CommTimeout):
        _abandon(task, error, blames)
        return
    pending = [each for each in task.waiting or () if not each.finished]
    if not (isinstance(error, PeerError) and all(each.withdraw(error) for each in pending)):
        engine.fail(failure)
    if engine.failure is None or engine.failure is failure:
        task.conclude(error, False)


def _unsettled(task: Task) -> list[Operation]:
    return [operation for operation in task.started or () if not operation.finished]


def _abandon(task: Task, error: CommError, blames: int | None) -> None:
    """Has every member give up. What is too late to cancel still uses the caller's arrays."""
    if not task.finished:
        reason = str(error).partition("\n")[0].rpartition(", as ")[2]
        task.group.engine.change(isolation.break_group, task.group, task.number, reason, blames)
        task.abandoned = error
        for operation in _unsettled(task):
            operation.withdraw(error)


def awaited_by(operation: Operation) -> str:
    """Says, for a timeout, whom a task waits for."""
    waiting = operation.waiting if isinstance(operation, Task) else None
    peers = {each.peer for each in waiting or () if not each.finished and each.peer is not None}
    ranks = sorted(operation.group.rank_of(peer.rank) for peer in peers)
    return f"It is waiting for {name_ranks(ranks)}. " if ranks else ""


def time_out(task: Task, seconds: float) -> CommError:
    """Gives the error. A timeout leaves the ranks out of step for good."""
    group, engine = task.group, task.group.engine
    outcome = "Collectives need a shrink now." if engine.isolates else HAS_FAILED
    error = timeout_error(
        task,
        getattr(task, "stated_seconds", seconds),
        awaited_by(task) + outcome,
        partial(_roll_call, task),
    )
    if not engine.isolates:
        engine.fail(error)
        return error
    for each in list(group.tasks):  # any before this one too
        each.alone(_abandon, each, error, None)
    # Peers that answered the roll call get a second timeout to end their transfers.
    for is_patient in (True, False):
        for operation in [
            operation for each in list(group.tasks) for operation in _unsettled(each)
        ]:
            if not (is_patient and operation.peer and operation.peer.roll_call is not None):
                engine.give_up(operation, error)
        if task.drive(max(seconds, _ROLL_CALL_SECONDS)):
            break
    current_call().in_step = error
    return error


def _roll_call(task: Task) -> str:
    """Asks every member where it is, as the awaited rank may itself be waiting."""
    group, engine = task.group, task.group.engine
    peers = engine.change(engine.membership.call_roll, group)
    try:
        answers = Condition(group, lambda: all(peer.roll_call is not None for peer in peers))
        answers.drive(_ROLL_CALL_SECONDS)
    except CommError as heard:
        reraise_interrupt(heard)
        return f"\nMeanwhile, {heard}"
    counts = {group.rank_of(peer.rank): peer.roll_call for peer in peers}
    silent = [rank for rank, count in counts.items() if count is None]
    absent = [rank for rank, count in counts.items() if count is not None and count <= task.number]
    findings = ((absent, "Not in this collective"), (silent, "Stopped or cut off"))
    return "".join(f"\n{what}: {name_ranks(ranks)}." for ranks, what in findings if ranks)
