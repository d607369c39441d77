"""Trains a one-layer language model with each sequence split over the ranks.

    commlib run -n 2 examples/ulysses_attention.py
    commlib run -n 3 --backend torch examples/ulysses_attention.py

Neither the 37 tokens nor the 5 heads divide by the ranks. The losses are the same for any number.
"""

from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import commlib
from commlib import sequence

LENGTH, HEADS, WIDTH, VOCABULARY, IGNORED = 37, 5, 40, 50, -100

attend = sequence.wrap_attention(scaled_dot_product_attention)


class Model(nn.Module):
    """An ordinary model, which is given its positions and its attention function."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, embeddings, positions, attention):
        x = embeddings + self.places(positions)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, WIDTH // HEADS)).permute(2, 0, 3, 1, 4)
        return self.head(x + attention(q, k, v).transpose(1, 2).flatten(2))


def make_batch(device):
    """Labels are shifted here, before sharding, so that each shard's last token has one."""
    text = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    tokens, labels = text[:, :-1], text[:, 1:].clone()
    labels[0, :15] = IGNORED  # a prompt, so the shards count different numbers of tokens
    return tokens.to(device), labels.to(device)


def backward(layout, model, logits, labels):
    """Gives every rank the whole batch's loss and gradients."""
    labels = layout.shard(labels)
    losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    loss = sequence.token_mean(layout, losses.view_as(labels), labels != IGNORED)
    model.zero_grad()
    loss.backward()
    sum_gradients(layout.comm, model)
    return loss.detach()


def sum_gradients(comm, model):
    for parameter in model.parameters():
        if parameter.grad is None:  # unused on this rank, but the trees must match
            parameter.grad = torch.zeros_like(parameter)
    grads = [parameter.grad for parameter in model.parameters()]
    comm.all_reduce(grads, out=grads)


def step(comm, model, tokens, labels, causal):
    layout = sequence.Layout(comm, tokens.shape[1])
    attention = partial(attend, layout, is_causal=causal)
    logits = model(model.words(layout.shard(tokens)), layout.positions(tokens), attention)
    return backward(layout, model, logits, labels)


def train(comm, model, name, run_step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for number in range(3):
        loss = run_step()
        optimizer.step()
        if comm.rank == 0:
            print(f"{name}, step {number}: loss {loss:.5f}")


if __name__ == "__main__":
    with commlib.init() as comm:
        for causal in (True, False):
            torch.manual_seed(0)  # the same weights on every rank
            model, batch = Model().to(comm.device), make_batch(comm.device)
            train(comm, model, f"causal={causal}", partial(step, comm, model, *batch, causal))
