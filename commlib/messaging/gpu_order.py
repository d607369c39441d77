"""One global order for GPU transfers, so that crossed sends cannot deadlock.

NCCL runs a communicator's operations one after another, and a send waits for its receive. So a
transfer is launched only when both ranks have agreed its stamp, and every rank launches in
(stamp, source, destination) order. The earliest transfer anywhere is then first on both its ranks.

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

Everything here runs under the engine's lock.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import count

from commlib.arrays.runtime import Event
from commlib.errors import ProtocolError
from commlib.messaging.link import Link
from commlib.protocol import Span
from commlib.wire.frames import Stamp

OPEN_ENDED = 1 << 62  # a horizon that no clock can pass
_LATER = 1  # in a header, instead of a proposal


class Slot:
    """One message's GPU payloads, on one side."""

    def __init__(
        self, link: Link, serial: int, sending: bool, spans: list[Span], ready: list[Event]
    ) -> None:
        self.link, self.serial, self.sending = link, serial, sending
        self.spans, self.ready = spans, ready
        self.nbytes = sum(span.nbytes for span in spans)
        self.stamp = 0  # 0 while declined
        self.agreed = False
        self.gated = False
        self.cancelled = False
        self.event: Event | None = None  # follows the transfer, once it is launched
        self.readers: set[int] = set()  # threads that were given the data in stream order

    def hand_over(self, thread: int) -> None:
        self.readers.add(thread)

    def may_start(self) -> bool:
        self.gated = self.gated and not all(event.done() for event in self.ready)
        return not self.gated


class Order:
    def __init__(
        self, rank: int, launch: Callable[[Slot], None], open_ended: Callable[[], bool]
    ) -> None:
        self._rank = rank
        self._launch = launch
        self._open_ended = open_ended
        self._clock = _LATER
        self.waiting: list[Slot] = []  # gated slots whose turn it is to propose
        self._queue: list[tuple[int, int, int, bool, int, Slot]] = []  # stale entries stay in it
        self._unanswered: dict[tuple[Link, int, bool], Slot] = {}
        self._declined: set[tuple[Link, int]] = set()
        self._tiebreak = count()
        self.unsent_bytes = 0

    def _place(self, slot: Slot, at_least: int, agreed: bool, tick: bool = True) -> None:
        slot.stamp = max(at_least, self._clock + 1) if tick else at_least
        slot.agreed = agreed
        self._clock = max(self._clock, slot.stamp)
        ends = (self._rank, slot.link.rank) if slot.sending else (slot.link.rank, self._rank)
        entry = (slot.stamp, *ends, not slot.sending, next(self._tiebreak), slot)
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
        """This rank's part in a collective's horizon."""
        return OPEN_ENDED if self._open_ended() else self._clock

    def advance_to(self, horizon: int) -> None:
        self._clock = max(self._clock, horizon)

    def propose(self, link: Link, serial: int, spans: list[Span], ready: list[Event]) -> Slot:
        slot = self._unanswered[link, serial, True] = Slot(link, serial, True, spans, ready)
        slot.gated = self._open_ended()
        self.unsent_bytes += slot.nbytes
        if slot.may_start():
            self._place(slot, 0, agreed=False)
        else:
            slot.stamp = _LATER
        return slot

    def accept(
        self, link: Link, serial: int, proposed: int, spans: list[Span], ready: list[Event]
    ) -> Slot:
        slot = Slot(link, serial, False, spans, ready)
        slot.gated = self._open_ended()
        if not slot.may_start():
            self.decline(link, serial)
            self.waiting.append(slot)
        final = proposed != _LATER and (link, serial) not in self._declined
        if not final:
            self._declined.discard((link, serial))
            self._unanswered[link, serial, False] = slot
        if not slot.gated:
            self._answer(slot, proposed, final)
        return slot

    def open_gates(self) -> None:
        waiting, self.waiting = self.waiting, []
        for slot in waiting:
            if slot.cancelled:
                continue
            if slot.may_start():
                self._answer(slot, 0, final=False)
            else:
                self.waiting.append(slot)

    def _answer(self, slot: Slot, proposed: int, final: bool) -> None:
        stamp = max(proposed, self._clock + 1)
        slot.link.tell(Stamp(slot.serial, stamp, not slot.sending, final))
        self._place(slot, stamp, agreed=final)

    def decline(self, link: Link, serial: int) -> None:
        if (link, serial) not in self._declined:
            self._declined.add((link, serial))
            link.tell(Stamp(serial, 0, True, False))

    def hear(self, link: Link, answer: Stamp) -> None:
        key = (link, answer.serial, answer.from_receiver)
        slot = self._unanswered.get(key)
        if slot is None:
            raise ProtocolError("it answered a GPU transfer that was never proposed")
        if not answer.stamp:
            slot.stamp = 0
            self._release()
            return
        if not slot.may_start():
            link.tell(Stamp(slot.serial, 0, not slot.sending, False))
            self.waiting.append(slot)
            return
        del self._unanswered[key]
        if answer.final:
            self._place(slot, answer.stamp, agreed=True, tick=False)
        else:
            self._answer(slot, answer.stamp, final=True)

    def forget(self, link: Link) -> None:
        """Drops the proposals that a departed peer will never answer."""
        for key in [key for key in self._unanswered if key[0] is link]:
            slot = self._unanswered.pop(key)
            slot.stamp, slot.cancelled = 0, True
            self.unsent_bytes -= slot.nbytes * slot.sending
        self._release()
