"""The engine's rare steps: failing, finding memory to park in, undoing a call, and ending."""

from __future__ import annotations

from queue import SimpleQueue
from threading import get_ident
from typing import Any

import numpy as np

from commlib import _kernel as kernel
from commlib._kernel import Call, Group, Message, Operation, Peer, State
from commlib.arrays.dtypes import BYTE
from commlib.arrays.memory import allocate
from commlib.errors import CommError, UsageError
from commlib.faults import local_failure
from commlib.interrupts import reraise_interrupt
from commlib.peers import isolation
from commlib.peers.gpu_order import GpuOrder, Slot
from commlib.peers.membership import Membership
from commlib.protocol import MAX_TRANSFER, P2PBackend
from commlib.runtime import undoing
from commlib.runtime.devices import Devices, Room
from commlib.runtime.report import error_in
from commlib.wire.frames import Control, control_frame

ABANDONED: list[object] = []  # memory that a failed transport may still touch


class Engine(kernel.Engine):
    gpu: Devices  # which the session sets
    membership: Membership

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
        super().__init__(backend, timeout, limit, budget, isolates, isolates or watches)
        self.may_use_natives = True  # false if any rank isolates, as they cannot outlive a member
        self.has_raised = False  # whether some caller has been given the failure
        self.background_thread = 0  # which is no caller
        self.is_shut_down = False
        self.alarm: SimpleQueue[None] = SimpleQueue()
        self.gpu_order = GpuOrder(self.rank, self.send_control, self._launch)
        self.membership = Membership(self, shares)

    def send_control(self, peer: Peer, control: Control) -> None:
        self.tell(peer, control_frame(control))

    def _launch(self, slot: Slot) -> None:
        self.gpu.launch(slot)

    def check(self, group: Group | None = None) -> None:
        if self.failure is not None:
            self._raise(self.failure, group)

    def check_gpu(self, group: Group | None = None) -> None:
        if (failure := self.gpu_failure()) is not None:
            self._raise(failure, group)

    def gpu_failure(self) -> CommError | None:
        return self.failure or (self.link_failure if self.gpu_in_use else None)

    def _raise(self, failure: CommError, group: Group | None) -> None:
        self.has_raised = self.has_raised or get_ident() != self.background_thread
        raise error_in(group or self.membership.groups[0], failure)

    def fail(self, error: CommError) -> None:
        self.locked(self.membership.fail, error)

    def fail_gpu(self, error: CommError) -> None:
        if self.isolates:
            self.change(isolation.fail_gpu, self, error)
        else:
            self.fail(error)

    def break_off(self, what: str, error: BaseException) -> None:
        """Fails the communicator, as an exception on this rank has cut a transfer short."""
        if self.failure is None:
            self.fail(local_failure(self.rank, what, error))

    def recover(self, error: BaseException, was_sound: bool) -> None:
        """Fails the communicator, whose state is half changed, and gets its goodbyes out."""
        what = getattr(kernel.current_call(), "what", None) or "a call"
        failure = local_failure(self.rank, what, error) if was_sound else self.failure
        assert failure is not None
        self.membership.stop(failure, True)

    def give_up(self, operation: Operation, error: CommError) -> None:
        """Ends a transfer that has timed out halfway, at the cost of its peer or of everything."""
        if self.isolates and operation.peer is not None and operation.peer is not self.own:
            self.locked(self.membership.cut_off, operation.peer, str(error).partition("\n")[0])
        else:
            self.fail(error)

    def undo(self, call: Call, error: BaseException) -> None:
        """Undoes what it can of a public call that is ending in an exception."""
        if call.is_critical and error is not call.in_step:
            self.break_off(call.what, error)
        for operation in (call.send, call.receive):
            if operation is not None:
                undoing.give_up(operation, error)
        call.is_critical, call.send, call.receive = False, None, None
        if not self.is_shut_down:
            undoing.take_back_arrays(self, error)

    def find_memory(self, message: Message) -> tuple[list[Any], Room, bool] | None:
        """Gives (buffers, room, whether they are scratch) for payloads that no receive claims."""
        sizes, is_scratch, room = message.host_sizes, message in self.discards, Room()
        try:
            if is_scratch:
                shared = np.empty(min(max(sizes, default=0), MAX_TRANSFER), BYTE)
                buffers = [shared[: n - at] for n in sizes for at in range(0, n, MAX_TRANSFER)]
            else:
                buffers = [allocate((size,), BYTE) for size in sizes]
            if message.gpu_sizes and self.gpu_failure() is None:
                self.gpu.make_room(room, message.gpu_sizes, None, True)
        except Exception as error:
            reraise_interrupt(error)
            may_wait = not is_scratch and message.peer.goodbye is None
            if isinstance(error, MemoryError) and message.gpu_sizes and may_wait:
                message.may_park = False  # it stays with its sender, as if over the budget
                return None
            self.break_off(f"parking a message from rank {message.peer.rank}", error)
            raise
        return buffers, room, is_scratch

    def relieve(self, polls: int) -> None:
        """Acts for a thread that may be stuck on the GPU, and does nothing that could block alike.

        Call it under the lock. It polls only if nobody has since the count was `polls`.
        """
        if self.failure is None and polls == self.polls:
            self.sweep()
        # The stuck thread may be waiting for a transfer that a peer holds behind one of these.
        for peer in self.peers.values() if self.gpu_failure() is None else ():
            for message in peer.receiving.values() if peer.state == State.OPEN else ():
                if message.stamp and message.buffers is None:
                    self.gpu_order.decline(peer, message.serial)

    def shut_down(self) -> None:
        """Frees the transport, or gives it up if it may still hold anything."""
        if not self.is_shut_down:
            self.is_shut_down = True
            self.locked(self._shut_down)

    def _shut_down(self) -> None:
        failure = self.failure
        is_clean = failure is None and all(p.state != State.LOST for p in self.peers.values())
        self.failure = failure or UsageError("the communicator is closed")
        self.stop_copies()
        in_use = self.stop(False)
        if self.still_lent or not (is_clean or getattr(self.backend, "keeps_memory", False)):
            ABANDONED.append((in_use, self.natives, self.still_lent))
        self.membership.neighbours.close()
        if is_clean:
            self.backend.close()
        else:
            self.backend.abort(str(failure or "closed with transfers in flight"))

    def disown(self) -> None:
        """Runs in a forked child, whose threads are gone and whose sockets are the parent's."""
        self.failure = UsageError("a forked process cannot use its parent's communicator")
        self.is_shut_down = True
        ABANDONED.append((self, self.stop(True)))
