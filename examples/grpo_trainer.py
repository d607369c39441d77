"""Teaches SmolLM2-135M to answer sums, with GRPO under FSDP2, from grpo_rollouts.py's answers.

torchrun --nproc-per-node 2 examples/grpo_trainer.py --address 127.0.0.1:29600
"""

import argparse
import time
from contextlib import suppress

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import commlib
from commlib import weights

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE, CLIP = 2e-5, 0.2


def arrived(publisher, waits):
    """Lists the batches that have come, each with its sender's name."""
    batches = [publisher.recv()] if waits else []
    with suppress(commlib.CommTimeout):
        while True:
            batches.append(publisher.recv(timeout=0))
    return batches


def report(step, seconds, fresh):
    text = "no new answers, so it used the last again"
    if fresh:
        reward = torch.cat([batch["rewards"] for _, batch in fresh]).mean()
        origins = ", ".join(f"{name} (version {batch['version']})" for name, batch in fresh)
        text = f"reward {reward:.2f} from {origins}"
    print(f"Step {step}, {seconds:.1f} s: {text}", flush=True)


def loss_of(model, comm, batches):
    """Each answer counts by how much better it is than the others to the same sum."""
    rewards, tokens, old = (
        torch.cat([batch[key] for _, batch in batches])
        for key in ("rewards", "tokens", "log_probs")
    )
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    own = slice(comm.rank, None, comm.world_size)
    tokens, old, advantages, length = (
        tokens[own],
        old[own],
        advantages.view(-1, 1)[own],
        old.size(1),
    )
    logits = model(tokens[:, :-1], logits_to_keep=length, use_cache=False).logits
    new = logits.log_softmax(-1).gather(-1, tokens[:, -length:, None])[..., 0]
    ratio = (new - old).exp()  # which corrects for answers from older weights
    return -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


def main(comm, address, steps):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (comm.world_size,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)

    with weights.Publisher(comm, address, dtype="bfloat16") as publisher:
        publisher.publish(model, version=0)
        if comm.rank == 0:
            print(f"Rollout jobs can connect at {publisher.address}", flush=True)
        batches = []
        for step in range(1, steps + 1):
            start = time.monotonic()
            fresh = comm.broadcast(None if comm.rank else arrived(publisher, waits=not batches))
            batches = fresh or batches  # so only the first step waits for a rollout job
            loss_of(model, comm, batches).backward()
            optimizer.step()
            optimizer.zero_grad()
            publisher.publish(model, version=step)
            if comm.rank == 0:
                report(step, time.monotonic() - start, fresh)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default="127.0.0.1:0", help="where rollout jobs can connect")
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()
    with commlib.init(device="cpu") as comm:
        dist.init_process_group("gloo")
        main(comm, args.address, args.steps)
    dist.destroy_process_group()
