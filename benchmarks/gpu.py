"""The GPU speed goals, each beside raw cupy.cuda.nccl in the same run.

    mpirun -n 2 python benchmarks/gpu.py

The rivals take turns, and each figure is a median.
"""

import argparse
import socket
import statistics
import time

import cupy
import numpy as np
from cupy.cuda import nccl

import commlib

KIB, MIB = 1 << 10, 1 << 20
STANDIN = hasattr(cupy, "standin")
QUEUED_SECONDS = 0.05

_SPIN = r"""
extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); }
    while (now - start < nanoseconds);
}"""


def long_kernel():
    if STANDIN:
        return lambda: cupy.standin.busy(QUEUED_SECONDS)
    kernel = cupy.RawKernel(_SPIN, "spin")
    return lambda: kernel((1,), (1,), (np.uint64(QUEUED_SECONDS * 1e9),))


class Raw:
    def __init__(self, comm):
        self.peer = 1 - comm.rank
        token = comm.broadcast(None if comm.rank else nccl.get_unique_id())
        self.link = nccl.NcclCommunicator(2, token, comm.rank)

    def _move(self, call, array):
        stream = cupy.cuda.get_current_stream().ptr
        call(array.data.ptr, array.nbytes, nccl.NCCL_UINT8, self.peer, stream)
        return array

    def send(self, array):
        self._move(self.link.send, array)

    def recv(self, array):
        return self._move(self.link.recv, array)

    def send_with_shape(self, array):
        self.send(cupy.full(1, array.size, np.int64))
        self.send(array)

    def recv_with_shape(self):
        size = self.recv(cupy.empty(1, np.int64)).item()
        return self.recv(cupy.empty(size, np.uint8))


def finish():
    cupy.cuda.get_current_stream().synchronize()


def medians(comm, rivals, rounds):
    """Each rival returns its own seconds. The first round is a warm-up."""
    seconds = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, run in rivals.items():
            finish()
            comm.barrier()
            seconds[name].append(run())
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def check(array, nbytes):
    if array.size != nbytes or not bool((array == 7).all()):
        raise SystemExit("the data that arrived is wrong")


def host_time(comm, raw, rounds):
    """How long each call holds the host, by rank, when its stream is busy."""
    queue_kernels, sent = long_kernel(), cupy.full(MIB, 7, np.uint8)

    def timed(send, recv):
        def run():
            queue_kernels()
            start = time.perf_counter()
            got = recv() if comm.rank else send(sent)
            held = time.perf_counter() - start
            check(got if comm.rank else sent, MIB)
            return held

        return run

    rivals = {
        "commlib": timed(lambda x: comm.send(x, 1), lambda: comm.recv(0)),
        "shape sent through the GPU": timed(raw.send_with_shape, raw.recv_with_shape),
    }
    return comm.all_gather(medians(comm, rivals, rounds))


def round_trips(comm, raw, nbytes, rounds, trips):
    peer, array = 1 - comm.rank, cupy.empty(nbytes, np.uint8)
    tx, rx = comm.send_channel(peer, like=array), comm.recv_channel(peer)

    def timed(send, recv):
        def run():
            array.fill(0 if comm.rank else 7)
            finish()
            start = time.perf_counter()
            for _ in range(trips):
                for call in (recv, send) if comm.rank else (send, recv):
                    call(array)
            finish()
            seconds = (time.perf_counter() - start) / trips
            check(array, nbytes)
            return seconds

        return run

    rivals = {
        "raw": timed(raw.send, raw.recv),
        "message": timed(lambda x: comm.send(x, peer), lambda x: comm.recv(peer, out=x)),
        "channel": timed(tx.send, rx.recv),
    }
    return medians(comm, rivals, rounds)


def verdict(met):
    return "not measured" if STANDIN else "met" if met else "missed"


def report(cards, backend, held, trips):
    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"### GPU transfers on `{backend}`\n")
    if STANDIN:
        print("**No measurement: this ran on the CuPy stand-in, and shows only that it runs.**\n")
    print(f"{name}, CuPy {cupy.__version__}, NCCL {nccl.get_version()}.\n")
    if len(set(cards)) == 1:
        print("Both ranks share one card, which says nothing about NVLink or InfiniBand speed.\n")

    print(f"Host time with {QUEUED_SECONDS * 1e3:g} ms of kernels queued, in ms:\n")
    print("| way | send | recv | under 2 ms |\n| --- | --- | --- | --- |")
    for way in held[0]:
        send, recv = (by_way[way] * 1e3 for by_way in held)
        goal = verdict(max(send, recv) < 2) if way == "commlib" else ""
        print(f"| {way} | {send:.2f} | {recv:.2f} | {goal} |")

    print("\nRound trips, as ratios to raw NCCL. The goal is 1.1 for channels, and for 64 MiB:\n")
    print("| size | raw, us | send and recv | channel |\n| --- | --- | --- | --- |")
    for nbytes, seconds in trips.items():
        message, channel = (seconds[way] / seconds["raw"] for way in ("message", "channel"))
        goal = f" ({verdict(message <= 1.1)})" if nbytes == 64 * MIB else ""
        print(
            f"| {nbytes // KIB:,} KiB | {seconds['raw'] * 1e6:,.0f} | {message:.2f}{goal} "
            f"| {channel:.2f} ({verdict(channel <= 1.1)}) |"
        )


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return number


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["nccl", "torch"], default="nccl")
    parser.add_argument("--kib", type=positive, nargs="+", default=[1, 64, KIB, 64 * KIB])
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--trips", type=positive, default=10, help="round trips in each round")
    args = parser.parse_args()
    with commlib.init(args.backend) as comm:
        if comm.world_size != 2:
            raise SystemExit("run it on two ranks: mpirun -n 2 python benchmarks/gpu.py")
        cupy.cuda.Device(int(comm.device.removeprefix("cuda:"))).use()
        cards = comm.all_gather((socket.gethostname(), cupy.cuda.Device().pci_bus_id))
        raw = Raw(comm)
        with cupy.cuda.Stream(non_blocking=True):
            held = host_time(comm, raw, args.rounds)
            sizes = [kib * KIB for kib in args.kib]
            trips = {n: round_trips(comm, raw, n, args.rounds, args.trips) for n in sizes}
        comm.barrier()
        raw.link.destroy()
        if comm.rank == 0:
            report(cards, comm.backend, held, trips)


if __name__ == "__main__":
    main()
