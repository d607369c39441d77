"""Differentiable sends and receives.

A message travels as (mark, refusal, reply tag, places, obj). Its gradients come back under that
reply tag, which is the send's own, so they find it in whatever order messages were received.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch

from commlib import (
    CommError,
    CommTimeout,
    Communicator,
    MismatchError,
    PeerError,
    Request,
    UsageError,
)
from commlib.autograd.tape import (
    Edge,
    Gradients,
    Tape,
    checkpoint_frames,
    in_backward,
    open_tape,
    refuse_transforms,
)
from commlib.autograd.trees import trainable
from commlib.eager import eager
from commlib.runtime import modes

_T = TypeVar("_T")
_MARK = "commlib.autograd"
_REPLY_TAGS = range(3 << 29, (3 << 29) + (1 << 24))
_serials = count()


@eager
def send(comm: Communicator, obj: Any, dst: int, *, tag: int = 0) -> None:
    """Sends the message `obj` to rank `dst` of `comm`, which calls `recv` with the same `tag`.

    Returns None. `tape.backward` later gives each tensor that needs a gradient the receiver's
    gradient, unscaled, or none if the tensor went unused. Raises `UsageError` for such a tensor
    outside a `Tape`, and for any call under activation checkpointing.
    """
    _send(comm, "send", comm.send, obj, dst, tag)


@eager
def isend(comm: Communicator, obj: Any, dst: int, *, tag: int = 0) -> Request:
    """Starts a `send` of `obj` to rank `dst` of `comm` with this `tag`, and returns a `Request`.

    Leave `obj`'s tensors unchanged until the request is done. Raises as `send` does.
    """
    return _Sending(*_send(comm, "isend", comm.isend, obj, dst, tag))


@eager
def recv(comm: Communicator, src: int, *, tag: int = 0) -> Any:
    """Returns the next message that rank `src` of `comm` has passed to `send` with this `tag`.

    A tensor needs a gradient here if it needed one on the sender, except under `torch.no_grad()`.
    Raises `UsageError` for such a tensor outside a `Tape`. Raises `MismatchError` if the message
    came from the communicator's own `send`.
    """
    return _recv(comm, "recv", src, tag, None)


@eager
def irecv(comm: Communicator, src: int, *, tag: int = 0) -> Request:
    """Starts a `recv` from rank `src` of `comm` with this `tag`, and returns a `Request`.

    The request's `wait` returns the message, with gradients, or raises as `recv` does.
    """
    _refuse_repeat("irecv")
    _check_place("irecv", False, None)
    return _Receiving(comm, src, tag)


@eager
def sendrecv(
    comm: Communicator, obj: Any, dst: int, src: int, *, tag: int = 0, timeout: float | None = None
) -> Any:
    """Sends `obj` to rank `dst` of `comm` while receiving from `src`, and returns what came.

    Gradients flow both ways, and `tag` applies to both messages. Raises as `send` and `recv` do,
    and `CommTimeout` after `timeout` seconds.
    """
    sending, _ = _send(comm, "sendrecv", comm.isend, obj, dst, tag)
    try:
        message = _recv(comm, "sendrecv", src, tag, timeout)
    except Exception as error:
        error.add_note("commlib: this rank's own message is on its way; leave it unchanged.")
        raise
    sending.wait(timeout)
    return message


def _send(
    comm: Communicator, call: str, transmit: Callable[..., _T], obj: Any, dst: int, tag: int
) -> tuple[_T, _Sent]:
    _refuse_repeat(call)
    reply_tag = _REPLY_TAGS[next(_serials) % len(_REPLY_TAGS)]
    try:
        sent = trainable(obj)
        _check_place(call, bool(sent), open_tape())
        result = transmit((_MARK, None, reply_tag, list(sent), obj), dst, tag=tag)
    except (ValueError, TypeError, RecursionError) as error:
        with suppress(CommError):  # dst or tag may be what is wrong
            comm.send((_MARK, str(error), 0, [], None), dst, tag=tag)
        raise
    edge = _Sent(comm, dst, reply_tag, len(sent))
    if sent:
        edge.attach(list(sent.values()), None, [])
    return result, edge


def _recv(comm: Communicator, call: str, src: int, tag: int, timeout: float | None) -> Any:
    _refuse_repeat(call)
    seen = comm.probe(src, tag=tag, timeout=timeout)
    if not _is_marked(seen):
        raise _unmarked(comm, src, tag, "It is still waiting; receive it with comm.recv")
    receive = partial(comm.recv, src, tag=tag, timeout=timeout)
    return _opened(comm, call, src, tag, seen, receive, open_tape())


def _is_marked(message: Any) -> bool:
    return (
        type(message) is tuple and bool(message) and type(message[0]) is str and message[0] == _MARK
    )


def _unmarked(comm: Communicator, src: int, tag: int, where: str) -> MismatchError:
    return MismatchError(
        f"rank {comm.rank} <- rank {src}, tag {tag}: the message was not sent by "
        f"commlib.autograd.send. {where}"
    )


def _opened(
    comm: Communicator,
    call: str,
    src: int,
    tag: int,
    seen: Any,
    receive: Callable[[], Any],
    tape: Tape | None,
) -> Any:
    """Takes the user's message out of what `receive` gives, and puts it into the graph."""
    _, refusal, reply_tag, places, _ = seen
    edge = _Received(comm, src, reply_tag, owed=bool(places))
    try:
        obj = receive()[-1]
        _check_place(call, bool(places) and torch.is_grad_enabled(), tape)
    except Exception as error:
        edge.abandon(str(error))
        raise
    if refusal is not None:
        raise PeerError(f"rank {comm.rank} <- rank {src}, tag {tag}: its send failed: {refusal}")
    if places and torch.is_grad_enabled():
        return edge.attach([], obj, places, tape)
    if places:
        edge.backward([None] * len(places))
    return obj


