"""Where the time goes, in the cases that miss their goals with no shared memory.

mpirun -n 2 python benchmarks/costs.py [--rounds 41]

Raw calls take on commlib's duties one at a time, so each row shows what one duty costs.
"""

import argparse
import threading
import time
from pathlib import Path

import numpy as np
import torch
from mpi4py import MPI

import commlib
from commlib.arrays.memory import allocate
from commlib.cli.bench.gloo_peers import connected, dist

WORLD = MPI.COMM_WORLD
RANK, PEER = WORLD.rank, 1 - WORLD.rank
KIB = 1 << 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=41)
ROUNDS = parser.parse_args().rounds


def row(*cells):
    if RANK == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    if RANK == 0:
        print()
    row(*cells)
    row(*["---"] * len(cells))


def threads():
    """Processor microseconds and wake-ups so far: the caller's, gloo's, and the other threads'."""
    totals = np.zeros((3, 2))
    for task in Path("/proc/self/task").iterdir():
        nanoseconds, _, wakes = map(int, (task / "schedstat").read_text().split())
        is_gloo = "gloo" in (task / "comm").read_text()
        kind = 0 if int(task.name) == threading.get_native_id() else 1 if is_gloo else 2
        totals[kind] += (nanoseconds / 1000, wakes)
    return totals


def race(ways, calls):
    """For each way, the median round trip's microseconds and then its share of `threads`."""
    samples = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, (send, recv) in ways.items():
            before, kept = threads(), None  # a program holds one array while the next one comes
            WORLD.Barrier()
            start = time.perf_counter()
            for _ in range(calls):
                if RANK == 0:
                    send()
                kept = recv()
                if RANK == 1:
                    send()
            elapsed = (time.perf_counter() - start) * 1e6
            samples[name].append(np.append(elapsed, threads() - before) / calls)
            del kept
    return {name: np.median(measured, axis=0) for name, measured in samples.items()}


def on_mpi(comm, nbytes):
    x, out, header = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8), bytearray(32)

    def send_both():
        WORLD.Send(header, PEER)
        WORLD.Send(x, PEER)

    def recv_both(into):
        WORLD.Recv(header, PEER)
        WORLD.Recv(array := into(), PEER)
        return array

    ways = {
        "raw": (lambda: WORLD.Send(x, PEER), lambda: WORLD.Recv(out, PEER)),
        "raw, copied on each side": (
            lambda: WORLD.Send(x.tobytes(), PEER),
            lambda: WORLD.Recv(out, PEER) or out.copy(),
        ),
        "raw, after a header": (send_both, lambda: recv_both(lambda: out)),
        "the same, into a new array": (
            send_both,
            lambda: recv_both(lambda: allocate(x.shape, x.dtype)),
        ),
        "commlib, out=": (lambda: comm.send(x, PEER), lambda: comm.recv(PEER, out=out)),
        "commlib": (lambda: comm.send(x, PEER), lambda: comm.recv(PEER)),
    }
    copied = nbytes <= 64 * KIB  # commlib takes one way or the other
    unlike = ("raw, after", "the same") if copied else "raw, copied"
    alike = {name: way for name, way in ways.items() if not name.startswith(unlike)}
    medians = race(alike, 200 if copied else 40)
    return {name: f"{medians[name][0]:,.0f}" if name in medians else "" for name in ways}


def on_gloo(comm, nbytes):
    x, out, header = torch.ones(nbytes // 4), torch.ones(nbytes // 4), torch.ones(8)

    def send_both():
        for work in [dist.isend(header, PEER), dist.isend(x, PEER)]:
            work.wait()

    def send_sealed():
        send_both()
        dist.send(header, PEER)

    def recv_sealed():
        dist.recv(header, PEER)
        for work in [dist.irecv(out, PEER), dist.irecv(header, PEER)]:
            work.wait()

    ways = {
        "raw": (lambda: dist.send(x, PEER), lambda: dist.recv(out, PEER)),
        "raw, after a header": (send_both, lambda: (dist.recv(header, PEER), dist.recv(out, PEER))),
        "raw, with a header and a seal": (send_sealed, recv_sealed),
        "commlib": (lambda: comm.send(x, PEER), lambda: comm.recv(PEER)),
    }
    return race(ways, 15)


with commlib.init("mpi", shared_memory=False) as comm:
    sizes = (16, 64, 256, 1024)
    columns = [on_mpi(comm, size * KIB) for size in sizes]
    heading("`mpi`, µs", *(f"{size:,} KiB" for size in sizes))
    for name in columns[0]:
        row(name, *(column[name] for column in columns))

with commlib.init("torch", shared_memory=False) as comm, connected(comm):
    heading("gloo, µs (wake-ups)", "round trip", "caller", "gloo's threads", "other threads")
    for size in (256, 1024):
        for name, (elapsed, *rest) in on_gloo(comm, size * KIB).items():
            cells = [f"{cpu:,.0f} ({wakes:.1f})" for cpu, wakes in zip(rest[::2], rest[1::2])]
            row(f"{size:,} KiB, {name}", f"{elapsed:,.0f}", *cells)
