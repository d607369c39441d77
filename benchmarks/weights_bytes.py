"""The bytes that the feed sends for one AdamW step of SmolLM2-135M, beside two other encodings.

python benchmarks/weights_bytes.py [--plot docs/weights.png]

The feed's figure is its `bytes_sent`, which includes the hashes. The others are bare data.
"""

import argparse
import copy

import numpy as np
import torch
import zstandard
from weights_model import Training

import commlib
from commlib import weights

GOAL_RATE = 1e-6
RATES = [GOAL_RATE] * 3 + [1e-8, 1e-7, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 1e-2]
NAMES = ["commlib", "int32 indices and values", "XOR and zstd"]


def bits(model):
    return [p.detach().bfloat16().view(torch.int16).flatten().numpy() for p in model.parameters()]


def measure(tiny):
    """Gives the model's bytes, and for each step its rate, the share changed, and three sizes."""
    training, rows = Training(tiny), []
    served, old = copy.deepcopy(training.model).bfloat16(), bits(training.model)
    with (
        commlib.init("local") as trainer,
        commlib.init("local") as server,
        weights.Publisher(trainer, "127.0.0.1:0", dtype="bfloat16") as publisher,
        weights.Subscriber(server, publisher.address, out=served) as subscriber,
    ):
        subscriber.update(at_least=publisher.publish(training.model))
        for rate in RATES:
            training.step(rate)
            before = publisher.subscribers()[0].bytes_sent
            subscriber.update(at_least=publisher.publish(training.model))
            sent, new = publisher.subscribers()[0].bytes_sent - before, bits(training.model)
            assert all(map(np.array_equal, new, bits(served)))
            count = sum(np.count_nonzero(a != b) for a, b in zip(old, new))
            xor = sum(len(zstandard.compress((a ^ b).data, 1)) for a, b in zip(old, new))
            rows.append((rate, count / sum(map(len, new)), sent, 6 * count, xor))
            old = new
    return sum(each.nbytes for each in old), rows


def plot(whole, rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    _, shares, *sizes = np.array(sorted(rows, key=lambda row: row[1])).T
    axes.axhline(whole / 2**20, color="grey", linestyle=":", label="the whole model")
    for name, size, marker in zip(NAMES, sizes, "os^"):
        axes.loglog(100 * shares, size / 2**20, marker=marker, markersize=4, label=name)
    axes.set(xlabel="weights that changed, %", ylabel="MiB for one step")
    axes.set_title("SmolLM2-135M in bfloat16, AdamW at rates from 1e-8 to 1e-2", fontsize=10)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", help="save a plot of bytes against the share that changed")
    parser.add_argument("--tiny", action="store_true", help="a small model with random weights")
    args = parser.parse_args()
    whole, rows = measure(args.tiny)
    print(
        f"| rate | changed | commlib, MiB | times fewer than the whole | than {NAMES[1]} ", end=""
    )
    print(f"| than {NAMES[2]} |\n{'|---' * 6}|")
    for rate, share, sent, *peers in rows:
        ratios = " | ".join(f"{size / sent:.2f}" for size in (whole, *peers))
        print(f"| {rate:g} | {share:.3%} | {sent / 2**20:.2f} | {ratios} |")
    sent, *peers = np.sum([row[2:] for row in rows if row[0] == GOAL_RATE], axis=0)
    for name, size, goal in zip(NAMES[1:], peers, (3, 1.4)):
        verdict = "met" if size / sent >= goal else "MISSED"
        print(f"At {GOAL_RATE:g}: {size / sent:.2f}x fewer than {name}; goal {goal}x {verdict}")
    if args.plot:
        plot(whole, rows, args.plot)


if __name__ == "__main__":
    main()
