"""`reshard` is two collectives: one that agrees on a plan, and one that carries it out.

The first is a row of *rounds*, in each of which a rank can tell all the others a note, and single
ones a letter. Any rank may refuse in any round, and all then raise. A repeat takes one round, a
second if there are replicas to compare, and a third if scalars move.
"""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from hashlib import blake2b
from time import monotonic
from typing import Any

import msgspec

from commlib._kernel import current_call
from commlib.collectives import calls
from commlib.collectives.agreement import Agreement, Signature, decoded
from commlib.collectives.task import Steps, Task
from commlib.errors import CommError, MismatchError, ProtocolError
from commlib.gpu.hooks import gpu_of
from commlib.interrupts import reraise_interrupt
from commlib.reshard import homes, leaves, offers, reports
from commlib.reshard.checksums import checksum
from commlib.reshard.claims import BLOCKED, SCALAR, Piece, united
from commlib.reshard.fsdp import GatheredCopies
from commlib.reshard.homes import Findings, Sides
from commlib.reshard.pieces import Arrays
from commlib.reshard.planner import Orders, Planner
from commlib.reshard.replicas import MODULUS, Comparisons
from commlib.reshard.sharing import find_ties
from commlib.reshard.transfer import (
    BATCH_BYTES,
    MOST_PIECES,
    PIECE_BYTES,
    Redistribution,
    Schedule,
    by_peer,
)
from commlib.runtime.tasks import Refusal
from commlib.runtime.view import GroupView
from commlib.wire.scalars import encode

_MOST_PLANS = 8
_PLANNING = Signature("planning a reshard")
_decode_told = msgspec.msgpack.Decoder(tuple[str | None, bytes]).decode  # a fault, or a note

_Mail = tuple[Any, Mapping[int, Any]]  # a note or None, and letters by rank


@cache
def _decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(kind).decode


def _refusal(task: Task, reason: object) -> Refusal:
    return Refusal(MismatchError(f"{task}: reshard moved nothing, as {reason}"))


def _round(
    task: Task,
    write: Callable[[], _Mail],
    note_type: Any = None,
    letter_type: Any = None,
    signature: Signature = _PLANNING,
) -> Steps[tuple[dict[int, Any], dict[int, Any]]]:
    """Trades what `write` gives on each rank. Gives the notes, and the letters to this rank.

    Both are by rising sender. If `write` raises on one rank, the others raise MismatchError.
    """
    failure, fault = None, None
    try:
        note, letters = write()
        sealed = {rank: encode(letter) for rank, letter in letters.items()}
    except Exception as error:
        reraise_interrupt(error)
        if isinstance(error, ProtocolError):
            raise
        note, sealed, fault = None, {}, str(error)
        if not isinstance(error, MismatchError):
            failure, fault = error, f"rank {task.rank} raised {type(error).__name__}: {error}"
    told = None if note is None and fault is None else encode((fault, encode(note)))
    agreement = Agreement(task, signature, told, sealed)
    heard = yield from agreement.rounds()
    if failure is not None:
        raise Refusal(failure)
    notes = {}
    for rank in sorted(heard):
        fault, note = decoded(_decode_told, heard[rank])
        if fault is not None:
            raise _refusal(task, fault)
        notes[rank] = decoded(_decoder(note_type), note)
    read, mail = _decoder(letter_type), agreement.letters()
    return notes, {rank: decoded(read, mail[rank]) for rank in sorted(mail)}


class _Opening(msgspec.Struct, array_like=True):
    """A rank's first note. All the ranks' notes together decide the plan."""

    digest: bytes  # of its claims
    batch_bytes: int  # the most that it can take at once
    check: bool
    strict: bool | None
    optimizers: list[str]  # the paths of those in its `out`


class _Agreed:
    """One rank's share of a plan, which later calls with the same openings reuse."""

    def __init__(
        self, task: Task, orders: dict[int, Orders], findings: Iterable[Findings], most: int
    ) -> None:
        own, findings = list(orders.values()), list(findings)
        self.schedule = Schedule(task.rank, own, most)
        self.scalars_sent = by_peer(each.scalars_sent for each in own)
        self.scalars_received = by_peer(each.scalars_received for each in own)
        self.terms = {home: each.terms for home, each in orders.items() if each.terms}
        self.compares = any(each.compares for each in findings)
        self.moves_scalars = any(each.moves_scalars for each in findings)
        self.comparisons = Comparisons(task.rank)  # those that this rank judges, as a home
        self.has_warned_of_scalars = False


