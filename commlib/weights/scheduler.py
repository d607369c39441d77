"""Decides which version each subscriber receives, and which snapshot a new version overwrites.

It is pure: the time is passed in, and nothing here waits or moves a byte.

A publisher has three *slots* for snapshots. A subscriber that asks gets a *lease* on the newest
version. `publish` never waits, so it takes a slot even if that ends some leases. One snapshot is
safe from that: the oldest whose subscribers are still making progress. A subscriber that was
*overtaken* gets that safe snapshot next, so it finishes however many versions pass meanwhile. The
other two slots hold the newest version and the one before it, from which the quick subscribers
get their deltas.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

SLOTS = 3
PATIENCE = 2.0  # seconds without progress, after which a lease is no longer safe


@dataclass
class _Subscriber:
    heard: float  # when it last asked, or made progress
    patience: float = PATIENCE
    base: int | None = None  # the version from which it can take a delta
    least: float | None = None  # the lowest version that it waits for, if it waits
    lease: int | None = None
    was_overtaken: bool = False

    def is_live(self, now: float) -> bool:
        return now - self.heard <= self.patience


class Scheduler:
    def __init__(self) -> None:
        self.slots: list[int | None] = []  # the version in each slot that has memory
        self._subscribers: dict[Hashable, _Subscriber] = {}
        self._claimed: int | None = None

    @property
    def newest(self) -> int | None:
        return max([version for version in self.slots if version is not None], default=None)

    def claim(self, now: float) -> int:
        """Empties a slot for the next version, and gives its number. `commit` must follow."""
        slot = self._claimed = self._cheapest(now)
        if slot == len(self.slots):
            self.slots.append(None)
        lost, self.slots[slot] = self.slots[slot], None
        for each in self._subscribers.values():
            if lost is not None and each.lease == lost:
                each.lease, each.was_overtaken = None, True
                if not each.is_live(now):  # its link may be slow rather than dead
                    each.patience *= 2
        return slot

    def commit(self, version: int | None, now: float) -> None:
        """Says which version the claimed slot now holds. None leaves the slot empty."""
        if self._claimed is not None:
            self.slots[self._claimed], self._claimed = version, None
        self._grant(now)

    def ask(self, who: Hashable, base: int | None, least: float | None, now: float) -> None:
        """Ends a subscriber's lease, and has it wait for a version of at least `least`, if any."""
        subscriber = self._subscribers.setdefault(who, _Subscriber(now))
        if subscriber.lease is not None:
            subscriber.was_overtaken = False
        subscriber.base, subscriber.least = base, least
        subscriber.lease, subscriber.heard = None, now
        self._grant(now)

    def note_progress(self, who: Hashable, now: float) -> None:
        if who in self._subscribers:
            self._subscribers[who].heard = now

    def leave(self, who: Hashable, now: float) -> None:
        self._subscribers.pop(who, None)
        self._grant(now)

    def lease(self, who: Hashable) -> int | None:
        return self._subscribers[who].lease if who in self._subscribers else None

    def _safe(self, now: float) -> int | None:
        live = [each.lease for each in self._subscribers.values() if each.is_live(now)]
        return min([lease for lease in live if lease is not None], default=None)

    def _cheapest(self, now: float) -> int:
        newest, safe = self.newest, self._safe(now)
        used = {v for each in self._subscribers.values() for v in (each.base, each.lease)}
        live = [each for each in self._subscribers.values() if each.is_live(now)]
        needed = {version for each in live for version in (each.base, each.lease)}

        def cost(slot: int) -> tuple[int, int]:
            if slot == len(self.slots):
                return 2, 0  # new memory
            if (version := self.slots[slot]) is None:
                return 0, 0
            if version not in used:
                return (3 if version == newest else 1), version
            return (6 if version == safe else 5 if version in needed else 4), version

        return min(range(min(len(self.slots) + 1, SLOTS)), key=cost)

    def _grant(self, now: float) -> None:
        if self._claimed is not None or (newest := self.newest) is None:
            return  # the version that is being written will be newer than any here
        safe = self._safe(now)
        for each in self._subscribers.values():
            version = safe if each.was_overtaken and safe is not None else newest
            if each.least is not None and version >= each.least:
                each.lease, each.least = version, None
