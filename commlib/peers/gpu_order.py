"""Gives GPU transfers one global order, so that crossed sends cannot deadlock.

NCCL runs a communicator's operations one after another, and a send waits for its receive. So a
transfer is launched only when both ranks have agreed its stamp, and every rank launches in
(stamp, source, destination, serial) order. The earliest transfer anywhere is then first on both its
ranks.

- The sender's header proposes the next tick of its clock.
- The receiver, on matching or parking, answers with a stamp no lower, and above its own clock.
- Clocks advance past every stamp that they see, so nothing new can precede a launched transfer.
- A rank never passes a lower proposal of its own that is unanswered, as the answer may be as low.
- A receiver over its budget declines, so as not to hold the sender up, and later proposes itself.

A transfer waits for its ranks' streams, and those may hold a channel's or a collective's call that
waits for what some peer has yet to do. That peer's next message could then be stuck behind it. So:

- While such an *open-ended* call is queued, a slot is *gated* until its own streams are ready. A
  gated sender's header proposes nothing, and a gated rank declines. It proposes when it is ready.
- A collective that all ranks are known to have entered waits only for transfers that are launched
  already. It is not open-ended; instead clocks advance to its *horizon*, the highest among them.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import count

from commlib._kernel import Message, Peer, Send
from commlib.errors import ProtocolError
from commlib.wire.frames import Stamp

OPEN_ENDED = 1 << 62  # a horizon that no clock can pass
_LATER = 1  # in a header, instead of a proposal


class Slot:
    """One message's GPU payloads on one side, and their place in the GPU order."""

    peer: Peer
    serial: int

    def __init__(self, sending: bool, nbytes: int) -> None:
        self.sending = sending
        self.nbytes = nbytes
        self.owner: Send | Message | None = None
        self.stamp = 0  # 0 while declined
        self.agreed = False
        self.gated = False
        self.answers_next = False  # whether it must propose a stamp once its gate opens


class GpuOrder:
    """`launch` is told each slot whose turn has come. It then reports `engine.end_gpu_part`."""

    def __init__(
        self, rank: int, tell: Callable[[Peer, Stamp], None], launch: Callable[[Slot], None]
    ) -> None:
        self._rank, self._tell, self._launch = rank, tell, launch
        self._clock = _LATER
        self._queue: list[
            tuple[int, int, int, int, bool, int, Slot]
        ] = []  # stale entries stay in it
        self._unanswered: dict[tuple[Peer, int, bool], Slot] = {}
        self._declined: set[tuple[Peer, int]] = set()
        self._tiebreak = count()
        self.open_ended: Callable[[], bool] = bool  # whether such a call is queued
        self.gated: dict[Slot, None] = {}  # the runtime calls `open_gate` as each becomes ready
        self.unsent_bytes = 0

    def _place(self, slot: Slot, at_least: int, agreed: bool, tick: bool = True) -> None:
        slot.stamp = max(at_least, self._clock + 1) if tick else at_least
        slot.agreed = agreed
        self._clock = max(self._clock, slot.stamp)
        ends = (self._rank, slot.peer.rank) if slot.sending else (slot.peer.rank, self._rank)
        entry = (slot.stamp, *ends, slot.serial, not slot.sending, next(self._tiebreak), slot)
        heapq.heappush(self._queue, entry)
        self._release()

    def _release(self) -> None:
        while self._queue:
            stamp, *_, slot = self._queue[0]
            current = stamp == slot.stamp
            if current and not slot.agreed:
                return
            heapq.heappop(self._queue)
            if current:
                slot.stamp = -1  # a proposal that was accepted as it stood is queued twice
                self.unsent_bytes -= slot.nbytes * slot.sending
                self._launch(slot)

    def horizon(self) -> int:
        """Gives this rank's part in a collective's horizon."""
        return OPEN_ENDED if self.open_ended() else self._clock

    def advance_to(self, horizon: int) -> None:
        self._clock = max(self._clock, horizon)

    def _enter(self, slot: Slot, peer: Peer, serial: int) -> None:
        slot.peer, slot.serial = peer, serial
        slot.gated = self.open_ended()
        if slot.gated:
            self.gated[slot] = None

    def propose(self, slot: Slot, peer: Peer, serial: int) -> int:
        """Gives the stamp for the message's frame."""
        self._enter(slot, peer, serial)
        self._unanswered[peer, serial, True] = slot
        self.unsent_bytes += slot.nbytes
        if slot.gated:
            return _LATER
        self._place(slot, 0, agreed=False)
        return slot.stamp

    def accept(self, slot: Slot, peer: Peer, serial: int, proposed: int) -> None:
        self._enter(slot, peer, serial)
        if slot.gated:
            self.decline(peer, serial)
            slot.answers_next = True
        final = proposed != _LATER and (peer, serial) not in self._declined
        if not final:
            self._declined.discard((peer, serial))
            self._unanswered[peer, serial, False] = slot
        if not slot.gated:
            self._answer(slot, proposed, final)

    def open_gate(self, slot: Slot) -> None:
        del self.gated[slot]
        slot.gated = False
        if slot.answers_next:
            self._answer(slot, 0, final=False)

    def _answer(self, slot: Slot, proposed: int, final: bool) -> None:
        stamp = max(proposed, self._clock + 1)
        self._tell(slot.peer, Stamp(slot.serial, stamp, not slot.sending, final))
        self._place(slot, stamp, agreed=final)

    def decline(self, peer: Peer, serial: int) -> None:
        if (peer, serial) not in self._declined:
            self._declined.add((peer, serial))
            self._tell(peer, Stamp(serial, 0, True, False))

    def hear(self, peer: Peer, answer: Stamp) -> None:
        key = (peer, answer.serial, answer.from_receiver)
        slot = self._unanswered.get(key)
        if slot is None:
            raise ProtocolError("it answered a GPU transfer that was never proposed")
        if not answer.stamp:
            slot.stamp = 0
            self._release()
        elif slot.gated:
            self._tell(peer, Stamp(slot.serial, 0, not slot.sending, False))
            slot.answers_next = True
        else:
            del self._unanswered[key]
            if answer.final:
                self._place(slot, answer.stamp, agreed=True, tick=False)
            else:
                self._answer(slot, answer.stamp, final=True)

    def clear(self) -> None:
        self._queue, self._unanswered, self.unsent_bytes = [], {}, 0
        self.gated.clear()

    def forget(self, peer: Peer) -> list[Slot]:
        """Drops and lists the proposals that a departed peer will never answer."""
        slots = [self._unanswered.pop(key) for key in list(self._unanswered) if key[0] is peer]
        for slot in slots:
            slot.stamp = 0
            self.gated.pop(slot, None)
            self.unsent_bytes -= slot.nbytes * slot.sending
        self._release()
        return slots
