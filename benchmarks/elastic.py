"""Joining, recovering from a kill, and what either costs a message. 4 ranks on this machine.

python benchmarks/elastic.py

It also measures torchft's recovery, if that is installed.
"""

import multiprocessing
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import commlib

ROUNDS = 7
JOIN_GOAL, POLL_GOAL, RECOVERY_GOAL = 0.5, 1, 0.2  # seconds


def row(what, seconds, goal=None):
    verdict = "" if goal is None else f" (goal {goal} s{', MISSED' * (seconds > goal)})"
    return f"| {what} | {seconds:.3f} s{verdict} |"


def polling(comm, job, listener, address):
    longest = 0
    for _ in range(ROUNDS):
        both = None if listener else job.connect(address)
        while both is None:
            time.sleep(0.01)
            start = time.perf_counter()
            both = listener.poll()
            longest = max(longest, time.perf_counter() - start)
        both.close()
    return row(
        "the longest poll while jobs join", comm.all_reduce(float(longest), op="max"), POLL_GOAL
    )


def joining_and_messages(comm):
    job, seconds = comm.split(comm.rank < 2), []
    listener = job.listen("127.0.0.1:0") if comm.rank < 2 else None
    address = comm.broadcast(None if comm.rank else listener.address)
    for _ in range(ROUNDS):
        comm.barrier()
        start = time.perf_counter()
        with listener.accept() if listener else job.connect(address):
            seconds.append(comm.all_reduce(time.perf_counter() - start, op="max"))
    rows = [
        row("join", statistics.median(seconds), JOIN_GOAL),
        polling(comm, job, listener, address),
    ]
    for shared in (True, False):
        ways = {
            "default": commlib.init(shared_memory=shared),
            "isolate": commlib.init(shared_memory=shared, on_peer_loss="isolate"),
        }
        with (
            job.listen("127.0.0.1:0", shared_memory=shared) if listener else nullcontext() as other
        ):
            at = comm.broadcast(None if comm.rank else other.address)
            ways["joined"] = other.accept() if other else job.connect(at, shared_memory=shared)
        for nbytes, calls in ((1 << 10, 1000 if shared else 50), (16 << 20, 2)):
            times = round_trips(comm, ways, np.ones(nbytes, np.uint8), calls)
            for name in ("joined", "isolate"):
                what = f"{nbytes >> 10:,} KiB, {name}{', no shared memory' * (not shared)}"
                rows.append(f"| {what} | {times[name] / times['default']:.2f}x |")
        for each in ways.values():
            each.close()
    return rows


def round_trips(comm, ways, x, calls):
    """Between ranks 0 and 2, with `out=`, while the others sleep."""
    samples = {name: [] for name in ways}
    for _ in range(41 if comm.rank in (0, 2) else 0):
        for name, way in ways.items():
            start = time.perf_counter()
            for _ in range(calls):
                if comm.rank == 0:
                    way.send(x, 2)
                way.recv(2 - comm.rank, out=x)
                if comm.rank == 2:
                    way.send(x, 0)
            samples[name].append(time.perf_counter() - start)
    comm.barrier()
    return {name: statistics.median(times or [1]) for name, times in samples.items()}


def die(mark):
    mark.write_text(repr(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


def recover(rank, address, mark):
    comm = commlib.init(address=address, rank=rank, world_size=4, on_peer_loss="isolate")
    with suppress(commlib.PeerError):
        for step in range(1000):
            comm.all_reduce(np.ones(1000))
            if (rank, step) == (3, 50):
                die(mark)
    shrunk = comm.shrink()
    shrunk.all_reduce(np.ones(1000))
    if rank == 0:
        mark.write_text(repr(time.time() - float(mark.read_text())))
    comm.close()


def restart(mark):
    """The same job, as torchrun's worker."""
    was_killed = mark.exists()
    with commlib.init() as comm:
        for step in range(1 if was_killed else 1000):
            comm.all_reduce(np.ones(1000))
            if (comm.rank, step) == (3, 50):
                die(mark)
        if comm.rank == 0:
            mark.write_text(repr(time.time() - float(mark.read_text())))


def recover_by_torchft(rank, lighthouse, mark):
    import torch
    import torchft

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load_state_dict=lambda _: None,
        state_dict=dict,
        min_replica_size=3,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(rank),
        hostname="127.0.0.1",
    )
    together = 0
    while True:
        manager.start_quorum()
        manager.allreduce(torch.ones(1000)).wait()
        if manager.should_commit():
            together += manager.num_participants() == 4
            if (rank, together) == (3, 10):
                die(mark)
            if together and manager.num_participants() == 3:
                break
    if rank == 0:
        mark.write_text(repr(time.time() - float(mark.read_text())))
    time.sleep(1)
    os._exit(0)


def on_four_ranks(function, address, mark):
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=function, args=(rank, address, mark)) for rank in range(4)]
    for step in (multiprocessing.Process.start, multiprocessing.Process.join):
        list(map(step, ranks))


def by_torchft(mark):
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=3)
    port = lighthouse.address().rpartition(":")[2]
    on_four_ranks(recover_by_torchft, f"http://127.0.0.1:{port}", mark)
    lighthouse.shutdown()


def by_shrinking(mark):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    on_four_ranks(recover, address, mark)


def by_restarting(mark):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=4"]
    subprocess.run([*torchrun, *options, __file__, mark], check=True, capture_output=True)


def main():
    print("\n".join(commlib.spawn(joining_and_messages, 4)[0]))
    ways = {"shrink": by_shrinking, "a torchrun restart": by_restarting}
    for name, way in (ways | ({"torchft": by_torchft} if find_spec("torchft") else {})).items():
        with tempfile.TemporaryDirectory() as folder:
            marks = [Path(folder, str(number)) for number in range(3)]
            list(map(way, marks))
            seconds = statistics.median(float(mark.read_text()) for mark in marks)
        goal = RECOVERY_GOAL if way is by_shrinking else None
        print(row(f"from a kill to the next all_reduce, by {name}", seconds, goal))


if __name__ == "__main__":
    restart(Path(sys.argv[1])) if sys.argv[1:] else main()
