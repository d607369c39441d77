"""A receive: checking the message that it is offered, and delivering it."""

from __future__ import annotations

from sys import modules
from typing import Any

import numpy as np

from commlib.arrays import FRAMEWORKS, WITHOUT_GPU, modes, parse_device
from commlib.arrays.memory import AddressRanges
from commlib.core.state import CANCELLED, DONE, FAILED, MATCHED, Message, Peer
from commlib.errors import CommError, MismatchError, ProtocolError, UsageError
from commlib.interrupts import reraise_interrupt
from commlib.runtime.engine import local_failure
from commlib.runtime.operation import IN, Call, Operation, Room, current_call, note_outcome
from commlib.runtime.view import GroupView
from commlib.wire import out_tree, unpacking
from commlib.wire.layout import Layout, WouldImport
from commlib.wire.out_tree import runs_users_code
from commlib.wire.sharing import Conflict
from commlib.wire.unpacking import Destination, read_layout, read_scalars, with_specs

_MODULES, _WITHOUT_GPU = modules, WITHOUT_GPU  # typed, once compiled


class NoMemory(UsageError, MemoryError):
    """A receive has no memory for its message, which is still waiting."""


class Receive(Operation):
    """With no peer, it takes a message from any member, and gives (src, message)."""

    def set_up_receive(
        self, view: GroupView, name: str, peer: Peer | None, tag: int, blocking: bool
    ) -> None:
        self.set_up_operation(view.group, view.counts, name, tag)
        self.view = view
        self.peer = peer
        self.from_any = peer is None
        self.direction = IN
        self.blocking = blocking
        self.out: Any = None
        self.framework: str | None = None
        self.device: int | None = None
        self.streams: Any = None  # the caller's, if the program uses a GPU
        self.agreed: Destination | None = None  # a channel's, which is checked beforehand
        self.avoid: AddressRanges | None = None  # memory in which no payload may land
        self.wrote_out = False
        self.modes: Any = None  # the caller's, if it may finish elsewhere

    def set_options(self, out: Any, framework: str | None, device: object) -> None:
        self.out = out
        if framework is not None or device is not None:
            if out is not None:
                raise UsageError("out= decides the framework and the device, so pass it alone")
            if framework is not None and framework not in tuple(FRAMEWORKS):
                raise UsageError(f"framework must be one of {list(FRAMEWORKS)}, not {framework!r}")
            self.framework = framework
            self.device = None if device is None else parse_device(device)
        if not self.blocking:
            self.modes = modes.current()
            if out is not None:
                self.fills_out = self.observed = True
        self.note_streams(self.name)

    def note_streams(self, name: str) -> None:
        view = self.view
        if view.has_chosen or _may_use_gpu("torch") or _may_use_gpu("cupy"):
            self.streams = view.engine.gpu.receive_streams(view.choice, name, self.fills_out)

    def start(self, call: Call) -> None:
        """Starts a public call's receive."""
        view = self.view
        call.receive, call.what = self, self.name
        if view.trace is not None:
            view.begin_trace(self)
        view.engine.post(self)

    def advance(self, call: Call, may_block: bool) -> bool:
        message = self.message
        if self.state is MATCHED and message is not None:
            if not may_block and self.out is not None and runs_users_code(self.out):
                self.slow = True
            else:
                self._check(message, may_block)
        return self.finished

    def _check(self, message: Message, may_block: bool) -> None:
        engine = self.view.engine
        if engine.core.failure is not None and (message.parts or engine.driver.torn):
            return  # but a whole message that came before the failure is still good
        try:
            if modes.differ(self.modes):
                modes.within(self.modes, self.examine, message, may_block)
            else:
                self.examine(message, may_block)
            if self.modes is not None and self.modes[1] is None and "jax" in _MODULES:
                self.modes = self.modes[0], modes.current()[1]  # it must deliver as it checked
        except WouldImport:
            self.slow = True
        except Exception as error:
            if engine.holds_lock():
                raise
            reraise_interrupt(error)
            if isinstance(error, ProtocolError):
                engine.refuse(message.peer, error)
                engine.decline(self, message, FAILED, engine.core.failure)
                return
            if isinstance(error, MemoryError):
                message.may_park = False  # that would need the same memory, and fail for good
            engine.decline(self, message, FAILED, self._refusal(error))

    def examine(self, message: Message, may_block: bool) -> None:
        """Accepts the message, or raises and changes nothing."""
        engine, envelope, destination = self.view.engine, message.envelope, self.agreed
        layout = unpacking.read_layout(
            envelope, None if destination is None else self.layout, may_block
        )
        self.layout = layout
        scalars = unpacking.read_scalars(envelope, layout)
        if destination is None:
            destination = self.destination_for(layout, may_block)
        room = None
        if message.parts and message.room is None:
            room = Room(destination.host_buffers(self.avoid), destination)
            if envelope.gpu_sizes:
                engine.gpu.make_room(room, envelope.gpu_sizes, destination, not self.blocking)
        engine.accept(self, message, destination, scalars, room)

    def destination_for(self, layout: Layout, may_block: bool) -> Destination:
        out = None if self.out is None else out_tree.match(layout, self.out)
        if not unpacking.needs_gpu(layout, out, self.framework, self.device):
            return unpacking.new_destination(layout, out, self.framework, may_block)
        self.on_gpu = True
        gpu = self.view.engine.gpu
        return gpu.destination(layout, out, self.framework, self.device, self.streams, may_block)

    def _refusal(self, error: Exception) -> Exception:
        waiting = "The message is still waiting"
        if isinstance(error, MemoryError):
            return NoMemory(f"{self}: no memory for the message ({error}). {waiting}.")
        if not isinstance(error, CommError):
            error.add_note(f"commlib: {self}: {self.name} raised this. {waiting}.")
            return error
        how = "" if self.out is None else "; receive it without out="
        kind = MismatchError if isinstance(error, Conflict) else type(error)
        return kind(f"{self}: {error}. {waiting}{how}.")

    def deliver(self, waiter: bool) -> Any:
        message, destination = self.message, self.destination
        assert message is not None and destination is not None and self.scalars is not None
        room: Room | None = message.room
        if self.on_gpu:
            choice = self.view.choice if waiter else None
            slot = None if room is None else room.slot
            self.view.engine.gpu.before_delivery(destination, slot, choice)
        try:
            if modes.differ(self.modes):
                result = modes.within(self.modes, self._unpack, message, destination, room)
            else:
                result = self._unpack(message, destination, room)
        except Exception as error:
            reraise_interrupt(error)
            self._refuse_late(error)
            return None
        return (self.group.rank_of(message.peer.rank), result) if self.from_any else result

    def _unpack(self, message: Message, destination: Destination, room: Room | None) -> Any:
        assert self.scalars is not None
        self.wrote_out = True
        if room is None:
            return destination.deliver(message.envelope, self.scalars, (), ())
        return destination.deliver(message.envelope, self.scalars, room.host, room.spans)

    def _refuse_late(self, error: Exception) -> None:
        """Puts back a message whose values do not fit `out`, or that a `from_tree` has refused.

        A request keeps the error for `wait`, as this may be the background thread.
        """
        call, engine = current_call(), self.view.engine
        if call is None or engine.core.failure is not None or engine.holds_lock():
            raise error
        self.wrote_out = not isinstance(error, Conflict)
        assert self.layout is not None
        refusal = error if self.layout.gpu_sizes else self._refusal(error)
        self.put_back(call, refusal)
        if self.modes is None or self.error is None:
            if refusal is error:
                raise error
            raise refusal from None

    def release(self) -> None:
        self.message = self.destination = self.scalars = self.streams = self.out = None

    def give_up(self, call: Call, error: BaseException) -> None:
        engine = self.view.engine
        if self.finished or not engine.withdraw(self, error):
            if self.state is DONE and self.destination is not None:
                self.put_back(call, error)
            elif not self.finished:
                engine.fail(local_failure(engine.rank, self.name, error))
        note_outcome(error, self, self.outcome())

    def put_back(self, call: Call, error: BaseException) -> None:
        """Returns the message to the head of its queue, as the caller will never see it."""
        engine, message = self.view.engine, self.message
        assert message is not None and self.layout is not None
        critical, call.critical = call.critical, engine
        room: Room | None = message.room
        parked = room is not None and room.owner is None
        # After a GPU failure no receive can read the data, so it does not matter where it is.
        if self.layout.gpu_sizes and not parked and engine.gpu_failure() is None:
            engine.fail(local_failure(engine.rank, self.name, error))
        elif engine.core.failure is None:
            was_claimed = engine.claims.get(self) is call
            engine.claim(call, self)
            if room is not None and room.owner is not None:
                self._copy_out_of_place(room, error)
            engine.put_back(self, error)
            if not was_claimed:
                del engine.claims[self]
        call.critical = critical

    def _copy_out_of_place(self, room: Room, error: BaseException) -> None:
        engine = self.view.engine
        self.wrote_out = self.wrote_out or memoryview in map(type, room.host)
        try:
            room.host = [np.array(b) if type(b) is memoryview else b for b in room.host]
        except MemoryError as shortage:
            reraise_interrupt(shortage)
            engine.fail(local_failure(engine.rank, self.name, error))
        room.owner = None

    def outcome(self) -> str:
        if self.state is not CANCELLED and self.state is not FAILED:
            return "The communicator has failed, and nothing was received."
        written = (
            ", though out may have been written" if self.wrote_out and self.out is not None else ""
        )
        return f"Nothing was received{written}."


class Probe(Receive):
    """Looks at the message that it is offered, and leaves it for the next receive."""

    def __init__(self, view: GroupView, peer: Peer, tag: int) -> None:
        self.set_up_receive(view, "probe", peer, tag, True)

    def examine(self, message: Message, may_block: bool) -> None:
        self.layout = read_layout(message.envelope, None, may_block)
        self.result = with_specs(self.layout, read_scalars(message.envelope, self.layout))
        self.view.engine.decline(self, message, DONE, None)

    def deliver(self, waiter: bool) -> Any:
        return self.result

    def give_up(self, call: Call, error: BaseException) -> None:
        if not self.finished:
            self.view.engine.withdraw(self, error)


def new_receive(view: GroupView, name: str, peer: Peer | None, tag: int, blocking: bool) -> Receive:
    receive = Receive.__new__(Receive)
    receive.set_up_receive(view, name, peer, tag, blocking)
    return receive


def _may_use_gpu(framework: str) -> bool:
    return framework in _MODULES and framework not in _WITHOUT_GPU
