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

_WARM_UPS = 3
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


def race(
    comm: Communicator, contestants: Sequence[Contestant], seconds: float, weigh: bool = False
) -> list[Timing]:
    """Every rank calls it and gets the same timings. `weigh` adds a first call's peak memory."""
    share = seconds / len(contestants)
    timings = {one.name: Timing(one.name, one.role, []) for one in contestants}
    spent = dict.fromkeys(timings, 0.0)
    fastest: dict[str, float] = {}  # seconds per call, which sets the length of the next batch

    def turn(one: Contestant) -> float:
        calls = max(1, min(one.most_calls, round(share / _ROUNDS / fastest[one.name])))
        took, _ = _batch(comm, one, calls, False)
        spent[one.name] += took
        fastest[one.name] = min(fastest[one.name], took / calls)
        return took / calls / one.operations

    for one in contestants:
        fastest[one.name], extra = _batch(comm, one, 1, weigh)
        timings[one.name].extra_bytes = extra if extra >= 0 else None
        for _ in range(_WARM_UPS):
            if fastest[one.name] < share / 4:
                turn(one)
        spent[one.name] = 0.0
    order = random.Random(0)
    for number in range(_ROUNDS):
        progress = (number + 1) / _ROUNDS
        for one in order.sample(contestants, len(contestants)):
            samples = timings[one.name].seconds
            if spent[one.name] < 1.5 * share * progress or len(samples) < _FEWEST_ROUNDS * progress:
                samples.append(float(f"{turn(one):.5g}"))
    return list(timings.values())
