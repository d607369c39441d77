"""Undoes an operation whose caller will never see it, and says what became of its message."""

from __future__ import annotations

from time import monotonic

from commlib._kernel import Engine, Operation, Receive, State
from commlib.errors import CommError, PeerError
from commlib.interrupts import is_interrupt
from commlib.runtime.report import unclaimed

_GOODBYE_SECONDS = 0.25  # for the peers to be told why, before the transport is cut
_LENT = "The transport cannot be stopped, so out stays lent to it until close, and may be written."


def can_put_back(receive: Receive) -> bool:
    """True if the message, whole or still arriving, can wait for another receive."""
    message = receive.message
    if message is None or receive.state not in (State.DONE, State.TRANSFERRING):
        return False
    # After a GPU failure no receive can read the data, so it does not matter where it is.
    is_on_link = message.gpu_sizes and not message.is_parked
    if is_on_link and receive.group.engine.gpu_failure() is None:
        return False
    return receive.finished or memoryview not in map(type, message.buffers or ())


def give_up(operation: Operation, error: BaseException) -> None:
    """Cancels a send or a receive, or puts its message back, or else fails the communicator."""
    engine = operation.group.engine
    if operation.finished or not operation.withdraw(error):
        is_over = operation.finished
        if isinstance(operation, Receive) and operation.message is not None:
            if can_put_back(operation):
                operation.put_back(error)
            is_over = operation.state in (State.CANCELLED, State.FAILED)
        if not is_over:
            engine.break_off(operation.name, error)
    if is_interrupt(error) or not isinstance(error, CommError):
        _add_note(error, f"commlib: {operation}: {operation.name} ended here. {outcome(operation)}")
    elif _has_outlived_its_peer(operation, error) and (waiting := unclaimed(operation.group)):
        _add_note(error, waiting.lstrip())  # which shows a wrong tag


def _has_outlived_its_peer(operation: Operation, error: BaseException) -> bool:
    engine = operation.group.engine
    is_refused = isinstance(operation, Receive) and isinstance(error, PeerError)
    return is_refused and engine.failure is None and not engine.is_shut_down


def _add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def outcome(operation: Operation) -> str:
    if isinstance(operation, Receive):
        if operation.message is not None and operation.state != State.FAILED:
            return "The communicator has failed, and nothing was received."
        may_be_written = operation.wrote_out and operation.out is not None
        return f"Nothing was received{', though out may have been written' * may_be_written}."
    if not operation.finished:
        return "The communicator has failed, so its message may not arrive."
    return f"Its message was {'' if operation.state == State.DONE else 'not '}sent."


def take_back_arrays(engine: Engine, error: BaseException) -> None:
    """Stops a failed transport from writing to the user's arrays, or says that it still may."""
    is_lent = bool(engine.still_lent)
    if engine.failure is not None and engine.locked(_is_writing, engine):
        if hasattr(engine.backend, "disconnect"):
            _disconnect(engine)
        else:
            is_lent = True
    if is_lent and not isinstance(error, CommError):
        _add_note(error, f"commlib: {_LENT}")
    elif is_lent and _LENT not in str(error):
        error.args = (f"{error}\n{_LENT}",)


def _is_writing(engine: Engine) -> bool:
    arriving = [message for peer in engine.peers.values() for message in peer.backend.incoming]
    lent = [message for message in arriving if memoryview in map(type, message.buffers or ())]
    return bool(lent or engine.natives)


def _disconnect(engine: Engine) -> None:
    engine.locked(engine.membership.tell_failure)
    start = monotonic()
    while monotonic() - start < _GOODBYE_SECONDS and not engine.locked(
        engine.membership.has_parted
    ):
        progress = engine.progress
        engine.locked(engine.sweep)
        engine.pause(progress, 0.01, 0.005)
    engine.locked(engine.backend.disconnect)
    engine.natives.clear()
    for peer in list(engine.peers.values()):
        peer.backend.incoming.clear()
