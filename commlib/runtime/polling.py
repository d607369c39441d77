"""Asks about a request's operation, or cancels it, without waiting."""

from __future__ import annotations

from commlib._kernel import Operation, Receive, Send
from commlib.errors import UsageError


class Cancelled(UsageError):
    """A request was waited for after it had been cancelled."""

    @classmethod
    def of(cls, operation: Operation) -> Cancelled:
        return cls(f"{operation}: the request was cancelled")


def has_ended(operation: Operation) -> bool:
    return operation.finished or operation.group.engine.failure is not None


def is_done(operation: Operation) -> bool:
    engine = operation.group.engine
    # A loop of polls must leave room for the threads and ranks that it waits for.
    if not operation.finished and not engine.step(not engine.threaded):
        engine.pause(engine.progress, 0, 0)
    if not has_ended(operation):
        return False
    if not isinstance(operation.error, Cancelled):
        operation.wait(0)
    return True


def cancel(operation: Operation) -> bool:
    return isinstance(operation, Send | Receive) and operation.withdraw(Cancelled.of(operation))
