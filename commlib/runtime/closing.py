"""Ends a sub-group, or the whole engine, so that nothing is lost and the peers know."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

from commlib._kernel import Receive, Task
from commlib.errors import CommTimeout, PeerError
from commlib.peers import queues
from commlib.runtime import tasks
from commlib.runtime.report import situation
from commlib.runtime.tasks import Condition
from commlib.runtime.undoing import can_put_back
from commlib.runtime.view import GroupView

_GRACE_SECONDS = 1.0  # how long a failed rank tries to tell the others
_LAST_SECONDS = 0.25  # for peers that answer at once, when others have used up the time


class Deadline:
    """The time by which a call must end, and the timeout that it then reports."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._end = seconds, monotonic() + seconds

    def left(self) -> float:
        return max(self._end - monotonic(), 0)

    def for_next_step(self) -> float:
        """Gives the time that is left, but no less than a healthy peer needs."""
        return max(self.left(), _LAST_SECONDS)


def is_quiet(view: GroupView) -> bool:
    """True if nothing of this group's is in flight."""
    return view.engine.locked(_is_quiet, view)


def is_unused(view: GroupView) -> bool:
    """True if no request of this group's is pending either."""
    posted = view.engine.locked(queues.posted, view.engine)
    return is_quiet(view) and not any(receive.group is view for receive in posted)


def _is_quiet(view: GroupView) -> bool:
    engine = view.engine
    if view.tasks or not queues.is_quiet(engine, view):
        return False
    if any(not view.id or operation.group is view for operation in list(engine.deferred)):
        return False
    if view.id:
        return view.gpu_link is None or engine.gpu.is_quiet(view.gpu_link)
    return not engine.natives and engine.gpu.is_quiet(None)


def _drain(
    view: GroupView, children: Sequence[GroupView], how: str | None, deadline: Deadline
) -> BaseException | None:
    """Waits for the group's transfers, and gives the error of one that failed meanwhile.

    With `how`, it tells the members in the same step, so that nothing new can start in between.
    """
    engine, membership = view.engine, view.engine.membership
    pending = [each for each in engine.locked(queues.in_flight, engine, view) if not each.finished]
    stopped = False

    def close_if_quiet() -> bool:
        nonlocal stopped
        # An unfinished collective still needs its messages.
        if engine.failure is not None or any(each.tasks for each in (view, *children)):
            return False
        if _is_quiet(view):
            if how is not None:
                engine.change(membership.close, view, how)
            return True
        if not stopped:  # a peer that is draining too must not wait for this rank
            stopped = True
            engine.change(membership.stop_wanting, view)
        return False

    engine.filling += 1
    try:
        quiet = view.wait_until(lambda: engine.locked(close_if_quiet), deadline.for_next_step())
    finally:
        engine.filling -= 1
    if not quiet:
        text = f"close timed out after {deadline.seconds:g} s, before its sends were received."
        error = CommTimeout(f"rank {view.rank}: {text}{situation(Condition(view, bool))}")
        if view.id and engine.isolates:  # it then costs only the peers that have not answered
            for operation in engine.locked(queues.in_flight, engine, view):
                if not operation.finished:
                    engine.give_up(operation, error)
            abort(view, "timed out as it closed this sub-group")
            raise error
        engine.fail(error)
        engine.check()
    return next((each.error for each in pending if each.error is not None), None)


def leave(view: GroupView, how: str | None, deadline: Deadline) -> None:
    """Closes a sub-group."""
    engine = view.engine
    lost = None
    if engine.failure is None:
        lost = _drain(view, (), how or "closed this sub-group", deadline)
        engine.step(False)
        if view.gpu_link is not None:
            engine.gpu.close([view.gpu_link])
    if how is None:  # and otherwise an exception is on its way already
        engine.gpu.check_delivered()
    if lost is not None:
        raise lost


def abort(view: GroupView, how: str) -> None:
    """Ends a sub-group at once. A transfer that cannot be stopped costs what a timeout does."""
    engine = view.engine
    error = PeerError(f"rank {view.rank} {how}", rank=view.rank)
    failure = PeerError(f"rank {engine.rank} {how}", rank=engine.rank)
    view.aborted, view.closed = PeerError(*error.args, rank=engine.rank), True

    def end_task(task: Task) -> None:
        if not task.finished:
            tasks.fail(task, error)

    for task in list(view.tasks):
        task.alone(end_task, task)
    # The newest go first, so that withdrawing one starts no other.
    for operation in engine.locked(queues.in_flight, engine, view)[::-1]:
        if operation.finished or operation.withdraw(error):
            continue
        if isinstance(operation, Receive) and can_put_back(operation):
            operation.put_back(error)
        else:
            engine.give_up(operation, failure)
    if view.gpu_link is not None and not engine.gpu.is_quiet(view.gpu_link):
        engine.fail_gpu(failure)

    def tell_members() -> None:
        for receive in queues.posted(engine):
            if receive.group is view:
                receive.end(error)
        if engine.failure is None:
            engine.membership.close(view, how)

    engine.change(tell_members)
    engine.wake()


def say_goodbye(
    whole: GroupView, children: Sequence[GroupView], how: str | None, deadline: Deadline
) -> None:
    """Drains sends, tells every peer, and waits until each has taken what it needs."""
    engine = whole.engine
    if engine.failure is None:
        engine.step(True)
        if engine.failure is not None and engine.unfinished:
            engine.check()
    if engine.failure is not None:
        engine.gpu.check_delivered()
        return
    lost = _drain(whole, children, None, deadline) if children else None
    for child in children:
        leave(child, how, deadline)
    lost = _drain(whole, (), how or "closed", deadline) or lost
    if not _wait_for_peers(whole, deadline.for_next_step(), False):
        silent = engine.locked(engine.membership.unparted)
        engine.fail(
            CommTimeout(
                f"rank {engine.rank}: close timed out after {deadline.seconds:g} s, because ranks "
                f"{silent} did not confirm that they have this rank's messages"
            )
        )
        engine.check()
    if lost is not None:
        raise lost


def _wait_for_peers(whole: GroupView, seconds: float, despite_failure: bool) -> bool:
    engine = whole.engine

    def parted() -> bool:
        failed = engine.failure is not None and not despite_failure
        return failed or engine.locked(engine.membership.has_parted)

    condition = Condition(whole, parted)
    condition.outlasts_failure = True
    return condition.drive(max(seconds, 0))


def tell_failure(whole: GroupView, deadline: Deadline) -> None:
    """Gives the peers a moment to learn why the communicator has failed."""
    whole.engine.change(whole.engine.membership.tell_failure)
    _wait_for_peers(whole, min(_GRACE_SECONDS, deadline.for_next_step()), True)
