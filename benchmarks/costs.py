"""Where the time goes, in the cases that miss their goals.

mpirun -n 2 python benchmarks/costs.py
"""

import threading
import time
import timeit
from pathlib import Path

import numpy as np
import torch

import commlib
from commlib.cli.bench.gloo_peers import connected, dist
from commlib.messaging.landing import Landing, Wanted
from commlib.messaging.parcel import Parcel
from commlib.wire.header import Layout
from commlib.wire.tree import Flat


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def steps(comm, make):
    """Microseconds for each step that a dict of 100 arrays goes through, with no transport."""
    tree, site = {f"layer{i}": make(256) for i in range(100)}, comm._endpoint.site()
    flat = Flat(tree)
    parcel = Parcel(flat, site, 1 << 30, None)
    layout, inline = parcel.layout, b"".join(parcel.packed)
    calls = (
        lambda: Flat(tree),
        lambda: Parcel(flat, site, 1 << 30, None),
        lambda: Landing(layout, Wanted(), site).deliver(inline, (), (), [], site),
        lambda: Layout(layout.header),
    )
    return [round(min(timeit.repeat(call, number=100, repeat=9)) * 1e4) for call in calls]


def threads():
    """Processor microseconds and wake-ups so far: the caller's, gloo's, and the other threads'."""
    totals = np.zeros((3, 2))
    for task in Path("/proc/self/task").iterdir():
        nanoseconds, _, wakes = map(int, (task / "schedstat").read_text().split())
        is_gloo = "gloo" in (task / "comm").read_text()
        kind = 0 if int(task.name) == threading.get_native_id() else 1 if is_gloo else 2
        totals[kind] += (nanoseconds / 1000, wakes)
    return totals


def round_trips(comm, label, nbytes, calls):
    x, out, peer = torch.ones(nbytes // 4), torch.ones(nbytes // 4), 1 - comm.rank
    ways = {
        "raw": (lambda: dist.send(x, peer), lambda: dist.recv(out, peer)),
        "commlib": (lambda: comm.send(x, peer), lambda: comm.recv(peer, out=out)),
    }
    samples = {name: [] for name in ways}
    for _ in range(9):
        for name, way in ways.items():
            first, second = way[::-1] if comm.rank else way
            comm.barrier()
            before, start = threads(), time.perf_counter()
            for _ in range(calls):
                first()
                second()
            elapsed = (time.perf_counter() - start) * 1e6
            samples[name].append(np.append(elapsed, threads() - before) / calls)
    for name, measured in samples.items():
        elapsed, *rest = np.median(measured, axis=0)
        cells = [f"{cpu:,.0f} ({wakes:.1f})" for cpu, wakes in zip(rest[::2], rest[1::2])]
        if comm.rank == 0:
            row(f"{label}, {name}", f"{elapsed:,.0f}", *cells)


with commlib.init("torch") as comm, connected(comm):
    if comm.rank == 0:
        row("100 x 1 KiB, µs", "walk the tree", "pack", "unpack", "a new header, on each side")
        row(*["---"] * 5)
        row("NumPy", *steps(comm, lambda n: np.ones(n, np.float32)))
        row("torch", *steps(comm, torch.ones))
        print()
        row("gloo, µs (wake-ups)", "round trip", "caller", "gloo's threads", "other threads")
        row(*["---"] * 5)
    round_trips(comm, "1 KiB", 1 << 10, 300)
    round_trips(comm, "1 MiB", 1 << 20, 50)
