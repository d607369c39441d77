"""Data-parallel training that loses a rank, goes on, and takes a replacement. No checkpoint.

    commlib run -n 4 --keep-going examples/elastic_training.py

One rank kills itself with SIGKILL, and the first survivor then plays the cluster's scheduler: it
starts this script again with --join. With --victim -1, do both by hand.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
import zlib

import numpy as np

import commlib

TRUTH = np.linspace(-1, 1, 32)


def gradient(weights, step, rank):
    inputs = np.random.default_rng([step, rank]).normal(size=(64, len(TRUTH)))
    return inputs.T @ (inputs @ (weights - TRUTH)) / len(inputs)


def levelled(comm, state):
    """A failed step may have ended on some ranks only. All take the state that is furthest on."""
    root = int(np.argmax(comm.all_gather(state["step"])))
    return comm.broadcast(state if comm.rank == root else None, root=root)


def train_until_a_job_joins(comm, state, args):
    """Gives the joined communicator, or None at the end. Only whole steps reach `state`."""
    state |= levelled(comm, state)
    with comm.listen(args.address) as listener:
        if comm.rank == 0:
            print(f"{comm.world_size} ranks at step {state['step']}; join at {listener.address}")
            if comm.world_size < state["ranks"] and args.victim >= 0:
                subprocess.Popen([sys.executable, __file__, "--join", listener.address], env=ALONE)
        while state["step"] < state["steps"]:
            is_first = not (comm.previous_ranks or comm.remote_ranks)
            if is_first and (comm.rank, state["step"]) == (args.victim, 10):
                os.kill(os.getpid(), signal.SIGKILL)
            own = gradient(state["weights"], state["step"], comm.rank)
            weights = state["weights"] - 0.1 * comm.all_reduce(own, op="mean")
            state |= {"weights": weights, "step": state["step"] + 1}
            time.sleep(args.pause)
            if (both := listener.poll()) is not None:
                return both
            if comm.world_size < state["ranks"] and state["step"] == state["steps"] - 10:
                return listener.accept()  # so that even a short run sees the replacement
    return None


def main(first, args):
    state = {"step": -1}
    if not args.join:
        state = {"step": 0, "steps": args.steps, "ranks": first.world_size, "weights": 0 * TRUTH}
    comm = first.connect(args.join, on_peer_loss="isolate") if args.join else first
    while True:
        try:
            if (both := train_until_a_job_joins(comm, state, args)) is None:
                sums = comm.all_gather(zlib.crc32(state["weights"]))
                break
            comm = both
        except (commlib.PeerError, commlib.CommTimeout):
            comm = comm.shrink()
    if comm.rank == 0:
        error = np.abs(state["weights"] - TRUTH).max()
        verdict = "equal" if len(set(sums)) == 1 else "DIFFERENT"
        print(f"{comm.world_size} ranks end with {verdict} weights, {error:.0e} from the truth.")


ALONE = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0.02, help="seconds added to each step")
    parser.add_argument("--victim", type=int, default=2, help="the rank that is killed, or -1")
    parser.add_argument("--address", default="127.0.0.1:0", help="where replacements can join")
    parser.add_argument("--join", metavar="ADDRESS", help="be a replacement")
    args = parser.parse_args()
    with commlib.init(on_peer_loss="isolate", timeout=120) as first:
        main(first, args)
