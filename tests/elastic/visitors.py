"""visitors.py COUNT: a trainer of 2 ranks accepts that many jobs, which each end in some way."""

import gc
import os
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from forks import CONTEXT, fork, free_address

import commlib

COUNT, DOOR = int(sys.argv[1]), free_address()


def holdings():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), pages])


def talk(both, rounds):
    for _ in range(rounds):
        assert (both.all_reduce(np.ones(500_000)) == 4).all()


def trainer(rank, address, over):
    with commlib.init(address=address, rank=rank, world_size=2, timeout=20) as comm:
        served, longest, level = 0, 0, None
        with comm.listen(DOOR) as listener:
            while not comm.all_reduce(over.is_set()):
                start = time.monotonic()
                if (both := listener.poll()) is not None:
                    with suppress(commlib.PeerError), both:
                        talk(both, 1000)
                    served += 1
                    if served == 3:
                        level = holdings()
                longest = max(longest, time.monotonic() - start)
                time.sleep(0.002)
            time.sleep(2)
            growth = holdings() - level
        print(f"served {served}, longest stall {longest:.1f} s, growth {growth}")
        assert served >= COUNT / 2 and longest < 10 and (growth <= [20, 40, 20_000]).all()


def visitor(rank, address, fate, connecting):
    expected = suppress(KeyError, commlib.PeerError)
    with expected, commlib.init(address=address, rank=rank, world_size=2, timeout=20) as comm:
        connecting.release()
        talk(comm.connect(DOOR), 1000 if fate == "kill" else 2)
        if fate == "raise" and rank:
            raise KeyError


over, address = CONTEXT.Event(), free_address()
trainers = [fork(trainer, rank, address, over) for rank in range(2)]
rng = random.Random(0)
for number in range(COUNT):
    fate = rng.choice(["close", "raise", "kill", "kill"]) if number > 2 else "close"
    connecting, address = CONTEXT.Semaphore(0), free_address()
    ranks = [fork(visitor, rank, address, fate, connecting) for rank in range(2)]
    if fate == "kill":
        assert all(connecting.acquire(timeout=30) for _ in ranks)
        time.sleep(rng.uniform(0, 0.1))
        for process in rng.sample(ranks, rng.choice([1, 2])):
            process.kill()
    for process in ranks:
        process.join(30)
        assert process.exitcode in (0, -9), (number, fate, process.exitcode)
over.set()
for process in trainers:
    process.join(30)
    assert process.exitcode == 0
print("all well")
