"""What the methods of a request do, inside the guard."""

from __future__ import annotations

from time import monotonic
from typing import Any

from commlib.core.state import CANCELLED, DONE
from commlib.errors import UsageError
from commlib.runtime.engine import Engine
from commlib.runtime.operation import Call, Operation
from commlib.runtime.view import GroupView

STILL_PENDING = "The request is still pending."
_SHORT_LIST = 64
_MOST_SCANS, _MOST_QUIET_SCANS = 24, 8

Pair = tuple[GroupView, Operation]


def _collect(call: Call, view: GroupView, operation: Operation) -> Any:
    view.check_outcome(operation)
    result = view.engine.collect(call, operation)
    operation.release()
    return result


def _result(call: Call, view: GroupView, operation: Operation) -> Any:
    result = _collect(call, view, operation)
    if operation.error is not None:  # delivering it has failed
        raise operation.error
    return result


def wait(call: Call, arguments: tuple[Any, ...]) -> Any:
    (view, operation), timeout = arguments
    seconds = view.seconds(timeout)
    if not operation.finished and not view.engine.wait(call, operation, seconds):
        raise view.timeout_error(operation, seconds, STILL_PENDING)
    return _result(call, view, operation)


def done(call: Call, arguments: Pair) -> bool:
    view, operation = arguments
    engine = view.engine
    # A loop of polls must leave room for the threads and ranks that it waits for.
    if not operation.finished and not engine.step(call, not engine.threaded):
        engine.driver.idle(0)
    if not _is_over(engine, operation):
        return False
    if operation.state is not CANCELLED or operation.collected:
        _result(call, view, operation)
    return True


def cancel(call: Call, arguments: Pair) -> bool:
    view, operation = arguments
    error = UsageError(f"{operation}: the request was cancelled")
    return operation.direction is not None and view.engine.withdraw(operation, error)


def _is_over(engine: Engine, operation: Operation) -> bool:
    return operation.finished or engine.core.failure is not None


def wait_all(call: Call, arguments: tuple[list[Pair], Any]) -> list[Any]:
    pairs, timeout = arguments
    results, start = [], monotonic()
    for view, operation in pairs:
        seconds = view.seconds(timeout)
        left = max(start + seconds - monotonic(), 0)
        if not operation.finished and not view.engine.wait(call, operation, left):
            raise view.timeout_error(operation, seconds, STILL_PENDING)
        results.append(_result(call, view, operation))
    return results


class _AnyOf(Operation):
    """Is over once any of the operations is. It looks at them only when some request has ended."""

    def __init__(self, pairs: list[Pair]) -> None:
        view = pairs[0][0]
        Operation.__init__(self, view.group, view.counts, "wait_any", 0)
        self.pairs = pairs
        self.engine = view.engine
        self.others = _other_engines(pairs, self.engine)
        self.seen = -1
        self.outlasts_failure = True

    def ends(self) -> int:
        """Counts the requests that have ended, and the engines that have failed."""
        count = self.engine.core.actions.finished + (self.engine.core.failure is not None)
        for engine in self.others:
            count += engine.core.actions.finished + (engine.core.failure is not None)
        return count

    def advance(self, call: Call, may_block: bool) -> bool:
        for engine in self.others:
            engine.step(call, not engine.threaded)
        ends = self.ends()
        if ends == self.seen:
            return False
        self.seen = ends
        return _any_over(self.pairs)


def _other_engines(pairs: list[Pair], engine: Engine) -> set[Engine]:
    others = set()
    for view, _ in pairs:
        if view.engine is not engine:
            others.add(view.engine)
    return others


def _any_over(pairs: list[Pair]) -> bool:
    for view, operation in pairs:
        if _is_over(view.engine, operation):
            return True
    return False


def wait_any(call: Call, arguments: tuple[list[Pair], Any, float]) -> list[bool]:
    """Says which operations are over. `began` is when the caller began to go through its list."""
    pairs, timeout, began = arguments
    view, first = pairs[0]
    engine, seconds, any_of = view.engine, view.seconds(timeout), _AnyOf(pairs)
    scan = monotonic() - began
    if not engine.wait(call, any_of, seconds):
        raise view.timeout_error(first, seconds, STILL_PENDING)
    # Each call costs a pass over the list. So that draining a long one takes linear time, go on
    # for some times as long as that pass, while more requests are ending.
    if len(pairs) > _SHORT_LIST:
        now = moved_at = monotonic()
        end = now + min(_MOST_SCANS * scan, seconds)
        while now < end and now - moved_at < _MOST_QUIET_SCANS * scan:
            moved = engine.step(call, not engine.threaded)
            if not moved:
                engine.pause(now, 0, scan, engine.driver.sleeps(None))
            now = monotonic()
            moved_at = now if moved else moved_at
    over = []
    for view, operation in pairs:
        over.append(_is_over(view.engine, operation))
        if over[-1] and operation.state is DONE and operation.error is None:
            _collect(call, view, operation)  # so that `out` is filled
    return over
