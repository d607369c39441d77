"""Checks and delivers a message that the kernel cannot, outside the engine's lock."""

from __future__ import annotations

import sys
from typing import Any

from commlib._kernel import Message, Receive
from commlib.errors import CommError, MismatchError, ProtocolError, UsageError
from commlib.interrupts import reraise_interrupt
from commlib.runtime import modes, undoing
from commlib.runtime.devices import Devices, Room
from commlib.trees.layout import Layout, read_message
from commlib.trees.out_tree import OutTree, runs_users_code
from commlib.trees.sharing import Conflict
from commlib.trees.unpacking import Destination, needs_gpu, with_specs
from commlib.wire.formats import WouldImport
from commlib.wire.frames import FIRST_CHANNEL_TAG

PROBE = "probe"  # the name of a receive that only looks at its message


class NoMemory(UsageError, MemoryError):
    """A receive has no memory for its message, which is still waiting."""


def examine(receive: Receive, message: Message, may_block: bool) -> None:
    """Accepts or declines the message that a receive is offered, or marks that work as slow."""
    engine = receive.group.engine
    if not may_block and receive.out is not None and runs_users_code(receive.out):
        receive.is_slow = True
        return
    try:
        modes.within(receive.modes, _examine, receive, message, may_block)
        if receive.modes is not None and receive.modes[1] is None and "jax" in sys.modules:
            receive.modes = receive.modes[0], modes.current()[1]  # it must deliver as it checked
    except WouldImport:
        receive.is_slow = True
    except Exception as error:
        reraise_interrupt(error)
        if engine.is_torn:
            raise
        if isinstance(error, ProtocolError):
            message.peer.heard = True
            engine.locked(engine.membership.refuse, message.peer, error)
        elif isinstance(error, MemoryError):
            message.may_park = False  # that would need the same memory, and fail for good
        is_garbage = isinstance(error, ProtocolError)
        receive.decline(message, engine.failure if is_garbage else _refusal(receive, error))


def _examine(receive: Receive, message: Message, may_block: bool) -> None:
    engine, destination = receive.group.engine, receive.destination  # a GPU channel has one
    layout, scalars = read_message(message, may_block, receive.tag >= FIRST_CHANNEL_TAG)
    receive.layout = layout
    if receive.name == PROBE:
        receive.result = with_specs(layout, scalars)
        receive.decline(message, None)
        return
    if destination is None:
        destination = destination_for(receive, layout, may_block)
    elif destination.layout.header != layout.header:
        raise ProtocolError("a channel's message has another header than the channel")
    destination.layout = layout
    destination.spare_message()
    out = destination.out
    if out is not None and out.sharing is not None and len(layout.inline) == len(layout.leaves):
        # A refusal now, unlike one on delivery, lets no later message overtake this one.
        out.sharing.check(destination.host_values(message.frame, ()))
    buffers, room = None, None
    if message.parts and message.buffers is None:
        assert message.route is not None
        if engine.isolates and not message.route.is_shared and message.host_sizes:
            destination.stage()  # a backend cannot give up one peer, which could write much later
        buffers, room = destination.host_buffers(receive.avoid), Room(destination)
        if message.gpu_sizes:
            engine.gpu.make_room(room, message.gpu_sizes, destination, not receive.blocking)
    engine.locked(receive.accept, message, destination, scalars, buffers, room)


def destination_for(receive: Receive, layout: Layout, may_block: bool) -> Destination:
    out = None if receive.out is None else OutTree(layout, receive.out)
    if not needs_gpu(layout, out, receive.framework, receive.device):
        return Destination(layout, out, receive.framework, may_block)
    receive.on_gpu = True
    options = receive.framework, receive.device, receive.streams, may_block
    gpu: Devices = receive.group.engine.gpu
    return gpu.destination(layout, out, *options)


def _refusal(receive: Receive, error: Exception) -> Exception:
    waiting = "The message is still waiting"
    if isinstance(error, MemoryError):
        return NoMemory(f"{receive}: no memory for the message ({error}). {waiting}.")
    if not isinstance(error, CommError):
        error.add_note(f"commlib: {receive}: {receive.name} raised this. {waiting}.")
        return error
    how = "" if receive.out is None else "; receive it without out="
    kind = MismatchError if isinstance(error, Conflict) else type(error)
    return kind(f"{receive}: {error}. {waiting}{how}.")


def deliver(receive: Receive, choice: Any) -> Any:
    """Gives a message that has arrived whole. `choice` names a waiter's own GPU streams."""
    message, destination = receive.message, receive.destination
    assert message is not None
    room = message.room or Room()
    if receive.on_gpu:
        receive.group.engine.gpu.before_delivery(destination, room.slot, choice)
    receive.wrote_out = True
    parts = message.frame, receive.scalars, message.buffers or (), room.spans
    try:
        return modes.within(receive.modes, destination.deliver, *parts)
    except Exception as error:
        reraise_interrupt(error)
        return refuse_late(receive, error)


def refuse_late(receive: Receive, error: Exception) -> None:
    """Puts back a message whose values do not fit `out`, or that a `from_tree` has refused.

    A request keeps the error for `wait`, as this may be the background thread.
    """
    engine = receive.group.engine
    if engine.failure is not None:
        raise error
    receive.wrote_out = not isinstance(error, Conflict)
    refusal = error if receive.layout and receive.layout.gpu_sizes else _refusal(receive, error)
    if undoing.can_put_back(receive):
        receive.put_back(refusal)
    else:
        engine.break_off(receive.name, refusal)
    if receive.blocking or receive.error is None:
        if refusal is error:
            raise error
        raise refusal from None
