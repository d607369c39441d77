"""Trains a one-layer language model with ring attention.

    commlib run -n 2 examples/ring_attention.py
    commlib run -n 3 --backend torch examples/ring_attention.py

Each rank keeps its own queries, while the blocks of keys and values go round the ring. A block
moves on while the rank attends to it, and its gradients come back the same way. The model and the
losses are those of ulysses_attention.py, for any number of ranks.
"""

from functools import partial

import torch
from torch.nn.functional import cross_entropy
from ulysses_attention import IGNORED, Model, make_batch, sum_gradients, train

import commlib
from commlib import autograd, sequence


def ring_attention(layout, q, k, v, causal):
    """Takes this rank's tokens, as [batch, heads, tokens, width]."""
    comm = layout.comm
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
    positions = layout.positions(like=q)
    block = {"k": k, "v": v, "positions": positions}
    # A softmax that takes one block at a time: the highest score so far, and two running sums.
    peak = torch.full_like(q[..., :1], -torch.inf)
    weights, values = torch.zeros_like(peak), torch.zeros_like(q)
    for hops_left in reversed(range(comm.world_size)):
        if hops_left:
            coming, going = autograd.irecv(comm, before), autograd.isend(comm, block, after)
        scores = q @ block["k"].mT / q.shape[-1] ** 0.5
        if causal:
            scores = scores.masked_fill(block["positions"] > positions[:, None], -torch.inf)
        earlier, peak = peak, torch.cat([peak, scores.detach()], -1).amax(-1, keepdim=True)
        decay, shares = (earlier - peak).exp(), (scores - peak).exp()
        weights = decay * weights + shares.sum(-1, keepdim=True)
        values = decay * values + shares @ block["v"]
        if hops_left:
            block, _ = commlib.wait_all([coming, going])
    return values / weights


def step(comm, model, tokens, labels, causal):
    layout = sequence.Layout(comm, tokens.shape[1])
    attention, labels = partial(ring_attention, layout, causal=causal), layout.shard(labels)
    model.zero_grad()
    with autograd.Tape() as tape:
        logits = model(model.words(layout.shard(tokens)), layout.positions(tokens), attention)
        losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        loss = sequence.token_mean(layout, losses.view_as(labels), labels != IGNORED)
        tape.backward(loss)
    sum_gradients(comm, model)
    return loss.detach()


if __name__ == "__main__":
    with commlib.init() as comm:
        for causal in (True, False):
            torch.manual_seed(0)  # the same weights on every rank
            model, batch = Model().to(comm.device), make_batch(comm.device)
            train(comm, model, f"causal={causal}", partial(step, comm, model, *batch, causal))
