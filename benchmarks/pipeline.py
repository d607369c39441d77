"""A 1F1B training step, beside torch.distributed.pipelining.

    OMP_NUM_THREADS=1 mpirun -n 2 python benchmarks/pipeline.py

Both run the same GPT-2 stages on the same text, with a token-mean loss and tied embeddings, and
must find the same gradients. They take turns, and a step lasts until its slowest stage is done.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import cross_entropy, pad

import commlib
from commlib.pipeline import Runner

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import gpt2_stages
from pipeline_finetune import IGNORED, PASSAGES, next_token_loss

PEER = "torch.distributed.pipelining"
BACKENDS = ["mpi", "torch"]


def windows(tokens, lengths):
    """A micro-batch of running text for each length, with its labels."""
    text = torch.tensor(tokens * (2 + sum(lengths) // len(tokens)))
    inputs = text[: sum(lengths)][None].split(lengths, dim=1)
    return inputs, text[1 : sum(lengths) + 1][None].split(lengths, dim=1)


def our_step(comm, part, inputs, labels):
    runner = Runner(comm, part, loss=next_token_loss, tied=gpt2_stages.TIED)
    data = (inputs, labels, [each.numel() for each in labels]) if comm.rank == 0 else ()
    return lambda: runner.step(*data)


def peer_step(part, config, inputs, labels):
    """Padded once, outside the timing, with shapes declared and no outputs kept."""
    rank, size = dist.get_rank(), dist.get_world_size()
    longest, tokens = max(x.shape[1] for x in inputs), sum(y.numel() for y in labels)
    batch = torch.cat([pad(x, (0, longest - x.shape[1])) for x in inputs])
    target = torch.cat([pad(y, (0, longest - y.shape[1]), value=IGNORED) for y in labels])
    hidden = torch.empty(1, longest, config.n_embd, requires_grad=True)
    logits = torch.empty(1, longest, config.vocab_size, requires_grad=True)
    stage = PipelineStage(
        part,
        rank,
        size,
        torch.device("cpu"),
        input_args=batch[:1] if part.is_first else hidden,
        output_args=logits if part.is_last else hidden,
    )

    def loss(logits, labels):
        return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / tokens

    schedule = Schedule1F1B(stage, len(inputs), loss, scale_grads=False)
    ends = dist.new_group([0, size - 1])

    def step():
        arguments = [batch] if part.is_first else []
        schedule.step(*arguments, target=target if part.is_last else None, return_outputs=False)
        if part.is_first or part.is_last:
            dist.all_reduce(
                (part.embedding if part.is_first else part.head).weight.grad, group=ends
            )

    return step


def gradient_after(step, part):
    part.zero_grad()
    step()
    return torch.cat([each.grad.flatten() for each in part.parameters()])


def race(comm, part, steps, rounds):
    """The median seconds of each step."""
    expected = gradient_after(steps[PEER], part)
    for name, step in steps.items():
        error = (gradient_after(step, part) - expected).norm() / expected.norm()
        assert error < 1e-4, f"{name}'s gradients differ by {error:.1e}"
    seconds = {name: [] for name in steps}
    order = list(steps)
    for _ in range(rounds):
        order.append(order.pop(0))
        for name in order:
            part.zero_grad()
            comm.barrier()
            start = time.perf_counter()
            steps[name]()
            seconds[name].append(comm.all_reduce(time.perf_counter() - start, op="max"))
    return {name: statistics.median(each) for name, each in seconds.items()}


def start_torch(comm):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if comm.rank == 0 else None
    port = comm.broadcast(store.port if store else None)
    store = store or dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.world_size)


def main(comms, args):
    comm = comms[0]
    if not 2 <= comm.world_size <= args.micro_batches:
        return "Run this under mpirun, with from 2 ranks to as many as there are micro-batches."
    start_torch(comm)
    if args.distilgpt2:
        model, tokenizer = gpt2_stages.load(comm)
    else:
        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=256, n_layer=6, n_embd=args.width, n_head=4)
        model, tokenizer = transformers.GPT2LMHeadModel(config).eval(), gpt2_stages.Bytes()
    part = gpt2_stages.Part(model, comm.rank, comm.world_size)
    tokens = tokenizer.encode(" ".join(PASSAGES))
    count = args.micro_batches
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    mixed = torch.linspace(16, 256, count).round().int()[shuffled].tolist()
    report = print if comm.rank == 0 else lambda *_: None
    report(f"{comm.world_size} stages, {model.num_parameters() / 1e6:.1f}M parameters, on the CPU")
    for case, lengths, goal in ("fixed", [128] * count, 1.0), ("mixed", mixed, 1.3):
        data = windows(tokens, lengths)
        steps = {PEER: peer_step(part, model.config, *data)}
        steps |= {f"commlib on {each.backend}": our_step(each, part, *data) for each in comms}
        medians = race(comm, part, steps, args.rounds)
        report(f"\n{case} lengths {lengths}, medians of {args.rounds}")
        for name, seconds in medians.items():
            ratio = f"{medians[PEER] / seconds:.2f}x as fast (goal {goal}x)" * (name != PEER)
            report(f"  {name:30}{seconds * 1e3:9.1f} ms  {ratio}")
    dist.destroy_process_group()
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument(
        "--width", type=int, default=192, help="of the model, whose tokens are bytes"
    )
    parser.add_argument("--distilgpt2", action="store_true", help="that model instead; far slower")
    args = parser.parse_args()
    with ExitStack() as stack:
        problem = main([stack.enter_context(commlib.init(b, device="cpu")) for b in BACKENDS], args)
    sys.exit(problem)
