"""Runs a collective, blocking or not.

A collective has three phases. *Preparing* runs in the caller and may refuse an argument. The
*exchange* is a generator that yields the operations it waits for, so any thread can advance it.
*Finishing* runs in the caller again, when no other rank depends on this one any more.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any, Protocol, TypeVar

from commlib import _kernel as kernel
from commlib._kernel import Operation, Receive, Send
from commlib.errors import CommError, PeerError
from commlib.faults import TransportError
from commlib.gpu.hooks import gpu_of
from commlib.gpu.streams import CallStreams
from commlib.protocol import DeviceLink, Transfer
from commlib.runtime.view import GroupView
from commlib.wire.frames import VAST

T = TypeVar("T")
Steps = Generator[list[Operation], list[Any], T]

_NAMING_SECONDS = 1.0  # a native collective's error names no rank, but that rank's connection will
_SLOWEST_BYTES_PER_SECOND = 2.5e8  # some transports move data only while all sides poll


class Collective(Protocol):
    """What preparing gives. If it has a true `must_block`, a non-blocking call is refused."""

    def exchange(self, task: Task) -> Steps[None]: ...

    def finish(self, waiter: bool) -> Any:
        """Gives the result. A `waiter` is in `Request.wait`, perhaps on other GPU streams."""


class _ThreadCall(Operation):
    """A blocking call, made on a thread of its own so that the engine and the deadline go on."""

    def __init__(self, view: GroupView, function: Callable[[], Any]) -> None:
        super().__init__(view, "opening the group")
        if not view.engine.threaded:
            self._run(function)
            return
        try:
            threading.Thread(
                target=self._run, args=[function], name="commlib-open", daemon=True
            ).start()
        except RuntimeError as error:
            self._fail(TransportError(error))

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            self.result = function()
        except Exception as error:
            self._fail(TransportError(error))
        else:
            self.end()

    def _fail(self, fault: TransportError) -> None:
        kind = CommError if fault.local else PeerError
        self.end(kind(f"{self}: the group's transport did not start: {fault.detail}"))


class _Native(Operation):
    """One of the backend's own collectives."""

    transfer: Transfer | None = None
    _fault: tuple[TransportError, float] | None = None

    def start(self, start: Callable[[], Transfer | None], nbytes: int) -> None:
        engine = self.group.engine
        try:
            self.transfer = None if engine.failure else start()
        except Exception as error:
            engine.membership.blame(None, TransportError(error))
        if self.transfer is not None:
            engine.natives.add(self)
            engine.busy_until = (
                max(engine.busy_until, monotonic()) + nbytes / _SLOWEST_BYTES_PER_SECOND
            )

    def advance(self, may_block: bool) -> bool:
        return self.finished or self.group.engine.locked(self._poll)

    def _poll(self) -> bool:
        engine = self.group.engine
        assert self.transfer is not None
        if self._fault is not None:
            if self._fault[0].local or monotonic() > self._fault[1]:
                engine.membership.blame(None, self._fault[0])
        elif engine.failure is None:
            try:
                is_done = self.transfer.done()
            except Exception as error:
                is_done, self._fault = False, (TransportError(error), monotonic() + _NAMING_SECONDS)
            if is_done:
                engine.natives.discard(self)
                self.end()
        return self.finished

    def withdraw(self, error: BaseException | None) -> bool:
        return False


class Task(kernel.Task):
    """The kernel's task, with the operations that Python's collectives start."""

    group: GroupView
    stated_seconds: float  # if set, what a timeout names in place of the time that was left

    def send(self, obj: Any, dst: int, tag: int = 0) -> Operation:
        send = Send(self.group, self.name, self.peer_at(dst), tag or self.tag, False)
        send.submit(obj, VAST)
        return self.noted(send)

    def receive(
        self, src: int, out: Any = None, tag: int = 0, framework: str | None = None
    ) -> Operation:
        view = self.group
        receive = Receive(view, self.name, self.peer_at(src), tag or self.tag, False)
        receive.out, receive.framework, receive.needs_python = out, framework, framework is not None
        if self.on_gpu:
            receive.streams = view.engine.gpu.receive_streams(view.choice, self.name, True)
        receive.post()
        return self.noted(receive)

    def take(self, operation: Operation) -> Any:
        """Gives the result of an operation that has ended without being yielded."""
        result = self.result_of(operation)
        operation.release()
        return result

    def in_thread(self, function: Callable[[], T]) -> Steps[T]:
        value: T
        (value,) = yield [_ThreadCall(self.group, function)]
        return value

    def native(self, start: Callable[[], Transfer | None], nbytes: int) -> Operation | None:
        """Starts one of the backend's own collectives, unless it declines."""
        operation, engine = _Native(self.group, self.name), self.group.engine
        engine.change(operation.start, start, nbytes)
        engine.check(self.group)
        return None if operation.transfer is None else operation

    def calling(
        self, link: DeviceLink, streams: CallStreams, memory: object
    ) -> AbstractContextManager[int]:
        """Gives the stream for this collective's call on a GPU link."""
        links, members = gpu_of(self.group).links, self.group.members
        return links.calling(link, self.name, members, streams, memory, self.horizon)
