"""One group's view of the engine: its ranks, its arguments' checks and its deadlines."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from numbers import Real
from typing import Any

from commlib.core.state import DONE, Group, Peer
from commlib.errors import CommTimeout, UsageError
from commlib.interrupts import reraise_interrupt
from commlib.protocol import DeviceCollectives
from commlib.runtime.devices import StreamChoice
from commlib.runtime.engine import Engine
from commlib.runtime.operation import Call, Counts, Operation
from commlib.runtime.report import situation
from commlib.runtime.trace import Trace
from commlib.wire.frames import MAX_TAG, OPEN_CHANNEL_TAG

NOTHING_TRANSFERRED = "Nothing was transferred."
HAS_FAILED = "The communicator has failed."


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError as error:
        reraise_interrupt(error)
    raise UsageError(f"{name} must be an integer, not {value!r}")


class Condition(Operation):
    """Lets the wait loop wait for anything that a function can test."""

    def __init__(self, group: Group, test: Callable[[], bool]) -> None:
        Operation.__init__(self, group, Counts(), "a wait")
        self.test = test

    def advance(self, call: Call, may_block: bool) -> bool:
        return self.test()


class GroupView:
    def __init__(
        self, engine: Engine, group: Group, trace: Trace | None, whole: GroupView | None = None
    ) -> None:
        self.whole: GroupView = whole or self
        self.engine = engine
        self.group = group
        self.members, self.rank, self.size = group.members, group.rank, group.size
        self.trace = trace
        self.counts = Counts()
        self.closed = False
        self.choice = StreamChoice()
        self.has_chosen = False  # whether any thread has called `using`
        self.gpu_link: DeviceCollectives | None = None  # for collectives
        self.tasks: deque[Operation] = deque()  # collectives that have started
        self._peers: dict[int, Peer] = {}  # those in contact, by their rank in this group

    def check(self) -> None:
        if self.closed:
            raise UsageError("the communicator is closed")
        if self.engine.core.failure is not None:
            self.engine.check(self.group)
        if self.engine.gpu_in_use and self.engine.core.isolates:
            self.engine.gpu.check_delivered()
        self.engine.check_thread()

    def checked_rank(self, rank: Any, name: str) -> int:
        number = rank if type(rank) is int else integer(rank, name)
        if not 0 <= number < self.size:
            raise UsageError(
                f"rank {self.rank}: {name}={rank} is not a rank of this communicator, "
                f"which has ranks 0 to {self.size - 1}"
            )
        return number

    def checked_tag(self, tag: Any) -> int:
        number = tag if type(tag) is int else integer(tag, "tag")
        if not 0 <= number <= MAX_TAG:
            raise UsageError(f"tag must be from 0 to {MAX_TAG}, not {tag}")
        return number

    def seconds(self, timeout: Any) -> float:
        if timeout is None:
            return self.engine.timeout
        kind = type(timeout)
        real = kind is float or kind is int or (kind is not bool and isinstance(timeout, Real))
        if not (real and float(timeout) >= 0):
            raise UsageError(f"timeout must be None or seconds from 0 to math.inf, not {timeout!r}")
        return float(timeout)

    def peer(self, rank: Any, name: str) -> Peer:
        """Checks the communicator and the rank, and makes contact."""
        self.check()
        peer = self._peers.get(rank) if type(rank) is int else None
        if peer is None:
            rank = self.checked_rank(rank, name)
            peer = self.engine.change(self.engine.core.contact, self.members[rank])
            self._peers[rank] = peer
        return peer

    def contact_all(self) -> None:
        """Makes contact with every member, as only a peer in contact is noticed if it dies."""
        self.check()
        if len(self._peers) < self.size:
            for rank in range(self.size):
                self.peer(rank, "rank")

    def departure(self, peer: Peer) -> str | None:
        return self.engine.inspect(lambda: self.engine.core.departures.reason(self.group, peer))

    def wait_until(self, call: Call, test: Callable[[], bool], seconds: float) -> bool:
        return self.engine.wait(call, Condition(self.group, test), seconds)

    def timeout_error(
        self, operation: Operation, seconds: float, outcome: str, inquire: Callable[[], str] = str
    ) -> CommTimeout:
        """`inquire` adds what the peers say. It comes last, as their answers change things."""
        text = f"{operation}: {operation.name} timed out after {seconds:g} s. "
        text += operation.awaited() + outcome
        if self.trace is not None:
            self.trace.flush()
        details = situation(self.engine, operation)
        return CommTimeout(text + inquire() + details)

    def begin_trace(self, operation: Operation) -> None:
        if self.trace is not None and operation.tag != OPEN_CHANNEL_TAG:
            self.trace.begin(operation)

    def finish(self, call: Call, operation: Operation, seconds: float) -> None:
        """Waits for a blocking call's operation, and raises unless it is done."""
        if not operation.finished and not self.engine.wait(call, operation, seconds):
            self._time_out(operation, seconds)
        self.check_outcome(operation)

    def complete(self, call: Call, operation: Operation, seconds: float) -> Any:
        self.finish(call, operation, seconds)
        return operation.deliver(False)

    def _time_out(self, operation: Operation, seconds: float) -> None:
        self.engine.check(self.group)
        withdrawn = self.engine.withdraw(operation, CommTimeout("timed out"))
        if withdrawn:
            raise self.timeout_error(operation, seconds, NOTHING_TRANSFERRED)
        if not operation.finished:
            error = self.timeout_error(operation, seconds, self.consequence())
            self.engine.give_up(operation, error)
            raise error

    def consequence(self) -> str:
        """Says what a timeout in mid-transfer costs."""
        return "That rank now counts as lost." if self.engine.core.isolates else HAS_FAILED

    def check_outcome(self, operation: Operation) -> None:
        """Raises unless the operation is done, and its data is good."""
        if operation.error is not None:
            raise operation.error
        # Host data that has arrived is good whatever has failed since. GPU data may not be.
        if operation.state is not DONE:
            self.engine.check(self.group)
        elif operation.on_gpu and not operation.collected:
            self.engine.check_gpu(self.group)
