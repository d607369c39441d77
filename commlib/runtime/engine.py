"""The engine: one per rank, shared by a communicator and its sub-groups.

One lock guards the protocol's state and the transport. Packing, checks, allocation, imports and the
user's code all run outside it. Whoever waits drives the engine, and a background thread does so
when nobody waits.

An exception can come between any two lines. `Driver.changing` is set while the state is half
changed, and `unwind`, which the guard calls, then fails the communicator rather than go on.
"""

from __future__ import annotations

from collections.abc import Callable
from queue import SimpleQueue
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from commlib import primitives
from commlib.arrays.dtypes import BYTE
from commlib.arrays.memory import allocate
from commlib.core.rank import Rank
from commlib.core.state import (
    DONE,
    MATCHED,
    OPEN,
    POSTED,
    QUEUED,
    TRANSFERRING,
    Group,
    Message,
    Peer,
    State,
)
from commlib.errors import CommError, ProtocolError, UsageError
from commlib.interrupts import is_interrupt, release_if_held, reraise_interrupt
from commlib.primitives import Lock
from commlib.protocol import MAX_TRANSFER, P2PBackend, Transfer
from commlib.runtime.devices import Devices
from commlib.runtime.driver import ABANDONED, Driver
from commlib.runtime.guard import checkpoint
from commlib.runtime.operation import ENGINES, Call, Operation, Room
from commlib.runtime.transport import TransportError
from commlib.wire.layout import VAST
from commlib.wire.unpacking import Destination, HostBuffer

_T = TypeVar("_T")

# Rounds of polls before the first yield. After a long wait there are few, as the peer may well be
# waiting for this very processor.
_SPINS, _FEW_SPINS, _SHORT_WAIT_SECONDS = 16, 1, 0.00005
_SWEEP_EVERY = 16  # a waiter polls its own peer more often than the others
_YIELD_SECONDS = 0.002  # it then yields for this long, and then sleeps
_PARKING_SECONDS = 0.001  # between looks at the held messages
_ONE_AT_A_TIME = Lock()  # a transport that is not thread-safe is so for the whole process


