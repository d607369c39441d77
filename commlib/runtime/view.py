"""A group's rare steps: the checks of odd arguments, its errors, and trees that are not plain."""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

from commlib import _kernel as kernel
from commlib._kernel import Operation, Peer, Receive, Send, Task
from commlib.arrays import FRAMEWORKS, parse_device
from commlib.errors import CommError, CommTimeout, UsageError
from commlib.interrupts import reraise_interrupt
from commlib.peers.membership import closed_before
from commlib.protocol import DeviceCollectives, HostCollectives
from commlib.runtime import deadlines, modes, receiving, tasks
from commlib.runtime.devices import StreamChoice
from commlib.runtime.engine import Engine
from commlib.runtime.report import advice_if_alone, error_in, title_of
from commlib.runtime.requests import Request
from commlib.runtime.tasks import Condition
from commlib.trees.flat import Flat
from commlib.trees.packing import PackedMessage
from commlib.wire.frames import MAX_TAG, OPEN_CHANNEL_TAG


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError as error:
        reraise_interrupt(error)
    raise UsageError(f"{name} must be an integer, not {value!r}")


class GroupView(kernel.Group):
    engine: Engine
    error_like = error_in
    title_of = staticmethod(title_of)
    closed_before = staticmethod(closed_before)
    examine = staticmethod(receiving.examine)
    refuse_late = staticmethod(receiving.refuse_late)
    obstacle = staticmethod(tasks.obstacle)
    fail_task = staticmethod(tasks.fail)
    within = staticmethod(modes.within)

    def __init__(self, engine: Engine, id: int, members: tuple[int, ...]) -> None:
        super().__init__(engine, id, members)
        self.whole: GroupView = engine.membership.groups.get(0, self)  # type: ignore[assignment]
        self.trace, self.request_class = self.whole.trace, Request
        self.choice = StreamChoice()
        self.elections = 0
        self.watch: object = None  # tells the session when the program drops this sub-group
        self.ancestors: frozenset[int] = frozenset()  # the groups that it was split from, by id
        self.aborted: CommError | None = None
        self.reshard_plans: dict[bytes, Any] = {}
        self.gpu_link: DeviceCollectives | None = None  # for collectives
        self.host: HostCollectives | None = None  # the backend's own
        self.has_host_way = False  # whether the members have chosen between those and messages
        engine.change(engine.membership.add_group, self)

    def why_closed(self) -> CommError:
        if self.aborted is not None:
            return error_in(self, self.aborted)
        return UsageError("the communicator is closed")

    def checked_rank(self, rank: Any, name: str) -> int:
        if not 0 <= (number := integer(rank, name)) < self.size:
            ranks = f"ranks 0 to {self.size - 1}" if self.size > 1 else "only rank 0"
            raise UsageError(
                f"rank {self.rank}: {name}={rank} is not a rank of this communicator, "
                f"which has {ranks}.{advice_if_alone(self)}"
            )
        return number

    def checked_tag(self, tag: Any) -> int:
        if not 0 <= (number := integer(tag, "tag")) <= MAX_TAG:
            raise UsageError(f"tag must be from 0 to {MAX_TAG}, not {tag}")
        return number

    def checked_seconds(self, timeout: Any) -> float:
        if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) >= 0:
            raise UsageError(f"timeout must be None or seconds from 0 to math.inf, not {timeout!r}")
        return float(timeout)

    def set_options(self, receive: Receive, framework: str | None, device: object) -> None:
        if receive.out is not None:
            raise UsageError("out= decides the framework and the device, so pass it alone")
        if framework is not None and framework not in tuple(FRAMEWORKS):
            raise UsageError(f"framework must be one of {list(FRAMEWORKS)}, not {framework!r}")
        receive.framework, receive.needs_python = framework, True
        receive.device = None if device is None else parse_device(device)

    def note_streams(self, receive: Receive, name: str) -> None:
        receive.streams = self.engine.gpu.receive_streams(self.choice, name, receive.fills_out)

    def pack(self, send: Send, obj: Any, limit: int) -> PackedMessage:
        """Takes apart a tree that is not plain, or raises. It sends nothing."""
        flat = Flat(obj)
        if flat.on_gpu:
            packed, send.slot = self.engine.gpu.pack(flat, self.choice, send.name, send.blocking)
            send.on_gpu = send.slot is not None
        else:
            packed = PackedMessage(flat, limit)
        send.layout = packed.layout
        if send.tag <= MAX_TAG:
            self.begin_trace(send)
        return packed

    def deliver(self, receive: Receive, is_waiter: bool) -> Any:
        return receiving.deliver(receive, self.choice if is_waiter else None)

    def probe(self, src: Any, tag: Any, timeout: Any) -> Any:
        seconds = self.seconds(timeout)
        receive = self.new_receive(receiving.PROBE, src, tag, None, None, None, True)
        receive.needs_python = True
        receive.start()
        receive.complete(seconds)
        return receive.result

    def departure(self, peer: Peer) -> str | None:
        """Says why the peer takes no further part in this group, or gives None if it does."""
        return self.engine.locked(self.engine.departure, self, peer)

    def wait_until(self, test: Callable[[], object], seconds: float) -> bool:
        return Condition(self, test).drive(seconds)

    def time_out(self, operation: Send | Receive | Task, seconds: float) -> None:
        if isinstance(operation, Task):
            raise tasks.time_out(operation, seconds)
        deadlines.time_out(operation, seconds)

    def still_pending(self, operation: Operation, seconds: float) -> CommTimeout:
        outcome = f"{tasks.awaited_by(operation)}The request is still pending."
        return deadlines.timeout_error(operation, seconds, outcome)

    def begin_trace(self, operation: Operation) -> None:
        if self.trace is not None and operation.tag != OPEN_CHANNEL_TAG:
            self.trace.begin(operation)
