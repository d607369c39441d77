"""The scheduler in a seeded simulation, with servers that are slow, freeze, die or come late."""

import math
import os
from dataclasses import dataclass, field
from random import Random

import pytest

from commlib.weights.scheduler import PATIENCE, SLOTS, Scheduler

TICK = 0.25
SEEDS = range(3000 if os.environ.get("SOAK") else 60)


@dataclass(eq=False)
class Server:
    """A whole copy takes `ticks`, and a delta `share` of that."""

    ticks: float
    share: float = 0.01
    every: int = 1  # it shows progress only on every so many ticks
    frozen_until: float = 0
    has: int | None = None
    taking: int | None = None
    done: float = 0
    received: list = field(default_factory=list)  # (version, whether all of it was a delta)


class World:
    """Keeps its own record of what each slot holds, which is all that a transfer can read."""

    def __init__(self, servers):
        self.scheduler, self.servers = Scheduler(), list(servers)
        self.slots, self.ticks, self.version, self.writing = {}, 0, -1, None

    @property
    def now(self):
        return self.ticks * TICK

    def start_publishing(self):
        self.writing = self.scheduler.claim(self.now)
        assert 0 <= self.writing < SLOTS
        self.slots.pop(self.writing, None)

    def finish_publishing(self, is_refused=False):
        self.version += not is_refused
        if not is_refused:
            self.slots[self.writing] = self.version
        self.scheduler.commit(None if is_refused else self.version, self.now)
        self.writing = None

    def run(self, ticks, period=None):
        for _ in range(ticks):
            if period and self.ticks % period == 0:
                self.start_publishing()
                self.finish_publishing()
            self.tick()

    def tick(self):
        self.ticks += 1
        for server in self.servers:
            assert self.scheduler.lease(server) in (None, *self.slots.values())
            if self.now >= server.frozen_until and self.ticks % server.every == 0:
                self.step(server)

    def step(self, server):
        if server.taking is None:
            if self.scheduler.lease(server) is None:
                self.ask(server)
            server.taking, server.done, server.is_delta = self.scheduler.lease(server), 0, True
        if server.taking is None:
            return
        if server.taking in self.slots.values():
            assert server.has is None or server.taking > server.has
            has_base = server.has in self.slots.values()
            server.is_delta &= has_base
            server.done += server.every / (server.ticks * (server.share if has_base else 1))
            self.scheduler.note_progress(server, self.now)
            if server.done < 1:
                return
            server.has = server.taking
            server.received.append((server.has, server.is_delta))
        server.taking = None
        self.ask(server)

    def ask(self, server):
        least = -math.inf if server.has is None else server.has + 1
        self.scheduler.ask(server, server.has, least, self.now)


def random_server(rng):
    return Server(rng.choice([1, 3, 20, 60]), rng.choice([0.01, 0.3, 1]), rng.choice([1, 1, 1, 20]))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_healthy_server_goes_on_receiving_and_ends_with_the_newest(seed):
    rng = Random(seed)
    world = World(random_server(rng) for _ in range(rng.randint(1, 8)))
    for _ in range(300):
        if world.writing is not None:
            world.finish_publishing(is_refused=rng.random() < 0.05)
        elif rng.random() < 0.7:
            world.start_publishing()
        server, fate = rng.choice(world.servers), rng.random()
        if fate < 0.02:
            server.frozen_until = world.now + rng.choice([1, 10, math.inf])
        elif fate < 0.04:
            world.scheduler.leave(server, world.now)
            world.servers[world.servers.index(server)] = random_server(rng)
        world.tick()
    if world.writing is not None:
        world.finish_publishing()
    healthy = [server for server in world.servers if server.frozen_until < math.inf]
    passed, period = world.version, rng.choice([1, 2, 5])
    for _ in range(30):  # the trainer never slows down
        world.run(50, period)
        if all(server.has is not None and server.has > passed for server in healthy):
            break
    else:
        pytest.fail(f"some server starves: {[server.has for server in healthy]}")
    world.run(400)
    assert [server.has for server in healthy] == [world.version] * len(healthy)


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_slow_and_frozen_servers_cost_a_quick_one_no_version_and_no_whole_copy(seed):
    rng = Random(seed)
    quick, others = Server(1), [random_server(rng) for _ in range(7)]
    world = World([quick])
    for server in others:
        world.run(rng.randint(2, 9), period=2)
        server.frozen_until = 0
        world.servers.append(server)
        world.run(rng.randint(1, 5), period=2)
        server.frozen_until = rng.choice([0, 0, math.inf])
    world.run(300, period=2)
    assert [version for version, _ in quick.received] == list(range(world.version + 1))
    assert all(is_delta for _, is_delta in quick.received[1:])


def test_a_whole_copy_that_outlasts_many_versions_ends_and_is_followed_by_a_delta():
    world = World([slow := Server(100)])
    world.run(110, period=1)
    assert slow.received[0] == (0, False)
    assert slow.received[1][0] >= 99 and slow.received[1][1]


def test_a_late_server_gets_the_newest_while_another_is_stuck_on_an_old_one():
    world = World([Server(100)])
    world.run(20, period=2)
    world.servers.append(late := Server(1))
    world.tick()
    assert late.received == [(world.version, False)]


def test_a_frozen_server_gives_its_snapshot_up_to_a_slow_one():
    world = World([frozen := Server(100), Server(1)])
    world.run(2, period=2)
    frozen.frozen_until = math.inf
    world.run(4, period=2)
    world.servers.append(slow := Server(40))
    world.run(int(PATIENCE / TICK) + 50, period=2)
    assert slow.received and world.scheduler.lease(frozen) is None


def test_quick_servers_need_only_two_snapshots():
    world = World([Server(1) for _ in range(8)])
    world.run(100, period=2)
    assert len(world.slots) == 2
