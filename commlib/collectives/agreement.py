"""What ranks must agree on as a collective opens, and what they are told if they do not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from hashlib import blake2b
from itertools import zip_longest
from typing import Any

from commlib._kernel import Agreement as Agreement
from commlib._kernel import Run
from commlib.collectives.task import Steps, Task
from commlib.errors import CommError, MismatchError, UsageError
from commlib.protocol import Bytes
from commlib.runtime.tasks import Refusal, name_ranks
from commlib.wire.scalars import DECODE_ERRORS, unreadable

Notes = dict[int, bytes]  # by rank


class Signature:
    """What must be equal on every rank: a line for the call, and perhaps one for each leaf.

    In a leaf's line, a tab follows the path.
    """

    def __init__(self, *lines: str) -> None:
        self.text = "\n".join(lines).encode(errors="backslashreplace")
        self.digest = blake2b(self.text, digest_size=16).digest()

    def explain(self, task: Task) -> Steps[None]:
        """Has every rank show what it passed, and raises on all of them."""
        call, newline, leaves = self.text.partition(b"\n")
        label = b"" if task.label is None else f" named {task.label!r}".encode()
        texts = yield from Agreement(task, None, call + label + newline + leaves, None).rounds()
        text = f"{task}: ranks disagree in {task.name}."
        raise Refusal(MismatchError(text + _who_passed_what(texts)))


def decoded(decode: Callable[[bytes], Any], data: bytes) -> Any:
    try:
        return decode(data)
    except DECODE_ERRORS as error:
        raise unreadable("a collective's message", error) from None


def agree(
    task: Task, signature: Signature, note: Bytes | None = None, riders: list[Run] | None = None
) -> Steps[Notes]:
    """Gives every rank's note. It also reduces the `riders`, whose values travel with the notes."""
    return Agreement(task, signature, note, None, riders).rounds()


def refuse(task: Task, error: Exception) -> Steps[None]:
    """Takes part in the round, so that nobody waits for this rank, and then raises its error."""
    why = str(error) or type(error).__name__
    with contextlib.suppress(Refusal):
        yield from agree(task, Signature(f"refused its argument to {task.name}: {why}"))
    raise Refusal(error)


def refuse_message(task: Task, src: int, error: Exception) -> Steps[None]:
    """Refuses a message that cannot land on this rank, and says whose it is."""
    if isinstance(error, CommError):
        error = type(error)(f"{task}: {task.name} cannot take the message of rank {src}: {error}")
    return refuse(task, error)


def host_only(task: Task) -> UsageError:
    """Gives the error of a non-blocking collective that has met a GPU array."""
    return UsageError(
        f"{task.name} takes only host arrays. Call {task.name[1:]} for GPU arrays, which queues "
        "its GPU work and does not wait for it"
    )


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
