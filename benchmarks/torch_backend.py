"""The backend of torch.distributed, beside gloo in the same processes.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 benchmarks/torch_backend.py
    OMP_NUM_THREADS=1 mpirun -n 2 python benchmarks/torch_backend.py

With shared memory off, commlib's bytes travel over gloo under torchrun, and over MPI under mpirun.
The groups take turns, and must compute the same values. A round lasts until its slowest rank is
done. Each ratio is the median, over the rounds, of gloo's time divided by commlib's.
"""

import argparse
import os
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import commlib.torch_backend  # noqa: F401

UNSHARED_GOAL = 0.9


def all_reduce(nbytes, repeats, group):
    x = torch.empty(nbytes // 4)

    def step():
        for _ in range(repeats - 1):
            dist.all_reduce(x, group=group)
        x[-1] = 1 + dist.get_rank()
        dist.all_reduce(x, group=group)
        return x[-1].item()

    return step, x.zero_, repeats


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, vocab_size=8000)
    return transformers.LlamaForCausalLM(config)


def training(model):
    """A step is a forward and a backward pass over 32 tokens on each rank."""
    tokens, weight = torch.arange(32)[None] + dist.get_rank(), next(model.parameters())

    def step():
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss.item(), getattr(weight.grad, "_local_tensor", weight.grad)[1, 0].item()

    return step, model.zero_grad, 1


def ddp(group):
    return training(DistributedDataParallel(llama(), process_group=group))


def fsdp2(group):
    model, mesh = llama(), DeviceMesh.from_group(group, "cpu")
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return training(model)


CASES = {
    "all_reduce of 1 KiB": (partial(all_reduce, 1 << 10, 300), 20),
    "all_reduce of 25 MiB": (partial(all_reduce, 25 << 20, 2), 2),
    "DDP step": (ddp, 1.05),
    "FSDP2 step": (fsdp2, 1.2),
}


def measure(make, groups, rounds):
    """Gives the seconds of one call, by group and round."""
    contestants = [make(group) for group in groups]
    seconds = torch.zeros(len(groups), 2 + rounds, dtype=torch.float64)
    for turn in range(2 + rounds):
        values = []
        for place in torch.arange(len(groups)).roll(turn).tolist():
            step, reset, calls = contestants[place]
            reset()
            dist.barrier(groups[place])
            start = time.perf_counter()
            values.append(step())
            seconds[place, turn] = (time.perf_counter() - start) / calls
        torch.testing.assert_close(values, values[:1] * len(values), rtol=1e-4, atol=1e-7)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds[:, 2:]  # the first two rounds only warm up


def verdict(gloo, ours, goal):
    ratio = statistics.median((gloo / ours).tolist())
    text = f"{ratio:.1f}x" if ratio >= 10 else f"{ratio:.2f}x"
    return f"{text if ratio >= goal else f'**{text}**'} | {goal}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    groups = [dist.group.WORLD]
    for shares in ("true", "false"):
        os.environ["COMMLIB_SHARED_MEMORY"] = shares
        groups.append(dist.new_group(backend="commlib"))
    unshared = f"no shared memory, over {groups[2].comm.backend}"
    lines = [f"| case | gloo | commlib | must reach | {unshared} | must reach |", "|---" * 6 + "|"]
    for name, (make, goal) in CASES.items():
        if options.only in name:
            gloo, shared, apart = measure(make, groups, options.rounds)
            ratios = f"{verdict(gloo, shared, goal)} | {verdict(gloo, apart, UNSHARED_GOAL)}"
            lines.append(f"| {name} | {gloo.median() * 1e3:.3g} ms | {ratios} |")
    if dist.get_rank() == 0:
        print("Times as fast as gloo; bold misses its goal.\n", *lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
