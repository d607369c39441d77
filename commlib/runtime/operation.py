"""An operation is a request as the runtime sees it. A call is one thread's stay inside commlib."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from commlib import primitives
from commlib.core.state import Group, Request, Slot
from commlib.errors import CommError, UsageError
from commlib.interrupts import is_interrupt
from commlib.protocol import Span
from commlib.wire.frames import MAX_TAG, OPEN_CHANNEL_TAG
from commlib.wire.layout import Layout
from commlib.wire.packing import PackedMessage
from commlib.wire.unpacking import Destination, HostBuffer

IN, OUT = "in", "out"


def tag_name(tag: int) -> str:
    if tag <= MAX_TAG:
        return f"tag {tag}"
    return "a collective" if tag < OPEN_CHANNEL_TAG else "a channel"


class Counts:
    """What `Communicator.stats` reports."""

    def __init__(self) -> None:
        self.messages_sent = self.messages_received = 0
        self.bytes_sent = self.bytes_received = 0
        self.wait_seconds = 0.0


class Room:
    """The memory that one message's payloads land in. `owner` keeps the arrays of `out` alive."""

    def __init__(self, host: list[HostBuffer], owner: object = None) -> None:
        self.host = host
        self.owner = owner
        self.spans: Sequence[Span] = ()
        self.slot: Slot | None = None


class Operation(Request):
    """Subclasses do their slow work, and run the user's code, outside the engine's lock."""

    def __init__(self, group: Group, counts: Counts, name: str, tag: int = 0) -> None:
        self.set_up_operation(group, counts, name, tag)

    def set_up_operation(self, group: Group, counts: Counts, name: str, tag: int) -> None:
        self.set_up(group, tag)
        self.counts = counts
        self.name = name  # the public call's
        self.direction: str | None = None  # IN or OUT, if it has one peer
        self.layout: Layout | None = None
        self.blocking = True
        self.slow = False  # whether that work may import a package or run the user's code
        self.fills_out = False
        self.repeatable = True  # whether `deliver` may be cut short and run again
        self.outlasts_failure = False  # whether waiting for it goes on after a failure
        self.on_gpu = False  # whether its result is ordered on GPU streams
        self.handle: Callable[[], object] | None = None  # a weak reference to the user's request
        self.observers: Sequence[Callable[[Operation], None]] = ()  # called as it ends
        self.collected = False
        self.result: Any = None

        self.packed: PackedMessage | None = None  # a send's message
        self.frame: bytearray | None = None
        self.payloads: list[memoryview] | None = None
        self.destination: Destination | None = None  # a receive's, once it has accepted a message
        self.scalars: list[Any] | None = None

    def observe(self, observer: Callable[[Operation], None]) -> None:
        self.observers = [*self.observers, observer]
        self.observed = True

    def advance(self, call: Call, may_block: bool) -> bool:
        """Does the work that is due, unless it is slow and `may_block` is false. True once over."""
        return self.finished

    def deliver(self, waiter: bool) -> Any:
        """Gives the result, once the operation is done. A `waiter`'s GPU streams wait for it."""
        return None

    def release(self) -> None:
        """Drops the memory that the result does not need."""

    def give_up(self, call: Call, error: BaseException) -> None:
        """Undoes what it can, as the call that started it is ending in an exception."""

    def awaited(self) -> str:
        """Says, for a timeout, whom the operation waits for, unless its own text does."""
        return ""

    def __str__(self) -> str:
        group = self.group
        if self.direction is None:
            return f"rank {group.rank}"
        arrow = "->" if self.direction == OUT else "<-"
        peer = "any rank" if self.peer is None else f"rank {group.rank_of(self.peer.rank)}"
        return f"rank {group.rank} {arrow} {peer}, {tag_name(self.tag)}"


def note_outcome(error: BaseException, operation: Operation, outcome: str) -> None:
    """Adds to an exception that is not commlib's own what became of the operation."""
    if is_interrupt(error) or not isinstance(error, CommError):
        note = f"commlib: {operation}: {operation.name} ended here. {outcome}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


class Unwinder(Protocol):
    def unwind(self, call: Call, error: BaseException) -> None:
        """Lets go of whatever the call still holds."""


ENGINES: list[Unwinder] = []


class Call:
    """Remembers what a public call has started, so that any exception can undo it."""

    def __init__(self) -> None:
        self.send: Operation | None = None
        self.receive: Operation | None = None
        self.critical: object = None  # an engine that must fail if the call is cut short now
        self.in_step: BaseException | None = None  # unless by this error, which the peers expect
        self.what = "a call"  # for that failure's text
        self.afterwards: Sequence[Callable[[], object]] = ()  # closes that a handler asked for

    def run(self, function: Callable[[Call, Any], Any], arguments: Any) -> Any:
        if primitives.thread_value() is not None:
            raise UsageError(
                "commlib was called from a signal handler, or a finalizer, that interrupted "
                "another commlib call. Only close is allowed there; set a flag, and act on it later"
            )
        try:
            primitives.set_thread_value(self)
            result = function(self, arguments)
        except BaseException as error:
            self.unwind(error)  # the guard repeats this, in case an interrupt comes in between
            raise
        self._leave()
        return result

    def unwind(self, error: BaseException) -> None:
        current = primitives.thread_value()
        if current is not None and current is not self:
            return  # this call was refused, and what the thread holds is the interrupted call's
        for engine in ENGINES[:]:
            engine.unwind(self, error)
        for operation in (self.send, self.receive):
            if operation is not None:
                operation.give_up(self, error)
        self.send = self.receive = None
        self._leave()

    def _leave(self) -> None:
        if primitives.thread_value() is self:
            primitives.set_thread_value(None)
        while self.afterwards:
            self.afterwards[0]()
            self.afterwards = self.afterwards[1:]


def current_call() -> Call | None:
    """Gives the call that this thread is in. Only a handler or a finalizer can find one."""
    call: Call | None = primitives.thread_value()
    return call
