"""Seeded random programs on real ranks, against a model that is one queue for each route.

Every rank draws the same list of steps, and makes its own. A step waits only for earlier ones, so
no program can deadlock.
"""

import asyncio
import os
import random
from collections import defaultdict, deque

import numpy as np
import pytest

import commlib
from commlib.testing.conformance.samples import assert_same, noise

SEEDS = range(200 if os.environ.get("SOAK") else 4)
CHANNEL_SIZES = (40, 100_000)


def message(number, size):
    forms = [
        lambda: noise(number, size),
        lambda: {"x": noise(number, (size // 4, 1), np.float32), "step": number},
        lambda: [noise([number, part], size // 5) for part in range(5)],
        lambda: noise(number, 3 * size).tobytes(),
    ]
    return forms[number % 4]()


async def cancel_each(requests):
    for request in requests:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0)


class Program:
    def __init__(self, comm, seed, blocking):
        self.comm, self.rng, self.blocking = comm, random.Random(seed), blocking
        self.groups = [comm, comm.split(0)]
        self.queues = defaultdict(deque)  # by (group, src, dst, tag): (number, size)
        self.early = defaultdict(deque)  # likewise: the receives that were posted first
        self.requests, self.channels, self.number = [], {}, 0

    def route(self):
        ranks = range(self.comm.world_size)
        return self.rng.randrange(2), *self.rng.choices(ranks, k=2), self.rng.randrange(3)

    def queued(self, route):
        self.number += 1
        sent = self.number, self.rng.choice([0, 40, 40, 5000, 70_000, 300_000, 900_000])
        if not self.early[route]:
            self.queues[route].append(sent)
        elif request := self.early[route].popleft():
            self.requests.append((request, message(*sent)))
        return message(*sent)

    def send(self, route=None):
        group, src, dst, tag = route = route or self.route()
        obj, blocking = self.queued(route), self.rng.random() < self.blocking
        if self.comm.rank == src and blocking:
            self.groups[group].send(obj, dst, tag=tag, timeout=50)
        elif self.comm.rank == src:
            self.requests.append((self.groups[group].isend(obj, dst, tag=tag), None))

    def receive(self):
        routes = [route for route, queue in self.queues.items() if queue]
        if not routes:
            return
        group, src, dst, tag = route = self.rng.choice(routes)
        sent, way = self.queues[route].popleft(), self.rng.randrange(6)
        alone = not any(
            r[0] == group and r[2:] == (dst, tag) and r != route for r in self.pending()
        )
        if self.comm.rank != dst:
            return
        comm, expected = self.groups[group], message(*sent)
        if way == 0 or not self.blocking:
            self.requests.append((comm.irecv(src, tag=tag), expected))
            return
        if way == 1:
            with pytest.raises(commlib.MismatchError, match="still waiting"):
                comm.recv(src, tag=tag, out={"wrong": 0})
        elif way == 2:
            comm.probe(src, tag=tag)
        if way == 3 and alone and self.quiet_until_barrier:
            assert_same(comm.irecv_any(tag=tag).wait(), (src, expected))
        else:
            out = message(sent[0] + 4, sent[1]) if way == 4 else None
            assert_same(comm.recv(src, tag=tag, out=out), expected)

    def pending(self):
        return [route for table in (self.queues, self.early) for route in table if table[route]]

    def receive_from_any(self):
        """Fenced by barriers, so that no later message can be the oldest."""
        self.quiet_until_barrier = True
        self.receive()
        self.quiet_until_barrier = False
        self.comm.barrier()

    def receive_early(self):
        group, src, dst, tag = route = self.route()
        if not self.queues[route]:
            mine = self.comm.rank == dst
            self.early[route].append(mine and self.groups[group].irecv(src, tag=tag))

    def give_up(self):
        group, src, dst, _ = self.route()
        if self.comm.rank == dst:
            assert self.groups[group].irecv(src, tag=9).cancel()
            with pytest.raises(commlib.CommTimeout):
                self.groups[group].recv(src, tag=9, timeout=0)

    def put_back(self):
        """Takes a route's first messages, and gives them back in any order, whole or arriving."""
        if not (routes := [route for route, queue in self.queues.items() if queue]):
            return
        group, src, dst, tag = route = self.rng.choice(routes)
        count, waits = min(len(self.queues[route]), 4), self.rng.random() < self.blocking
        order = self.rng.sample(range(count), count)
        if self.comm.rank == dst:
            if waits:
                self.groups[group].probe(src, tag=tag)
            requests = [self.groups[group].irecv(src, tag=tag) for _ in order]
            with pytest.raises(commlib.CommTimeout):  # meanwhile they land
                self.groups[group].recv(src, tag=9, timeout=0.003 * waits)
            asyncio.run(cancel_each([requests[at] for at in order]))

    def send_several(self):
        route = self.route()
        for _ in range(3):
            self.send(route)

    def exchange(self):
        comm, size = self.comm, self.rng.choice([40, 300_000])
        after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
        got = comm.sendrecv(message(comm.rank, size), after, before, tag=5)
        assert_same(got, message(before, size))

    def use_channel(self):
        group, src, dst, _ = self.route()
        size, comm, rank = self.rng.choice(CHANNEL_SIZES), self.groups[group], self.comm.rank
        self.number += 1
        if (key := (group, src, dst, size)) not in self.channels:
            sender = rank == src and comm.send_channel(dst, like=noise(0, size))
            self.channels[key] = sender, rank == dst and comm.recv_channel(src)
        if rank == src:
            self.channels[key][0].send(noise(self.number, size))
        if rank == dst:
            assert_same(self.channels[key][1].recv(), noise(self.number, size))

    def reduce(self):
        comm, size = self.rng.choice(self.groups), self.rng.choice([3, 50_000])
        request = comm.iall_reduce(np.full(size, comm.rank))
        self.requests.append((request, np.full(size, sum(range(comm.world_size)))))

    def run(self, count):
        self.quiet_until_barrier = False
        steps = [self.send] * 6 + [self.receive] * 4 + [self.receive_early, self.give_up]
        steps += [self.send_several, self.put_back, self.put_back]
        if self.blocking:  # these count on room in the budget
            steps += [self.exchange, self.use_channel, self.reduce, self.receive_from_any]
        for _ in range(count):
            self.rng.choice(steps)()
        while any(self.queues.values()):
            self.receive()
        for request in [request for queue in self.early.values() for request in queue if request]:
            assert request.cancel()
        for request, expected in self.requests:
            assert_same(request.wait(), expected)
        self.comm.barrier()
        for group in self.groups:
            for tag in range(3):
                with pytest.raises(commlib.CommTimeout):
                    group.recv_any(tag=tag, timeout=0)
        self.comm.barrier()
        self.groups[1].close()


@pytest.mark.ranks(3, backends=["local", "mpi", "torch"], deadline=1200 if len(SEEDS) > 9 else 120)
def test_random_programs(comm):
    for seed in SEEDS:
        Program(comm, seed, blocking=0.5).run(150)


@pytest.mark.ranks(
    3,
    backends=["local", "mpi", "torch"],
    deadline=1200 if len(SEEDS) > 9 else 120,
    max_buffered_bytes=200_000,
)
def test_random_programs_past_the_budget(comm):
    for seed in SEEDS:
        Program(comm, seed, blocking=0).run(250)
