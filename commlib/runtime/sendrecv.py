"""`sendrecv` delivers only once both halves are done, so a failure leaves the message waiting."""

from __future__ import annotations

from typing import Any

from commlib._kernel import Receive, Send, State
from commlib.arrays.memory import AddressRanges, memory_of
from commlib.errors import CommError, PeerError
from commlib.interrupts import reraise_interrupt
from commlib.runtime import deadlines
from commlib.runtime.deadlines import NOTHING_TRANSFERRED, consequence, timeout_error
from commlib.runtime.tasks import Condition
from commlib.runtime.undoing import give_up, outcome
from commlib.runtime.view import GroupView

_LAST_CHANCE = 0.5  # seconds for a send that is under way when the time is up


def sendrecv(
    view: GroupView,
    obj: Any,
    dst: Any,
    src: Any,
    tag: Any,
    options: tuple[Any, Any, Any],
    timeout: Any,
) -> Any:
    """`options` are the receive's `out`, `framework` and `device`."""
    seconds = view.seconds(timeout)
    receive = view.new_receive("sendrecv", src, tag, *options, True)
    send = view.new_send("sendrecv", dst, tag, True)
    try:
        send.start(obj)
        if receive.out is not None and (payloads := _large_arrays(send)):
            receive.avoid, receive.needs_python = AddressRanges(payloads), True
        receive.start()
        _finish(send, receive, seconds)
    except CommError as error:
        reraise_interrupt(error)
        if send.state == State.NEW:
            raise
        give_up(send, error)
        give_up(receive, error)
        first, newline, rest = str(error).partition("\n")
        if NOTHING_TRANSFERRED not in first and consequence(send) not in first:
            first = f"{first.rstrip('. ')}. {outcome(send)} {outcome(receive)}"
        raise _reworded(error, first + newline + rest) from None
    try:
        return receive.deliver(False)
    except CommError as error:
        reraise_interrupt(error)
        raise _reworded(error, f"{error} {outcome(send)}") from None


def _large_arrays(send: Send) -> list[memoryview]:
    if send.layout is None or send.finished:
        return send.host_payloads()
    return [memory_of(send.layout.leaves[index].data) for index in send.layout.host_payloads]


def _reworded(error: CommError, text: str) -> CommError:
    return PeerError(text, rank=error.rank) if isinstance(error, PeerError) else type(error)(text)


def _finish(send: Send, receive: Receive, seconds: float) -> None:
    def is_over() -> bool:
        if send.advance(True) and send.error is not None:
            return receive.message is None or receive.advance(True)
        return receive.advance(True) and send.finished

    both = Condition(send.group, is_over)
    both.peer = receive.peer if receive.peer is send.peer else None
    if not (receive if send.state == State.DONE else both).drive(seconds):
        late = [
            half for half in (send, receive) if not half.finished and deadlines.stop(half, seconds)
        ]
        send.drive(_LAST_CHANCE)
        if stuck := [half for half in (receive, send) if not half.finished]:
            sent = "was sent" if send.state == State.DONE else "may not arrive"
            text = f"{consequence(send)} Its message {sent}, and nothing was received."
            error = timeout_error((late or stuck)[-1], seconds, text)
            for half in stuck:
                send.group.engine.give_up(half, error)
            raise error
        if late and receive.state != State.FAILED:
            nothing = State.DONE not in (send.state, receive.state)
            raise timeout_error(late[-1], seconds, NOTHING_TRANSFERRED if nothing else "")
    if send.state != State.FAILED:
        receive.check_outcome()
    send.check_outcome()
