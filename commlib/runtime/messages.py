"""The point-to-point calls. A blocking one is the same request as its twin, and a wait."""

from __future__ import annotations

from time import monotonic
from typing import Any
from weakref import ref

from commlib.arrays.memory import AddressRanges
from commlib.core.state import DONE, FAILED
from commlib.errors import CommError, CommTimeout, PeerError
from commlib.interrupts import reraise_interrupt
from commlib.runtime import receive as receives
from commlib.runtime import send as sends
from commlib.runtime.operation import Call, Operation
from commlib.runtime.receive import Probe, Receive
from commlib.runtime.requests import Request
from commlib.runtime.send import Send
from commlib.runtime.view import NOTHING_TRANSFERRED, GroupView
from commlib.wire import tree

ANY_RANK = object()
_LAST_CHANCE = 0.5  # seconds for the transfers of a sendrecv that are under way when its time is up


def _new_send(view: GroupView, name: str, obj: Any, dst: Any, tag: Any, blocking: bool) -> Send:
    send = sends.new_send(view, name, view.peer(dst, "dst"), view.checked_tag(tag), blocking)
    send.pack(tree.flatten(obj, "obj"))
    return send


def _new_receive(view: GroupView, name: str, src: Any, tag: Any, blocking: bool) -> Receive:
    if src is not ANY_RANK:
        return receives.new_receive(
            view, name, view.peer(src, "src"), view.checked_tag(tag), blocking
        )
    view.contact_all()
    return receives.new_receive(view, name, None, view.checked_tag(tag), blocking)


def detach(view: GroupView, operation: Operation) -> Request:
    """Leaves an operation to whichever thread drives the engine, and gives its request."""
    request = Request(view, operation)
    if operation.fills_out:
        operation.handle = ref(request)
    if operation.state is not DONE:
        view.engine.hand_over(operation)
    return request


def send(call: Call, arguments: tuple[Any, ...]) -> None:
    view, obj, dst, tag, timeout = arguments
    seconds = view.seconds(timeout)
    request = _new_send(view, "send", obj, dst, tag, True)
    request.start(call)
    if request.state is not DONE:
        view.complete(call, request, seconds)


def isend(call: Call, arguments: tuple[Any, ...]) -> Request:
    view, obj, dst, tag = arguments
    request = _new_send(view, "isend", obj, dst, tag, False)
    request.start(call)
    return detach(view, request)


def recv(call: Call, arguments: tuple[Any, ...]) -> Any:
    view, name, src, tag, out, framework, device, timeout = arguments
    seconds = view.seconds(timeout)
    request = _new_receive(view, name, src, tag, True)
    request.set_options(out, framework, device)
    request.start(call)
    return view.complete(call, request, seconds)


def irecv(call: Call, arguments: tuple[Any, ...]) -> Request:
    view, name, src, tag, out, framework, device = arguments
    request = _new_receive(view, name, src, tag, False)
    request.set_options(out, framework, device)
    request.start(call)
    request.advance(call, not view.engine.threaded)
    view.engine.check(view.group)
    return detach(view, request)


def probe(call: Call, arguments: tuple[Any, ...]) -> Any:
    view, src, tag, timeout = arguments
    seconds = view.seconds(timeout)
    request = Probe(view, view.peer(src, "src"), view.checked_tag(tag))
    request.set_options(None, None, None)
    request.start(call)
    return view.complete(call, request, seconds)


class _Exchange(Operation):
    """Both halves of a sendrecv. It is over once both are, or once the send has failed."""

    def __init__(self, send: Send, receive: Receive) -> None:
        Operation.__init__(self, send.group, send.counts, send.name, 0)
        self.send, self.receive = send, receive
        self.peer = receive.peer if receive.peer is send.peer else None

    def advance(self, call: Call, may_block: bool) -> bool:
        if self.send.advance(call, True) and self.send.error is not None:
            return self.receive.message is None or self.receive.advance(call, True)
        return self.receive.advance(call, True) and self.send.finished


def sendrecv(call: Call, arguments: tuple[Any, ...]) -> Any:
    """Delivers only once both halves are done, so that a failure leaves the message waiting."""
    view, obj, dst, src, tag, out, framework, device, timeout = arguments
    seconds = view.seconds(timeout)
    receive = _new_receive(view, "sendrecv", src, tag, True)
    receive.set_options(out, framework, device)
    send = _new_send(view, "sendrecv", obj, dst, tag, True)
    if out is not None and send.packed is not None:
        receive.avoid = AddressRanges(send.packed.large_arrays())
    try:
        send.start(call)
        receive.start(call)
        _finish_exchange(call, view, _Exchange(send, receive), seconds)
    except CommError as error:
        reraise_interrupt(error)
        send.give_up(call, error)
        receive.give_up(call, error)
        first, newline, rest = str(error).partition("\n")
        if NOTHING_TRANSFERRED not in first and view.consequence() not in first:
            first = f"{first.rstrip('. ')}. {send.outcome()} {receive.outcome()}"
        raise _reworded(error, first + newline + rest) from None
    try:
        return receive.deliver(False)
    except CommError as error:
        reraise_interrupt(error)
        raise _reworded(error, f"{error} {send.outcome()}") from None


def _reworded(error: CommError, text: str) -> CommError:
    return PeerError(text, rank=error.rank) if isinstance(error, PeerError) else type(error)(text)


def _finish_exchange(call: Call, view: GroupView, both: _Exchange, seconds: float) -> None:
    engine, send, receive = view.engine, both.send, both.receive
    late: Operation | None = None
    if not engine.wait(call, both, seconds):
        timed_out = CommTimeout("timed out")
        for half in (send, receive):
            if not half.finished and engine.withdraw(half, timed_out):
                late = half
        deadline = monotonic() + _LAST_CHANCE
        for half in (receive, send):
            if not engine.wait(call, half, max(deadline - monotonic(), 0)):
                error = view.timeout_error(
                    late or half, seconds, f"{view.consequence()} {_so_far(both)}"
                )
                for unfinished in (each for each in (receive, send) if not each.finished):
                    engine.give_up(unfinished, error)
                raise error
    if late is not None and receive.state is not FAILED:
        nothing = send.state is not DONE and receive.state is not DONE
        raise view.timeout_error(late, seconds, NOTHING_TRANSFERRED if nothing else "")
    if send.state is not FAILED:
        view.check_outcome(receive)
    view.check_outcome(send)


def _so_far(both: _Exchange) -> str:
    sent = "was sent" if both.send.state is DONE else "may not arrive"
    return f"Its message {sent}, and nothing was received."
