"""Answers sums with the newest weights of grpo_trainer.py, and sends back the scored answers.

python examples/grpo_rollouts.py 127.0.0.1:29600
torchrun --nproc-per-node 2 examples/grpo_rollouts.py 127.0.0.1:29600    # tensor parallel
"""

import re
import sys
from contextlib import suppress

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import commlib
from commlib import weights

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = [(a, b) for a in (2, 3, 4) for b in (2, 3, 4)]
GROUP, TOKENS = 4, 3  # answers to each sum, and tokens in each answer


def reward(answer, total):
    """1 if the answer starts with the right number."""
    return float(bool(re.match(rf"\s*{total}(?!\d)", answer)))


def rollouts(model, tokenizer):
    pairs = [pair for pair in SUMS for _ in range(GROUP)]
    prompts = tokenizer([f"The sum of {a} and {b} is" for a, b in pairs], return_tensors="pt")
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": TOKENS, "eos_token_id": None}
    made = model.generate(**prompts, **sampling, return_dict_in_generate=True, output_scores=True)
    answers = tokenizer.batch_decode(made.sequences[:, -TOKENS:])
    rewards = [reward(answer, a + b) for answer, (a, b) in zip(answers, pairs)]
    return {
        "tokens": made.sequences,
        "log_probs": model.compute_transition_scores(made.sequences, made.scores, None, True),
        "rewards": torch.tensor(rewards).view(-1, GROUP),
    }


def main(comm, address, name=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    if comm.world_size > 1:  # the MLPs are split; this model's nine heads cannot be halved
        plan = {
            "model.layers.*.mlp.gate_proj": ColwiseParallel(),
            "model.layers.*.mlp.up_proj": ColwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
        }
        parallelize_module(model, init_device_mesh("cpu", (comm.world_size,)), plan)
    torch.manual_seed(comm.broadcast(None if comm.rank else torch.seed()))  # ranks sample alike

    with weights.Subscriber(comm, address, out=model, cast=True, name=name) as subscriber:
        version = -1
        while True:
            version = subscriber.update(at_least=version + 1)
            batch = rollouts(model, tokenizer)
            if comm.rank == 0:
                with suppress(commlib.PeerError):  # the trainer has gone
                    subscriber.send(batch | {"version": version})


if __name__ == "__main__":
    with commlib.init(device="cpu") as comm:
        main(comm, *sys.argv[1:])
