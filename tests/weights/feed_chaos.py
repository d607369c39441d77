"""feed_chaos.py FIRST LAST [NAMESPACE NAMESPACE]: one fault for each of these seeds.

A trainer publishes without a pause to two servers. At a random moment, a rank of the trainer or of
one server is killed or frozen, or its job is cut off. Later the fault ends, or the job is replaced.
All ranks are forks of this process, and write what they have seen to memory that they share.
"""

import ctypes
import gc
import itertools
import mmap
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from random import Random

import numpy as np
from feeds import until

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from jobs import free_ports
from namespaces import ADDRESSES, ip

import commlib
from commlib import weights
from commlib.weights import plans

for name in ("ml_dtypes", "commlib_backends.torch_distributed.gloo"):
    import_module(name)  # now, so that no fork has to
gc.freeze()
plans.CHUNK_BYTES = plans.BATCH_BYTES = 256 << 10  # so that a fault can come in mid-version
SHAPE, LINK_SECONDS = (600, 1000), 1.5
BASE = np.random.default_rng(0).integers(0, 2**16, SHAPE, np.uint16)
TRAINER, VICTIM, HEALTHY, STOP, WRONG = range(5)
CASES = list(itertools.product(["kill", "freeze", "cut"], [VICTIM, TRAINER]))


def model(label):
    """Each label has other weights. Every fourth changes all of them."""
    whole = BASE + np.uint16(label // 4)
    whole.reshape(-1)[label % 89 :: 89] += 1
    return whole


def part(whole, comm, dim):
    size = SHAPE[dim] // comm.world_size
    index = (*[slice(None)] * dim, slice(size * comm.rank, size * comm.rank + size))
    return commlib.Part(whole[index].copy(), SHAPE, index)


def train(comm, run, first_label, first_version, dim):
    with weights.Publisher(comm, run.address, **run.options) as publisher:
        for step in itertools.count():
            label = first_label + step
            tree = {"w": part(model(label), comm, dim), "label": label}
            publisher.publish(tree, version=first_version + step)
            run.board[TRAINER] = label
            time.sleep(0.02)
            if comm.broadcast(None if comm.rank else int(run.board[STOP])):
                run.board[STOP] = 2
                signal.pause()


def serve(comm, run, place):
    out = {"w": part(0 * BASE, comm, 1), "label": -1}
    with weights.Subscriber(comm, run.address, out=out, **run.options) as subscriber:
        while True:
            try:
                version = subscriber.update()
            finally:  # also if another rank has died
                expected = 0 * BASE if out["label"] < 0 else model(out["label"])
                assert np.array_equal(out["w"].array, expected[out["w"].index]), "a mixture"
            assert len(set(comm.all_gather((version, out["label"])))) == 1, "ranks differ"
            run.board[place] = out["label"]
            time.sleep(0.01)


class Run:
    def __init__(self, seed, hosts):
        self.rng, (self.fault, self.victim) = Random(seed), CASES[seed % len(CASES)]
        self.board = np.frombuffer(mmap.mmap(-1, 64), np.int64)
        self.board[:STOP] = -1
        self.hosts = hosts if self.fault == "cut" else None
        self.address = f"{ADDRESSES[0] if self.hosts else '127.0.0.1'}:{free_ports(1)[0]}"
        self.options = {"secret": "chaos", "timeout": LINK_SECONDS}
        self.options["shared_memory"] = not self.hosts and self.rng.random() < 0.5
        self.jobs, self.pids = {}, []

    def start(self, place, size, work, *arguments):
        meeting = f"127.0.0.1:{free_ports(1)[0]}"
        is_far = place == VICTIM or (place == HEALTHY and self.victim == TRAINER)
        self.jobs[place] = []
        for rank in range(size):
            if pid := os.fork():
                self.jobs[place].append(pid)
                self.pids.append(pid)
                continue
            try:
                ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # which ends this rank with its parent
                if self.hosts:
                    namespace = os.open(f"/run/netns/{self.hosts[is_far]}", os.O_RDONLY)
                    assert ctypes.CDLL(None).setns(namespace, 0) == 0
                options = {"address": meeting, "rank": rank, "world_size": size, "timeout": 60}
                with commlib.init(device="cpu", **options) as comm:
                    work(comm, self, *arguments)
            except BaseException as error:
                is_due = (self.fault, self.victim) == ("kill", place)
                if not (is_due and isinstance(error, commlib.PeerError)):
                    traceback.print_exc()
                    self.board[WRONG] = 1
            finally:
                os._exit(0)

    def reach(self, label, *places):
        until(lambda: self.board[WRONG] or all(self.board[each] >= label for each in places), 60)
        assert not self.board[WRONG], "a rank has failed"

    def play(self):
        rng, board = self.rng, self.board
        self.start(TRAINER, 2, train, 0, 500, 0)
        self.start(HEALTHY, 1, serve, HEALTHY)
        self.reach(0, HEALTHY)
        self.start(VICTIM, 2, serve, VICTIM)
        if rng.random() < 0.6:  # and otherwise the fault may come as it joins
            self.reach(0, VICTIM)
        time.sleep(rng.uniform(0.05, 0.4))
        pid = rng.choice(self.jobs[self.victim])
        if self.fault == "cut":
            ip("-n", self.hosts[1], "link", "set", "cable", "down")
        else:
            os.kill(pid, signal.SIGKILL if self.fault == "kill" else signal.SIGSTOP)
        end = time.monotonic() + (self.fault != "kill") * rng.choice([0.1, 0.1, LINK_SECONDS + 0.5])
        if self.victim == VICTIM:
            self.reach(board[TRAINER] + 8, TRAINER, HEALTHY)
        time.sleep(max(end - time.monotonic(), 0.05))
        if self.fault == "cut":
            ip("-n", self.hosts[1], "link", "set", "cable", "up")
        elif self.fault == "freeze":
            os.kill(pid, signal.SIGCONT)
        else:
            self.end(self.jobs[self.victim])
            if self.victim == VICTIM:
                board[VICTIM] = -1
                self.start(VICTIM, rng.choice([1, 2]), serve, VICTIM)
            else:  # with another sharding, and versions that start lower
                self.start(TRAINER, rng.choice([1, 2]), train, 10_000, 0, 1)
                self.reach(10_000, TRAINER)
        self.reach(board[TRAINER] + 1, VICTIM, HEALTHY)
        board[STOP] = 1
        self.reach(2, STOP)
        time.sleep(0.05)
        self.reach(board[TRAINER], VICTIM, HEALTHY)

    def end(self, pids):
        for how in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
            for pid in pids:
                os.kill(pid, how)
        for pid in list(pids):
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
            self.pids.remove(pid)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        run, start = Run(seed, sys.argv[3:]), time.monotonic()
        try:
            run.play()
        finally:
            run.end(list(run.pids))
            victim = "trainer" if run.victim == TRAINER else "server"
            print(
                f"seed {seed}: {run.fault} {victim}, {time.monotonic() - start:.1f} s",
                run.board[:3],
            )
        print("survived")
