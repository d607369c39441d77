"""How cost grows: with ten times the leaves or requests, and with the ranks, on `local`.

python benchmarks/scaling.py [--ranks 16 64 256]

The ranks are threads that share one interpreter, so a time for the whole job is divided by their
number to give one rank's share.
"""

import argparse
import threading
import time

import numpy as np

import commlib
from commlib.testing import run_ranks

ROUNDS = 5
LARGE = np.ones(65_537, np.uint8)


def tree(count):
    return {f"layer{n}.weight": np.ones(16, np.float32) for n in range(count)}


def send_tree(comm, count):
    message = tree(count)
    return lambda: comm.sendrecv(message, 1 - comm.rank, 1 - comm.rank)


def send_tree_into_out(comm, count):
    message = tree(count)
    return lambda: comm.sendrecv(message, 1 - comm.rank, 1 - comm.rank, out=message)


def reduce_tree(comm, count):
    message = tree(count)
    return lambda: comm.all_reduce(message)


def drain_requests(comm, count):
    def run():
        pending = [comm.irecv(0, tag=tag) for tag in range(count * comm.rank)]
        for tag in reversed(range(count * (1 - comm.rank))):
            comm.send(tag, 1, tag=tag)
        while pending:
            _, pending = commlib.wait_any(pending)

    return run


def large_requests(comm, count):
    def run():
        if comm.rank:
            commlib.wait_all([comm.irecv(0, out=LARGE) for _ in range(count)])
        else:
            commlib.wait_all([comm.isend(LARGE, 1) for _ in range(count)])

    return run


def cancel_requests(comm, count):
    return lambda: [each.cancel() for each in [comm.irecv(0) for _ in range(count)][::-1]]


SIZES = {
    "leaves in a message": send_tree,
    "leaves into `out`": send_tree_into_out,
    "leaves in an all_reduce": reduce_tree,
    "requests, drained by `wait_any`": drain_requests,
    "requests of 64 KiB, all pending": large_requests,
    "requests, cancelled": cancel_requests,
}


def fastest(comm, run):
    times = []
    for _ in range(ROUNDS):
        comm.barrier()
        start = time.perf_counter()
        run()
        comm.barrier()
        times.append(time.perf_counter() - start)
    return min(times)


def sizes():
    print("### Ten times the size\n\n| case | 1,000 | 10,000 | ratio (goal: about 10) |")
    print("| --- " * 4 + "|")
    for name, make in SIZES.items():
        usual, tenfold = run_ranks(
            lambda comm, make=make: [fastest(comm, make(comm, n)) for n in (1000, 10_000)], 2
        )[0]
        print(f"| {name} | {usual * 1e3:.1f} ms | {tenfold * 1e3:.1f} ms | {tenfold / usual:.1f} |")


def life(ranks):
    """Gives the job's processor seconds for each phase."""
    marks = [time.process_time()]
    together = threading.Barrier(ranks, lambda: marks.append(time.process_time()))

    def run(comm):
        phases = (
            lambda: None,
            lambda: time.sleep(1),
            lambda: comm.all_reduce(np.ones(4)),
            lambda: comm.all_to_all([1] * ranks),
            comm.close,
        )
        for phase in phases:
            phase()
            together.wait()

    run_ranks(run, ranks)
    return np.diff(marks)


def worlds(counts):
    print("\n### Ranks\n\nProcessor milliseconds for each rank.\n")
    print("| ranks | `init` | idling for 1 s | small all_reduce | small all_to_all | `close` |")
    print("| --- " * 6 + "|")
    for ranks in counts:
        print(f"| {ranks} |", " | ".join(f"{s * 1e3 / ranks:.1f}" for s in life(ranks)), "|")
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256])
    chosen = parser.parse_args().ranks
    sizes()
    worlds(chosen)
