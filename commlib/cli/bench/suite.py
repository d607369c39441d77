"""Running the chosen cases on every rank, with progress on rank 0."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from commlib import Communicator
from commlib.cli.bench import machine
from commlib.cli.bench.cases import MIB, Case
from commlib.cli.bench.contestants import Field
from commlib.cli.bench.record import FORMAT, Record, Result
from commlib.cli.bench.rounds import race
from commlib.cli.checkup import neighbours_of
from commlib.start import launch


def _with_progress(cases: Sequence[Case]) -> Iterator[Case]:
    console = Console(stderr=True)
    # A thread that redraws would disturb the timings.
    columns = (BarColumn(), MofNCompleteColumn(), "{task.description}")
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, completed=done, description=case.title, refresh=True)
            if not console.is_terminal:  # as under most launchers
                bar = "#" * (20 * done // len(cases))
                console.out(f"[{bar:.<20}] {done}/{len(cases)} {case.title}", highlight=False)
            yield case


def measure(comm: Communicator, cases: Sequence[Case], seconds: float) -> Record:
    launcher, results = launch.detect().launcher, []
    hosts, have_torch = zip(*comm.all_gather((socket.gethostname(), bool(find_spec("torch")))))
    if not all(have_torch):
        cases = [case for case in cases if not case.needs_torch]
    shared = False
    with ExitStack() as stack:
        field = Field(comm, stack, launcher)
        for case in cases if comm.rank else _with_progress(cases):
            large = case.nbytes >= 16 * MIB
            # Threads share one peak, so theirs would say nothing about a rank.
            weigh = large and launcher != "threads"
            timings = race(comm, case.build(field), seconds * (2 if large else 1), weigh)
            # Neighbours move to shared memory only after their first few messages.
            shared = comm.broadcast(None if comm.rank else neighbours_of(comm).is_shared_with(1))
            scores = [
                score for goal in case.goals if (score := goal.score(timings, comm.backend, shared))
            ]
            results.append(Result(case.name, case.title, case.kind, case.nbytes, timings, scores))
    return Record(
        format=FORMAT,
        date=time.strftime("%Y-%m-%d"),
        backend=comm.backend,
        launcher=launcher,
        ranks=comm.world_size,
        seconds_per_case=seconds,
        hardware=machine.hardware(len(set(hosts))),
        versions=machine.versions(),
        results=results,
        shared_memory=shared,
    )
