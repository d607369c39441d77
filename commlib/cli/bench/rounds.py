"""Timing contestants in interleaved rounds, so that the machine's moods touch them all alike."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from commlib import CommError, Communicator
from commlib.cli.bench import machine
from commlib.cli.bench.record import Role, Timing

_ROUNDS = 25
_FEWEST_ROUNDS = 3  # for a contestant so slow that it overruns its share of the time


@dataclass
class Contestant:
    name: str
    role: Role
    run: Callable[[int], Any]  # makes that many calls, and gives the last one's result
    is_right: Callable[[Any, int], bool]  # takes that result and the number of calls
    reset: Callable[[], None] = lambda: None
    operations: int = 1  # in one call
    most_calls: int = 1 << 20  # between resets


def _batch(comm: Communicator, one: Contestant, calls: int, weigh: bool) -> tuple[float, int]:
    """The slowest rank's seconds and, if weighed, the hungriest rank's extra bytes (or -1)."""
    if calls > 4:
        one.run(1)  # the contestant before has left the caches cold
    one.reset()
    before = machine.reset_peak() if weigh else None
    comm.barrier()
    comm.barrier()  # a rank that slept in the first one left it late
    start = perf_counter()
    result = one.run(calls)
    seconds = perf_counter() - start
    extra = -1 if before is None else machine.peak_bytes() - before
    comm.barrier()  # checking must not take the memory bus from a rank that is still timed
    report = np.array([seconds, extra, not one.is_right(result, calls)])
    seconds, extra, wrong = comm.all_reduce(report, op="max").tolist()
    if wrong:
        raise CommError(f"{one.name!r} delivered wrong data on backend {comm.backend!r}")
    return seconds, int(extra)


def _calls_in(comm: Communicator, one: Contestant, seconds: float, first: float) -> int:
    calls, took = 1, first
    if first < 10 * seconds:  # else too slow for a warm call to change the answer
        while (took := _batch(comm, one, calls, False)[0]) < seconds / 8:
            if calls * 4 > one.most_calls:
                break
            calls *= 4
    return max(1, min(one.most_calls, round(calls * seconds / took)))


def race(
    comm: Communicator, contestants: Sequence[Contestant], seconds: float, weigh: bool = False
) -> list[Timing]:
    """Every rank calls it and gets the same timings. `weigh` adds a first call's peak memory."""
    share = seconds / len(contestants)
    entries = []
    for one in contestants:
        first, extra = _batch(comm, one, 1, weigh)
        calls = _calls_in(comm, one, share / _ROUNDS, first)
        entries.append((one, calls, Timing(one.name, one.role, [], extra if extra >= 0 else None)))
    order = random.Random(0)
    for number in range(_ROUNDS):
        progress = (number + 1) / _ROUNDS
        for one, calls, timing in order.sample(entries, len(entries)):
            operations = calls * one.operations
            in_time = sum(timing.seconds) * operations < 1.5 * share * progress
            if in_time or len(timing.seconds) < _FEWEST_ROUNDS * progress:
                took, _ = _batch(comm, one, calls, False)
                timing.seconds.append(float(f"{took / operations:.5g}"))
    return [timing for _, _, timing in entries]