class Engine:
    def __init__(
        self,
        backend: P2PBackend,
        timeout: float,
        limit: int,
        budget: int,
        shares: bool = False,
        isolates: bool = False,
        watches: bool = False,
    ) -> None:
        self.gpu: Devices  # see `attach`
        self.backend = backend
        self.rank, self.size = backend.rank, backend.world_size
        self.timeout, self.limit = timeout, limit
        self.threaded: bool = getattr(backend, "thread_safe", True)
        self.core = Rank(
            self.rank, self.size, budget, getattr(backend, "pull_from", VAST), isolates
        )
        self.driver = Driver(backend, self.core, limit, shares, isolates or watches)
        self.has_natives = True  # false if any rank isolates, as they cannot outlive a member
        self.gpu_in_use = False
        self.has_raised = False  # whether some caller has been given the failure
        self.background_thread = 0  # which is no caller
        self.closing = 0  # while a group closes, every `out` is filled at once
        self.waiters: dict[Call, None] = {}
        self.claims: dict[Operation, Call] = {}  # who is doing an operation's work
        self.calls = 0  # tells the background thread that a caller is driving
        self.handed_over = False  # and that one has left it work
        self.dozing = False  # whether that thread needs the alarm to take over soon
        self.alarm: SimpleQueue[None] = SimpleQueue()
        self.polls = 0
        self._spins = _SPINS
        self._next_parking = 0.0
        self._lock = Lock() if self.threaded else _ONE_AT_A_TIME
        ENGINES.append(self)

    def attach(self, gpu: Devices) -> None:
        self.gpu = self.driver.gpu = gpu

    def set_limit(self, limit: int) -> None:
        self.limit = self.driver.limit = limit

    def check(self, group: Group | None = None) -> None:
        failure = self.core.failure
        if failure is not None:
            self._raise(failure, group)

    def check_gpu(self, group: Group | None = None) -> None:
        if (failure := self.gpu_failure()) is not None:
            self._raise(failure, group)

    def gpu_failure(self) -> CommError | None:
        return self.core.failure or (self.core.departures.gpu_failure if self.gpu_in_use else None)

    def _raise(self, failure: CommError, group: Group | None) -> None:
        self.has_raised = self.has_raised or get_ident() != self.background_thread
        raise (group or self.core.whole).error_like(failure)

    def check_thread(self) -> None:
        if not self.threaded and hasattr(self.backend, "check_thread"):
            self.backend.check_thread()

    def begin(self) -> None:
        """Starts a change to the protocol's state, which `commit` ends."""
        self._lock.acquire()
        self.driver.changing = True

    def commit(self) -> None:
        self.driver.commit()
        self._lock.release()

    def change(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Runs a function that changes the protocol's state, and performs what follows from it."""
        self.begin()
        result = function(*arguments)
        self.commit()
        return result

    def change_quietly(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Is as `change`, for a function that is polled and mostly changes nothing."""
        self.begin()
        result = function(*arguments)
        self.driver.commit_quietly()
        self._lock.release()
        return result

    def holds_lock(self) -> bool:
        """An exception that came under the lock must go on to the guard."""
        return bool(self._lock._is_owned())

    def inspect(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Runs a function that only reads the protocol's state."""
        self._lock.acquire()
        result = function(*arguments)
        self._lock.release()
        return result

    def fail(self, error: CommError) -> None:
        self.change(self.core.fail, error)

    def fail_gpu(self, error: CommError) -> None:
        self.change(self.core.isolation.fail_gpu if self.core.isolates else self.core.fail, error)

    def give_up(self, operation: Operation, error: CommError) -> None:
        """Ends a transfer that has timed out halfway, at the cost of its peer or of everything."""
        if self.core.isolates and operation.peer not in (None, self.core.own):
            self.change(self.core.cut_off, operation.peer, str(error).partition("\n")[0])
        else:
            self.fail(error)

    def unwind(self, call: Call, error: BaseException) -> None:
        for engine in [self, *ENGINES]:  # those that share the lock, before it is released
            if isinstance(engine, Engine) and engine.holds_lock() and engine.driver.changing:
                engine.driver.recover(local_failure(engine.rank, call.what, error))
        if call.critical is self and error is not call.in_step:
            self.fail(local_failure(self.rank, call.what, error))
            call.critical = None
        release_if_held(self._lock)
        self.waiters.pop(call, None)
        for operation, worker in list(self.claims.items()):
            if worker is call:
                del self.claims[operation]

    def submit(self, send: Operation) -> None:
        self.calls += 1
        self.begin()
        if self.core.failure is None:
            self.core.sender.submit(send)
            if not send.cost and send.state is QUEUED and not send.blocking:
                self.driver.deferred[send] = None
        self.commit()

    def frame_ready(
        self, send: Operation, frame: bytearray, payloads: list[memoryview], cost: int
    ) -> None:
        """Lets a queued send go, whose arrays have now come from the GPU."""
        self.begin()
        self.driver.deferred.pop(send, None)
        if send.state is QUEUED and send.peer is not None and not send.cost:
            send.frame, send.payloads, send.cost = frame, payloads, cost
            self.core.sender.advance(send.peer, send.peer.flow_of(send.tag))
        self.commit()

    def post(self, receive: Operation) -> None:
        self.calls += 1
        self.begin()
        if self.core.failure is None:
            self.core.receiver.post(receive)
        self.commit()

    def accept(
        self,
        receive: Operation,
        message: Message,
        destination: Destination,
        scalars: list[Any] | None,
        room: Room | None,
    ) -> None:
        """Claims the message, unless the receive was cancelled or served during its check."""
        self.begin()
        if self._is_offered(receive, message):
            receive.destination, receive.layout = destination, destination.layout
            receive.scalars = scalars
            receive.counts.messages_received += 1
            receive.counts.bytes_received += destination.layout.nbytes
            self.core.receiver.accept(receive, room, None if room is None else room.slot)
        self.commit()

    def decline(
        self, receive: Operation, message: Message, state: State, error: BaseException | None
    ) -> None:
        """Ends the receive, and leaves the message for the next one."""
        self.begin()
        if self._is_offered(receive, message):
            self.core.receiver.decline(receive, state, error)
        self.commit()

    def _is_offered(self, receive: Operation, message: Message) -> bool:
        if receive.state is not MATCHED or receive.message is not message:
            return False
        if not receive.blocking:
            self.driver.deferred.pop(receive, None)
        return not self.driver.torn

    def put_back(self, receive: Operation, error: BaseException) -> None:
        """Undoes a receive that is done."""
        self.begin()
        if self.core.failure is None and receive.layout is not None:
            receive.counts.messages_received -= 1
            receive.counts.bytes_received -= receive.layout.nbytes
            self.driver.deferred.pop(receive, None)
            self.core.receiver.withdraw(receive, error)
        self.commit()

    def refuse(self, peer: Peer, error: ProtocolError) -> None:
        self.change(self.driver.refuse, peer, error)

    def withdraw(self, operation: Operation, error: BaseException | None) -> bool:
        """Cancels an operation of which nothing has been sent or consumed, or gives False."""
        self.begin()
        withdrawn = not self.driver.torn and self.core.withdraw(operation, error)
        if withdrawn:
            self.driver.deferred.pop(operation, None)
        self.commit()
        return withdrawn

    def start_native(
        self, operation: Operation, start: Callable[[], Transfer | None], nbytes: int
    ) -> bool:
        """Starts one of the backend's own collectives. False if the backend declines."""
        self.begin()
        transfer = None
        try:
            if self.core.failure is None:
                transfer = start()
        except Exception as error:
            self.driver.blame(None, TransportError(error))
        if transfer is not None:
            operation.move(TRANSFERRING)
            self.driver.add_native(operation, transfer, nbytes)
        self.commit()
        self.check(operation.group)
        return transfer is not None

    def wait(self, call: Call, operation: Operation, seconds: float) -> bool:
        """Drives the engine until the operation is over. False if the time runs out first.

        Raises if the communicator fails first, unless the call is closing it.
        """
        if operation.advance(call, True):
            return True
        self.check_thread()
        driver, spins = self.driver, 0
        start = now = moved_at = primitives.clock()
        self.waiters[call] = None
        while True:
            progress, sleeps = driver.progress, driver.sleeps(operation)
            self.poll(operation, sleeps or spins >= self._spins, sleeps)
            over = operation.advance(call, True)
            if not over and driver.deferred:
                self.work(call, not self.threaded or self.closing > 0)
                over = operation.advance(call, True)
            if over:
                break
            checkpoint()
            now = primitives.clock()
            late = now - start >= seconds
            if progress != driver.progress:
                moved_at, spins = now, 0
            if (late or progress == driver.progress) and not operation.outlasts_failure:
                self.check(operation.group)
            if late:
                break
            spins += 1
            if progress == driver.progress and (sleeps or spins > self._spins):
                self.pause(now, now - moved_at, seconds - (now - start), sleeps)
                now = primitives.clock()
        self.waiters.pop(call, None)
        operation.counts.wait_seconds += now - start
        self._spins = _SPINS if now - start < _SHORT_WAIT_SECONDS else _FEW_SPINS
        self.calls += 1
        return over

    def step(self, call: Call, may_block: bool) -> bool:
        """Makes one round of progress. True if anything moved."""
        self.check_thread()
        progress = self.driver.progress
        self.poll(None, True)
        if self.driver.deferred:
            self.work(call, may_block)
        return progress != self.driver.progress

    def poll(self, awaited: Operation | None, everything: bool, sleeps: bool = False) -> None:
        """Asks the transport what has finished, without waiting."""
        driver = self.driver
        self.polls += 1
        self._lock.acquire()
        if awaited is None or awaited.peer is None or everything or self.polls % _SWEEP_EVERY == 0:
            spin = awaited is not None and not everything
            driver.poll_all(awaited, spin or sleeps, spin)
            if self.gpu_in_use and self.gpu.is_busy():
                self.gpu.poll()
        else:
            driver.poll_peer(awaited.peer, awaited, True)
        self._lock.release()
        core = self.core
        if core.budget.held or core.receiver.discards or core.receiver.asks:
            self._park()

    def relieve(self, polls: int) -> None:
        """Acts for a thread that may be stuck on the GPU, and does nothing that could block alike.

        It polls only if nobody has since the count was `polls`.
        """
        self._lock.acquire()
        if self.core.failure is None and polls == self.polls:
            self.driver.poll_all(None, False)
            self.gpu.poll()
        if self.gpu_failure() is None:
            self.change_quietly(self._decline_unplaced)
        self._lock.release()

    def _decline_unplaced(self) -> None:
        """The stuck thread may be waiting for a transfer that a peer holds behind one of these."""
        for peer in self.core.peers.values():
            for message in peer.receiving if peer.state is OPEN else ():
                if message.envelope.stamp and message.room is None:
                    self.core.gpu_order.decline(peer, message.envelope.serial)

    def _due(self, now: float) -> list[Message]:
        return self.core.receiver.due(now, bool(self.waiters) and not self.driver.is_receiving())

    def _park(self) -> None:
        """Finds memory, outside the lock, for the payloads that no receive has claimed."""
        now, receiver = primitives.clock(), self.core.receiver
        if now < self._next_parking or self.core.failure is not None:
            return
        self._next_parking = now + _PARKING_SECONDS
        for message in self.change_quietly(self._due, now):
            scratch = message in receiver.discards
            try:
                room = self._parking_room(message, scratch)
            except Exception as error:
                reraise_interrupt(error)
                may_wait = not scratch and message.peer.goodbye is None
                if isinstance(error, MemoryError) and message.envelope.gpu_sizes and may_wait:
                    message.may_park = False  # it stays with its sender, as if over the budget
                    continue
                what = f"parking a message from rank {message.peer.rank}"
                self.fail(local_failure(self.rank, what, error))
                raise
            self.begin()
            if self.core.failure is None:
                receiver.park(message, room, room.slot, scratch)
            self.commit()

    def _parking_room(self, message: Message, scratch: bool) -> Room:
        sizes = message.envelope.host_sizes
        host: list[HostBuffer]
        if scratch:
            shared = np.empty(min(max(sizes, default=0), MAX_TRANSFER), np.uint8)
            host = [
                shared[: size - done] for size in sizes for done in range(0, size, MAX_TRANSFER)
            ]
        else:
            host = [allocate((size,), BYTE) for size in sizes]
        room = Room(host)
        if message.envelope.gpu_sizes and self.gpu_failure() is None:
            self.gpu.make_room(room, message.envelope.gpu_sizes, None, True)
        return room

    def work(self, call: Call, may_block: bool) -> None:
        """Does the work that is due for operations whose callers have moved on."""
        deferred = self.driver.deferred
        for operation in list(deferred):
            if operation.slow and not may_block:
                continue
            if operation.advance(call, may_block):
                if operation.fills_out and operation.state is DONE:
                    self._fill(call, operation, may_block)
                elif operation.finished:
                    deferred.pop(operation, None)
            if operation.slow and not may_block:
                self.wake()

    def _fill(self, call: Call, operation: Operation, may_block: bool) -> None:
        if operation.slow and not may_block:
            return
        # On a GPU, filling makes a stream wait. That is for the request's owner to time.
        handle = operation.handle
        if operation.on_gpu and not self.closing and (handle is None or handle() is not None):
            return
        if self.try_claim(call, operation):
            try:
                self._deliver_once(call, operation, False)
            except Exception as error:
                if is_interrupt(error) or call.critical is self or self.holds_lock():
                    raise
            self.driver.deferred.pop(operation, None)  # after an error, `wait` tries again
            del self.claims[operation]

    def collect(self, call: Call, operation: Operation) -> Any:
        """Gives the result of an operation that is done, and the same one every time."""
        if not operation.collected:
            self.claim(call, operation)
            self._deliver_once(call, operation, True)
            del self.claims[operation]
        if operation.fills_out:
            self.driver.deferred.pop(operation, None)
        return operation.result

    def try_claim(self, call: Call, operation: Operation) -> bool:
        return operation not in self.claims and self.claims.setdefault(operation, call) is call

    def claim(self, call: Call, operation: Operation) -> None:
        while self.claims.setdefault(operation, call) is not call:
            self.driver.idle(0.0001)  # another thread is filling its `out`
            checkpoint()

    def _deliver_once(self, call: Call, operation: Operation, waiter: bool) -> None:
        if not operation.collected and operation.state is DONE:
            critical = call.critical
            if not operation.repeatable:
                call.critical, call.what = self, operation.name
            operation.result = operation.deliver(waiter)
            operation.collected = True
            call.critical = critical

    def pause(self, now: float, quiet: float, most: float, sleeps: bool) -> None:
        """Idles for longer the longer it has been quiet, so that lateness stays in proportion."""
        driver, core = self.driver, self.core
        if not sleeps and (quiet < _YIELD_SECONDS or now < driver.busy_until()):
            driver.idle(0)
        elif driver.wakes:
            # Waking for nothing takes the processor from the transport's own threads.
            timed = core.budget.held or driver.deferred or core.own.connection or self.gpu_in_use
            driver.idle(min(max(quiet / 8, 0.0002 if timed else 0.005), 0.02, most))
        else:
            driver.idle(min(quiet / 32, 0.004, most))

    def defer(self, operation: Operation) -> None:
        self.driver.deferred[operation] = None

    def hand_over(self, operation: Operation) -> None:
        """Is told of an operation whose caller moves on."""
        if operation.state is TRANSFERRING:
            self.poll(operation, False)  # a transport wakes nobody for a transfer not asked about
        if operation.state is not POSTED:
            self.wake()

    def watch(self, operation: Operation, observer: Callable[[Operation], None]) -> None:
        """Calls the observer when the operation ends or the communicator fails."""
        self._lock.acquire()
        operation.observe(observer)
        self.driver.awaited[observer] = operation
        self._lock.release()
        self.wake()

    def unwatch(self, observer: Callable[[Operation], None]) -> None:
        self.driver.awaited.pop(observer, None)  # a stale observer does no harm

    def wake(self) -> None:
        """Has the background thread take over soon, as a call is leaving work behind."""
        self.handed_over = True
        if self.dozing:
            self.dozing = False
            self.alarm.put(None)

    def shut_down(self) -> None:
        self._lock.acquire()
        try:
            self.driver.shut_down()
        finally:
            self.core.failure = self.core.failure or UsageError("the communicator is closed")
            self._lock.release()
            if self in ENGINES:
                ENGINES.remove(self)

    def disown(self) -> None:
        """Runs in a forked child, whose threads are gone and whose sockets are the parent's."""
        self._lock = Lock()
        self.core.failure = UsageError("a forked process cannot use its parent's communicator")
        self.driver.stop()
        ABANDONED.append(self)
        ENGINES.remove(self)


def local_failure(rank: int, what: str, error: BaseException) -> CommError:
    """Gives the communicator's failure after an exception that was none of the peers' doing."""
    if is_interrupt(error):
        return UsageError(f"rank {rank}: {what} was interrupted in mid-transfer by {error!r}")
    return CommError(f"rank {rank}: {what} broke off in mid-transfer with {error!r}")