class Reshard:
    """One call. Modules' hooks run in `__init__` and `result`, so they are free to communicate."""

    def __init__(
        self, view: GroupView, obj: Any, out: Any, cast: bool, check: bool, strict: bool | None
    ) -> None:
        self._view, self._strict, self._has_out = view, strict, out is not None
        self._is_direct = view.choice.direct
        self._failure: Exception | None = None
        self._warnings: list[str] = []
        try:
            self._cast, self._check = bool(cast), bool(check)
            reports.check_strict(strict)
            self._most = min(BATCH_BYTES, limit := view.engine.limit // 2)
            self._obj = leaves.Tree(obj, "obj", view.rank, limit)
            self._out = leaves.Tree(out, "out", view.rank, limit)
            self._gathered = GatheredCopies(self._out.parts, self._out.parameters())
            self._sources = Arrays(self._obj.parts, False, view.choice.stream)
            self._targets = Arrays(self._out.parts, True, view.choice.stream)
            self._digest = self._settle_claims()
        except Exception as error:
            reraise_interrupt(error)
            self._failure = error  # which the other ranks must hear of

    def run(self, name: Any, timeout: Any) -> None:
        """Runs both collectives, inside the guard."""
        view, start = self._view, monotonic()
        calls.run(view, "reshard", self._prepared, timeout, True, name)
        seconds, schedule = view.seconds(timeout), self._agreed.schedule
        left = max(seconds - (monotonic() - start), 0)
        move = partial(Redistribution, schedule, self._sources, self._targets, self._tag, seconds)
        try:
            calls.run(view, "reshard", move, left, True, None)
        except BaseException as error:
            partly = "Its out is partly written."
            if self._has_out and isinstance(error, CommError):
                error.args = (f"{error}\n{partly}",)
            elif self._has_out:
                error.add_note(f"commlib: reshard ended here. {partly}")
            raise
        current_call().is_critical = False

    def result(self) -> Any:
        """Gives `out`. Warnings come last, as a filter may turn them into errors."""
        self._gathered.drop()
        result = self._out.result()
        for text in self._warnings if self._strict is None else ():
            warnings.warn(reports.warning("reshard", text), stacklevel=3)
        return result

    def _prepared(self) -> Reshard:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        return self

    def _settle_claims(self) -> bytes:
        """Finds the ties, and gives a digest of all that this rank has and wants."""
        find_ties(self._obj.parts, self._out.parts)
        card = gpu_of(self._view).card
        device = None if card.runtime is None else card.device()
        self._sources.note_link(device if self._is_direct else None)
        self._targets.note_link(device)
        sources, targets = ([part.claim for part in tree.parts] for tree in (self._obj, self._out))
        self._claims: Sides = sources, targets
        return blake2b(encode(self._claims), digest_size=16).digest()

    def exchange(self, task: Task) -> Steps[None]:
        optimizers = list(self._out.optimizers)
        own = _Opening(self._digest, self._most, self._check, self._strict, optimizers)
        signature = Signature(f"reshard(cast={self._cast})")
        openings, _ = yield from _round(task, lambda: (own, {}), _Opening, None, signature)
        self._tag, levels = task.tag, {each.strict for each in openings.values()}
        self._refuses, self._warns = True in levels, None in levels
        self._most = min(each.batch_bytes for each in openings.values())
        roots = {path for each in openings.values() for path in each.optimizers}
        digests, differing = (yield from self._fit_optimizers(task, roots)) if roots else ({}, [])
        key = blake2b(encode((self._cast, openings, digests))).digest()
        plans = task.group.reshard_plans
        # Every rank sees the same keys and the same refusals, so all keep the same plans.
        self._agreed: _Agreed = plans.get(key) or (
            yield from self._plan(task, all(each.check for each in openings.values()), roots)
        )
        differing += yield from self._check_values(task)
        if differing and self._refuses:
            raise _refusal(task, reports.refusal(reports.differing(differing)))
        if differing and not self._agreed.has_warned_of_scalars:
            self._agreed.has_warned_of_scalars = True
            self._warnings.append(f"{reports.differing(differing)}, and the lowest rank's is taken")
        plans.pop(key, None)
        plans[key] = self._agreed
        if len(plans) > _MOST_PLANS:
            del plans[next(iter(plans))]

    def finish(self, waiter: bool) -> None:
        return None

    def _plan(self, task: Task, check: bool, roots: set[str]) -> Steps[_Agreed]:
        own = homes.ties_in([*self._claims[0], *self._claims[1]])
        ties, _ = yield from _round(task, lambda: (own or None, {}), list[tuple[str, str]])
        families = united(pair for pairs in ties.values() for pair in pairs)
        letters = homes.by_home(self._claims, families, task.size)
        _, claims = yield from _round(task, lambda: (None, letters), None, Sides)
        planner = Planner(task.rank, self._cast, check, min(self._most, PIECE_BYTES))
        findings, orders = yield from _round(
            task,
            lambda: (homes.plan_paths(claims, families, planner), planner.orders),
            Findings,
            Orders,
        )
        if missing := homes.missing_in(findings.values()):
            yield from self._refuse_missing(task, missing)
        # An optimizer in `out` has taken its settings from the offers, without a claim.
        taken = tuple([root + leaves.path_of(["param_groups"]) for root in roots])
        paths = [path for own in findings.values() for path in own.unwanted]
        if unwanted := [path for path in paths if not path.startswith(taken)]:
            if self._refuses:
                raise _refusal(task, reports.refusal(reports.unwanted(unwanted)))
            self._warnings.append(reports.unwanted(unwanted))
        agreed = _Agreed(task, orders, findings.values(), self._most)
        agreed.comparisons = planner.comparisons
        return agreed

    def _refuse_missing(self, task: Task, missing: dict[str, int]) -> Steps[None]:
        """Raises on every rank. `missing` has a rank that wants each path."""
        path = min(missing)

        def offered() -> _Mail:
            for part in self._obj.parts:
                if part.claim.dtype == BLOCKED and path.startswith(part.claim.path):
                    raise part.value
            return reports.nearest(path, [claim.path for claim in self._claims[0]]), {}

        near, _ = yield from _round(task, offered, list[str])
        paths = [each for own in near.values() for each in own]
        raise _refusal(task, reports.missing(path, missing[path], len(missing) - 1, paths))

    def _check_values(self, task: Task) -> Steps[list[str]]:
        """Compares replicas and moves the scalars. Gives the paths of the scalars that differ."""
        agreed = self._agreed
        if not (agreed.compares or agreed.moves_scalars):
            return []
        checksums, sums = {}, [0, 0]  # of arrays, and of scalars
        for home, terms in agreed.terms.items():
            checksums[home] = yield from self._checksums(task, [term.piece for term in terms])
            for term, own_sum in zip(terms, checksums[home]):
                sums[term.piece.dtype == SCALAR] += term.weight * own_sum
        scalars = {
            peer: [leaves.packed(self._obj.parts[number].value) for number in numbers]
            for peer, numbers in agreed.scalars_sent.items()
        }
        own = [each % MODULUS for each in sums] if checksums else None
        totals, scalars = yield from _round(task, lambda: (own, scalars), list[int], list[bytes])
        arrays_differ, scalars_differ = (
            sum(each[kind] for each in totals.values()) % MODULUS for kind in (0, 1)
        )
        is_news = self._refuses or (self._warns and not agreed.has_warned_of_scalars)
        heard = None
        if arrays_differ or (scalars_differ and is_news):
            _, heard = yield from _round(task, lambda: (None, checksums), None, list[int])
        elif not agreed.moves_scalars:
            return []

        def verdict() -> _Mail:
            self._take_scalars(scalars)
            return None if heard is None else agreed.comparisons.judge(heard), {}

        differing, _ = yield from _round(task, verdict, list[str])
        return [path for paths in differing.values() for path in paths]

    def _take_scalars(self, letters: Mapping[int, list[bytes]]) -> None:
        for peer, scalars in letters.items():
            for number, data in zip(self._agreed.scalars_received[peer], scalars):
                part = self._out.parts[number]
                part.value = leaves.unpacked_for(part.claim.path, data)

    def _checksums(self, task: Task, pieces: list[Piece]) -> Steps[list[int]]:
        """Gives each piece's checksum. GPU pieces are fetched in batches, as a fetch is a wait."""
        checksums, nbytes = [0] * len(pieces), 0
        on_gpu: dict[int, tuple[Any, bool]] = {}
        for at, piece in enumerate(pieces):
            part = self._obj.parts[piece.number]
            if piece.dtype == SCALAR:  # a set's order differs between processes
                value = frozenset(part.value) if type(part.value) is set else part.value
                checksums[at] = zlib.crc32(leaves.packed(value))
            elif part.claim.on_gpu:
                on_gpu[at] = self._sources.folded(piece)
                nbytes += on_gpu[at][0].nbytes
            else:
                checksums[at] = checksum(self._sources.read(piece)[0])
            is_full = nbytes >= min(self._most, PIECE_BYTES) // 2 or len(on_gpu) == MOST_PIECES
            if on_gpu and (is_full or at == len(pieces) - 1):
                receive = task.receive(task.rank, framework="numpy")
                send = task.send([array for array, _ in on_gpu.values()], task.rank)
                fetched, _ = yield [receive, send]
                for (place, (_, is_folded)), array in zip(on_gpu.items(), fetched):
                    checksums[place] = zlib.crc32(array) if is_folded else checksum(array)
                on_gpu, nbytes = {}, 0
        return checksums

    def _fit_optimizers(
        self, task: Task, roots: set[str]
    ) -> Steps[tuple[dict[int, bytes], list[str]]]:
        """Has the optimizers in `out` claim the state that is on offer for their parameters.

        Gives each rank's new digest, and the paths of the settings on which the sources differ.
        """
        write = partial(offers.by_home, self._obj, self._out, roots, task.size)
        _, letters = yield from _round(task, lambda: (None, write()), None, offers.Letter)
        differing, answers = yield from _round(
            task, lambda: offers.answers(letters), list[str], offers.Answer
        )

        def adopted() -> _Mail:
            offers.adopt(self._out, answers.values())
            return self._settle_claims(), {}

        digests, _ = yield from _round(task, adopted, bytes)
        return digests, [path for paths in differing.values() for path in paths]
