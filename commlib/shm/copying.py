"""Copies an array once, from one process's private memory to another's.

The receiver cuts the array into chunks, and reads them from the front. If the sender is inside
commlib meanwhile, it writes them from the back, so both processors work. One shared word says
which chunks are left.

Neither may touch the other's array once that rank has given up. A sender that does so raises a
flag, and the receiver then discards what it has read. A receiver seals its *gate*: a page that each
write must pass in the same system call as the data. Not even a stopped sender gets by later.
"""

from __future__ import annotations

import os
from typing import IO

from commlib import primitives
from commlib.protocol import Bytes
from commlib.shm import native
from commlib.shm.native import Region
from commlib.shm.ring import SPARE_AT, Bell

# The claims are a count of arrays, the first chunk that is left, and the end of those that are.
_CLAIMS_AT, _OFFER_AT, _TARGET_AT, _GATE_AT = range(SPARE_AT, SPARE_AT + 32, 8)
_WRITES_AT, _GIVEN_UP_AT = SPARE_AT + 128, SPARE_AT + 256
_ONE_FRONT, _ONE_ARRAY = 1 << 16, 1 << 32
_MISSED = 1 << 32  # counts, in the writes, those that failed
_SMALLEST_CHUNK, _LARGEST_CHUNK = 48 << 10, 4 << 20
_WRITE_SECONDS = 0.2  # far more than one write takes

WAITING, MOVED, COPIED, REFUSED = range(4)


def _chunk_bytes(nbytes: int) -> int:
    return min(max((nbytes // 2 + 4095) & -4096, _SMALLEST_CHUNK), _LARGEST_CHUNK)


def _front(claims: int) -> int:
    return claims >> 16 & 0xFFFF


def _back(claims: int) -> int:
    return claims & 0xFFFF


class Process:
    """A neighbour. It keeps the word `proof` at `proof_at`, and a lock on `file` while it lives."""

    def __init__(self, pid: int, proof_at: int, proof: int, file: IO[bytes]) -> None:
        self.pid, self._proof_at, self._proof, self.file = pid, proof_at, proof, file
        self.refusal = self.prove()  # an errno, if the kernel allows no copies

    def read(self, address: int, target: Bytes, start: int, nbytes: int) -> int:
        """Gives 0, or an errno. The proof shows that the id is still this very process's."""
        return native.read_process(
            self.pid, address, target, start, nbytes, self._proof_at, self._proof
        )

    def prove(self) -> int:
        return self.read(self._proof_at, bytearray(), 0, 0)

    def is_gone(self) -> bool:
        try:
            os.lockf(self.file.fileno(), os.F_TEST, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True


class Taker:
    """The receiver's side. It copies one array at a time."""

    def __init__(self, region: Region, sender: Process, senders_bell: Bell) -> None:
        self._region, self._sender, self._bell = region, sender, senders_bell
        self._gate = Region(-1, 0, 4096)
        region.store(_GATE_AT, self._gate.address())
        self._arrays = self._chunks = self._source = 0
        self._refused = False

    def begin(self, offer: int, source: int, target: Bytes) -> None:
        region = self._region
        self._source, self._refused = source, False
        self._chunks = (len(target) - 1) // _chunk_bytes(len(target)) + 1
        self._arrays = (self._arrays + 1) & 0xFFFFFFFF
        region.store(_OFFER_AT, offer)
        region.store(_TARGET_AT, native.address_of(target))
        region.store(_WRITES_AT, 0)
        region.publish(_CLAIMS_AT, self._arrays * _ONE_ARRAY + self._chunks)
        if self._chunks > 1:
            self._bell.ring()

    def advance(self, target: Bytes) -> int:
        """Reads at most one chunk. It is WAITING only for one that the sender is writing."""
        region, nbytes = self._region, len(target)
        claims = region.load(_CLAIMS_AT)
        if _front(claims) < _back(claims):
            if region.swap(_CLAIMS_AT, claims, claims + _ONE_FRONT) and not self._refused:
                start = _front(claims) * _chunk_bytes(nbytes)
                nbytes = min(_chunk_bytes(nbytes), nbytes - start)
                self._refused = self._sender.read(self._source + start, target, start, nbytes) != 0
            return MOVED
        if self.is_waiting():
            return WAITING
        spoilt = self._refused or region.load(_WRITES_AT) >= _MISSED or region.load(_GIVEN_UP_AT)
        return REFUSED if spoilt else COPIED

    def is_waiting(self) -> bool:
        claims = self._region.load(_CLAIMS_AT)
        writes = self._region.load(_WRITES_AT) % _MISSED
        return _front(claims) == _back(claims) and writes + _back(claims) < self._chunks

    def give_up(self) -> None:
        """Returns once the sender can write no more."""
        claims = self._region.load(_CLAIMS_AT)
        while _front(claims) < _back(claims):
            self._region.swap(_CLAIMS_AT, claims, claims + _ONE_FRONT)
            claims = self._region.load(_CLAIMS_AT)
        if self.is_waiting():
            self._gate.seal()
            end = primitives.clock() + _WRITE_SECONDS  # for a write that has passed the gate
            while self.is_waiting() and primitives.clock() < end and not self._sender.is_gone():
                self._region.sleep(_WRITES_AT, self._region.load(_WRITES_AT), 0.001)


class Giver:
    """The sender's side."""

    def __init__(self, region: Region, receiver: Process, receivers_bell: Bell) -> None:
        self._region, self._receiver, self._bell = region, receiver, receivers_bell
        self._may_write = not receiver.refusal
        self._claims = 0

    def wanted(self) -> int:
        """Gives the offer of which chunks are left, or -1."""
        self._claims = self._region.load(_CLAIMS_AT)
        left = self._may_write and _front(self._claims) < _back(self._claims)
        if left:
            return self._region.load(_OFFER_AT)
        return -1

    def write(self, source: Bytes) -> None:
        """Writes the last chunk that `wanted` saw, unless any has been claimed since."""
        region, claims, nbytes = self._region, self._claims, len(source)
        gate, target = region.load(_GATE_AT), region.load(_TARGET_AT)
        self._may_write = not self._receiver.prove()
        if self._may_write and region.swap(_CLAIMS_AT, claims, claims - 1):
            start = (_back(claims) - 1) * _chunk_bytes(nbytes)
            nbytes = min(_chunk_bytes(nbytes), nbytes - start)
            self._may_write = native.write_process(
                self._receiver.pid,
                gate,
                target + start,
                source,
                start,
                nbytes,
                region,
                _WRITES_AT,
                1,
                1 + _MISSED,
            )
            self._bell.ring()

    def give_up(self) -> None:
        self._may_write = False
        self._region.publish(_GIVEN_UP_AT, 1)
