"""A loss that weighs every token equally, however the tokens are spread over the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from commlib import Communicator, UsageError
from commlib.autograd.agreement import refusing_together
from commlib.eager import eager
from commlib.sequence.frameworks import require_torch
from commlib.sequence.layout import Layout, comm_of, own_tokens

if TYPE_CHECKING:
    from torch import Tensor


@eager
def token_mean(
    layout: Layout,
    losses: Tensor,
    mask: Tensor | None = None,
    *,
    dim: int = 1,
    over: Communicator | None = None,
) -> Tensor:
    """Returns the mean of the per-token `losses` over all the ranks of `layout`.

    `dim` is the axis of the tokens. Padding does not count, nor does a token where `mask` is false.
    Every rank gets the same value, which is 0 if no token counts. `over` widens the mean to a
    larger communicator, such as all data-parallel replicas. Raises on every rank if some rank's
    shapes do not fit.

    Backward gives each rank only its own tokens' share, so SUM the parameters' gradients over the
    ranks.
    """
    import torch

    comm = comm_of(layout)
    comm = comm if over is None else over
    with refusing_together(comm):
        require_torch(losses, "losses")
        own = own_tokens(layout, losses, dim, "losses")
        if mask is None:
            counted = torch.ones_like(own, dtype=torch.bool)
        else:
            require_torch(mask, "mask")
            counted = own_tokens(layout, mask, dim, "mask")
            if counted.shape != own.shape or mask.is_floating_point():
                raise UsageError(
                    f"mask must be bool or integer, and shaped as losses, {list(losses.shape)}, "
                    f"but is {mask.dtype}{list(mask.shape)}"
                )
            counted = counted.to(own.device, torch.bool, non_blocking=own.is_cuda)
        # `where`, as a product would keep a NaN. In float32 at least, as float16 would overflow.
        share = own.where(counted, 0).sum(dtype=torch.promote_types(own.dtype, torch.float32))
    total, count = comm.all_reduce({"token_mean": (share, counted.sum())})["token_mean"]
    whole = share.clone()
    whole.detach().copy_(total)  # all ranks' value, with this rank's gradient
    mean: Tensor = whole / count.clamp(min=1)
    return mean
