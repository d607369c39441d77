"""Records in a ring that one process writes and one other reads, and the bell that wakes them.

Each side owns one counter of bytes, which only grows. It publishes the counter after the bytes that
the counter covers, so a process that dies or stops in mid-record has shown nothing of that record.
"""

from __future__ import annotations

from commlib.protocol import Bytes
from commlib.shm.native import Region

_CAPACITY = 512 << 10
# The counters follow the records, each on a cache line of its own.
_WRITTEN_AT, _READ_AT, _WANTS_ROOM_AT = _CAPACITY, _CAPACITY + 128, _CAPACITY + 256
SPARE_AT, RING_BYTES = _CAPACITY + 384, _CAPACITY + 4096  # `copying` has the words in between
_HEAD_BYTES, _LINE = 40, 64  # a record's five words; records start on cache lines

_RINGS_AT, _SLEEPERS_AT = 0, 128
BELL_BYTES = 4096


class Bell:
    """Wakes a process's threads. Ringing it costs a system call only while one sleeps."""

    def __init__(self, region: Region) -> None:
        self._region = region

    def ring(self) -> None:
        if self._region.load(_SLEEPERS_AT):
            self._region.add(_RINGS_AT, 1)
            self._region.wake(_RINGS_AT)

    def arm(self) -> int:
        """Gives a ticket for `sleep`. Look for work in between, so that no ring is missed."""
        self._region.add(_SLEEPERS_AT, 1)
        return self._region.load(_RINGS_AT)

    def sleep(self, ticket: int, seconds: float) -> None:
        if seconds > 0:
            self._region.sleep(_RINGS_AT, ticket, seconds)
        self._region.add(_SLEEPERS_AT, -1)


def _padded(nbytes: int) -> int:
    return (_HEAD_BYTES + nbytes + _LINE - 1) & -_LINE


class Writer:
    def __init__(self, region: Region, readers_bell: Bell) -> None:
        self._region, self._bell = region, readers_bell
        self._written = self._read = 0
        self._wants_room = False

    def has_room(self, nbytes: int) -> bool:
        """If not, the reader will ring this process's bell as it makes some."""
        end = self._written + _padded(nbytes) - _CAPACITY
        if end <= self._read:
            return True
        self._read = self._region.load(_READ_AT)
        if end > self._read and not self._wants_room:
            self._region.publish(_WANTS_ROOM_AT, 1)
            self._wants_room = True
            self._read = self._region.load(_READ_AT)
        return end <= self._read

    def write(
        self, kind: int, key: int, total: int, address: int, data: Bytes, start: int, nbytes: int
    ) -> None:
        """Adds a record for which there is room. Its body is `nbytes` of `data`."""
        region, at = self._region, self._written & (_CAPACITY - 1)
        region.store(at, kind)
        region.store(at + 8, key)
        region.store(at + 16, total)
        region.store(at + 24, address)
        region.store(at + 32, nbytes)
        first = min(nbytes, _CAPACITY - at - _HEAD_BYTES)
        region.write(at + _HEAD_BYTES, data, start, first)
        if first < nbytes:
            region.write(0, data, start + first, nbytes - first)
        self._written += _padded(nbytes)
        region.publish(_WRITTEN_AT, self._written)
        self._bell.ring()

    def rest(self) -> None:
        """Says that nothing waits for room any more."""
        if self._wants_room:
            self._wants_room = False
            self._region.store(_WANTS_ROOM_AT, 0)


class Reader:
    """`peek` shows the next record's words in the attributes."""

    def __init__(self, region: Region, writers_bell: Bell) -> None:
        self._region, self._bell = region, writers_bell
        self._written = self._read = 0
        self.kind = self.key = self.total = self.address = self.nbytes = 0

    def has_record(self) -> bool:
        if self._written == self._read:
            self._written = self._region.load(_WRITTEN_AT)
        return self._written != self._read

    def peek(self) -> None:
        region, at = self._region, self._read & (_CAPACITY - 1)
        self.kind, self.key = region.load(at), region.load(at + 8)
        self.total, self.address = region.load(at + 16), region.load(at + 24)
        self.nbytes = region.load(at + 32)
        if not 0 <= self.nbytes <= self._written - self._read - _HEAD_BYTES <= _CAPACITY:
            raise ValueError("a record in shared memory is longer than what was written")
        if not self.nbytes <= self.total < 1 << 61:
            raise ValueError("a record in shared memory is part of nothing that can be")

    def copy(self, target: Bytes, start: int) -> None:
        at = (self._read & (_CAPACITY - 1)) + _HEAD_BYTES
        first = min(self.nbytes, _CAPACITY - at)
        self._region.read(at, target, start, first)
        if first < self.nbytes:
            self._region.read(0, target, start + first, self.nbytes - first)

    def drop(self) -> None:
        self._read += _padded(self.nbytes)
        self._region.publish(_READ_AT, self._read)
        if self._region.load(_WANTS_ROOM_AT):
            self._bell.ring()
