"""The all-to-all between a shard of the sequence and a share of the heads.

Query heads are split evenly. Each rank gets the key and value heads that its query heads use, so a
key head whose group spans two ranks goes to both, and autograd adds up its gradients.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import gcd
from typing import TYPE_CHECKING, Any

from commlib import UsageError
from commlib.autograd.agreement import refusing_together, require_same
from commlib.eager import eager
from commlib.sequence.frameworks import checked_dim, cut, extended, require_torch
from commlib.sequence.layout import Layout, comm_of, head_ranges, own_tokens

if TYPE_CHECKING:
    from torch import Tensor


@eager
def to_heads(
    layout: Layout, q: Tensor, *others: Tensor, seq_dim: int = 2, heads_dim: int = 1
) -> tuple[Tensor, ...]:
    """Trades this rank's tokens of all heads for the whole sequence of this rank's heads.

    Every rank of `layout` calls it. Returns one tensor for `q`, and one for each of `others`, which
    are usually k and v. The `others` may have fewer heads than `q`, as in grouped-query attention.
    `seq_dim` and `heads_dim` are the axes of the tokens and of the heads. Padding does not travel.
    Raises on every rank if some rank's shapes do not fit.
    """
    import torch

    from commlib.autograd.collectives import exchange

    comm = comm_of(layout)
    with refusing_together(comm):
        seq_dim, heads_dim = _axes(q, "q", seq_dim, heads_dim)
        heads, shards = q.shape[heads_dim], []
        for index, x in enumerate((q, *others)):
            name = "qkv"[index] if index < 3 else f"tensor {index}"
            require_torch(x, name)
            if x.ndim != q.ndim or not x.shape[heads_dim] or heads % x.shape[heads_dim]:
                raise UsageError(
                    f"{name} has the shape {list(x.shape)} and q has {list(q.shape)}, but its "
                    f"number of heads, along dim {heads_dim}, must divide that of q"
                )
            shards.append(own_tokens(layout, x, seq_dim, name))
    groups = [heads // x.shape[heads_dim] for x in shards]
    ranges = head_ranges(heads, comm.world_size)
    going = [
        [_serving(x, heads_dim, queries, group) for x, group in zip(shards, groups)]
        for queries in ranges
    ]
    shapes = ", ".join(_shown(x, seq_dim) for x in shards)
    call = f"to_heads(length={layout.length}, heads_dim={heads_dim}) of {shapes}"
    return tuple(
        _regrouped(torch.cat(parts, seq_dim), heads_dim, ranges[comm.rank], group)
        for parts, group in zip(zip(*exchange(comm, call, going)), groups)
    )


@eager
def to_sequence(
    layout: Layout, x: Tensor, *, seq_dim: int = 2, heads_dim: int = 1, pad: complex | None = None
) -> Tensor:
    """Undoes `to_heads` for the tensor `x`, and returns this rank's tokens of all heads.

    Every rank of `layout` calls it. `seq_dim` and `heads_dim` are the axes of the tokens and of the
    heads. With `pad`, the result is filled with that value up to `layout.padded_length`. Raises on
    every rank if some rank's shapes do not fit.
    """
    import torch

    from commlib.autograd.collectives import exchange

    comm = comm_of(layout)
    with refusing_together(comm):
        seq_dim, heads_dim = _axes(x, "x", seq_dim, heads_dim)
        if x.shape[seq_dim] != layout.length:
            raise UsageError(
                f"rank {comm.rank}: to_sequence needs all {layout.length} tokens along dim "
                f"{seq_dim}, but got the shape {list(x.shape)}"
            )
    call = f"to_sequence(length={layout.length}, seq_dim={seq_dim}, heads_dim={heads_dim})"
    parts = exchange(comm, call, x.split_with_sizes(layout.lengths, seq_dim))
    # A rank with no heads ran no attention, so it cannot know the result's width or dtype.
    kinds = [_shown(p, seq_dim, heads_dim) if p.shape[heads_dim] else None for p in parts]
    require_same(comm, kinds, "These went into to_sequence.")
    own = torch.cat([part for part, kind in zip(parts, kinds) if kind] or parts[:1], heads_dim)
    return own if pad is None else extended(own, seq_dim, layout.padded_length, pad)


def wrap_attention(
    attention: Callable[..., Tensor], *, seq_dim: int = 2, heads_dim: int = 1
) -> Callable[..., Tensor]:
    """Returns `attend(layout, q, k, v, ...)`, which runs `attention(q, k, v, ...)` on shards.

    `attention` sees the whole sequence without padding, so a mask must cover the whole sequence.
    `seq_dim` and `heads_dim` are the axes of the tokens and of the heads. The defaults are those of
    torch's scaled_dot_product_attention.
    """

    @eager
    def attend(
        layout: Layout, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **options: Any
    ) -> Tensor:
        whole = to_heads(layout, q, k, v, seq_dim=seq_dim, heads_dim=heads_dim)
        with refusing_together(layout.comm):
            if whole[0].shape[heads_dim]:
                result = attention(*whole, *args, **options)
                _check_result(result, whole[0], seq_dim, heads_dim)
            else:  # empty, but it leads backward to the first exchange, where the others wait
                result = whole[0] + whole[1].sum() + whole[2].sum()
        pad = None if q.shape[seq_dim] == layout.local_length else 0
        return to_sequence(layout, result, seq_dim=seq_dim, heads_dim=heads_dim, pad=pad)

    return attend


def _check_result(result: Any, q: Tensor, seq_dim: int, heads_dim: int) -> None:
    require_torch(result, "what the attention function returns")
    if result.ndim != q.ndim or any(result.shape[d] != q.shape[d] for d in (seq_dim, heads_dim)):
        raise UsageError(
            f"the attention function turned a q of shape {list(q.shape)} into {list(result.shape)}"
            f", but must keep the tokens along dim {seq_dim} and the heads along dim {heads_dim}"
        )


def _axes(x: Any, name: str, seq_dim: int, heads_dim: int) -> tuple[int, int]:
    require_torch(x, name)
    seq_dim, heads_dim = checked_dim(x, seq_dim, name), checked_dim(x, heads_dim, name)
    if seq_dim == heads_dim:
        raise UsageError(f"seq_dim and heads_dim are both {seq_dim}; pass each its own")
    return seq_dim, heads_dim


def _shown(x: Tensor, *free: int) -> str:
    sizes = ", ".join("*" if dim in free else str(size) for dim, size in enumerate(x.shape))
    return f"{x.dtype}[{sizes}] on {x.device.type}"


def _serving(x: Tensor, dim: int, queries: range, group: int) -> Any:
    if not queries:
        return cut(x, dim, 0, 0)
    return cut(x, dim, queries[0] // group, queries[-1] // group + 1)


def _regrouped(x: Tensor, dim: int, queries: range, group: int) -> Tensor:
    """Repeats heads, as little as possible, until each serves equally many of `queries`."""
    import torch

    served = list(Counter(query // group for query in queries).values())
    if len(set(served)) <= 1:
        return x
    unit = gcd(*served)
    return torch.cat(
        [h for h, n in zip(x.chunk(len(served), dim), served) for _ in range(n // unit)], dim
    )
