"""Generates text with distilgpt2 split over the ranks.

    commlib run -n 2 examples/generate.py --prompt "The library opened at nine, and"
    commlib run -n 2 --backend torch examples/generate.py

The hidden states grow by one position with every token, and no receiver is told their shape.
"""

import argparse
import sys

import gpt2_stages
import torch

import commlib


@torch.no_grad()
def generate(comm, part, prompt, count):
    """On rank 0, the prompt's tokens and `count` more. Also the shapes that this rank received."""
    first, last = 0, comm.world_size - 1
    tokens, shapes = list(prompt), []
    for _ in range(count):
        if comm.rank == first:
            x = torch.tensor([tokens], device=comm.device)
        else:
            x = comm.recv(src=comm.rank - 1)
            shapes.append(tuple(x.shape))
        x = part(x)
        if comm.rank == last:
            comm.send(x[0, -1].argmax().item(), dst=first)
        else:
            comm.send(x, dst=comm.rank + 1)
        if comm.rank == first:
            tokens.append(comm.recv(src=last))
    return tokens, shapes


@torch.no_grad()
def generate_alone(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        logits = model(torch.tensor([tokens], device=model.device)).logits
        tokens.append(logits[0, -1].argmax().item())
    return tokens


def main(comm, args):
    model, tokenizer = gpt2_stages.load(comm, args.tiny)
    prompt = tokenizer.encode(args.prompt)
    if not (prompt and 0 < args.tokens <= model.config.n_positions - len(prompt)):
        return (
            f"The prompt has {len(prompt)} tokens and --tokens is {args.tokens}. Each must be at "
            f"least 1, and together at most {model.config.n_positions}."
        )
    part = gpt2_stages.Part(model, comm.rank, comm.world_size).to(comm.device)
    tokens, shapes = generate(comm, part, prompt, args.tokens)
    shapes = comm.gather(shapes)
    if comm.rank == 0:
        print(f"{comm.world_size} ranks on {comm.backend}, {comm.device}")
        if shapes[-1]:
            print(f"Hidden states passed in shapes from {shapes[-1][0]} to {shapes[-1][-1]}.")
        print(f"Text: {tokenizer.decode(tokens)!r}")
        expected = generate_alone(model.to(comm.device), prompt, args.tokens)
        if tokens != expected:
            return f"The tokens differ from one process's: {tokenizer.decode(expected)!r}"
        print("The tokens equal one process's.")
    return None


def arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", default="The best way to learn a new language is")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--tiny", action="store_true", help="a tiny model with random weights")
    parser.add_argument("--config", help="a TOML, JSON or YAML file of commlib's options")
    return parser.parse_args(argv)


if __name__ == "__main__":
    args = arguments()
    with commlib.init(config=args.config) as comm:
        problem = main(comm, args)
    sys.exit(problem)
