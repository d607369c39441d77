"""Runs a collective, blocking or not.

A collective has three phases. *Preparing* runs in the caller and may refuse an argument. The
*exchange* is a generator that yields the operations it waits for, so any thread can advance it.
*Finishing* runs in the caller again, when no other rank depends on this one any more.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol, TypeVar

from commlib.arrays import modes
from commlib.core.gpu_order import OPEN_ENDED
from commlib.core.state import DONE, FAILED, TRANSFERRING, Peer
from commlib.errors import CommError, CommTimeout, PeerError
from commlib.gpu.hooks import gpu_of
from commlib.gpu.streams import CallStreams
from commlib.interrupts import is_interrupt, reraise_interrupt
from commlib.protocol import DeviceLink, HostCollectives, Transfer
from commlib.runtime import notes
from commlib.runtime import receive as receives
from commlib.runtime import send as sends
from commlib.runtime.driver import ABANDONED
from commlib.runtime.operation import Call, Operation
from commlib.runtime.transport import TransportError
from commlib.runtime.view import HAS_FAILED, GroupView
from commlib.wire import packing, tree
from commlib.wire.frames import MAX_TAG
from commlib.wire.layout import VAST

T = TypeVar("T")
Steps = Generator[list[Operation], list[Any], T]

_ROLL_CALL_SECONDS = 0.5
_MAX_TAG, _VAST = MAX_TAG, VAST  # C numbers, once compiled


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


class Collective(Protocol):
    """What preparing gives."""

    def exchange(self, task: Task) -> Steps[None]: ...

    def finish(self, waiter: bool) -> Any:
        """Gives the result. A `waiter` is in `Request.wait`, perhaps on other GPU streams."""


class Refusal(Exception):
    """Ends an exchange on every rank alike, so that the communicator still works."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Shared:
    """What a group's collectives share."""

    def __init__(self, view: GroupView) -> None:
        self.view = view
        self.plans: dict[Any, Any] = {}
        self.reshard_plans: dict[bytes, Any] = {}
        self.host: HostCollectives | None = None
        self.host_opened = view.size == 1 or not hasattr(view.engine.backend, "open_collectives")

    def close(self) -> None:
        engine = self.view.engine
        host, self.host = self.host, None
        self.plans.clear()
        self.reshard_plans.clear()
        if self.view.tasks and not getattr(engine.backend, "keeps_memory", False):
            ABANDONED.append(list(self.view.tasks))
        if host is not None:
            engine.inspect(lambda: host.close() if engine.core.failure is None else None)


class _ThreadCall(Operation):
    """A blocking call, made on a thread of its own so that the engine and the deadline go on."""

    def __init__(self, view: GroupView, function: Callable[[], Any]) -> None:
        super().__init__(view.group, view.counts, "opening the group")
        self._engine, self._function = view.engine, function
        self.move(TRANSFERRING)
        if not view.engine.threaded:
            self._run()
            return
        try:
            threading.Thread(target=self._run, name="commlib-open", daemon=True).start()
        except RuntimeError as error:
            self._end(TransportError(error))

    def _run(self) -> None:
        try:
            self.result = self._function()
        except Exception as error:
            self._end(TransportError(error))
        else:
            self._end(None)

    def _end(self, fault: TransportError | None) -> None:
        state, error = DONE, None
        if fault is not None:
            kind = CommError if fault.local else PeerError
            state, error = (
                FAILED,
                kind(f"{self}: the group's transport did not start: {fault.detail}"),
            )
        self._engine.change(self._engine.core.actions.finish, self, state, error)

    def deliver(self, waiter: bool) -> Any:
        return self.result


