"""Ends a sub-group, or the whole engine, so that nothing is lost and the peers know."""

from __future__ import annotations

from time import monotonic

from commlib.core.state import Request
from commlib.errors import CommTimeout
from commlib.runtime.operation import Call
from commlib.runtime.report import situation
from commlib.runtime.view import Condition, GroupView

_GRACE_SECONDS = 1.0  # how long a failed rank tries to tell the others


def is_quiet(view: GroupView) -> bool:
    """True if nothing of this group's is in flight."""
    return view.engine.inspect(_is_quiet, view)


def _is_quiet(view: GroupView) -> bool:
    engine, group = view.engine, view.group
    if view.tasks or not engine.core.is_quiet(group):
        return False
    if any(not group.id or operation.group is group for operation in list(engine.driver.deferred)):
        return False
    if group.id:
        return view.gpu_link is None or engine.gpu.is_quiet(view.gpu_link)
    return not engine.driver.natives and engine.gpu.is_quiet(None)


def _close(call: Call, view: GroupView, how: str, seconds: float) -> BaseException | None:
    """Waits for the group's transfers and tells its members. Gives the error of one that failed."""
    engine, core, group = view.engine, view.engine.core, view.group
    pending: list[Request] = engine.inspect(core.in_flight, group)
    pending = [request for request in pending if not request.finished]
    stopped = False

    def close_if_quiet() -> bool:
        nonlocal stopped
        if core.failure is not None:
            return False
        if _is_quiet(view):
            core.close(group, how)
            return True
        # A peer that is draining too must not wait for this rank. An unfinished collective still
        # needs its messages, though.
        if not (stopped or view.tasks):
            stopped = True
            core.stop_wanting(group)
        return False

    engine.closing += 1
    try:
        closed = view.wait_until(call, lambda: engine.change_quietly(close_if_quiet), seconds)
    finally:
        engine.closing -= 1
    if not closed:
        text = f"rank {view.rank}: close timed out before its sends were received."
        engine.fail(CommTimeout(text + situation(engine, Condition(group, bool))))
        engine.check()
    return next((each.error for each in pending if each.error is not None), None)


def leave(call: Call, view: GroupView, how: str) -> None:
    """Closes a sub-group."""
    engine = view.engine
    if engine.core.failure is not None:
        return
    lost = _close(call, view, how, engine.timeout)
    engine.step(call, False)
    if view.gpu_link is not None:
        engine.gpu.close([view.gpu_link])
    if lost is not None:
        raise lost


def say_goodbye(call: Call, whole: GroupView, how: str) -> None:
    """Drains sends, tells every peer, and waits until each has taken what it needs."""
    engine, core = whole.engine, whole.engine.core
    deadline = monotonic() + engine.timeout
    if core.failure is None:
        engine.step(call, True)
        if core.failure is not None and core.sender.unfinished:
            engine.check()
    if core.failure is not None:
        engine.gpu.check_delivered()
        return
    lost = _close(call, whole, how, engine.timeout)
    if not _wait_for_peers(call, whole, deadline - monotonic(), False):
        silent = engine.inspect(engine.driver.unparted)
        engine.fail(
            CommTimeout(
                f"rank {engine.rank}: close timed out after {engine.timeout:g} s, because ranks "
                f"{silent} did not confirm that they have this rank's messages"
            )
        )
        engine.check()
    if lost is not None:
        raise lost


def _wait_for_peers(call: Call, whole: GroupView, seconds: float, despite_failure: bool) -> bool:
    engine = whole.engine

    def parted() -> bool:
        failed = engine.core.failure is not None and not despite_failure
        return failed or engine.inspect(engine.driver.has_parted)

    condition = Condition(whole.group, parted)
    condition.outlasts_failure = True
    return engine.wait(call, condition, max(seconds, 0))


def tell_failure(call: Call, whole: GroupView) -> None:
    """Gives the peers a moment to learn why the communicator has failed."""
    whole.engine.change(whole.engine.core.tell_failure)
    _wait_for_peers(call, whole, _GRACE_SECONDS, True)
