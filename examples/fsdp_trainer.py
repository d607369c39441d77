"""Fine-tunes distilgpt2 under FSDP2, and updates every server that connects after each step.

    torchrun --nproc-per-node 2 examples/fsdp_trainer.py --address 127.0.0.1:29600

tp_server.py is such a server, and train_and_serve.py starts both.
"""

import argparse
import copy
import itertools
from collections import Counter
from pathlib import Path

import gpt2_stages
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import commlib

PROMPT = "The river rose in the night, and"
TOKENS, TOLERANCE = 32, 2e-3


class Trainer:
    def __init__(self, comm, tiny):
        self.comm = comm
        self.model, tokenizer = gpt2_stages.load(comm, tiny)
        self.model.to(comm.device)
        self.alone = None if comm.rank else copy.deepcopy(self.model)
        text = tokenizer.encode(Path(__file__).with_name("passages.txt").read_text("utf-8"))
        self.batches = torch.tensor(text, device=comm.device).unfold(0, TOKENS, TOKENS)
        self.prompt = torch.tensor(tokenizer.encode(PROMPT))
        self.layout = {
            "heads": self.model.config.n_head,
            "shapes": {name: tuple(p.shape) for name, p in self.model.named_parameters()},
        }
        mesh = init_device_mesh(self.batches.device.type, (comm.world_size,))
        for module in [*self.model.transformer.h, self.model]:
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def step(self, number):
        tokens = self.batches[(number * self.comm.world_size + self.comm.rank) % len(self.batches)]
        logits = self.model(tokens[None]).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], tokens[1:])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.comm.all_reduce(loss.item(), op="mean")

    @torch.no_grad()
    def logits_of_one_process(self):
        """Only to check the servers: torch gathers each weight whole, on rank 0."""
        for name, parameter in self.model.named_parameters():
            whole = parameter.full_tensor()
            if self.alone is not None:
                self.alone.get_parameter(name).copy_(whole.bfloat16())
        prompt = self.prompt[None].to(self.comm.device)
        return None if self.alone is None else self.alone(prompt).logits[0]

    def update(self, both):
        """Gives the server's logits for the prompt, on rank 0."""
        both.broadcast(None if both.rank else {"prompt": self.prompt, **self.layout})
        both.reshard(self.model, cast=True)
        return None if both.rank else both.recv(both.remote_ranks[0], device=self.comm.device)


def main(comm, listener, args):
    def say(text):
        if comm.rank == 0:
            print(text, flush=True)

    trainer, servers, updates = Trainer(comm, args.tiny), {}, Counter()
    numbers, expected = itertools.count(1), trainer.logits_of_one_process()
    say(f"Servers can connect at {listener.address}")
    for step in itertools.count(1):
        say(f"Step {step}: loss {trainer.step(step):.3f}")
        before, expected = expected, trainer.logits_of_one_process()
        if (both := listener.poll()) is not None:
            servers[next(numbers)] = both
        for number, both in list(servers.items()):
            try:
                logits = trainer.update(both)
            except (commlib.PeerError, commlib.CommTimeout):
                say(f"  Server {number} is lost.")
                servers.pop(number).close()
                continue
            updates[number] += 1
            if comm.rank == 0:
                error, change = ((x - expected).abs().max() for x in (logits, before))
                say(f"  Server {number} is {error:.0e} from one process; a step made {change:.0e}.")
                assert error < TOLERANCE, "the server's logits are wrong"
        is_done = sum(count >= args.updates for count in updates.values()) >= args.servers
        if comm.broadcast(None if comm.rank else is_done):
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default="127.0.0.1:0", help="where servers can connect")
    parser.add_argument("--servers", type=int, default=2, help="end once this many servers ...")
    parser.add_argument("--updates", type=int, default=3, help="... have had this many updates")
    parser.add_argument("--tiny", action="store_true", help="a small model with random weights")
    args = parser.parse_args()
    with commlib.init(timeout=120) as comm, comm.listen(args.address) as listener:
        # After init, which has chosen this rank's GPU, and lets NCCL work if ranks share one.
        dist.init_process_group("gloo" if comm.device == "cpu" else "nccl")
        main(comm, listener, args)
    dist.destroy_process_group()
