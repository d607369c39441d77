"""Fine-tunes distilgpt2 in pipeline stages, on passages of mixed lengths.

    commlib run -n 2 examples/pipeline_finetune.py
    commlib run -n 4 examples/pipeline_finetune.py --tiny --replicas 2

Each micro-batch is only as long as its own longest passage, and only the first stage has the text.
"""

import argparse
from pathlib import Path

import gpt2_stages
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import commlib
from commlib.pipeline import Runner, Stage

PASSAGES = Path(__file__).with_name("passages.txt").read_text().strip().split("\n\n")
IGNORED = -100  # cross_entropy skips this label
LONGEST = 256


def micro_batches(tokenizer, passages, size, device):
    """The inputs, the labels and the number of tokens of each micro-batch."""
    rows = [torch.tensor(tokenizer.encode(text)[: LONGEST + 1]) for text in passages]
    inputs, labels, counts = [], [], []
    for start in range(0, len(rows), size):
        group = rows[start : start + size]
        inputs.append(pad_sequence([row[:-1] for row in group], True).to(device))
        labels.append(pad_sequence([row[1:] for row in group], True, IGNORED).to(device))
        counts.append(sum(len(row) - 1 for row in group))
    return inputs, labels, counts


def next_token_loss(logits, labels):
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)


def train(comm, model, tokenizer, args):
    """After each step, gives this rank's part of the model, the loss and the gradient's norm."""
    with comm.mesh(dp=args.replicas, pp=-1) as mesh:
        pp, dp = mesh["pp"], mesh["dp"]
        part = gpt2_stages.Part(model, pp.rank, pp.world_size).to(comm.device)
        del model
        runner = Runner(
            pp,
            part,
            loss=next_token_loss,
            schedule=args.schedule,
            tied=gpt2_stages.TIED,
            replicas=dp,
        )
        optimizer = torch.optim.AdamW(part.parameters(), lr=args.learning_rate)
        data = ()
        if Stage(pp).is_first:
            own = PASSAGES[: args.passages][dp.rank :: dp.world_size]
            data = micro_batches(tokenizer, own, args.micro_batch_size, comm.device)
        for _ in range(args.steps):
            optimizer.zero_grad()
            loss = runner.step(*data)
            norm = runner.clip_grad_norm(1.0)
            optimizer.step()
            yield part, loss, norm


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=positive, default=3)
    parser.add_argument("--passages", type=positive, default=4, help=f"at most {len(PASSAGES)}")
    parser.add_argument("--micro-batch-size", type=positive, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--schedule", choices=["1f1b", "gpipe"], default="1f1b")
    parser.add_argument("--replicas", type=positive, default=1, help="copies of the pipeline")
    parser.add_argument("--tiny", action="store_true", help="a tiny model with random weights")
    parser.add_argument("--config", help="a TOML, JSON or YAML file of commlib's options")
    return parser.parse_args(argv)


if __name__ == "__main__":
    args = arguments()
    with commlib.init(config=args.config) as comm:
        # Only train keeps the model, so that it can let go of the other stages' layers.
        steps = train(comm, *gpt2_stages.load(comm, args.tiny), args)
        for step, (_, loss, norm) in enumerate(steps, 1):
            if comm.rank == 0:
                print(f"step {step}: loss {loss:.4f}, gradient norm {norm:.2f}", flush=True)
