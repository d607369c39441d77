"""`reshard` is two collectives: one that agrees on a plan, and one that carries it out.

Each path has a *home* rank, which hears every claim on it, checks them and plans it. So no rank
sees all the layouts, and each is told only its own pieces.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from hashlib import blake2b
from time import monotonic
from typing import Any

import msgspec

from commlib.arrays.dtypes import as_bytes
from commlib.collectives import calls
from commlib.collectives.agreement import Agreement, Notes, Signature, agree, decoded
from commlib.collectives.task import Refusal, Shared, Steps, Task
from commlib.errors import CommError, MismatchError
from commlib.reshard.leaves import Tree
from commlib.reshard.planner import Claim, Piece, Plan, check_sources
from commlib.reshard.sharing import find_ties
from commlib.reshard.transfer import PIECE_BYTES, Arrays, Schedule, Transfer
from commlib.runtime.operation import Call
from commlib.wire.scalars import encode

_MOST_PLANS = 8
_Pieces = dict[int, list[Piece]]  # by peer
_decode_claims = msgspec.msgpack.Decoder(tuple[list[Claim], list[Claim]]).decode
_decode_orders = msgspec.msgpack.Decoder(tuple[_Pieces, _Pieces, list[Piece]]).decode
_decode_digests = msgspec.msgpack.Decoder(list[bytes]).decode
_PLANNING = Signature("planning a reshard")
_ASKS_FOR_SAMPLES = b"?"


def letters_home(sources: Iterable[Claim], targets: Iterable[Claim], size: int) -> Notes:
    letters: dict[int, tuple[list[Claim], list[Claim]]] = defaultdict(lambda: ([], []))
    for side, claims in enumerate((sources, targets)):
        for claim in claims:
            letters[zlib.crc32(claim.path.encode()) % size][side].append(claim)
    return {home: encode(claims) for home, claims in letters.items()}


def orders_for(letters: Notes, plan: Plan, home: int) -> Notes:
    """Plans the paths that fall to this home, and gives each rank's part in them."""
    paths: dict[str, tuple[list[Claim], list[Claim]]] = defaultdict(lambda: ([], []))
    for rank in sorted(letters):
        for side, claims in enumerate(decoded(_decode_claims, letters[rank])):
            for claim in claims:
                paths[claim.path][side].append(claim)
    for turn, (sources, targets) in enumerate(paths.values(), home):
        if targets:
            check_sources(sources)
            plan.add(sources, targets, turn)
    ranks = plan.sends.keys() | plan.receives.keys() | plan.samples.keys()
    return {r: encode((plan.sends[r], plan.receives[r], plan.samples[r])) for r in ranks}


def schedule_from(orders: Notes, rank: int, most: int) -> tuple[Schedule, _Pieces]:
    """Also gives the samples that each home asks for."""
    sends: _Pieces = defaultdict(list)
    receives: _Pieces = defaultdict(list)
    samples = {}
    for home in sorted(orders):
        going, coming, samples[home] = decoded(_decode_orders, orders[home])
        for total, more in ((sends, going), (receives, coming)):
            for peer, pieces in more.items():
                total[peer] += pieces
    return Schedule(rank, sends, receives, most), {h: each for h, each in samples.items() if each}


class _Planning:
    def __init__(self, shared: Shared, obj: Any, out: Any, cast: bool, check: bool) -> None:
        view = shared.view
        self._cast, self._check = bool(cast), bool(check)
        self._most = min(PIECE_BYTES, view.engine.limit // 2)
        self.out = Tree(out, "out", view.rank)
        self.sources = Arrays(view, Tree(obj, "obj", view.rank).parts, False)
        self.targets = Arrays(view, self.out.parts, True)
        find_ties(self.sources.parts, self.targets.parts)
        self._claims = [[p.claim for p in side.parts] for side in (self.sources, self.targets)]
        self._note = bytes([self._check]) + blake2b(encode(self._claims), digest_size=16).digest()

    def exchange(self, task: Task) -> Steps[None]:
        notes = yield from agree(task, Signature(f"reshard(cast={self._cast})"), self._note)
        key = blake2b(b"".join([notes[rank] for rank in range(task.size)])).digest()
        plans, self.tag = task.shared.reshard_plans, task.tag
        if key not in plans:  # on every rank alike, as each sees the same keys
            plans[key] = yield from self._plan(task, all([note[0] for note in notes.values()]))
        self.schedule = plans[key] = plans.pop(key)
        if len(plans) > _MOST_PLANS:
            del plans[next(iter(plans))]

    def _plan(self, task: Task, check: bool) -> Steps[Schedule]:
        plan, (sources, targets) = Plan(self._cast, check, self._most), self._claims
        claims, _ = yield from _post(task, partial(letters_home, sources, targets, task.size))
        orders, sampling = yield from _post(
            task, partial(orders_for, claims, plan, task.rank), plan
        )
        schedule, samples = schedule_from(orders, task.rank, self._most)
        if sampling:
            own = {}
            for home, pieces in samples.items():
                own[home] = encode((yield from self._digests(task, pieces)))
            digests, _ = yield from _post(task, lambda: own)
            heard = {rank: decoded(_decode_digests, text) for rank, text in digests.items()}
            yield from _post(task, lambda: plan.compare(heard) or {})  # type: ignore[func-returns-value]
        return schedule

    def _digests(self, task: Task, pieces: list[Piece]) -> Steps[list[bytes]]:
        digests = []
        for piece in pieces:
            sample = self.sources.take(piece)
            if self.sources.parts[piece.number].on_gpu:
                receive = task.receive(task.rank)
                receive.framework = "numpy"  # type: ignore[attr-defined]
                sample, _ = yield [receive, task.send(sample, task.rank)]
            digests.append(blake2b(as_bytes(sample).data, digest_size=8).digest())
        return digests

    def finish(self, waiter: bool) -> _Planning:
        return self


def _post(
    task: Task, write: Callable[[], Notes], plan: Plan | None = None
) -> Steps[tuple[Notes, bool]]:
    """Delivers each rank's letters, or raises any one's MismatchError on all.

    It also says whether any rank's plan needs samples.
    """
    try:
        letters = write()
        note = _ASKS_FOR_SAMPLES if plan is not None and plan.comparisons else None
    except MismatchError as error:
        letters, note = {}, str(error).encode()
    agreement = Agreement(task, _PLANNING, note, letters)
    notes = yield from agreement.rounds()
    if faults := [notes[rank] for rank in sorted(notes) if notes[rank] != _ASKS_FOR_SAMPLES]:
        raise Refusal(MismatchError(f"{task}: reshard moved nothing, as {faults[0].decode()}"))
    return agreement.letters(), bool(notes)


def run(call: Call, arguments: tuple[Any, ...]) -> Any:
    shared, obj, out, cast, check, name, timeout = arguments
    start, prepare = monotonic(), partial(_Planning, shared, obj, out, cast, check)
    agreed: _Planning = calls.run(call, (shared, "reshard", prepare, timeout, True, name))
    left = max(shared.view.seconds(timeout) - (monotonic() - start), 0)
    transfer = partial(Transfer, agreed.schedule, agreed.sources, agreed.targets, agreed.tag)
    try:
        calls.run(call, (shared, "reshard", transfer, left, True, None))
    except BaseException as error:
        partly = "Its out is partly written."
        if out is not None and isinstance(error, CommError):
            error.args = (f"{error}\n{partly}",)
        elif out is not None:
            error.add_note(f"commlib: reshard ended here. {partly}")
        raise
    call.critical = None
    return agreed.out.result()
