"""reshard beside its peers: distilgpt2's shapes, from 2 ranks cut by rows to 2 by rows and columns.

mpirun -n 4 python benchmarks/reshard.py [--scale 10]
python benchmarks/reshard.py --planner

With --scale, it measures only commlib's extra memory, on that many copies of the model.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import commlib
from commlib.cli.bench import messages
from commlib.cli.bench.gloo_peers import connected
from commlib.reshard import call, runs
from commlib.reshard.planner import Claim, Plan
from commlib.reshard.transfer import PIECE_BYTES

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
        for name, expected in self.shards(True):
            assert torch.equal(self.state[name].to_local(), expected.to_local()), name
        return figures


def peak():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def race(comm, scale):
    job = Job(comm, scale)
    job.receivers = dist.new_group([0, 2, 3])
    ways = {}
    for backend in ("mpi", "torch"):
        for shared in (True, False):
            other = commlib.init(backend, shared_memory=shared)
            ways[f"`{backend}`" + ", off" * (not shared)] = lambda other=other: job.reshard(other)
    peers = {
        "raw MPI": job.raw_mpi,
        "raw gloo": job.raw_gloo,
        "`full_tensor` and broadcast": job.gather_and_broadcast,
        "distributed checkpoint": job.checkpoint,
    }
    ways |= peers if scale == 1 else {}
    rounds = [
        {n: job.measure(w) for n, w in ways.items()} for _ in range(ROUNDS if scale == 1 else 1)
    ]
    times = {name: statistics.median(each[name][0] for each in rounds) for name in ways}
    if comm.rank == 0:
        shown = [name for name in peers if name in ways]
        print("| way | ms | first call | extra MiB |", *[f"over {name} |" for name in shown])
        for name, seconds in times.items():
            memory, first = max(each[name][1] for each in rounds), rounds[0][name][0]
            ratios = [f"{seconds / times[peer]:.3f} |" for peer in shown]
            print(f"| {name} | {seconds * 1e3:.0f} | {first * 1e3:.0f} | {memory:.0f} |", *ratios)


def planner(tensors=1000, sources=256, targets=64, length=8192):
    """Times all that the busiest home does, if it is also a target: the most that any rank does."""
    size, shape = sources + targets, (length, length)

    def claims(rank, numbers):
        parts, place = (sources, rank) if rank < sources else (targets, rank - sources)
        own = runs.span(place * length // parts, (place + 1) * length // parts)
        for number in numbers:
            cut = [runs.span(0, length)] * 2
            cut[rank >= sources and number % 2] = own  # half of the targets are cut by columns
            yield Claim(f'["{number}"]', rank, number, shape, "float32", [tuple(cut)], "mesh")

    def letters(rank, numbers):
        own = list(claims(rank, numbers))
        return call.letters_home(*((own, []) if rank < sources else ([], own)), size)

    everyone = [letters(rank, range(tensors)) for rank in range(size)]
    seconds, orders = [], {}
    for home in everyone[0]:
        start = time.perf_counter()
        heard = {rank: own[home] for rank, own in enumerate(everyone)}
        orders[home] = call.orders_for(heard, Plan(False, True, PIECE_BYTES), home)[size - 1]
        seconds.append(time.perf_counter() - start)
    start = time.perf_counter()
    letters(size - 1, range(tensors))
    call.schedule_from(orders, size - 1, PIECE_BYTES)
    own = time.perf_counter() - start
    print(
        f"planner: {max(seconds) + own:.2f} s ({max(seconds):.2f} as a home, {own:.2f} as a target)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--planner", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.planner:
        planner()
    else:
        os.environ.setdefault("COMMLIB_DEVICE", "cpu")
        with commlib.init("mpi") as world, connected(world):
            race(world, args.scale)
