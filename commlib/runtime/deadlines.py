"""The one rule for a blocking call whose time has run out, and the error that says so."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from commlib._kernel import Operation, Receive, Send, State
from commlib.errors import CommTimeout
from commlib.runtime.report import situation
from commlib.runtime.undoing import can_put_back

NOTHING_TRANSFERRED = "Nothing was transferred."
HAS_FAILED = "The communicator has failed."
_LEAST_STALL_SECONDS = 2.0
_SLOWEST_BYTES_PER_SECOND = 1e8  # a backend shows no progress within one transfer


def timeout_error(
    operation: Operation, seconds: float, outcome: str, inquire: Callable[[], str] = str
) -> CommTimeout:
    """`inquire` adds what the peers say. It comes last, as their answers change things."""
    text = f"{operation}: {operation.name} timed out after {seconds:g} s. {outcome}"
    if operation.group.trace is not None:
        operation.group.trace.flush()
    details = situation(operation)
    return CommTimeout(text + inquire() + details)


def consequence(operation: Operation) -> str:
    """Says what giving up in mid-transfer costs."""
    return "That rank now counts as lost." if operation.group.engine.isolates else HAS_FAILED


def let_land(receive: Receive, seconds: float) -> None:
    """Waits for a message that is arriving in `out`, for as long as its sender has not stalled."""
    message = receive.message
    if message is None or message.route is None:
        return
    patience = max(seconds, _LEAST_STALL_SECONDS)
    if not message.route.is_shared:
        patience = max(patience, message.size() / _SLOWEST_BYTES_PER_SECOND)
    while not receive.finished and (left := message.peer.moved_at + patience - monotonic()) > 0:
        receive.drive(left)


def stop(operation: Send | Receive, seconds: float) -> str | None:
    """Ends an operation that is late, where that loses nothing, and says what became of it.

    It gives None if the operation has ended by itself after all, or is stuck in mid-transfer.
    """
    timed_out = CommTimeout("timed out")
    if operation.withdraw(timed_out):
        return NOTHING_TRANSFERRED
    if isinstance(operation, Receive) and operation.state == State.TRANSFERRING:
        if not can_put_back(operation):
            let_land(operation, seconds)
            return None
        operation.put_back(timed_out)
        if operation.error is timed_out:
            return "Its message is still arriving, and will wait for the next receive."
    return None


def time_out(operation: Send | Receive, seconds: float) -> None:
    """Raises, unless the operation still ends by itself."""
    engine = operation.group.engine
    engine.check(operation.group)
    if (outcome := stop(operation, seconds)) is not None:
        raise timeout_error(operation, seconds, outcome)
    if not operation.finished:
        error = timeout_error(operation, seconds, consequence(operation))
        engine.give_up(operation, error)
        raise error
