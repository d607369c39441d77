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


def _spread(
    task: Task, digest: bytes, note: bytes | None, letters: Notes
) -> Steps[tuple[bytes, Notes, Notes]]:
    rank, size = task.rank, task.size
    notes = {} if note is None else {rank: note}
    mail = [(rank, dst, letter) for dst, letter in letters.items()]
    horizon, distance = task.view.engine.core.gpu_order.horizon(), 1
    while distance < size:
        # In the last round the peer lacks only some of what this rank has.
        fresh = {r: n for r, n in notes.items() if (rank - r) % size < size - distance}
        # A letter moves in the rounds whose distances add up to its way.
        going = [each for each in mail if (each[1] - rank) % size & distance]
        mail = [each for each in mail if not (each[1] - rank) % size & distance]
        message = encode((digest, fresh, going, horizon))
        reply = yield from task.trade(message, rank + distance, rank - distance)
        theirs, their_notes, their_mail, their_horizon = decoded(_decode_round, reply)
        horizon = max(horizon, their_horizon)
        notes |= their_notes
        mail += their_mail
        digest = digest if digest == theirs else _DISCORD
        distance *= 2
    task.horizon = horizon
    return digest, notes, {src: letter for src, _, letter in mail}


def agree_by_letter(
    task: Task, signature: Signature, note: bytes | None, letters: Notes
) -> Steps[tuple[Notes, Notes]]:
    """Gives everyone's notes, and the letters to this rank by their senders.

    If signatures differ, every rank raises and shows who passed what.
    """
    label = b"" if task.label is None else f" named {task.label!r}".encode()
    digest = signature.digest + (label and Signature(repr(label)).digest)
    digest, notes, received = yield from _spread(task, digest, note, letters)
    if digest != _DISCORD:
        return notes, received
    call, newline, leaves = signature.text.partition(b"\n")
    _, texts, _ = yield from _spread(task, _DISCORD, call + label + newline + leaves, {})
    raise Refusal(MismatchError(f"{task}: ranks disagree in {task.name}.{_who_passed_what(texts)}"))


def agree(task: Task, signature: Signature, note: bytes | None = None) -> Steps[Notes]:
    notes, _ = yield from agree_by_letter(task, signature, note, {})
    return notes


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