@eager
class _Sending(Request):
    def __init__(self, request: Request, edge: _Sent) -> None:
        self._operation, self._edge = request._operation, edge

    def cancel(self) -> bool:
        cancelled = super().cancel()
        self._edge.cancelled |= cancelled
        return cancelled


@eager
class _Receiving(Request):
    """It belongs to the tape on which it starts, or else to the one on which it is waited for."""

    def __init__(self, comm: Communicator, src: int, tag: int) -> None:
        self._operation = comm.irecv(src, tag=tag)._operation
        self._route, self._modes, self._tape = (comm, src, tag), modes.current(), open_tape()
        self._outcome: tuple[Any, Exception | None] | None = None
        if self._tape is not None:
            self._tape._unwaited[self.wait] = None

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled and self._tape is not None:
            self._tape._unwaited.pop(self.wait, None)
        return cancelled

    def wait(self, timeout: float | None = None) -> Any:
        return self._present(super().wait(timeout))

    def _present(self, result: Any) -> Any:
        if self._outcome is None:
            tape = open_tape()
            if self._tape is not None and self._tape._unwaited.pop(self.wait, False) is None:
                tape = self._tape
            try:
                self._outcome = modes.within(self._modes, self._open, result, tape), None
            except Exception as error:
                self._outcome = None, error
        message, failure = self._outcome
        if failure is not None:
            raise failure
        return message

    def _open(self, result: Any, tape: Tape | None) -> Any:
        comm, src, tag = self._route
        if not _is_marked(result):
            error = _unmarked(comm, src, tag, "It is this error's attribute `received`")
            vars(error)["received"] = result
            raise error
        return _opened(comm, "irecv", src, tag, result, lambda: result, tape)


def _in_checkpoint(call: str) -> UsageError:
    return UsageError(
        f"commlib.autograd.{call} cannot run under activation checkpointing, which would repeat it "
        "on this rank alone. Move it out of the checkpointed function"
    )


def _refuse_repeat(call: str) -> None:
    """Catches checkpoints other than torch's. The peer is in no call that could be refused."""
    if in_backward():
        raise _in_checkpoint(call)


def _check_place(call: str, has_gradients: bool, tape: Tape | None) -> None:
    refuse_transforms()
    if any(checkpoint_frames()):
        raise _in_checkpoint(call)
    if has_gradients and tape is None:
        raise UsageError(
            f"commlib.autograd.{call} of tensors that need gradients must be inside `with "
            "commlib.autograd.Tape() as tape:`, followed by tape.backward(loss)"
        )


class _Sent(Edge):
    def __init__(self, comm: Communicator, dst: int, reply_tag: int, count: int) -> None:
        self._comm, self._dst, self._tag, self._count = comm, dst, reply_tag, count
        self._reply: Request | None = None
        self.cancelled = False

    def prepare(self) -> None:
        # In a ring every rank sends gradients before it wants its own, so all must be receiving.
        if not self.cancelled:
            self._reply = self._comm.irecv(self._dst, tag=self._tag)

    def abandon(self, reason: str) -> None:
        if self._reply is not None:
            self._reply.cancel()

    def backward(self, gradients: Gradients) -> Gradients:
        self.check_backward()
        if self._reply is None:
            return [None] * self._count
        try:
            reply: Gradients | str = self._reply.wait()
        except CommTimeout as error:
            error.add_note(f"This waited for gradients. Does rank {self._dst} call tape.backward?")
            raise
        self._reply = None  # or it would keep the gradients alive
        if isinstance(reply, str):
            raise PeerError(f"rank {self._comm.rank}: rank {self._dst} has no gradients: {reply}")
        return reply


class _Received(Edge):
    def __init__(self, comm: Communicator, src: int, reply_tag: int, owed: bool) -> None:
        self._comm, self._src, self._tag, self._owed = comm, src, reply_tag, owed

    def backward(self, gradients: Gradients) -> Gradients:
        self.check_backward()
        self._comm.send(list(gradients), self._src, tag=self._tag)
        self._owed = False
        return []

    def abandon(self, reason: str) -> None:
        if self._owed:
            self._owed = False
            with suppress(CommError):  # the error on its way to the caller says more
                self._comm.send(reason, self._src, tag=self._tag)
