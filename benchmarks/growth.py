"""Counts the messages that each collective costs a rank as the world grows, on `local`."""

import argparse

import numpy as np

from commlib.testing import run_ranks

KIB, MIB = 1 << 10, 1 << 20

# name: (the large size, the call). An array that every rank keeps a copy of per peer is smaller.
COLLECTIVES = {
    "barrier": (None, lambda comm, x: comm.barrier()),
    "broadcast": (4 * MIB, lambda comm, x: comm.broadcast(None if comm.rank else x)),
    "all_reduce": (4 * MIB, lambda comm, x: comm.all_reduce(x)),
    "reduce": (4 * MIB, lambda comm, x: comm.reduce(x)),
    "reduce_scatter": (4 * MIB, lambda comm, x: comm.reduce_scatter(x)),
    "all_gather": (256 * KIB, lambda comm, x: comm.all_gather(x)),
    "gather": (256 * KIB, lambda comm, x: comm.gather(x)),
    "scatter": (
        256 * KIB,
        lambda comm, x: comm.scatter(None if comm.rank else [x] * comm.world_size),
    ),
    "all_to_all": (256 * KIB, lambda comm, x: comm.all_to_all([x] * comm.world_size)),
}


def count(comm):
    counts = {}
    for name, (large, call) in COLLECTIVES.items():
        for nbytes in (256, large) if large else (0,):
            before = comm.stats()
            call(comm, np.ones(nbytes // 4, np.float32))
            after = comm.stats()
            counts[name, nbytes] = (
                after.messages_sent - before.messages_sent,
                after.messages_received - before.messages_received,
            )
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    worlds = {ranks: run_ranks(count, ranks) for ranks in parser.parse_args().ranks}
    print("### Messages per rank\n")
    print("The most that any rank sends / the most that any receives (the mean sent).\n")
    print("| collective | array |", " | ".join(f"{ranks} ranks" for ranks in worlds), "|")
    print("| --- " * (2 + len(worlds)) + "|")
    for name, nbytes in next(iter(worlds.values()))[0]:
        cells = []
        for by_rank in worlds.values():
            sent, received = np.array([counts[name, nbytes] for counts in by_rank]).T
            cells.append(f"{sent.max()} / {received.max()} ({sent.mean():.1f})")
        size = f"{nbytes // KIB} KiB" if nbytes >= KIB else f"{nbytes} B" if nbytes else ""
        print(f"| {name} | {size} |", " | ".join(cells), "|")
    print()


if __name__ == "__main__":
    main()