class Task(Operation):
    def set_up_task(
        self, shared: Shared, name: str, collective: Collective, blocking: bool, label: str | None
    ) -> Task:
        view, group = shared.view, shared.view.group
        self._number = group.collectives_started
        self.set_up_operation(group, view.counts, name, _MAX_TAG + 1 + self._number % _MAX_TAG)
        self.shared, self.view = shared, view
        self.rank, self.size = view.rank, view.size
        self.blocking, self.repeatable = blocking, False
        self.horizon = OPEN_ENDED  # until the ranks have agreed; see gpu_order
        self.label = label  # the user's name for the call, which the ranks must share
        self.seconds = 0.0  # how long `run` waits
        self._modes = None if blocking else modes.current()
        self.collective = collective
        self._steps = collective.exchange(self)
        self._waiting: list[Operation] | None = None
        self._unfinished = 0  # the first of those that may still be
        self._started: list[Operation] | None = [] if view.engine.core.isolates else None
        self._abandoned: CommError | None = None  # raised once those have all ended
        self.move(TRANSFERRING)
        if view.trace is not None:
            view.begin_trace(self)
        group.collectives_started += 1
        view.tasks.append(self)
        return self

    def peer_at(self, rank: int) -> Peer:
        return self.view.peer(rank % self.size, "rank")

    def send(self, obj: Any, dst: int, tag: int = 0) -> Operation:
        send = sends.new_send(self.view, self.name, self.peer_at(dst), tag or self.tag, False)
        flat = tree.flatten(obj)
        if flat.on_gpu:
            send.pack(flat)
        else:
            send.load(packing.pack(flat, _VAST))
        self.view.engine.submit(send)
        return self._noted(send)

    def receive(self, src: int, out: Any = None, tag: int = 0) -> Operation:
        view = self.view
        receive = receives.new_receive(view, self.name, self.peer_at(src), tag or self.tag, False)
        receive.out = out
        if self.on_gpu:
            receive.streams = view.engine.gpu.receive_streams(view.choice, self.name, True)
        view.engine.post(receive)
        return self._noted(receive)

    def collect(self, operation: Operation) -> Any:
        """Gives the result of an operation that has ended without being yielded."""
        result = self._result_of(operation)
        operation.release()
        return result

    def _noted(self, operation: Operation) -> Operation:
        if self._started is not None:
            if len(self._started) % 64 == 63:
                self._started = [each for each in self._started if not each.finished]
            self._started.append(operation)
        return operation

    def trade(self, data: bytes, dst: int, src: int) -> list[Operation]:
        """The first operation gives the other rank's bytes."""
        send = notes.send(self.view, self.name, self.peer_at(dst), self.tag, data)
        receive = notes.receive(self.view, self.name, self.peer_at(src), self.tag)
        return [self._noted(receive), self._noted(send)]

    def in_thread(self, function: Callable[[], T]) -> Steps[T]:
        value: T
        (value,) = yield [_ThreadCall(self.view, function)]
        return value

    def native(self, start: Callable[[], Transfer | None], nbytes: int) -> Operation | None:
        """Starts one of the backend's own collectives, unless it declines."""
        operation = Operation(self.group, self.counts, self.name)
        return operation if self.view.engine.start_native(operation, start, 2 * nbytes) else None

    def calling(
        self, link: DeviceLink, streams: CallStreams, memory: object
    ) -> AbstractContextManager[int]:
        """Gives the stream for this collective's call on a GPU link."""
        links, members = gpu_of(self.view).links, self.view.members
        return links.calling(link, self.name, members, streams, memory, self.horizon)

    def advance(self, call: Call, may_block: bool) -> bool:
        """Resumes the exchange as far as it can go. True once it is over."""
        engine, tasks = self.view.engine, self.view.tasks
        if self.finished or engine.core.failure is not None:
            return self.finished
        if not engine.try_claim(call, self):
            return self.finished
        # Once it is claimed, it stays in the queue until this thread ends it.
        while not self.finished and tasks[0] is self and self._can_resume(call):
            if engine.core.failure is not None:
                break
            critical, call.critical, call.what = call.critical, engine, self.name
            self._resume()
            call.critical = critical
        del engine.claims[self]
        return self.finished

    def _can_resume(self, call: Call) -> bool:
        if self._abandoned is not None:
            return not self._unsettled()
        while self._waiting is not None and self._unfinished < len(self._waiting):
            operation = self._waiting[self._unfinished]
            if not operation.advance(call, True):
                return self._obstacle() is not None
            if operation.error is not None:
                return True
            self._unfinished += 1
        return True

    def _obstacle(self) -> PeerError | None:
        """Says if a member has left or given up, even one that is not awaited directly."""
        core = self.view.engine.core
        departures = core.departures
        if not (departures.gone or departures.notices or departures.broken):
            return None
        broken = departures.broken.get(self.group.id)
        if broken is not None and broken.first <= self._number:
            reason, rank = broken.reason, broken.blames
        elif (rank := departures.left_before(self.group, self._number)) is not None:
            reason = str(self.view.departure(core.peers[rank]))
        else:
            return None
        text = f"{self}: {self.name} cannot finish, as {reason}"
        return self.group.error_like(PeerError(text, rank=rank))  # type: ignore[return-value]

    def _unsettled(self) -> list[Operation]:
        return [operation for operation in self._started or () if not operation.finished]

    def _abandon(self, error: CommError, blames: int | None) -> None:
        """Has every member give up. What is too late to cancel still uses the caller's arrays."""
        engine = self.view.engine
        reason = str(error).partition("\n")[0].rpartition(", as ")[2]
        engine.change(engine.core.isolation.break_group, self.group, self._number, reason, blames)
        self._abandoned = error
        for operation in self._unsettled():
            engine.withdraw(operation, error)

    def _resume(self) -> None:
        view, engine = self.view, self.view.engine
        if self._abandoned is not None:
            self._end(self._abandoned, False)
            return
        try:
            if self._waiting is None and engine.core.departures.broken:
                self._check_obstacle()
            results = (
                None if self._waiting is None else [self._result_of(each) for each in self._waiting]
            )
            self._unfinished = 0
            self._waiting = next(self._steps) if results is None else self._steps.send(results)
        except StopIteration:
            self._end(None, True)
        except Refusal as refusal:
            self._end(refusal.error, True)
        except Exception as error:
            reraise_interrupt(error)
            if not isinstance(error, CommError) or engine.holds_lock():
                raise
            blames = error.rank if isinstance(error, PeerError) else None
            blames = None if blames is None else view.members[blames]
            if engine.core.isolates and isinstance(error, (PeerError, CommTimeout)):
                self._abandon(error, blames)
                return
            pending = [op for op in self._waiting or () if not op.finished]
            failure: CommError = error
            if not (
                isinstance(error, PeerError) and all([engine.withdraw(o, error) for o in pending])
            ):
                failure = (
                    PeerError(*error.args, rank=blames) if isinstance(error, PeerError) else error
                )
                engine.fail(failure)
            if engine.core.failure is None or engine.core.failure is failure:
                # It is not counted, so that the others do not wait for it.
                self._end(error, False)

    def _check_obstacle(self) -> None:
        if (error := self._obstacle()) is not None:
            raise error

    def _result_of(self, operation: Operation) -> Any:
        if not operation.finished:
            self._check_obstacle()
        self.view.check_outcome(operation)
        return operation.deliver(False)

    def _end(self, error: Exception | None, in_step: bool) -> None:
        engine = self.view.engine
        engine.begin()
        self.view.tasks.popleft()
        self.group.collectives_finished += in_step
        self._waiting = []
        engine.core.actions.finish(self, DONE if error is None else FAILED, error)
        engine.commit()

    def awaited(self) -> str:
        peers = {op.peer for op in self._waiting or () if not op.finished and op.peer is not None}
        ranks = sorted(self.group.rank_of(peer.rank) for peer in peers)
        return f"It is waiting for {name_ranks(ranks)}. " if ranks else ""

    def deliver(self, waiter: bool) -> Any:
        if self._modes is None:
            return self.collective.finish(waiter)
        try:
            return modes.within(self._modes, self.collective.finish, waiter)
        except Exception as error:
            reraise_interrupt(error)
            self.error = error  # for `wait`; no other rank depends on this one any more
            return None

    def run(self, call: Call) -> Any:
        """Blocks until the collective is over. A timeout leaves the ranks out of step for good."""
        view, engine, seconds = self.view, self.view.engine, self.seconds
        if not engine.wait(call, self, seconds):
            raise self._time_out(call)
        if self.error is not None:
            call.in_step = self.error
        view.check_outcome(self)
        try:
            return self.deliver(False)
        except Exception as error:
            call.in_step = None if is_interrupt(error) else error
            raise

    def _time_out(self, call: Call) -> CommError:
        view, engine = self.view, self.view.engine
        outcome = "Collectives need a shrink now." if engine.core.isolates else HAS_FAILED
        error = view.timeout_error(self, self.seconds, outcome, partial(self._roll_call, call))
        if not engine.core.isolates:
            engine.fail(error)
            return error
        for task in list(view.tasks):  # any before this one too
            assert isinstance(task, Task)
            engine.claim(call, task)
            if not task.finished:
                task._abandon(error, None)
            del engine.claims[task]
        # Peers that answered the roll call get a second timeout to end their transfers.
        for is_patient in (True, False):
            for task in list(view.tasks):
                assert isinstance(task, Task)
                for operation in task._unsettled():
                    if not (is_patient and operation.peer and operation.peer.roll_call is not None):
                        engine.give_up(operation, error)
            if engine.wait(call, self, max(self.seconds, _ROLL_CALL_SECONDS)):
                break
        call.in_step = error
        return error

    def _roll_call(self, call: Call) -> str:
        """Asks every member where it is, as the awaited rank may itself be waiting."""
        view, engine = self.view, self.view.engine
        peers = engine.change(engine.core.call_roll, self.group)
        try:
            view.wait_until(
                call, lambda: all(peer.roll_call is not None for peer in peers), _ROLL_CALL_SECONDS
            )
        except CommError as heard:
            reraise_interrupt(heard)
            return f"\nMeanwhile, {heard}"
        counts = {self.group.rank_of(peer.rank): peer.roll_call for peer in peers}
        silent = [rank for rank, count in counts.items() if count is None]
        absent = [r for r, count in counts.items() if count is not None and count <= self._number]
        findings = ((absent, "Not in this collective"), (silent, "Stopped or cut off"))
        return "".join(f"\n{what}: {name_ranks(ranks)}." for ranks, what in findings if ranks)


def new_task(
    shared: Shared, name: str, collective: Collective, blocking: bool, label: str | None
) -> Task:
    task = Task.__new__(Task)
    return task.set_up_task(shared, name, collective, blocking, label)
