"""Ends a sub-group, or the whole engine, so that nothing is lost and the peers know."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

from commlib.errors import CommTimeout
from commlib.runtime.operation import Call
from commlib.runtime.report import situation
from commlib.runtime.view import Condition, GroupView

_GRACE_SECONDS = 1.0  # how long a failed rank tries to tell the others


def is_quiet(view: GroupView) -> bool:
    """True if nothing of this group's is in flight."""
    return view.engine.inspect(_is_quiet, view)


def is_unused(view: GroupView) -> bool:
    """True if no request of this group's is pending either."""
    core = view.engine.core
    posted = view.engine.inspect(lambda: core.receiver.posted(list(core.peers.values())))
    return is_quiet(view) and not any(receive.group is view.group for receive in posted)


def _is_quiet(view: GroupView) -> bool:
    engine, group = view.engine, view.group
    if view.tasks or not engine.core.is_quiet(group):
        return False
    if any(not group.id or operation.group is group for operation in list(engine.driver.deferred)):
        return False
    if group.id:
        return view.gpu_link is None or engine.gpu.is_quiet(view.gpu_link)
    return not engine.driver.natives and engine.gpu.is_quiet(None)


def _drain(
    call: Call, view: GroupView, children: Sequence[GroupView], how: str | None
) -> BaseException | None:
    """Waits for the group's transfers, and gives the error of one that failed meanwhile.

    With `how`, it tells the members in the same step, so that nothing new can start in between.
    """
    engine, core, group = view.engine, view.engine.core, view.group
    pending = [each for each in engine.inspect(core.in_flight, group) if not each.finished]
    stopped = False

    def close_if_quiet() -> bool:
        nonlocal stopped
        # An unfinished collective still needs its messages.
        if core.failure is not None or any(each.tasks for each in (view, *children)):
            return False
        if _is_quiet(view):
            if how is not None:
                core.close(group, how)
            return True
        if not stopped:  # a peer that is draining too must not wait for this rank
            stopped = True
            core.stop_wanting(group)
        return False

    engine.closing += 1
    try:
        quiet = view.wait_until(call, lambda: engine.change_quietly(close_if_quiet), engine.timeout)
    finally:
        engine.closing -= 1
    if not quiet:
        text = f"rank {view.rank}: close timed out before its sends were received."
        engine.fail(CommTimeout(text + situation(engine, Condition(group, bool))))
        engine.check()
    return next((each.error for each in pending if each.error is not None), None)


def leave(call: Call, view: GroupView, how: str | None) -> None:
    """Closes a sub-group."""
    engine = view.engine
    lost = None
    if engine.core.failure is None:
        lost = _drain(call, view, (), how or "closed this sub-group")
        engine.step(call, False)
        if view.gpu_link is not None:
            engine.gpu.close([view.gpu_link])
    if how is None:  # and otherwise an exception is on its way already
        engine.gpu.check_delivered()
    if lost is not None:
        raise lost


def say_goodbye(
    call: Call, whole: GroupView, children: Sequence[GroupView], how: str | None
) -> None:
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
    lost = _drain(call, whole, children, None) if children else None
    for child in children:
        leave(call, child, how)
    lost = _drain(call, whole, (), how or "closed") or lost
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
