"""A subscriber rank's two host copies of its slices: the newest whole version, and the next.

Transfers are numbered alike on all ranks. A copy becomes `current` once the ranks have voted that
all have it whole, and only then is the other overwritten. So whichever is the highest `current`
that any rank reports, every rank has that copy. `update` *pins* the copies while the ranks agree.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commlib.arrays.dtypes import BYTE, Array, dtype_named
from commlib.errors import MismatchError
from commlib.reshard import runs
from commlib.reshard.claims import Piece
from commlib.weights import deltas
from commlib.weights.host import as_target
from commlib.weights.messages import Offer
from commlib.weights.plans import Batch, Chunk, Pulls


def typed(data: Array, piece: Piece) -> Array:
    return data.view(dtype_named(piece.dtype)).reshape(runs.shape_of(piece.cut))


def _mapped_file(nbytes: int) -> mmap.mmap:
    """Reserves the space first, as a write to a map of a full disk would kill the process."""
    try:
        with tempfile.TemporaryFile(prefix="commlib-") as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)
            return mmap.mmap(file.fileno(), nbytes)
    except OSError as error:
        raise MismatchError(
            f"it cannot keep {nbytes:,} bytes in {tempfile.gettempdir()} ({error.strerror}). Set "
            "its TMPDIR to a folder with more room"
        ) from None


@dataclass(frozen=True)
class Receipt:
    """What is known of a version that has arrived whole. It outlives the version's bytes."""

    number: int  # of the transfer
    goal: int  # the number of the targets that it was planned for
    offer: Offer
    pulls: Pulls
    hashes: list[list[int]]  # by chunk, of each piece as its target must hold it

    @property
    def version(self) -> int:
        return self.offer.mark[1]


class Copy:
    """Is a `Sink`. While it is being filled, it has an `older` copy and no `receipt`."""

    def __init__(self, pulls: Pulls, on_disk: bool) -> None:
        self.digest, self._claims = pulls.digest, pulls.claims
        self._file = _mapped_file(pulls.nbytes) if on_disk and pulls.nbytes else None
        self._data: Array = (
            np.empty(pulls.nbytes, BYTE) if self._file is None else np.frombuffer(self._file, BYTE)
        )
        self._digests: list[int | None] = [None] * len(pulls.chunks)
        self.hashes: list[list[int]] = [[] for _ in pulls.chunks]
        self.pieces = [
            (piece, typed(self._bytes(chunk)[where], piece))
            for chunk in pulls.chunks
            for piece, where in chunk.pieces()
        ]
        self.older: Copy | None = None
        self.receipt: Receipt | None = None

    def _bytes(self, chunk: Chunk) -> Array:
        return self._data[chunk.start : chunk.start + chunk.nbytes]

    def release(self, values: Array) -> None:
        """Lets some of a file's bytes leave this process's memory. They can still be read."""
        if self._file is not None and values.size:
            start = values.ctypes.data - self._data.ctypes.data
            lead = start % mmap.PAGESIZE
            self._file.madvise(mmap.MADV_DONTNEED, start - lead, lead + values.nbytes)

    def base(self, chunk: Chunk) -> int | None:
        return None if self.older is None else self.older._digests[chunk.number]

    def patch(self, chunk: Chunk, delta: bytes, digest: int) -> bool:
        if self._digests[chunk.number] == digest:
            return True
        if self.older is None:
            return False
        np.copyto(data := self.room(chunk), base := self.older._bytes(chunk))
        self.older.release(base)
        if not deltas.apply(data, delta, chunk.itemsize) or deltas.hash_of(data) != digest:
            return False
        self.keep(chunk, data, digest)
        return True

    def admits(self, batch: Batch, is_idle: bool) -> bool:
        return True

    def room(self, chunk: Chunk) -> Array:
        self._digests[chunk.number] = None
        return self._bytes(chunk)

    def keep(self, chunk: Chunk, data: Array, digest: int) -> None:
        self._digests[chunk.number] = digest
        self.hashes[chunk.number] = list(self._hashes_in(chunk, data, digest))
        self.release(data)

    def _hashes_in(self, chunk: Chunk, data: Array, digest: int) -> Iterator[int]:
        for piece, where in chunk.pieces():
            values = as_target(typed(data[where], piece), piece, self._claims[piece.number])
            is_chunk = len(chunk.targets) == 1 and values.dtype.names is None
            yield digest if is_chunk and values.base is self._data else deltas.hash_of(values)


class Staging:
    """The caller holds the subscriber's lock for every method."""

    def __init__(self) -> None:
        self.current: Copy | None = None
        self._spare: Copy | None = None
        self.pin: int | None = None  # no copy from this transfer on may be overwritten

    @property
    def receipt(self) -> Receipt | None:
        return None if self.current is None else self.current.receipt

    @property
    def number(self) -> int:
        """The transfer that `current` holds, counting from 1."""
        return 0 if self.receipt is None else self.receipt.number

    def find(self, number: int) -> Copy | None:
        for copy in (self.current, self._spare):
            if copy and copy.receipt and copy.receipt.number == number:
                return copy
        return None

    def is_free(self) -> bool:
        """True if the next transfer may begin."""
        receipt = None if self._spare is None else self._spare.receipt
        return self.pin is None or receipt is None or not self.pin <= receipt.number < self.number

    def begin(self, pulls: Pulls, on_disk: bool) -> Copy:
        if self._spare is None or self._spare.digest != pulls.digest:
            self._spare = None  # which frees its memory first
            self._spare = Copy(pulls, on_disk)
        is_alike = self.current is not None and self.current.digest == pulls.digest
        self._spare.receipt, self._spare.older = None, self.current if is_alike else None
        return self._spare

    def promote(self, number: int) -> None:
        """Makes a transfer current, once it is known that every rank has it whole."""
        if number > self.number:
            assert self._spare is not None and self._spare is self.find(number)
            self.current, self._spare = self._spare, self.current

    def free(self) -> None:
        self.current = self._spare = None
