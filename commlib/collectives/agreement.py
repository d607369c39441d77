"""The round that opens every collective: do all ranks mean the same thing?

It is a dissemination barrier, so each rank sends ceil(log2 P) messages whichever collective it is
in. Ranks can attach a note, which reaches everyone, and letters, which each reach one rank. Small
collectives need nothing more.
"""

from __future__ import annotations

from collections.abc import Callable
from hashlib import blake2b
from itertools import zip_longest
from typing import Any

import msgspec

from commlib.collectives.task import Refusal, Steps, Task, name_ranks
from commlib.errors import MismatchError
from commlib.protocol import Bytes
from commlib.runtime.operation import Operation
from commlib.wire.scalars import DECODE_ERRORS, encode, unreadable

Notes = dict[int, bytes]  # by rank

_decode_round = msgspec.msgpack.Decoder(
    tuple[bytes, Notes, list[tuple[int, int, bytes]], int]
).decode
_DISCORD = b""


class Signature:
    """What must be equal on every rank: a line for the call, and perhaps one for each leaf.

    In a leaf's line, a tab follows the path.
    """

    def __init__(self, *lines: str) -> None:
        self.text = "\n".join(lines).encode(errors="backslashreplace")
        self.digest = blake2b(self.text, digest_size=16).digest()


def decoded(decode: Callable[[bytes], Any], data: bytes) -> Any:
    try:
        return decode(data)
    except DECODE_ERRORS as error:
        raise unreadable("a collective's message", error) from None


class Agreement:
    def __init__(
        self, task: Task, signature: Signature, note: Bytes | None, letters: Notes | None
    ) -> None:
        self._task, self._signature = task, signature
        self._label = b"" if task.label is None else f" named {task.label!r}".encode()
        self._digest = signature.digest
        if self._label:
            self._digest += Signature(repr(self._label)).digest
        self._restart(note)
        self._mail = [(task.rank, dst, text) for dst, text in letters.items()] if letters else []
        self._horizon = task.view.engine.core.gpu_order.horizon()

    def _restart(self, note: Any) -> None:
        self._notes: Notes = {} if note is None else {self._task.rank: note}
        self._distance = 1

    def _start_round(self) -> list[Operation]:
        rank, size, distance = self._task.rank, self._task.size, self._distance
        fresh, going = self._notes, self._mail
        if 2 * distance > size:  # in this last round, the peer has some of the notes already
            fresh = {r: note for r, note in fresh.items() if (rank - r) % size < size - distance}
        if going:  # a letter moves in the rounds whose distances add up to its way
            self._mail = [each for each in going if not (each[1] - rank) % size & distance]
            going = [each for each in going if (each[1] - rank) % size & distance]
        message = encode((self._digest, fresh, going, self._horizon))
        return self._task.trade(message, rank + distance, rank - distance)

    def _end_round(self, replies: list[Any]) -> None:
        digest, notes, mail, horizon = decoded(_decode_round, replies[0])
        self._horizon = max(self._horizon, horizon)
        self._notes.update(notes)
        self._mail += mail
        if digest != self._digest:
            self._digest = _DISCORD
        self._distance *= 2

    def rounds(self) -> Steps[Notes]:
        """Gives everyone's notes. If signatures differ, all raise, and show who passed what."""
        while self._distance < self._task.size:
            self._end_round((yield self._start_round()))
        self._task.horizon = self._horizon
        if self._digest:
            return self._notes
        call, newline, leaves = self._signature.text.partition(b"\n")
        self._restart(call + self._label + newline + leaves)
        self._mail = []
        while self._distance < self._task.size:
            self._end_round((yield self._start_round()))
        text = f"{self._task}: ranks disagree in {self._task.name}."
        raise Refusal(MismatchError(text + _who_passed_what(self._notes)))

    def letters(self) -> Notes:
        """Gives the letters to this rank, by their senders."""
        return {src: letter for src, _, letter in self._mail}


def agree(task: Task, signature: Signature, note: Bytes | None = None) -> Steps[Notes]:
    return Agreement(task, signature, note, None).rounds()


def refuse(task: Task, error: Exception) -> Steps[None]:
    """Takes part in the round, so that nobody waits for this rank, and then raises its error."""
    try:
        yield from agree(task, Signature(f"refused its argument to {task.name}: {error}"))
    except Refusal:
        pass
    raise Refusal(error)


class Refused:
    """The collective of a rank whose argument was refused."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def exchange(self, task: Task) -> Steps[None]:
        return refuse(task, self._error)

    def finish(self, waiter: bool) -> None:
        raise self._error


def _who_passed_what(texts: Notes) -> str:
    groups: dict[bytes, list[int]] = {}
    for rank in sorted(texts):
        groups.setdefault(texts[rank], []).append(rank)
    lines = [text.decode(errors="replace").split("\n") for text in groups]
    first = next(
        (row for row in zip_longest(*lines, fillvalue="nothing more") if len(set(row)) > 1), ()
    )
    owned = [{line.partition("\t")[0] for line in own if "\t" in line} for own in lines]
    report = ""
    for ranks, own, differing, paths in list(zip(groups.values(), lines, first, owned))[:16]:
        report += f"\n  {name_ranks(ranks)}: {own[0]}"
        if differing != own[0]:
            report += " with " + differing.replace("\t", " ")
        peers = [theirs for other, theirs in zip(lines, owned) if other[0] == own[0]]
        if missing := sorted(set().union(*peers) - paths):
            more = f" and {len(missing) - 4} more" * (len(missing) > 4)
            report += f"; it lacks {', '.join(missing[:4])}{more}"
    return report
