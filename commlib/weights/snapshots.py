"""One publisher rank's host copies of its shards, and the answers that it gives from them.

`publish` overwrites a snapshot without waiting for the threads that read it. It first marks the
snapshot as stale, and a reader looks at that mark after reading. So a hash is always one of the
publisher's real bits, and bytes that were overwritten on their way fail the subscriber's check.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
import xxhash

from commlib.arrays import adapter_named
from commlib.arrays.dtypes import BYTE, Array, as_bytes, dtype_named
from commlib.reshard.claims import Claim, Piece
from commlib.reshard.leaves import Local
from commlib.reshard.pieces import Arrays
from commlib.weights import deltas
from commlib.weights.host import Copier
from commlib.weights.messages import Answer, Chunk, bytes_in, encode
from commlib.weights.scheduler import SLOTS

_ALIGNMENT = 64
_MOST_KEPT_BYTES = 16 << 20  # of deltas, which subscribers with the same sharding share
_LOCKS = 64


class Wanted:
    """A chunk that a subscriber has listed. Its `key` is the same for all who list it."""

    def __init__(self, layout: bytes, pieces: Chunk) -> None:
        self.pieces, self.itemsize = pieces, dtype_named(pieces[0].dtype).itemsize
        self.key = xxhash.xxh3_128_digest(
            encode((layout, [(each.number, each.cut, each.dtype) for each in pieces]))
        )


class _Memory:
    """One slot's buffer, laid out for these claims. Parts that are one memory share a place."""

    def __init__(self, claims: list[Claim], parts: list[Local], buffer: Array) -> None:
        self.claims, size = claims, 0
        starts: dict[int, int] = {}
        firsts: dict[object, int] = {}
        self.filled: list[int] = []
        for claim, part in zip(claims, parts):
            if part.adapter is None:
                continue
            first = firsts.setdefault((claim.tie or claim.path, *claim.cuts), claim.number)
            if claim.is_repeat and first != claim.number:
                starts[claim.number] = starts[first]
                continue
            starts[claim.number] = size
            self.filled.append(claim.number)
            nbytes = int(np.prod(part.value.shape)) * dtype_named(claim.dtype).itemsize
            size += nbytes + -nbytes % _ALIGNMENT
        size += _ALIGNMENT
        self.buffer = buffer if size <= len(buffer) <= size + size // 8 else np.empty(size, BYTE)
        offset, host = -self.buffer.ctypes.data % _ALIGNMENT, adapter_named("numpy")
        self.parts = [Local(claim, None) for claim in claims]
        for number, start in starts.items():
            claim, part = claims[number], parts[number]
            shape, dtype = tuple(part.value.shape), dtype_named(claim.dtype)
            room: Array = np.ndarray(shape, dtype, self.buffer, offset + start)
            self.parts[number] = Local(claim, room, host, part.dropped)
        self.arrays = Arrays(self.parts, False, None)


@dataclass(eq=False)
class Snapshot:
    version: int
    arrays: Arrays
    is_stale: bool = False
    hashes: dict[bytes, int] = field(default_factory=dict)  # of the chunks asked for, by key

    def values(self, piece: Piece) -> Array:
        values: Array = self.arrays.read(piece)[0]
        if values.dtype.names is None or values.flags.c_contiguous:
            return values
        packed = np.zeros(values.shape, values.dtype)  # or the bytes between fields would vary
        packed[...] = values
        return packed

    def read(self, chunk: Wanted) -> Array:
        """Gives a chunk's bytes, which are a view if it is one contiguous piece."""
        flats = [as_bytes(self.values(piece)) for piece in chunk.pieces]
        return flats[0] if len(flats) == 1 else np.concatenate(flats)


class Snapshots:
    def __init__(self, makes_deltas: bool) -> None:
        self._makes_deltas = makes_deltas
        self._memories: list[_Memory | None] = [None] * SLOTS
        self._slots: list[Snapshot | None] = [None] * SLOTS
        self._locks = [threading.Lock() for _ in range(_LOCKS)]  # so a chunk is encoded only once
        self._kept: OrderedDict[tuple[bytes, int, int], bytes] = OrderedDict()
        self._kept_bytes, self._kept_lock = 0, threading.Lock()

    def take(
        self, slot: int, version: int, claims: list[Claim], parts: list[Local], copier: Copier
    ) -> Snapshot:
        """Copies the parts into a slot. `claims` describe the copies."""
        for place, each in enumerate(self._slots):
            # A refused `publish` may have left a snapshot with this number, or a higher one.
            if place == slot or (each is not None and each.version >= version):
                self._drop(place)
        memory = self._memories[slot]
        if memory is None or memory.claims is not claims:
            memory = _Memory(claims, parts, np.empty(0, BYTE) if memory is None else memory.buffer)
            self._memories[slot] = memory
        for number in memory.filled:
            copier.save(parts[number], memory.parts[number].value, claims[number].dtype)
        snapshot = self._slots[slot] = Snapshot(version, memory.arrays)
        return snapshot

    def _drop(self, slot: int) -> None:
        if (snapshot := self._slots[slot]) is not None:
            snapshot.is_stale, self._slots[slot] = True, None

    def free(self) -> None:
        for slot in range(SLOTS):
            self._drop(slot)
            self._memories[slot] = None
        with self._kept_lock:
            self._kept.clear()

    def _find(self, version: int) -> Snapshot | None:
        return next((each for each in self._slots if each and each.version == version), None)

    def answer(self, version: int, chunks: list[Wanted], bases: list[int | None]) -> Answer:
        """Gives each chunk's hash, and its delta from the bytes that have the hash in `bases`."""
        if (snapshot := self._find(version)) is None:
            return None
        answer = [self._answer(snapshot, chunk, base) for chunk, base in zip(chunks, bases)]
        return None if snapshot.is_stale else answer

    def wholes(self, version: int, chunks: list[Wanted]) -> list[Array]:
        """Gives the chunks' bytes. An overwritten version gives zeros, as a receive is waiting."""
        if (snapshot := self._find(version)) is None:
            return [np.zeros(sum(map(bytes_in, chunk.pieces)), BYTE) for chunk in chunks]
        return list(map(snapshot.read, chunks))

    def _answer(self, new: Snapshot, chunk: Wanted, base: int | None) -> tuple[int, bytes | None]:
        with self._locks[hash(chunk.key) % _LOCKS]:
            data = None
            if (digest := new.hashes.get(chunk.key)) is None:
                digest = deltas.hash_of(data := new.read(chunk))
                if not new.is_stale:
                    new.hashes[chunk.key] = digest
            if base is None or not self._makes_deltas:
                return digest, None
            if base == digest:
                return digest, b""
            if (delta := self._kept.get(key := (chunk.key, base, digest))) is not None:
                return digest, delta
            # A base is known by its hash alone, so no delta can be taken from the wrong one.
            old = next((s for s in self._slots if s and s.hashes.get(chunk.key) == base), None)
            if old is None:
                return digest, None
            data = new.read(chunk) if data is None else data
            delta = deltas.encode(old.read(chunk), data, chunk.itemsize)
            if delta is None or old.is_stale or new.is_stale:
                return digest, None
            self._keep(key, delta)
            return digest, delta

    def _keep(self, key: tuple[bytes, int, int], delta: bytes) -> None:
        overhead = 256  # Python's, for each entry
        with self._kept_lock:
            self._kept[key] = delta
            self._kept_bytes += len(delta) + overhead
            while self._kept and self._kept_bytes > _MOST_KEPT_BYTES:
                self._kept_bytes -= len(self._kept.popitem(last=False)[1]) + overhead
