"""Who is in a sub-group, and what it is called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from math import prod
from typing import Any

import msgspec

from commlib.collectives.agreement import Signature, agree, decoded
from commlib.collectives.task import Steps, Task
from commlib.errors import UsageError
from commlib.runtime.report import advice_if_alone
from commlib.runtime.view import GroupView, integer
from commlib.wire.scalars import encode

_decode_choices = msgspec.msgpack.Decoder(list[tuple[int | str, int]]).decode

Membership = tuple[int, tuple[int, ...]]  # a group's id, and its members


class Split:
    """Finds this rank's group along each of some axes, from every rank's (color, key) on it."""

    def __init__(self, view: GroupView, line: str, choices: list[tuple[int | str, int]]) -> None:
        self._view, self._signature, self._choices = view, Signature(line), choices
        try:
            self._note = encode(choices)
        except (OverflowError, UnicodeError) as error:
            raise UsageError(f"color or key cannot travel: {error}") from None

    def exchange(self, task: Task) -> Steps[None]:
        self._number = self._view.collectives_finished
        self._notes = yield from agree(task, self._signature, self._note)

    def finish(self, waiter: bool) -> list[Membership]:
        view, groups = self._view, []
        theirs = {rank: decoded(_decode_choices, note) for rank, note in self._notes.items()}
        for axis, (color, _) in enumerate(self._choices):
            order = sorted((c[axis][1], r) for r, c in theirs.items() if c and c[axis][0] == color)
            members = tuple(view.members[rank] for _, rank in order)
            groups.append((_id_of(view.id, self._number, axis, members), members))
        return groups


def _id_of(*name: object) -> int:
    """A hash needs no counter that threads splitting other groups would race for."""
    return int.from_bytes(blake2b(encode(name), digest_size=8).digest()) | 1


def by_ranks(view: GroupView, ranks: Any, made: Counter[Membership]) -> Membership:
    """Names a group with no message. `made` counts the earlier groups, by parent and members."""
    view.check()
    if not isinstance(ranks, Iterable):
        raise UsageError(f"ranks must be a list of ranks, not {ranks!r}")
    chosen = [view.checked_rank(rank, "rank") for rank in ranks]
    if len(set(chosen)) < len(chosen) or view.rank not in chosen:
        raise UsageError(
            f"rank {view.rank}: ranks must hold the caller's own rank, and no rank twice, but it "
            f"is {chosen}"
        )
    members = tuple(view.members[rank] for rank in chosen)
    made[view.id, members] += 1
    return _id_of(view.id, made[view.id, members], members), members


def by_color(view: GroupView, color: Any, key: Any) -> Split:
    key = view.rank if key is None else integer(key, "key")
    if color is not None and type(color) is not str:
        color = integer(int(color) if isinstance(color, bool) else color, "color")
    return Split(view, "split()", [] if color is None else [(color, key)])


def mesh_shape(axes: Mapping[str, Any], view: GroupView) -> dict[str, int]:
    size = view.size
    shape = {name: integer(length, name) for name, length in axes.items()}
    free = [name for name, length in shape.items() if length == -1]
    if not shape or len(free) > 1 or any(n < 1 and n != -1 for n in shape.values()):
        raise UsageError(f"mesh takes positive lengths, one of which may be -1, not {dict(axes)}")
    fixed = prod(length for length in shape.values() if length > 0)
    if size % fixed or (not free and fixed != size):
        raise UsageError(f"a mesh of {shape} does not fit {size} ranks.{advice_if_alone(view)}")
    return shape | dict.fromkeys(free, size // fixed)


def by_axes(view: GroupView, axes: Mapping[str, Any]) -> Split:
    shape = mesh_shape(axes, view)
    stride = view.size
    choices: list[tuple[int | str, int]] = []
    for length in shape.values():
        stride //= length
        position = view.rank // stride % length
        choices.append((view.rank - position * stride, position))
    return Split(view, f"mesh({shape})", choices)
