"""Sequence parallelism (Ulysses): each rank holds a block of every sequence in the batch.

Padding, `Layout` and the counts of an `ImageExchange` take arrays of any framework. The
differentiable calls take torch tensors, and scale gradients as `commlib.autograd` does.
"""

from commlib.sequence.heads import to_heads, to_sequence, wrap_attention
from commlib.sequence.images import ImageExchange
from commlib.sequence.layout import Layout
from commlib.sequence.loss import token_mean
from commlib.sequence.padding import pad, unpad

__all__ = [
    "ImageExchange",
    "Layout",
    "pad",
    "to_heads",
    "to_sequence",
    "token_mean",
    "unpad",
    "wrap_attention",
]
