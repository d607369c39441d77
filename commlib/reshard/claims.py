"""What the ranks tell each other in order to plan: what each has and wants, and what must move."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from commlib.arrays.dtypes import readable
from commlib.reshard.runs import Cut

# In place of a dtype:
SCALAR = ""
BLOCKED = "blocked"  # a source that cannot travel, which is a fault only if it is wanted


class Claim(msgspec.Struct, array_like=True):
    """A part that a rank has or wants. `number` is its place in that rank's own list."""

    path: str
    rank: int
    number: int
    shape: tuple[int, ...]
    dtype: str
    cuts: list[Cut | None]  # by each of a DTensor's rules; None where that misfits this rank
    mesh: str = ""  # the ranks of one DTensor agree on this
    framework: str = ""  # with its version
    on_gpu: bool = False
    on_link: bool = False  # whether it is on the one GPU that its rank sends from and receives on
    is_dense: bool = False  # whether its elements lie in order in host memory, with no gaps
    tie: str | None = None  # the first of the paths that are this very memory, if there are several
    is_repeat: bool = False  # whether an earlier part on this side is exactly the same memory
    fits: tuple[str, ...] = ()  # the dtypes of the arrays that can take this scalar

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def framework_name(self) -> str:
        return self.framework.partition(" ")[0]

    @property
    def kind(self) -> str:
        return "a scalar" if self.dtype == SCALAR else f"{readable(self.dtype)}{list(self.shape)}"

    @property
    def is_empty(self) -> bool:
        return any(cut is not None and not all(cut) for cut in self.cuts)


class Piece(msgspec.Struct, array_like=True, gc=False):
    """One rank's end of a transfer. The cut is of its own part, and the dtype is the wire's."""

    number: int
    cut: Cut
    dtype: str
    nbytes: int
    on_gpu: bool = False  # at either end
    is_staged: bool = True  # whether either end may copy it into a buffer on the way


def path_name(path: str) -> str:
    return path or "the array"


def united(ties: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Takes pairs of tied paths. Gives, for each path, the first of all those that it leads to."""
    leaders: dict[str, str] = {}

    def leader(path: str) -> str:
        while (above := leaders.setdefault(path, path)) != path:
            leaders[path] = leaders[above]
            path = leaders[path]
        return path

    for pair in ties:
        first, second = sorted(map(leader, pair))
        leaders[second] = first
    return {path: leader(path) for path in leaders}
