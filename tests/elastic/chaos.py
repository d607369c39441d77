"""chaos.py FIRST COUNT: for each seed, kills or stops one or two of 4 ranks at a random moment."""

import faulthandler
import itertools
import os
import random
import signal
import sys
import time

import numpy as np
from forks import CONTEXT, fork, free_address

import commlib

WORK = ["transfer", "collective", "shrink"]


def step(comm, work, number, names, out):
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
    own = np.full(len(out), names[comm.rank] + number)
    if work == "transfer":
        assert (comm.sendrecv(own, after, before, out=out) == names[before] + number).all()
    elif work == "collective":
        out[:] = own
        assert (comm.all_reduce(out, out=out) == sum(names) + number * len(names)).all()
        assert (comm.broadcast(None if comm.rank else own) == names[0] + number).all()
    assert comm.all_gather(names[comm.rank]) == names


def be_rank(rank, address, work, shared, survivors, ready, reports):
    faulthandler.dump_traceback_later(50)
    options = {"on_peer_loss": "isolate", "shared_memory": shared, "timeout": 3}
    with commlib.init(address=address, rank=rank, world_size=4, **options) as first:
        comm, names, history, out = first, [0, 1, 2, 3], [], np.zeros(1_000_000, int)
        ready.release()
        while True:
            try:
                for number in itertools.count():
                    step(comm, work, number, names, out)
                    if len(names) == len(survivors):
                        return reports.put((rank, history))
                    if work == "shrink":
                        break
            except (commlib.PeerError, commlib.CommTimeout):
                out.fill(-1)  # which no peer may take for a value
            try:
                comm = comm.shrink(timeout=5, min_size=min(len(survivors), comm.world_size))
            except commlib.PeerError as error:
                return reports.put((rank, str(error)))
            names = [names[old] for old in comm.previous_ranks]
            history.append(names)


def run(seed):
    rng, work = random.Random(seed), WORK[seed % 3]
    stops, shared = rng.random() < 0.3, rng.random() < 0.5
    victims = rng.sample(range(4), 1 if stops or rng.random() < 0.6 else 2)
    print(seed, work, "stop" if stops else "kill", victims, "shared" * shared, flush=True)
    survivors = [rank for rank in range(4) if rank not in victims]
    ready, reports, address = CONTEXT.Semaphore(0), CONTEXT.SimpleQueue(), free_address()
    ranks = [fork(be_rank, r, address, work, shared, survivors, ready, reports) for r in range(4)]
    try:
        assert all(ready.acquire(timeout=30) for _ in ranks)
        for victim in victims:
            time.sleep(rng.uniform(0, 0.15))
            os.kill(ranks[victim].pid, signal.SIGSTOP if stops else signal.SIGKILL)
        for rank in survivors + victims * stops:
            os.kill(ranks[rank].pid, signal.SIGCONT)
            ranks[rank].join(60)
            assert ranks[rank].exitcode == 0, (rank, ranks[rank].exitcode)
    finally:
        for process in ranks:
            process.kill()
    told = dict(reports.get() for _ in survivors + victims * stops)
    assert all(told[rank] == told[survivors[0]] for rank in survivors), told
    assert told[survivors[0]][-1] == survivors, told
    assert not stops or isinstance(told[victims[0]], str), told


first, count = map(int, sys.argv[1:])
for seed in range(first, first + count):
    run(seed)
print("all well")
