"""Hands one version's whole arrays to a loader as they arrive, in bounded memory."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from commlib.arrays import adapter_named
from commlib.arrays.dtypes import BYTE, Array, as_bytes, dtype_named
from commlib.arrays.memory import allocate
from commlib.errors import BackendUnavailable, CommError, CommTimeout
from commlib.reshard import homes, leaves, runs
from commlib.reshard.claims import SCALAR, Claim, Piece, united
from commlib.weights import jobs
from commlib.weights.catalog import Catalog, dotted
from commlib.weights.messages import HEARTBEAT, Offer
from commlib.weights.plans import Batch, Chunk, Pulls, whole_bytes
from commlib.weights.pulling import BrokenOff
from commlib.weights.staging import typed

SPAN_BYTES = 12 << 20
_SPARE_BYTES = 32 << 20  # of arrays that are arriving or waiting, beside the largest


def whole_claims(catalog: Catalog) -> list[Claim]:
    """Claims all of every leaf. Tied paths come together, and only the first is received."""
    ties = united(homes.ties_in(claim for claims in catalog.claims for claim in claims))
    families = defaultdict(list)
    for path, source in catalog.by_path().items():
        families[ties.get(path, path)].append(source)
    claims: list[Claim] = []
    for family in families.values():
        for source in family:
            claim = Claim(source.path, 0, len(claims), source.shape, source.dtype, [])
            claim.cuts, claim.framework = [runs.whole(source.shape)], source.framework
            claim.tie = family[0].path if len(family) > 1 else None
            claim.is_repeat, claim.is_dense = source is not family[0], True
            claims.append(claim)
    return claims


def _wrapped(values: Array, claim: Claim) -> Any:
    """Gives an array of the publisher's framework, or NumPy's if that cannot hold it here."""
    with suppress(BackendUnavailable):
        if (adapter := adapter_named(claim.framework_name)).holds(claim.dtype) is None:
            return adapter.wrap(values)
    return values


class Arrivals:
    """Is the `Sink` of one stream. The background fills it, and the caller empties it."""

    def __init__(self, at_least: int | None, changed: threading.Condition) -> None:
        self.at_least, self._changed = at_least, changed
        self.offer: Offer | None = None  # once the stream has begun
        self.pulls: Pulls | None = None
        self.is_over = False
        self._error: CommError | None = None
        self._ready: deque[tuple[Claim, Array | None]] = deque()
        self._filling: dict[int, Array] = {}  # by claim
        self._held: dict[int, int] = {}  # the bytes of the arrays that the caller is not past
        self._is_starved = False  # whether the caller waits for an array

    def begin(self, offer: Offer, pulls: Pulls) -> None:
        self._claims, self._next = pulls.claims, 0
        self._lacking = [0] * len(pulls.claims)  # pieces, by claim
        for chunk in pulls.chunks:
            for piece in chunk.targets:
                self._lacking[piece.number] += 1
        self.pulls, self.offer = pulls, offer
        self._pass_on()

    def end(self, error: CommError | None = None) -> None:
        """Either thread calls it. Only the first call counts."""
        with self._changed:
            if not self.is_over:
                self.is_over, self._error = True, error
                if error is not None:
                    self._ready.clear()
                self._changed.notify_all()

    def abandon(self, error: CommError) -> None:
        """Ends the stream for its reader too, even if all of its arrays have arrived."""
        with self._changed:
            self.end(error)
            self._error = self._error or error
            self._ready.clear()

    def base(self, chunk: Chunk) -> None:
        return None

    def patch(self, chunk: Chunk, delta: bytes, digest: int) -> bool:
        return False

    def admits(self, batch: Batch, is_idle: bool) -> bool:
        numbers = {piece.number for chunk in batch.chunks for piece in chunk.targets}
        more = [whole_bytes(self._claims[number]) for number in numbers - self._filling.keys()]

        def has_room() -> bool:
            is_stuck = is_idle and self._is_starved and not self._ready
            sizes = [*self._held.values(), *more]
            return not more or sum(sizes) - max(sizes) <= _SPARE_BYTES or is_stuck or self.is_over

        with self._changed:
            found = self._changed.wait_for(has_room, HEARTBEAT if is_idle else 0)
            if self.is_over:
                raise BrokenOff("one of the subscriber's ranks has stopped reading it")
            return found

    def _whole(self, number: int) -> Array:
        if number not in self._filling:
            claim = self._claims[number]
            self._filling[number] = allocate(claim.shape, dtype_named(claim.dtype), True)
            with self._changed:
                self._held[number] = whole_bytes(claim)
        return self._filling[number]

    def _place(self, chunk: Chunk) -> Array | None:
        """Gives the chunk's place in its array, if that is one run of bytes."""
        piece: Piece = chunk.targets[0]
        if len(chunk.targets) > 1 or not runs.is_view(piece.cut, True):
            return None
        place = self._whole(piece.number)[runs.subscript(piece.cut, True)]
        return as_bytes(place) if place.flags.c_contiguous else None

    def room(self, chunk: Chunk) -> Array:
        for piece in chunk.targets:
            self._whole(piece.number)
        place = self._place(chunk)
        return np.empty(chunk.nbytes, BYTE) if place is None else place

    def keep(self, chunk: Chunk, data: Array, digest: int) -> None:
        is_placed = self._place(chunk) is not None
        for piece, where in chunk.pieces():
            if not is_placed:
                whole = self._whole(piece.number)
                whole[runs.subscript(piece.cut, True)] = typed(data[where], piece)
            self._lacking[piece.number] -= 1
        self._pass_on()

    def _pass_on(self) -> None:
        """Queues the arrays that are whole, in order."""
        with self._changed:
            start = self._next
            while self._next < len(self._claims) and not self._lacking[self._next]:
                claim, whole = self._claims[self._next], None
                if claim.dtype != SCALAR and not claim.is_repeat:
                    whole = self._whole(claim.number)
                    del self._filling[claim.number]
                if not self.is_over:
                    self._ready.append((claim, whole))
                self._next += 1
            if self._next > start:
                self._changed.notify_all()

    def items(self, seconds: float) -> Iterator[tuple[str, Any]]:
        """Runs in the caller's thread. `seconds` is the longest wait for any one array."""
        assert self.offer is not None
        value, last = None, -1
        while True:
            with self._changed:
                if not (self._ready and self._ready[0][0].is_repeat):
                    self._held.pop(last, None)
                self._is_starved = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._ready or self.is_over, jobs.bounded(seconds))
                self._is_starved = False
                if self._error is not None:
                    raise self._error
                if not self._ready:
                    if self.is_over:
                        return
                    raise CommTimeout(
                        f"the stream of version {self.offer.mark[1]} broke off, as no array came "
                        f"for {seconds:g} s"
                    )
                claim, whole = self._ready.popleft()
            if claim.dtype == SCALAR:
                value = leaves.unpacked(self.offer.scalars[claim.path])
            elif whole is not None:
                value, last = _wrapped(whole, claim), claim.number
            yield dotted(claim.path), value
            with self._changed:
                if not (self._ready and self._ready[0][0].is_repeat):
                    value = whole = None


class Stream(Iterator[tuple[str, Any]]):
    """The (name, whole array) pairs of one `version`, from `Subscriber.stream`."""

    def __init__(
        self, version: int | None, items: Iterator[tuple[str, Any]], close: Callable[[], None]
    ) -> None:
        self.version, self._items, self._close = version, items, close

    def __next__(self) -> tuple[str, Any]:
        return next(self._items)

    def close(self) -> None:
        """Gives up the arrays that have not been read. Dropping the stream does so too."""
        self._close()

    __del__ = close
