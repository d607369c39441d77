"""Differentiable send and recv.

A message travels as (mark, refusal, reply tag, places, obj). Its gradients come back under that
reply tag, which is the send's own, so they find it in whatever order messages were received.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import count
from typing import Any

import torch

from commlib import CommError, CommTimeout, Communicator, MismatchError, PeerError, UsageError
from commlib.autograd.tape import Edge, Gradients, checkpoint_frames, in_backward, open_tape
from commlib.autograd.trees import trainable

_MARK = "commlib.autograd"
_REPLY_TAGS = range(3 << 29, (3 << 29) + (1 << 24))
_serials = count()


def send(comm: Communicator, obj: Any, dst: int, *, tag: int = 0) -> None:
    """Sends any message to `recv` on `dst`. `tape.backward` later fetches its gradients.

    Each tensor that needs a gradient gets the receiver's, unscaled, or none if it went unused.
    """
    _refuse_repeat("send")
    reply_tag = _REPLY_TAGS[next(_serials) % len(_REPLY_TAGS)]
    try:
        sent = trainable(obj)
        _check_place("send", bool(sent))
        comm.send((_MARK, None, reply_tag, list(sent), obj), dst, tag=tag)
    except (ValueError, TypeError, RecursionError) as error:
        with suppress(CommError):  # dst or tag may be what is wrong
            comm.send((_MARK, str(error), 0, [], None), dst, tag=tag)
        raise
    if sent:
        _Sent(comm, dst, reply_tag).attach(list(sent.values()), None, [])


def recv(comm: Communicator, src: int, *, tag: int = 0) -> Any:
    """The message of a `send` on `src`. A tensor needs a gradient here if it did there.

    Under `torch.no_grad()` none does, and the sender is told so at once.
    """
    _refuse_repeat("recv")
    seen = comm.probe(src, tag=tag)
    if not (type(seen) is tuple and seen and type(seen[0]) is str and seen[0] == _MARK):
        raise MismatchError(
            f"rank {comm.rank} <- rank {src}, tag {tag}: the message was not sent by "
            "commlib.autograd.send. It is still waiting; receive it with comm.recv"
        )
    _, refusal, reply_tag, places, _ = seen
    edge = _Received(comm, src, reply_tag, owed=bool(places))
    try:
        obj = comm.recv(src, tag=tag)[-1]
        _check_place("recv", bool(places) and torch.is_grad_enabled())
    except Exception as error:
        edge.abandon(str(error))
        raise
    if refusal is not None:
        raise PeerError(f"rank {comm.rank} <- rank {src}, tag {tag}: its send failed: {refusal}")
    if places and torch.is_grad_enabled():
        return edge.attach([], obj, places)
    if places:
        edge.backward([None] * len(places))
    return obj


def _in_checkpoint(call: str) -> UsageError:
    return UsageError(
        f"commlib.autograd.{call} cannot run under activation checkpointing, which would repeat it "
        "on this rank alone. Move it out of the checkpointed function"
    )


def _refuse_repeat(call: str) -> None:
    """Catches checkpoints other than torch's. The peer is in no call that could be refused."""
    if in_backward():
        raise _in_checkpoint(call)


def _check_place(call: str, has_gradients: bool) -> None:
    if any(checkpoint_frames()):
        raise _in_checkpoint(call)
    if has_gradients and open_tape() is None:
        raise UsageError(
            f"commlib.autograd.{call} of tensors that need gradients must be inside `with "
            "commlib.autograd.Tape() as tape:`, followed by tape.backward(loss)"
        )


class _Sent(Edge):
    def __init__(self, comm: Communicator, dst: int, reply_tag: int) -> None:
        self._comm, self._dst, self._tag = comm, dst, reply_tag

    def backward(self, gradients: Gradients) -> Gradients:
        self.check_backward()
        try:
            reply: Gradients | str = self._comm.recv(self._dst, tag=self._tag)
        except CommTimeout as error:
            error.add_note(f"This waited for gradients. Does rank {self._dst} call tape.backward?")
            raise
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
