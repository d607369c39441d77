"""A send, from the caller's message to the engine."""

from __future__ import annotations

from typing import Any

from commlib.core.state import DONE, OVERHEAD, QUEUED, Peer
from commlib.runtime.engine import local_failure
from commlib.runtime.operation import OUT, Call, Operation, note_outcome
from commlib.runtime.view import GroupView
from commlib.wire import packing
from commlib.wire.packing import PackedMessage
from commlib.wire.tree import Flat

_OVERHEAD = OVERHEAD  # a C number, once compiled


class Send(Operation):
    def set_up_send(self, view: GroupView, name: str, peer: Peer, tag: int, blocking: bool) -> None:
        self.set_up_operation(view.group, view.counts, name, tag)
        self.view = view
        self.peer = peer
        self.direction = OUT
        self.blocking = blocking

    def pack(self, flat: Flat) -> None:
        """Refuses whatever it will refuse, and sends nothing."""
        engine = self.view.engine
        if flat.on_gpu:
            packed, self.slot = engine.gpu.pack(flat, self.view.choice, self.name, self.blocking)
            self.snapshot = self.blocking
            self.on_gpu = self.slot is not None
        else:
            packed = packing.pack(flat, engine.limit, False)
        self.load(packed)

    def load(self, packed: PackedMessage) -> None:
        self.layout = packed.layout
        if packed.staging or packed.layout.host_sizes:
            self.packed = packed
            self.host_bytes = packed.layout.host_bytes
        if not packed.staging:
            self.frame = packed.frame(self.group.id, self.tag)
            self.payloads = packed.host_payloads() if self.host_bytes else None
            self.cost = len(self.frame) + _OVERHEAD

    def start(self, call: Call) -> None:
        """Starts a public call's send, and raises if it has failed already."""
        view = self.view
        call.send, call.what = self, self.name
        if view.trace is not None:
            view.begin_trace(self)
        view.engine.submit(self)
        if not self.finished or self.error is not None:
            if self.error is not None:
                raise self.error
            view.engine.check(self.group)

    def advance(self, call: Call, may_block: bool) -> bool:
        packed = self.packed
        staged = self.state is QUEUED and not self.cost
        if staged and packed is not None and all([event.done() for event in packed.staging]):
            frame = packed.frame(self.group.id, self.tag)
            payloads = packed.host_payloads()
            self.view.engine.frame_ready(self, frame, payloads, len(frame) + _OVERHEAD)
        return self.finished

    def deliver(self, waiter: bool) -> Any:
        if self.slot is not None and not self.blocking:
            self.view.engine.gpu.finish_send(self.slot, self.view.choice if waiter else None)
        return None

    def release(self) -> None:
        if not self.parts:
            self.packed = self.payloads = self.slot = self.layout = None

    def give_up(self, call: Call, error: BaseException) -> None:
        engine = self.view.engine
        if not (self.finished or engine.withdraw(self, error) or self.finished):
            engine.fail(local_failure(engine.rank, self.name, error))
        note_outcome(error, self, self.outcome())

    def outcome(self) -> str:
        if self.state is DONE:
            return "Its message was sent."
        if self.finished:
            return "Its message was not sent."
        return "The communicator has failed, so its message may not arrive."


def new_send(view: GroupView, name: str, peer: Peer, tag: int, blocking: bool) -> Send:
    send = Send.__new__(Send)
    send.set_up_send(view, name, peer, tag, blocking)
    return send
