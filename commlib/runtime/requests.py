"""The public face of an operation that the caller waits for later."""

from __future__ import annotations

from collections.abc import Coroutine, Generator, Iterable
from time import monotonic
from typing import Any

from commlib._kernel import Handle, Operation, State, wait_for
from commlib.eager import eager
from commlib.errors import UsageError
from commlib.runtime.guard import guarded
from commlib.runtime.polling import cancel, has_ended, is_done
from commlib.runtime.tasks import Condition

_SHORT_LIST = 64
_MOST_SCANS, _MOST_QUIET_SCANS = 24, 8


@eager
class Request(Handle):
    """A send, receive or collective in progress, from a call such as `isend` or `iall_reduce`.

    The operation completes even if the program drops the request. asyncio can await a request.
    """

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def wait(self, timeout: float | None = None) -> Any:
        """Waits for the operation, and returns its message or result, or None for a send.

        Raises the operation's error if it has failed. Raises `CommTimeout` after `timeout` seconds,
        and the request then stays pending. `wait` may be called again in any case.
        """
        return wait_for(self, timeout)

    def finish(self, timeout: float | None = None) -> Any:
        """Waits as the blocking call would, and returns what `wait` returns.

        Unlike in `wait`, the `CommTimeout` after `timeout` seconds ends the request. A send or
        receive that has not begun is cancelled. A collective fails the communicator, and its error
        names the ranks that are absent.
        """
        if not self._operation.finished:
            guarded(_end, self._operation, timeout)
        return self.wait(timeout)

    def _present(self, result: Any) -> Any:
        """Turns the operation's result into what `wait` gives, which a subclass may change."""
        return result

    def done(self) -> bool:
        """Returns True if `wait` would return at once. Raises if the operation has failed."""
        return guarded(is_done, self._operation)

    def cancel(self) -> bool:
        """Cancels the operation, and returns True, if nothing has been consumed or sent.

        Returns False if it is too late, and the request then goes on.
        """
        return guarded(cancel, self._operation)

    def __await__(self) -> Generator[Any, None, Any]:
        """Returns what `wait` returns, without blocking asyncio's event loop."""
        from commlib.runtime.awaiting import until_done  # asyncio is slow to import

        yield from until_done(self._operation).__await__()
        return self.wait()

    def send(self, value: None) -> Any:
        """Lets asyncio run the request as a task, and ignores `value`. Programs never call it."""
        from commlib.runtime.awaiting import resume

        return resume(self, self._operation, None)

    def throw(self, error: BaseException) -> Any:
        """Lets asyncio end the request's task with `error`. Programs call `cancel` instead."""
        from commlib.runtime.awaiting import resume

        return resume(self, self._operation, error)

    def __repr__(self) -> str:
        operation = self._operation
        state = "finished" if has_ended(operation) else "pending"
        return f"<commlib.Request {operation.name} {operation}: {state}>"


# asyncio wraps an awaitable that is no coroutine. If that wrapper were cancelled before its first
# step, as by `wait_for(request, 0)`, the receive would stay posted, and swallow a message.
Coroutine.register(Request)


def _end(operation: Operation, timeout: Any) -> None:
    seconds = operation.group.seconds(timeout)
    if not operation.drive(seconds):
        operation.group.time_out(operation, seconds)


def _listed(requests: Iterable[Request]) -> list[Request]:
    listed = list(requests) if isinstance(requests, Iterable) else [None]
    checked = [request for request in listed if isinstance(request, Request)]
    if len(checked) != len(listed):
        raise UsageError(f"expected a list of requests, not {requests!r}")
    return checked


@eager
def wait_all(requests: Iterable[Request], timeout: float | None = None) -> list[Any]:
    """Waits for all the `requests`, and returns a list of their results in the same order.

    Raises the error of the first request in the list that has failed. Raises `CommTimeout` after
    `timeout` seconds in all, and unfinished requests then stay pending.
    """
    listed = _listed(requests)
    results = guarded(_wait_all, [request._operation for request in listed], timeout)
    return [request._present(result) for request, result in zip(listed, results)]


@eager
def wait_any(
    requests: Iterable[Request], timeout: float | None = None
) -> tuple[list[Request], list[Request]]:
    """Waits until one of the `requests` has ended, and returns the lists (done, pending).

    Both lists keep the given order. A request that has failed counts as done, and its own `wait`
    raises. Raises `CommTimeout` if no request has ended after `timeout` seconds.
    """
    listed = list(requests) if isinstance(requests, Iterable) else requests
    began = monotonic()
    operations = [request._operation for request in _listed(listed)]
    over = guarded(_wait_any, operations, timeout, began) if operations else []
    done = [request for request, is_over in zip(listed, over) if is_over]
    return done, [request for request, is_over in zip(listed, over) if not is_over]


def _wait_all(operations: list[Operation], timeout: Any) -> list[Any]:
    results, start = [], monotonic()
    for operation in operations:
        seconds = operation.group.seconds(timeout)
        if not operation.drive(max(start + seconds - monotonic(), 0)):
            raise operation.group.still_pending(operation, seconds)
        results.append(operation.wait(0))
    return results


def _wait_any(operations: list[Operation], timeout: Any, began: float) -> list[bool]:
    """Says which operations are over. `began` is when the caller began to go through its list."""
    group, engine = operations[0].group, operations[0].group.engine
    seconds, engines, seen = group.seconds(timeout), {each.group.engine for each in operations}, -1

    def is_any_over() -> bool:
        """Looks at the operations only when some request has ended, or some engine has failed."""
        nonlocal seen
        for other in engines - {engine}:
            other.step(not other.threaded)
        before, seen = seen, sum([each.ended + (each.failure is not None) for each in engines])
        return before != seen and any(map(has_ended, operations))

    any_over = Condition(group, is_any_over)
    any_over.outlasts_failure, scan = True, monotonic() - began
    if not any_over.drive(seconds):
        raise group.still_pending(operations[0], seconds)
    # Each call costs a pass over the list. So that draining a long one takes linear time, go on
    # for some times as long as that pass, while more requests are ending.
    if len(operations) > _SHORT_LIST:
        now = moved_at = monotonic()
        end = now + min(_MOST_SCANS * scan, seconds)
        while now < end and now - moved_at < _MOST_QUIET_SCANS * scan:
            if not (moved := engine.step(not engine.threaded)):
                engine.pause(engine.progress, 0, scan)
            now = monotonic()
            moved_at = now if moved else moved_at
    over = list(map(has_ended, operations))
    for operation, is_over in zip(operations, over):
        if is_over and operation.state == State.DONE and operation.error is None:
            operation.collect()  # so that `out` is filled
    return over
