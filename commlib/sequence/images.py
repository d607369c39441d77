"""Bringing image tokens from the ranks that encoded them to the ranks that hold their places.

The images' tokens, in order, fill the mask's true entries row by row. Ranks encode consecutive
images, so what a rank receives, joined in rank order, is in the order of its own mask. What it
sends is not in rank order once there are several rows, and is sorted first.
"""

from __future__ import annotations

from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import numpy as np

from commlib import UsageError
from commlib.autograd.agreement import refusing_together, require_same
from commlib.eager import eager
from commlib.sequence.frameworks import framework_of, on_host, require_torch
from commlib.sequence.layout import Layout, blocks, comm_of, own_tokens

if TYPE_CHECKING:
    from torch import Tensor


@eager
class ImageExchange:
    """Plans which rank encodes each image of a batch, and where the image's tokens go.

    Every rank of `layout` makes one, from the same arguments. `mask` is the whole bool[batch,
    length] array that is true at the images' placeholders. `token_counts` has each image's number
    of tokens. Both are read on the host. Raises on every rank if the two do not fit each other, or
    differ between ranks.

    `images` is the range of images that this rank encodes, a block of ceil(images / ranks).
    `send_counts` and `recv_counts` say how many tokens go to, and come from, each rank.
    `local_mask` is this rank's shard of `mask`, without padding.
    """

    def __init__(self, layout: Layout, mask: Any, token_counts: Any) -> None:
        comm = comm_of(layout)
        with refusing_together(comm):
            placed, counts = _checked_mask(mask, layout), _checked_counts(token_counts)
            rows, columns = np.nonzero(placed)
            if len(rows) != counts.sum():
                raise UsageError(
                    f"rank {comm.rank}: the mask has {len(rows)} placeholders, but the "
                    f"{len(counts)} images have {counts.sum()} tokens"
                )
        digest = blake2b(np.packbits(placed).tobytes() + counts.tobytes(), digest_size=8)
        told = f"{len(counts)} images, mask {list(placed.shape)}, checksum {digest.hexdigest()}"
        advice = "Every rank passes the whole batch's mask and token_counts to ImageExchange."
        require_same(comm, comm.all_gather(told), advice)

        ranks, dealt = comm.world_size, blocks(len(counts), comm.world_size)
        sources = np.repeat(np.arange(ranks), [counts[b.start : b.stop].sum() for b in dealt])
        targets = columns // max(layout.padded_length, 1)
        going, coming = targets[sources == comm.rank], targets == comm.rank
        self.images = dealt[comm.rank]
        self.send_counts = tuple(np.bincount(going, minlength=ranks).tolist())
        self.recv_counts = tuple(np.bincount(sources[coming], minlength=ranks).tolist())
        self.local_mask = layout.shard(mask)
        self._layout = layout
        self._order = np.argsort(going, kind="stable") if (np.diff(going) < 0).any() else None
        self._places = np.stack([rows[coming], columns[coming] - layout.offset])

    def exchange(self, tokens: Tensor | None) -> Tensor:
        """Returns the image tokens that belong at this rank's `local_mask`, in order.

        Every rank calls it. `tokens` holds the tokens of this rank's images, joined along dim 0, or
        is None on a rank with no image. Gradients return unscaled. Without a `Tape`, every rank's
        loss must depend on the result, even an empty one. Raises on every rank if some rank's
        shapes do not fit.
        """
        return self._exchange(tokens, "ImageExchange.exchange")

    def merge(self, embeddings: Tensor, tokens: Tensor | None) -> Tensor:
        """Returns `embeddings`, this rank's shard, with the image tokens at their placeholders.

        Every rank calls it. `tokens` and the errors are as in `exchange`. The result has the dtype
        of `embeddings`.
        """
        layout = self._layout
        with refusing_together(layout.comm):
            require_torch(embeddings, "embeddings")
            own_tokens(layout, embeddings, 1, "embeddings")
            if len(embeddings) != len(self.local_mask):
                raise UsageError(
                    f"embeddings has {len(embeddings)} rows but the mask has {len(self.local_mask)}"
                )
        width = embeddings.shape[2:]
        came = self._exchange(tokens, f"ImageExchange.merge of width {list(width)}", width)
        rows, columns = _on_device(self._places, embeddings)
        return embeddings.index_put((rows, columns), came.to(embeddings).reshape(len(rows), *width))

    def _exchange(self, tokens: Any, call: str, width: tuple[int, ...] | None = None) -> Tensor:
        import torch

        from commlib.autograd.collectives import exchange

        comm, expected = self._layout.comm, sum(self.send_counts)
        going: Any = [None] * comm.world_size
        with refusing_together(comm):
            if tokens is not None or expected:
                require_torch(tokens, f"rank {comm.rank}'s {expected} image tokens")
                if tokens.shape[:1] != (expected,) or width not in (None, tokens.shape[1:]):
                    rest = "..." if width is None else ", ".join(map(str, width))
                    raise UsageError(
                        f"rank {comm.rank} encodes the images in {self.images}, so tokens must "
                        f"have the shape [{expected}, {rest}], not {list(tokens.shape)}"
                    )
                if self._order is not None:
                    tokens = tokens.index_select(0, _on_device(self._order, tokens))
                # Empty parts travel too: they tell the width, and put every rank into backward.
                going = tokens.split(self.send_counts)
        parts = exchange(comm, call, going)
        kinds = [
            None if p is None else f"image tokens {p.dtype}{list(p.shape[1:])} on {p.device.type}"
            for p in parts
        ]
        require_same(comm, kinds)
        return torch.cat([part for part in parts if part is not None] or [torch.empty(0)])


def _on_device(indices: np.ndarray[Any, Any], like: Tensor) -> Tensor:
    """Indexing with these never waits for the GPU, as indexing with a mask does."""
    import torch

    return torch.from_numpy(indices).to(like.device, non_blocking=True)


def _checked_mask(mask: Any, layout: Layout) -> np.ndarray[Any, Any]:
    framework_of(mask, "mask")
    if mask.ndim != 2 or mask.shape[1] != layout.length or "bool" not in str(mask.dtype):
        raise UsageError(
            f"mask must be bool[batch, {layout.length}], for the whole sequence, but is "
            f"{mask.dtype}{list(mask.shape)}"
        )
    return on_host(mask)


def _checked_counts(token_counts: Any) -> np.ndarray[Any, Any]:
    if not isinstance(token_counts, list | tuple):
        framework_of(token_counts, "token_counts, unless it is a list,")
    counts = on_host(token_counts)
    if counts.ndim != 1 or (counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0)):
        raise UsageError(f"token_counts must have one whole number for each image, not {counts}")
    return counts.astype(np.int64)
