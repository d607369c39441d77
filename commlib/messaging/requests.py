"""Operations that the caller waits for later."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from time import monotonic
from typing import Any

from commlib.errors import UsageError
from commlib.messaging.operations import Operation
from commlib.messaging.site import Site

_PENDING = object()
_STILL_PENDING = "The request is still pending."


class Request:
    """A send, receive or reduction in progress. It completes even if it is dropped."""

    def __init__(self, operation: Operation, fills_out: bool = False) -> None:
        self._operation = operation
        self._fills_out = fills_out
        self._result: Any = _PENDING
        self._lock = threading.Lock()

    def wait(self, timeout: float | None = None) -> Any:
        """The message, or None for a send. May be repeated, also after a timeout."""
        operation = self._operation
        endpoint = operation.endpoint
        seconds = endpoint.seconds(timeout)
        if not endpoint.wait(operation, seconds):
            raise endpoint.timeout_error(operation, seconds, _STILL_PENDING)
        return self._collect(endpoint.site())

    def done(self) -> bool:
        """Whether `wait` would return at once. Raises if the operation has failed."""
        if not self._operation.finished:
            engine = self._operation.endpoint.engine
            # A loop of polls must leave room for the threads and ranks that it waits for.
            if not engine.step():
                engine.backend.idle(0)
        if not self._over():
            return False
        self._collect(self._operation.endpoint.site())
        return True

    def _over(self) -> bool:
        return self._operation.finished or self._operation.endpoint.engine.failure is not None

    def _collect(self, site: Site | None) -> Any:
        with self._lock:
            if self._result is _PENDING:
                self._result = self._operation.endpoint.outcome(self._operation, site)
            return self._result

    def __del__(self) -> None:
        operation = self._operation
        if self._fills_out and self._result is _PENDING:

            def fill_out() -> bool:
                engine = operation.endpoint.engine
                if operation.finished and operation.error is None and engine.failure is None:
                    operation.result(None)
                return operation.finished or engine.failure is not None

            operation.endpoint.engine.chores.append(fill_out)

    def __repr__(self) -> str:
        state = "finished" if self._over() else "pending"
        return f"<commlib.Request {self._operation.call} {self._operation}: {state}>"


def _listed(requests: Iterable[Request]) -> list[Request]:
    listed = list(requests) if isinstance(requests, Iterable) else [None]
    checked = [request for request in listed if isinstance(request, Request)]
    if len(checked) != len(listed):
        raise UsageError(f"expected a list of requests, not {requests!r}")
    return checked


def _wait_for_one(requests: list[Request], start: float, timeout: float | None) -> None:
    operation = requests[0]._operation
    endpoint = operation.endpoint
    seconds = endpoint.seconds(timeout)
    others = {request._operation.endpoint.engine for request in requests} - {endpoint.engine}

    def ready() -> bool:
        for engine in others:
            engine.step()
        return any(request._over() for request in requests)

    if not any(request._over() for request in requests):
        began = monotonic()
        in_time = endpoint.engine.wait(ready, start + seconds)
        endpoint.wait_seconds += monotonic() - began
        if not in_time:
            raise endpoint.timeout_error(operation, seconds, _STILL_PENDING)


def wait_all(requests: Iterable[Request], timeout: float | None = None) -> list[Any]:
    """Each request's result, in order. The timeout covers them all."""
    results, start = [], monotonic()
    for request in _listed(requests):
        _wait_for_one([request], start, timeout)
        results.append(request.wait())
    return results


def wait_any(
    requests: Iterable[Request], timeout: float | None = None
) -> tuple[list[Request], list[Request]]:
    """Waits until some request has ended, and gives (done, pending), each in the given order."""
    done: list[Request] = []
    pending: list[Request] = []
    if listed := _listed(requests):
        _wait_for_one(listed, monotonic(), timeout)
    for request in listed:
        (done if request._over() else pending).append(request)
    for request in done:
        if request._operation.finished and request._operation.error is None:
            request.wait()  # so that `out` is filled
    return done, pending
