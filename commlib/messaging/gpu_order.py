"""One global order for GPU transfers, so that crossed sends cannot deadlock.

NCCL runs a communicator's operations one after another, and a send waits for its receive. So a
transfer is launched only when both ranks have agreed its stamp, and every rank launches in
(stamp, source, destination) order. The earliest transfer anywhere is then first on both its ranks.

- The sender's header proposes the next tick of its clock.
- The receiver, on matching or parking, answers with a stamp no lower, and above its own clock.
- Clocks advance past every stamp that they see, so nothing new can precede a launched transfer.
- A rank never passes a lower proposal of its own that is unanswered, as the answer may be as low.
- A receiver over its budget declines, so as not to hold the sender up, and later proposes itself.

Everything here runs under the engine's lock.
"""

from __future__ import annotations

import heapq
import threading
from collections.abc import Callable
from itertools import count

from commlib.arrays.runtime import Event
from commlib.errors import ProtocolError
from commlib.messaging.link import Link
from commlib.protocol import Span
from commlib.wire.frames import Stamp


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
        self.cancelled = False
        self.event: Event | None = None  # follows the transfer, once it is launched
        self.readers: set[int] = set()  # threads that were given the data in stream order

    def hand_over(self) -> None:
        self.readers.add(threading.get_ident())


class Order:
    def __init__(self, rank: int, launch: Callable[[Slot], None]) -> None:
        self._rank = rank
        self._launch = launch
        self._clock = 0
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

    def propose(self, link: Link, serial: int, spans: list[Span], ready: list[Event]) -> Slot:
        slot = self._unanswered[link, serial, True] = Slot(link, serial, True, spans, ready)
        self.unsent_bytes += slot.nbytes
        self._place(slot, 0, agreed=False)
        return slot

    def accept(
        self, link: Link, serial: int, proposed: int, spans: list[Span], ready: list[Event]
    ) -> Slot:
        slot = Slot(link, serial, False, spans, ready)
        final = (link, serial) not in self._declined
        if not final:
            self._declined.remove((link, serial))
            self._unanswered[link, serial, False] = slot
        self._answer(slot, proposed, final)
        return slot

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
