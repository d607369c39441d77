"""Which tokens of a batch each rank holds."""

from __future__ import annotations

from typing import Any

from commlib import Communicator, UsageError, autograd
from commlib.autograd.agreement import refusing_together, require_same
from commlib.eager import eager
from commlib.sequence.frameworks import (
    arange,
    checked_dim,
    cut,
    extended,
    framework_of,
    whole_number,
)


def blocks(total: int, ranks: int) -> list[range]:
    """Blocks of ceil(total / ranks), so the last ones may be short or empty."""
    size = -(-total // ranks)
    return [range(min(r * size, total), min((r + 1) * size, total)) for r in range(ranks)]


class Layout:
    """Cuts a sequence of `length` tokens over the ranks of `comm`, in blocks of equal size.

    Every rank makes one for each batch. Raises `MismatchError` if the ranks' lengths differ. A
    block has `padded_length` = ceil(length / ranks) places, so the last ranks may have fewer tokens
    or none. `lengths` lists each rank's count. This rank has `local_length` tokens, from position
    `offset`. Every call takes a shard with or without its padding.
    """

    @eager
    def __init__(self, comm: Communicator, length: int) -> None:
        with refusing_together(comm):
            length = whole_number(length, "length")
        require_same(comm, comm.all_gather(f"Layout of length {length}"))
        spans = blocks(length, comm.world_size)
        self.comm = comm
        self.length = length
        self.lengths = tuple(len(span) for span in spans)
        self.offset = spans[comm.rank].start
        self.local_length = self.lengths[comm.rank]
        self.padded_length = self.lengths[0]

    def positions(self, like: Any = None, *, pad: int | None = None) -> Any:
        """Returns the positions of this rank's tokens in the whole sequence.

        The result has the framework and device of the array `like`, or else is NumPy's. With `pad`,
        the result is filled with that value up to `padded_length`.
        """
        own = arange(self.offset, self.offset + self.local_length, like)
        return own if pad is None else extended(own, 0, self.padded_length, pad)

    def heads(self, count: int) -> range:
        """Returns the range of query heads that this rank attends with, out of `count` heads."""
        return head_ranges(whole_number(count, "count"), self.comm.world_size)[self.comm.rank]

    def shard(self, x: Any, dim: int = 1, *, pad: complex | None = None) -> Any:
        """Returns this rank's tokens out of `x`, which holds the whole sequence along `dim`.

        With `pad`, the result is filled with that value up to `padded_length`. Raises `UsageError`
        if `x` has another length than the layout.
        """
        dim = checked_dim(x, dim)
        if x.shape[dim] not in (self.length, self.padded_length * self.comm.world_size):
            raise UsageError(
                f"x has {x.shape[dim]} entries along dim {dim}, but the layout is for a whole "
                f"sequence of {self.length}"
            )
        own = cut(x, dim, self.offset, self.offset + self.local_length)
        return own if pad is None else extended(own, dim, self.padded_length, pad)

    def unpad(self, x: Any, dim: int = 1) -> Any:
        """Returns `x`, this rank's shard, without its padding along `dim`.

        Raises `UsageError` unless `x` has `local_length` or `padded_length` tokens.
        """
        return own_tokens(self, x, dim, "x")

    @eager
    def gather(self, x: Any, dim: int = 1) -> Any:
        """Joins every rank's shard `x` along `dim`, and returns the whole sequence on each rank.

        The result has no padding. In torch, a shard's gradient is the sum of all ranks' gradients
        of that part. Raises on every rank if some rank's shapes do not fit.
        """
        with refusing_together(self.comm):
            own = self.unpad(x, dim)
        if framework_of(own) == "torch":
            return autograd.all_gather(self.comm, own, dim=int(dim))
        return self.comm.all_gather(own, dim=dim)

    def __repr__(self) -> str:
        return f"<commlib.sequence.Layout of {self.lengths} tokens, rank {self.comm.rank}>"


def head_ranges(heads: int, ranks: int) -> list[range]:
    size, extra = divmod(heads, ranks)
    starts = [rank * size + min(rank, extra) for rank in range(ranks + 1)]
    return [range(starts[rank], starts[rank + 1]) for rank in range(ranks)]


def comm_of(layout: Layout) -> Communicator:
    if not isinstance(layout, Layout):
        raise UsageError(f"the first argument must be a Layout, not a {type(layout).__name__}")
    return layout.comm


def own_tokens(layout: Layout, x: Any, dim: int, name: str) -> Any:
    dim = checked_dim(x, dim, name)
    if x.shape[dim] == layout.local_length:
        return x
    if x.shape[dim] != layout.padded_length:
        raise UsageError(
            f"rank {layout.comm.rank}: {name} has the shape {list(x.shape)}, but along dim {dim} "
            f"this rank's shard of {layout.length} tokens has {layout.local_length} "
            f"({layout.padded_length} if padded)"
        )
    return cut(x, dim, 0, layout.local_length)
