"""The public face of an operation that the caller waits for later."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from time import monotonic
from typing import Any

from commlib.eager import eager
from commlib.errors import UsageError
from commlib.runtime import waiting
from commlib.runtime.guard import guarded
from commlib.runtime.operation import Operation
from commlib.runtime.view import GroupView


@eager
class Request:
    """A send, receive or reduction in progress. It completes even if it is dropped."""

    def __init__(self, view: GroupView, operation: Operation) -> None:
        self._pair = view, operation

    def wait(self, timeout: float | None = None) -> Any:
        """Gives the message, or None for a send. It may be repeated, also after a timeout."""
        return self._present(guarded(waiting.wait, (self._pair, timeout)))

    def _present(self, result: Any) -> Any:
        """Turns the operation's result into the caller's, the same one each time."""
        return result

    def done(self) -> bool:
        """Says whether `wait` would return at once. Raises if the operation has failed."""
        return guarded(waiting.done, self._pair)

    def cancel(self) -> bool:
        """Gives True if nothing has been consumed or sent, and nothing will be.

        False means that it is too late, and the request goes on.
        """
        return guarded(waiting.cancel, self._pair)

    def __await__(self) -> Generator[Any, None, Any]:
        """Gives what `wait` gives, without blocking the event loop."""
        from commlib.runtime.awaiting import until_done  # asyncio is slow to import

        yield from until_done(*self._pair).__await__()
        return self.wait()

    def __repr__(self) -> str:
        view, operation = self._pair
        over = operation.finished or view.engine.core.failure is not None
        return (
            f"<commlib.Request {operation.name} {operation}: {'finished' if over else 'pending'}>"
        )


def _listed(requests: Iterable[Request]) -> list[Request]:
    listed = list(requests) if isinstance(requests, Iterable) else [None]
    checked = [request for request in listed if isinstance(request, Request)]
    if len(checked) != len(listed):
        raise UsageError(f"expected a list of requests, not {requests!r}")
    return checked


@eager
def wait_all(requests: Iterable[Request], timeout: float | None = None) -> list[Any]:
    """Gives each request's result, in order. The timeout covers them all."""
    listed = _listed(requests)
    results = guarded(waiting.wait_all, ([request._pair for request in listed], timeout))
    return [request._present(result) for request, result in zip(listed, results)]


@eager
def wait_any(
    requests: Iterable[Request], timeout: float | None = None
) -> tuple[list[Request], list[Request]]:
    """Waits until some request has ended, and gives (done, pending), each in the given order."""
    listed = list(requests) if isinstance(requests, Iterable) else requests
    began = monotonic()
    pairs = [request._pair for request in _listed(listed)]
    over = guarded(waiting.wait_any, (pairs, timeout, began)) if pairs else []
    done = [request for request, is_over in zip(listed, over) if is_over]
    return done, [request for request, is_over in zip(listed, over) if not is_over]
