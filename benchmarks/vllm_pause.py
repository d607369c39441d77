"""How long an update pauses a real vLLM server, beside one plain copy of the server's weights.

scripts/vllm-check --benchmark [--whole]

The model has the shapes of SmolLM2-135M, in bfloat16, with random weights. One worker serves it, on
one torch thread. An update, a bare pause and a copy take turns, and each figure is a median.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path += [str(Path(__file__).parent.parent / each) for each in ("tests", "tests/vllm_server")]

from vllm_checkpoints import CONFIGS, save, tensors
from vllm_servers import FLAG, SECRET, Server

import commlib
from commlib import weights

SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
SIZES |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
ROUNDS, WARM_UP, MIB = 11, 2, 1 << 20


def one_round(server, publisher, model):
    """Gives seconds: for each route of an update, for all of it, for a bare pause, for a copy."""
    for each in model.values():
        each.view(-1)[::200].neg_()
    server.probe("calls")
    publisher.publish(model)
    publisher.wait()
    calls = {route: (start, end) for route, start, end in server.probe("calls")[0]}
    times = {route: end - start for route, (start, end) in calls.items()}
    times["paused"] = calls["resume"][1] - calls["pause"][0]
    start = time.perf_counter()
    server.post("pause?mode=keep")
    server.post("resume")
    return times | {"bare": time.perf_counter() - start, "copy": server.probe("time_copy")[0][0]}


def measure(server, model):
    with (
        commlib.init("local") as comm,
        weights.Publisher(comm, "127.0.0.1:0", secret=SECRET) as publisher,
    ):
        weights.attach_vllm(publisher, server.url)
        before = server.probe("memory")[0][0]
        for _ in range(WARM_UP):
            model["model.norm.weight"].neg_()
            publisher.publish(model)
            publisher.wait()
        growth = server.probe("memory")[0][1] - before
        rounds = [one_round(server, publisher, model) for _ in range(ROUNDS)]
    return {key: 1e3 * median(each[key] for each in rounds) for key in rounds[0]}, growth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", action="store_true", help="leave vLLM with no load plan")
    env = {"VLLM_RELOAD_MODE": "layerwise"} if parser.parse_args().whole else {}
    config = CONFIGS["dense"] | SIZES
    model = {name: each.bfloat16() for name, each in tensors(config, 0).items()}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = save(Path(folder, "model"), config, model)
        server = Server(checkpoint, 1, [*FLAG, "--dtype", "bfloat16"], env)
        try:
            ms, growth = measure(server, model)
        finally:
            server.kill()
    extra, nbytes = ms["paused"] - ms["bare"], sum(each.nbytes for each in model.values())
    ratio = extra / ms["copy"]
    print("| paused, ms | vLLM's own pause and resume | the rest | a plain copy | ratio | goal |")
    print("|---|---|---|---|---|---|")
    cells = [f"{each:.0f}" for each in (ms["paused"], ms["bare"], extra, ms["copy"])]
    print(f"| {' | '.join(cells)} | {ratio:.2f} | 1.5{', missed' * (ratio > 1.5)} |\n")
    print("ms:", ", ".join(f"{key} {each:.1f}" for key, each in ms.items()))
    print(f"The worker's memory grew by {growth / MIB:.0f} MiB, for {nbytes / MIB:.0f} of weights.")


if __name__ == "__main__":
    main()
