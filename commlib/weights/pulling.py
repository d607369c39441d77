"""Pulls one version's chunks from the publisher's ranks, and checks each against its hash.

A rank *asks* for a batch, and gets each chunk's hash, with a delta where that is cheaper. It then
*fetches* the chunks that had no delta, or whose delta gave the wrong bytes. Their receive is posted
first, so they land in place. Several batches are in flight at each of the two steps.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import islice
from time import monotonic
from typing import Any, Protocol

from commlib.arrays.dtypes import Array
from commlib.communicator import Communicator
from commlib.reshard.claims import SCALAR
from commlib.runtime.requests import Request
from commlib.weights import deltas, messages
from commlib.weights.jobs import LOG
from commlib.weights.messages import HEARTBEAT, Answer, Ask, Busy, Fetch, decode, encode
from commlib.weights.plans import Batch, Chunk, Pulls

_MOST_ASKS, _MOST_FETCHES = 3, 3


class Sink(Protocol):
    """Where the chunks go."""

    def base(self, chunk: Chunk) -> int | None:
        """Gives the hash of the older bytes that a delta can start from, if there are any."""

    def patch(self, chunk: Chunk, delta: bytes, digest: int) -> bool:
        """Applies a delta. False unless the result has this hash."""

    def admits(self, batch: Batch, is_idle: bool) -> bool:
        """Says whether there is room for a batch. With nothing in flight, it may wait a moment."""

    def room(self, chunk: Chunk) -> Array:
        """Gives where a whole chunk's bytes land."""

    def keep(self, chunk: Chunk, data: Array, digest: int) -> None:
        """Takes the bytes that have landed in a chunk's room, which are right."""


class BrokenOff(Exception):
    """A version cannot be received to its end, though the link still works."""


class Pull:
    """`patience` is the most seconds to wait for any one answer."""

    def __init__(self, both: Communicator, version: int, sink: Sink, patience: float) -> None:
        self._both, self._version, self._sink, self._patience = both, version, sink, patience
        self._asked: deque[tuple[Batch, Request]] = deque()
        self._fetching: deque[tuple[Request, list[tuple[Chunk, Array, int]]]] = deque()
        self._reported = monotonic()

    def run(self, pulls: Pulls, check: Callable[[], None]) -> None:
        """Raises BrokenOff, or MismatchError if tied targets have sources that differ.

        `check` runs between batches, and may raise too.
        """
        try:
            self._compare(pulls)
            for batch, answer in self._answers(pulls.batches, self._sink.base):
                check()
                while not self._sink.admits(batch, not self._fetching):
                    check()
                    self._land() if self._fetching else self._report()
                self._take(batch, answer)
                while len(self._fetching) >= _MOST_FETCHES:
                    self._land()
            while self._fetching:
                self._land()
        except BrokenOff:
            # What is in flight must end, or it would be taken for part of the next version.
            for request in [*[r for _, r in self._asked], *[r for r, _ in self._fetching]]:
                request.wait(self._patience)
            raise

    def _answers(self, batches: list[Batch], base: Callable[[Chunk], int | None]) -> Any:
        unasked = iter(batches)
        for _ in batches:
            for batch in islice(unasked, _MOST_ASKS - len(self._asked)):
                self._asked.append((batch, self._both.irecv(batch.source, tag=messages.ANSWERS)))
                self._request(
                    batch, Ask(self._version, batch.number, list(map(base, batch.chunks)))
                )
            batch, request = self._asked.popleft()
            answer = decode(request.wait(self._patience), Answer)
            if answer is None:
                raise BrokenOff("the publisher has overwritten it with a newer one")
            self._report()
            yield batch, answer

    def _compare(self, pulls: Pulls) -> None:
        answers = self._answers(pulls.compared, lambda _: None)
        found = iter([answer[0][0] for _, answer in answers])
        hashes = {
            rank: [0 if term.piece.dtype == SCALAR else next(found) for term in terms]
            for rank, terms in pulls.comparisons.terms.items()
        }
        pulls.comparisons.judge(hashes)

    def _request(self, batch: Batch, request: Ask | Fetch) -> None:
        self._both.isend(encode(request), batch.source, tag=messages.REQUESTS)

    def _report(self) -> None:
        if (now := monotonic()) - self._reported > HEARTBEAT:
            self._reported = now
            self._both.isend(encode(Busy()), 0, tag=messages.REQUESTS)

    def _take(self, batch: Batch, answer: list[tuple[int, bytes | None]]) -> None:
        numbers, landing = [], []
        for number, (chunk, (digest, delta)) in enumerate(zip(batch.chunks, answer, strict=True)):
            if delta is not None:
                if self._sink.patch(chunk, delta, digest):
                    continue
                LOG.warning(
                    "commlib: a delta for version %d gave the wrong bytes, so they come whole",
                    self._version,
                )
            numbers.append(number)
            landing.append((chunk, self._sink.room(chunk), digest))
        if landing:
            rooms = [room for _, room, _ in landing]
            request = self._both.irecv(batch.source, tag=messages.WHOLES, out=rooms)
            self._fetching.append((request, landing))
            self._request(batch, Fetch(self._version, batch.number, numbers))

    def _land(self) -> None:
        request, landing = self._fetching.popleft()
        request.wait(self._patience)
        for chunk, room, digest in landing:
            if deltas.hash_of(room) != digest:
                raise BrokenOff("it was overwritten or damaged on its way")
            self._sink.keep(chunk, room, digest)
        self._report()
