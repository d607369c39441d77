"""Plans, among a subscriber's ranks, which chunks each pulls from which of the publisher's.

`reshard`'s planner does the work. Each path has a home among the subscriber's ranks, which knows
the sources from the catalog. So planning costs the publisher nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any

import msgspec
import xxhash

from commlib.arrays.dtypes import dtype_named
from commlib.errors import MismatchError
from commlib.reshard import homes, reports
from commlib.reshard.claims import SCALAR, Claim, Piece, united
from commlib.reshard.homes import Findings
from commlib.reshard.planner import Planner
from commlib.reshard.replicas import Comparisons
from commlib.reshard.transfer import MOST_PIECES
from commlib.weights.catalog import Catalog
from commlib.weights.messages import bytes_in, encode

CHUNK_BYTES, BATCH_BYTES = 2 << 20, 16 << 20
_SMALL_BYTES = 64 << 10  # pieces of up to this size share chunks
_ALIGNMENT = 64

# Gives each of the subscriber's ranks its letter, and lists those that came, of the given type.
Trade = Callable[[Sequence[Any], Any], list[Any]]
_Move = tuple[int, Piece, Piece]  # the publisher's rank, its piece, and the target's


@dataclass(slots=True, eq=False)
class Chunk:
    """Pieces that are hashed and encoded together. `start` is its place in a staged copy."""

    itemsize: int
    sources: list[Piece] = field(default_factory=list)
    targets: list[Piece] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # of each piece, in the chunk's bytes
    number: int = 0
    start: int = 0

    @property
    def nbytes(self) -> int:
        return self.ends[-1]

    def pieces(self) -> Iterator[tuple[Piece, slice]]:
        """Gives each target's piece, and where the chunk has its bytes."""
        return zip(self.targets, map(slice, [0, *self.ends], self.ends))


@dataclass(slots=True, eq=False)
class Batch:
    """Chunks that one request asks for. `number` counts the batches of the same source."""

    source: int
    chunks: list[Chunk] = field(default_factory=list)
    number: int = 0
    cost: int = 0
    pieces: int = 0
    shared: dict[str, Chunk] = field(default_factory=dict)  # the chunk for small pieces, by dtype

    def add(self, source: Piece, target: Piece, size: int) -> None:
        chunk = self.shared.get(source.dtype) if size <= _SMALL_BYTES else None
        if chunk is None:
            self.chunks.append(chunk := Chunk(dtype_named(source.dtype).itemsize))
            if size <= _SMALL_BYTES:
                self.shared[source.dtype] = chunk
        chunk.ends.append(size + (chunk.ends[-1] if chunk.ends else 0))
        chunk.sources.append(source)
        chunk.targets.append(target)
        self.cost, self.pieces = self.cost + _cost(source, size), self.pieces + 1


def _cost(piece: Piece, size: int) -> int:
    """Pieces that must be packed count more, as the publisher holds them until they are sent."""
    return size * (4 if piece.is_staged else 1)


class _Share(msgspec.Struct, array_like=True):
    """What a home tells one rank."""

    fault: str | None = None
    findings: Findings = msgspec.field(default_factory=Findings)
    moves: list[_Move] = []
    scalars: list[tuple[int, int, int]] = []  # the publisher's rank, its claim, and the target's


@dataclass(eq=False)
class Pulls:
    """One rank's share of a plan. Two with the same `digest` stage the same bytes alike."""

    claims: list[Claim]
    batches: list[Batch]
    scalars: list[tuple[str, int | Piece]]  # a source's path, and the scalar or array that it fills
    compared: list[Batch]  # whose hashes `comparisons` judges
    comparisons: Comparisons
    unwanted: list[str]
    is_strict: bool
    digest: bytes

    def __post_init__(self) -> None:
        self.chunks = [chunk for batch in self.batches for chunk in batch.chunks]
        self.nbytes = 0
        for number, chunk in enumerate(self.chunks):
            chunk.number, chunk.start = number, self.nbytes
            self.nbytes += chunk.nbytes + -chunk.nbytes % _ALIGNMENT
        self.by_source: dict[int, list[Batch]] = defaultdict(list)
        for batch in [*self.batches, *self.compared]:
            batch.number = len(self.by_source[batch.source])
            self.by_source[batch.source].append(batch)

    def among_wanted(self, paths: list[str]) -> list[str]:
        """Keeps those of these scalars' paths that this rank wants."""
        return sorted({path for path, _ in self.scalars}.intersection(paths))


@dataclass(frozen=True)
class Terms:
    """How a subscriber plans."""

    cast: bool
    strict: bool | None
    most: int = BATCH_BYTES  # the bytes in a message
    span: float = inf  # how many bytes of other arrays may be asked for before one is whole


