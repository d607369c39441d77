"""Trains a vision-language model whose images and sequence are both split over the ranks.

    commlib run -n 2 examples/vision_language.py
    commlib run -n 4 --backend torch examples/vision_language.py

Each image is encoded on one rank, and its tokens go to whichever ranks hold its placeholders.
"""

from functools import partial

import torch
import ulysses_attention as text
from torch import nn

import commlib
from commlib import sequence

PATCH = 4


class Model(text.Model):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, text.WIDTH, PATCH, stride=PATCH)

    def encode(self, image):
        """One token for each patch. Each depends on the whole image, so images cannot be cut."""
        tokens = self.patches(image).flatten(1).T
        return torch.tanh(tokens + tokens.mean(0))


def token_count(image):
    return (image.shape[1] // PATCH) * (image.shape[2] // PATCH)


def make_batch(device, places=((0, 3, 8, 12), (0, 14, 12, 16), (1, 20, 8, 8))):
    """`places` has each image's row, first column, height and width."""
    tokens, labels = text.make_batch(device)
    generator = torch.Generator().manual_seed(1)
    images, mask = [], torch.zeros(tokens.shape, dtype=torch.bool)  # the mask stays on the host
    for row, column, height, width in places:
        images.append(torch.randn(3, height, width, generator=generator).to(device))
        mask[row, column : column + token_count(images[-1])] = True
    labels[:, :-1][mask[:, 1:]] = text.IGNORED  # placeholders are not predicted
    return tokens, labels, images, mask


def step(comm, model, tokens, labels, images, mask):
    layout = sequence.Layout(comm, tokens.shape[1])
    exchange = sequence.ImageExchange(layout, mask, [token_count(image) for image in images])
    encoded = [model.encode(images[i]) for i in exchange.images]
    embeddings = model.words(layout.shard(tokens))
    embeddings = exchange.merge(embeddings, torch.cat(encoded) if encoded else None)
    attention = partial(text.attend, layout, is_causal=True)
    logits = model(embeddings, layout.positions(tokens), attention)
    return text.backward(layout, model, logits, labels)


if __name__ == "__main__":
    with commlib.init() as comm:
        torch.manual_seed(0)  # the same weights on every rank
        model, batch = Model().to(comm.device), make_batch(comm.device)
        text.train(comm, model, "3 images", partial(step, comm, model, *batch))
