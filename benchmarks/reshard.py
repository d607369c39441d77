"""reshard beside its peers: distilgpt2's shapes, from 2 ranks cut by rows to 2 by rows and columns.

mpirun -n 4 python benchmarks/reshard.py [--goals | --scale 10]
python benchmarks/reshard.py --planner

With --goals, it leaves out the slow peers, and prints only the table of goals.
With --scale, it measures only commlib's extra memory, on that many copies of the model.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import commlib
from commlib.cli.bench import messages
from commlib.cli.bench.gloo_peers import connected
from commlib.reshard import homes, runs
from commlib.reshard.claims import Claim
from commlib.reshard.planner import Orders, Planner
from commlib.reshard.transfer import BATCH_BYTES, PIECE_BYTES, Schedule

ROUNDS = 7


def shapes():
    model = messages.distilgpt2("numpy")
    return {name: x.shape for name, x in {id(x): (n, x) for n, x in model.items()}.values()}


def target_dim(name, shape):
    return int(len(shape) == 2 and ("c_attn" in name or "c_fc" in name))


def bounds(length, half):
    return (0, (length + 1) // 2) if half == 0 else ((length + 1) // 2, length)


def shard(shape, dim, half, mesh, filled):
    """Row i, column j of the whole holds i + 7j, so any misplaced element shows."""
    ranges = [torch.arange(*(bounds(n, half) if d == dim else (n,))) for d, n in enumerate(shape)]
    values = torch.empty([len(each) for each in ranges]).fill_(-1)
    if filled:
        values.copy_(ranges[0] if len(shape) == 1 else ranges[0][:, None])
        values += 7 * ranges[1] if len(shape) == 2 else 0
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(values, mesh, [Shard(dim)], shape=shape, stride=stride)


class Job:
    def __init__(self, comm, scale):
        self.comm, self.is_source, self.half = comm, comm.rank < 2, comm.rank % 2
        meshes = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2, 3])]
        self.mesh = meshes[not self.is_source]
        self.shapes = {f"{n}.{name}": s for name, s in shapes().items() for n in range(scale)}
        self.state = dict(self.shards(self.is_source))
        self.expected = {} if self.is_source else dict(self.shards(True))

    def shards(self, filled):
        for name, shape in self.shapes.items():
            dim = 0 if self.is_source else target_dim(name, shape)
            yield name, shard(shape, dim, self.half, self.mesh, filled)

    def reshard(self, comm):
        comm.reshard(self.state) if self.is_source else comm.reshard(out=self.state)

    def needed(self):
        """Gives (peer, view) for each block of this rank's that another rank has or wants."""
        for name, shape in self.shapes.items():
            own = self.state[name].to_local()
            if not target_dim(name, shape):
                yield self.comm.rank ^ 2, own
                continue
            dim = int(self.is_source)
            for half in (0, 1):
                start, stop = bounds(shape[dim], half)
                yield half + 2 * self.is_source, own.narrow(dim, start, stop - start)

    def raw_gloo(self):
        start = dist.isend if self.is_source else dist.irecv
        for work in [start(view.contiguous(), peer) for peer, view in self.needed()]:
            work.wait()

    def raw_mpi(self):
        from mpi4py import MPI

        start = MPI.COMM_WORLD.Isend if self.is_source else MPI.COMM_WORLD.Irecv
        MPI.Request.Waitall([start(v.contiguous().numpy(), peer) for peer, v in self.needed()])

    def gather_and_broadcast(self):
        for name, shape in self.shapes.items():
            whole = self.state[name].full_tensor() if self.is_source else torch.empty(shape)
            if self.comm.rank != 1:
                dist.broadcast(whole, 0, self.receivers)
            if not self.is_source:
                own = whole.chunk(2, target_dim(name, shape))[self.half]
                self.state[name].to_local().copy_(own)

    def checkpoint(self):
        from torch.distributed import checkpoint

        folder = self.comm.broadcast(None if self.comm.rank else tempfile.mkdtemp(dir="/dev/shm"))
        options = {"checkpoint_id": folder, "process_group": self.mesh.get_group()}
        if self.is_source:
            checkpoint.save(self.state, **options)
        self.comm.barrier()
        if not self.is_source:
            checkpoint.load(self.state, **options)
        self.comm.barrier()
        if self.comm.rank == 0:
            shutil.rmtree(folder)

    def measure(self, way):
        """Gives the seconds and the extra MiB of the worst rank."""
        for tensor in [] if self.is_source else self.state.values():
            tensor.to_local().fill_(-1)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = peak()
        self.comm.barrier()
        start = time.perf_counter()
        way()
        figures = self.comm.all_reduce([time.perf_counter() - start, peak() - before], op="max")
        for name, expected in self.expected.items():
            assert torch.equal(self.state[name].to_local(), expected.to_local()), name
        return figures


def peak():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def stepped_slices(comm):
    """Gives the extra MiB for 2 million numbers, held round-robin in two parts."""
    whole, out = np.arange(2_000_000, dtype=np.float32), np.ones(2_000_000, np.float32)
    tracemalloc.start()  # the process's peak would hide memory that is used again
    comm.reshard([commlib.Part(whole[r::2], whole.shape, np.s_[r::2]) for r in (0, 1)], out=out)
    extra = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    assert (out == whole).all()
    return extra