def plan(
    catalog: Catalog, claims: list[Claim], terms: Terms, home: int, trade: Trade, size: int
) -> Pulls:
    """Every rank of the subscriber calls it, with its own claims. Raises MismatchError on all."""
    first = len(catalog.claims)  # the subscriber's first rank on the link
    claims = [msgspec.structs.replace(claim, rank=first + home) for claim in claims]
    own = homes.ties_in(claims), terms.strict is True
    ties, stricts = zip(*trade([own] * size, tuple[list[tuple[str, str]], bool]))
    offered = [claim for each in catalog.claims for claim in each]
    families = united([*homes.ties_in(offered), *[pair for pairs in ties for pair in pairs]])
    letters = homes.by_home(([], claims), families, size)
    heard = trade([letters[rank][1] for rank in range(size)], list[Claim])
    sides = {first + rank: (list[Claim](), each) for rank, each in enumerate(heard)}
    for rank, each in enumerate(catalog.claims):
        sides[rank] = homes.by_home((each, []), families, size)[home]
    planner = Planner(home, terms.cast, False, min(CHUNK_BYTES, terms.most))
    try:
        findings = homes.plan_paths(sides, families, planner)
        told = [_share(planner, first + rank, findings) for rank in range(size)]
    except MismatchError as error:
        told = [_Share(str(error))] * size
    shares: list[_Share] = trade(told, _Share)
    unwanted = _judge(shares, catalog, any(stricts))

    moves, scalars = [], list[tuple[str, int | Piece]]()
    for share in shares:
        scalars += [(catalog.claims[rank][source].path, to) for rank, source, to in share.scalars]
        for rank, source, target in share.moves:
            if (claim := catalog.claims[rank][source.number]).dtype == SCALAR:
                scalars.append((claim.path, target))
            else:
                moves.append((rank, source, target))
    moves.sort(key=lambda move: move[2].number)
    batches = _batched(moves, claims, min(BATCH_BYTES, terms.most), terms.span)
    digest = xxhash.xxh3_128_digest(encode((claims, moves)))
    comparisons = planner.comparisons
    compared = list(_compared(comparisons))
    return Pulls(claims, batches, scalars, compared, comparisons, unwanted, any(stricts), digest)


def _share(planner: Planner, rank: int, findings: Findings) -> _Share:
    share, orders = _Share(None, findings, [], []), planner.orders
    for source, pieces in orders[rank].receives.items():
        share.moves += [(source, *pair) for pair in zip(orders[source].sends[rank], pieces)]
    for source, numbers in orders[rank].scalars_received.items():
        sent = orders[source].scalars_sent[rank]
        share.scalars += [(source, *pair) for pair in zip(sent, numbers)]
    return share


def _judge(shares: list[_Share], catalog: Catalog, is_strict: bool) -> list[str]:
    """Raises if the homes have found a fault. Gives the paths that nobody wants."""
    for share in shares:
        if share.fault is not None:
            raise MismatchError(share.fault)
    if missing := homes.missing_in(share.findings for share in shares):
        path = min(missing)
        for start, why in catalog.blocked.items():
            if path.startswith(start):
                raise MismatchError(f"rank {missing[path]} wants {path}, but {why}")
        offered = list(catalog.by_path())
        raise MismatchError(reports.missing(path, missing[path], len(missing) - 1, offered))
    unwanted = [path for share in shares for path in share.findings.unwanted]
    if unwanted and is_strict:
        raise MismatchError(reports.refusal(reports.unwanted(unwanted)))
    return unwanted


def whole_bytes(claim: Claim) -> int:
    return prod(claim.shape) * dtype_named(claim.dtype).itemsize if claim.dtype != SCALAR else 0


def _batched(moves: list[_Move], claims: list[Claim], most: int, span: float) -> list[Batch]:
    """Groups the moves by source, keeping close to their order.

    All the batches that have been started end once they hold `span` bytes, or before an array
    that is larger than that. A stream then has few arrays that are partly filled.
    """
    batches: list[Batch] = []
    started: dict[int, Batch] = {}
    total, last = 0, -1
    for rank, source, target in moves:
        size = bytes_in(source)
        is_large = target.number != last and whole_bytes(claims[target.number]) > span
        if is_large or total + size > span:
            started, total = {}, 0
        batch = started.get(rank)
        if batch is None or batch.cost + _cost(source, size) > most or batch.pieces == MOST_PIECES:
            batches.append(batch := Batch(rank))
            started[rank] = batch
        batch.add(source, target, size)
        total, last = total + size, target.number
    return batches


def _compared(comparisons: Comparisons) -> Iterator[Batch]:
    """Gives a batch for each piece that must equal another, as both fill one memory."""
    for rank, terms in comparisons.terms.items():
        for term in terms:
            if term.piece.dtype != SCALAR:
                batch = Batch(rank)
                batch.add(term.piece, term.piece, bytes_in(term.piece))
                yield batch
