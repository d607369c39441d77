"""A tensor-parallel GPT-2 that takes its weights, in bfloat16, from fsdp_trainer.py.

commlib run -n 2 examples/tp_server.py 127.0.0.1:29600
"""

import argparse

import numpy as np
import torch
from torch.nn import functional

import commlib


class Server:
    """Each rank has some heads, some of the MLP's width and some of the vocabulary."""

    def __init__(self, comm, shapes, heads):
        if heads % comm.world_size:
            raise ValueError(f"{heads} heads cannot be shared among {comm.world_size} ranks")
        self.comm, self.heads = comm, heads // comm.world_size
        self.parts = {name: self.part(name, shape) for name, shape in shapes.items()}

    def share(self, length):
        return np.array_split(np.arange(length), self.comm.world_size)[self.comm.rank]

    def part(self, name, shape):
        if "c_attn" in name:  # the queries, keys and values lie side by side
            width = shape[-1] // 3
            index = np.s_[..., np.concatenate([self.share(width) + k * width for k in range(3)])]
        elif "c_fc" in name:
            index = np.s_[..., self.share(shape[-1])]
        elif name.endswith(("c_proj.weight", "wte.weight")):
            index = np.s_[self.share(shape[0]), :]
        else:
            index = np.s_[:]
        own = torch.empty(shape, device="meta")[index].shape
        blank = torch.full(own, torch.nan, dtype=torch.bfloat16, device=self.comm.device)
        return commlib.Part(blank, shape, index)

    def weight(self, name):
        """Sums are in float32, so that the logits can be checked closely."""
        return self.parts[f"transformer.{name}"].array.float()

    def norm(self, name, x):
        scale, shift = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return functional.layer_norm(x, scale.shape, scale, shift)

    def by_columns(self, name, x):
        return x @ self.weight(f"{name}.weight") + self.weight(f"{name}.bias")

    def by_rows(self, name, x):
        return self.comm.all_reduce(x @ self.weight(f"{name}.weight")) + self.weight(f"{name}.bias")

    def block(self, name, x):
        fused = self.by_columns(f"{name}.attn.c_attn", self.norm(f"{name}.ln_1", x))
        query, key, value = fused.view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.by_rows(f"{name}.attn.c_proj", mixed.transpose(0, 1).flatten(1))
        wide = self.by_columns(f"{name}.mlp.c_fc", self.norm(f"{name}.ln_2", x))
        return x + self.by_rows(f"{name}.mlp.c_proj", functional.gelu(wide, approximate="tanh"))

    def logits(self, tokens):
        words = self.weight("wte.weight")
        own = torch.from_numpy(self.parts["transformer.wte.weight"].index[0]).to(words.device)
        x = self.comm.all_reduce((tokens[:, None] == own).float() @ words)
        x += self.weight("wpe.weight")[: len(tokens)]
        for layer in range(sum(name.endswith("ln_1.weight") for name in self.parts)):
            x = self.block(f"h.{layer}", x)
        return self.comm.all_gather(self.norm("ln_f", x) @ words.T, dim=1)


def main(comm, both):
    server = None
    while True:
        try:
            order = both.broadcast()
        except commlib.PeerError:  # the trainer has ended
            return
        server = server or Server(comm, order["shapes"], order["heads"])
        both.reshard(out=server.parts, cast=True)
        logits = server.logits(order["prompt"].to(comm.device))
        if comm.rank == 0:
            both.send(logits, dst=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("address", help="where the trainer listens")
    address = parser.parse_args().address
    with commlib.init(timeout=120) as comm, comm.connect(address) as both:
        main(comm, both)