def many_views(comm):
    """Gives the time for a buffer beside 500 views of it, over that for 50."""

    def seconds(count):
        flat, out = np.ones(16 * count), {0: np.zeros(16)}
        own = {"flat": flat} | dict(enumerate(flat.reshape(count, 16)))
        return seconds_of(lambda: comm.reshard(own, out=out, strict=False))

    return statistics.median(seconds(500) / seconds(50) for _ in range(ROUNDS))


def comparing(comm):
    """Gives the time to send the model from two replicas to a third rank, over that unchecked."""
    model = {name: torch.ones(shape) for name, shape in shapes().items() if comm.rank < 3}
    sides = {"out" if comm.rank == 2 else "obj": model}

    def seconds(check):
        comm.barrier()
        return comm.all_reduce(seconds_of(lambda: comm.reshard(**sides, check=check)), op="max")

    return statistics.median(seconds(True) / seconds(False) for _ in range(ROUNDS))


def goals(comm, times):
    checked, alone = comparing(comm), comm.split(None if comm.rank else 0)
    if alone is None:
        return
    with alone:
        views, stepped = many_views(alone), stepped_slices(alone)
    shared, off = (times[name] / times["raw MPI"] for name in ("`mpi`", "`mpi`, off"))
    gloo = times["`torch`, off"] / times["raw gloo"]
    raw = f"raw MPI {times['raw MPI'] * 1e3:.0f} ms, raw gloo {times['raw gloo'] * 1e3:.0f} ms"
    print(f"""
| case ({raw}) | measured | must reach | aim |
|---|---|---|---|
| 312 MiB against raw sends, `mpi` | {shared:.2f}x | 1.1x | 0.6x |
| the same with `shared_memory=False`, `mpi` / `torch` | {off:.2f}x / {gloo:.2f}x | 1.25x | 1.0x |
| extra memory for `np.s_[r::2]` of 2 million | {stepped:.0f} MiB | 64 MiB | 16 MiB |
| ten times the views of one buffer | {views:.1f}x | 15x | 10x |
| two replicas, against `check=False` | {checked:.2f}x | | |""")


def race(comm, scale, only_goals):
    job = Job(comm, scale)
    job.receivers = dist.new_group([0, 2, 3])
    ways = {}
    for backend in ("mpi", "torch"):
        for shared in (True, False):
            other = commlib.init(backend, shared_memory=shared)
            ways[f"`{backend}`" + ", off" * (not shared)] = lambda other=other: job.reshard(other)
    peers = {"raw MPI": job.raw_mpi, "raw gloo": job.raw_gloo}
    if not only_goals:
        peers["`full_tensor` and broadcast"] = job.gather_and_broadcast
        peers["distributed checkpoint"] = job.checkpoint
    ways |= peers if scale == 1 else {}
    rounds = [
        {n: job.measure(w) for n, w in ways.items()} for _ in range(ROUNDS if scale == 1 else 1)
    ]
    times = {name: statistics.median(each[name][0] for each in rounds) for name in ways}
    if comm.rank == 0 and not only_goals:
        shown = [name for name in peers if name in ways]
        print("| way | ms | first call | extra MiB |", *[f"over {name} |" for name in shown])
        for name, seconds in times.items():
            memory, first = max(each[name][1] for each in rounds), rounds[0][name][0]
            ratios = [f"{seconds / times[peer]:.3f} |" for peer in shown]
            print(f"| {name} | {seconds * 1e3:.0f} | {first * 1e3:.0f} | {memory:.0f} |", *ratios)
    if scale == 1:
        goals(comm, times)


def planner(tensors=1000, sources=256, targets=64, length=8192):
    """Times all that the busiest home does, if it is also a target: the most that any rank does."""
    size, shape = sources + targets, (length, length)
    encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode

    def claims(rank, numbers):
        parts, place = (sources, rank) if rank < sources else (targets, rank - sources)
        own = runs.span(place * length // parts, (place + 1) * length // parts)
        for number in numbers:
            cut = [runs.span(0, length)] * 2
            cut[rank >= sources and number % 2] = own  # half of the targets are cut by columns
            yield Claim(f'["{number}"]', rank, number, shape, "float32", [tuple(cut)], "mesh")

    def letters(rank, numbers):
        own = list(claims(rank, numbers))
        sides = (own, []) if rank < sources else ([], own)
        return {home: encode(each) for home, each in homes.by_home(sides, {}, size).items()}

    everyone = [letters(rank, range(tensors)) for rank in range(size)]
    seconds, orders = [], {}
    for home in everyone[0]:
        start = time.perf_counter()
        heard = {rank: decode(own[home], type=homes.Sides) for rank, own in enumerate(everyone)}
        homes.plan_paths(heard, {}, plan := Planner(home, False, True, PIECE_BYTES))
        orders[home] = {rank: encode(own) for rank, own in plan.orders.items()}[size - 1]
        seconds.append(time.perf_counter() - start)
    start = time.perf_counter()
    letters(size - 1, range(tensors))
    Schedule(size - 1, [decode(each, type=Orders) for each in orders.values()], BATCH_BYTES)
    own = time.perf_counter() - start
    print(
        f"planner: {max(seconds) + own:.2f} s ({max(seconds):.2f} as a home, {own:.2f} as a target)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--goals", action="store_true")
    parser.add_argument("--planner", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.planner:
        planner()
    else:
        os.environ.setdefault("COMMLIB_DEVICE", "cpu")
        with commlib.init("mpi") as world, connected(world):
            race(world, args.scale, args.goals)
