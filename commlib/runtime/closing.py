"""Ends a sub-group, or the whole engine, so that nothing is lost and the peers know."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

from commlib.errors import CommTimeout
from commlib.peers import queues
from commlib.runtime.report import situation
from commlib.runtime.tasks import Condition
from commlib.runtime.view import GroupView

_GRACE_SECONDS = 1.0  # how long a failed rank tries to tell the others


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


def _drain(view: GroupView, children: Sequence[GroupView], how: str | None) -> BaseException | None:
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
        quiet = view.wait_until(lambda: engine.locked(close_if_quiet), engine.timeout)
    finally:
        engine.filling -= 1
    if not quiet:
        text = f"rank {view.rank}: close timed out before its sends were received."
        engine.fail(CommTimeout(text + situation(Condition(view, bool))))
        engine.check()
    return next((each.error for each in pending if each.error is not None), None)


def leave(view: GroupView, how: str | None) -> None:
    """Closes a sub-group."""
    engine = view.engine
    lost = None
    if engine.failure is None:
        lost = _drain(view, (), how or "closed this sub-group")
        engine.step(False)
        if view.gpu_link is not None:
            engine.gpu.close([view.gpu_link])
    if how is None:  # and otherwise an exception is on its way already
        engine.gpu.check_delivered()
    if lost is not None:
        raise lost


def say_goodbye(whole: GroupView, children: Sequence[GroupView], how: str | None) -> None:
    """Drains sends, tells every peer, and waits until each has taken what it needs."""
    engine = whole.engine
    deadline = monotonic() + engine.timeout
    if engine.failure is None:
        engine.step(True)
        if engine.failure is not None and engine.unfinished:
            engine.check()
    if engine.failure is not None:
        engine.gpu.check_delivered()
        return
    lost = _drain(whole, children, None) if children else None
    for child in children:
        leave(child, how)
    lost = _drain(whole, (), how or "closed") or lost
    if not _wait_for_peers(whole, deadline - monotonic(), False):
        silent = engine.locked(engine.membership.unparted)
        engine.fail(
            CommTimeout(
                f"rank {engine.rank}: close timed out after {engine.timeout:g} s, because ranks "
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


def tell_failure(whole: GroupView) -> None:
    """Gives the peers a moment to learn why the communicator has failed."""
    whole.engine.change(whole.engine.membership.tell_failure)
    _wait_for_peers(whole, _GRACE_SECONDS, True)
