"""`commlib doctor`."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Exit, Option

from commlib import config
from commlib.arrays import FRAMEWORKS
from commlib.cli import checkup, launchers, listener_check
from commlib.cli.checkup import Checkup, Finding
from commlib.cli.job import Job
from commlib.errors import CommError, UsageError
from commlib.start import launch, registry
from commlib.testing import run_ranks

_COLOURS = {"ok": "green", "unavailable": "yellow", "broken": "red"}


def _in_a_job(backend: str, frameworks: Sequence[str], timeout: float) -> Checkup:
    """Processes of their own, so that a crash or a hang is a finding too."""
    said: deque[str] = deque(maxlen=12)

    def keep(rank: int | None, stream: int, line: bytes) -> None:
        who = "launcher" if rank is None else f"rank {rank}"
        said.append(f"\n  [{who}] {line.decode(errors='replace').rstrip()}")

    job = Job(launchers.command(2, backend), 2, keep)
    with tempfile.TemporaryDirectory() as folder:
        argv = [checkup.__file__, folder, backend, str(timeout), *frameworks]
        ending = job.run(argv, {}, 2 * timeout + 30)
        saved = [text for path in sorted(Path(folder).iterdir()) if (text := path.read_bytes())]
    if ending.interrupted:
        raise Exit(ending.code)
    results = [msgspec.json.decode(text, type=Checkup) for text in saved]
    if problems := [result for result in results if result.overall.status != "ok"]:
        return min(problems, key=lambda result: result.overall.detail.startswith("PeerError"))
    if ending.code or len(results) < 2:
        advice = (
            "Reinstall the backend's packages. If MPI is at fault, set COMMLIB_MPIRUN to the "
            "mpirun of the library that mpi4py loads."
        )
        return Checkup(backend, Finding("broken", f"{ending.reason}. {advice}{''.join(said)}"))
    return results[0]


def _on_two_ranks(backend: str, frameworks: Sequence[str], timeout: float) -> Checkup:
    try:
        if launchers.uses_threads(backend):
            return run_ranks(lambda _: checkup.examine(backend, frameworks, timeout), 2)[0]
        return _in_a_job(backend, frameworks, timeout)
    except CommError as error:
        return checkup.failed(backend, error)


def _show(console: Console, results: Sequence[Checkup], frameworks: Sequence[str]) -> None:
    table = Table("backend", "status", *frameworks, box=box.SIMPLE_HEAD)
    advice: dict[tuple[str, str], None] = {}
    for result in results:
        findings = [result.overall, *result.frameworks.values()]
        table.add_row(result.backend, *(Text(f.status, _COLOURS[f.status]) for f in findings))
        if result.shared_memory:
            advice[f"shared memory on {result.backend}", result.shared_memory] = None
        if result.overall.status != "ok":
            advice[f"backend {result.backend}", result.overall.detail] = None
        for name, finding in result.frameworks.items():
            if finding.status != "ok":
                where = f" on {result.backend}" if finding.status == "broken" else ""
                advice[name + where, finding.detail] = None
    console.print(table)
    for subject, detail in advice:
        console.print(Text.assemble((subject, "bold"), ": ", detail), soft_wrap=True)


def _try_listener(console: Console, address: str, timeout: float) -> None:
    is_well = True
    for step, finding in listener_check.examine(address, timeout):
        status = finding.status, _COLOURS[finding.status]
        console.print(
            Text.assemble((step, "bold"), ": ", status, ": ", finding.detail), soft_wrap=True
        )
        is_well &= finding.status == "ok"
    if not is_well:
        raise Exit(1)


def doctor(
    address: Annotated[
        str | None, Argument(metavar="[HOST:PORT]", help="Try the listener at this address.")
    ] = None,
    backend: Annotated[str | None, Option(help="Check only this backend.")] = None,
    framework: Annotated[list[str] | None, Option(help="Check only this; may be repeated.")] = None,
    timeout: Annotated[
        float | None, Option(help="Seconds to wait for the other ranks (60), or a listener (5).")
    ] = None,
) -> None:
    """Show which backends and frameworks work here, and how to mend the others.

    Under a launcher, it checks the job's own ranks on the job's backend. With an address, it
    checks instead whether a job on this host could join the listener there.
    """
    console = Console(markup=False, emoji=False, highlight=False)
    timeout = timeout if timeout is not None else 60 if address is None else 5
    if address is not None:
        if backend or framework:
            raise UsageError("--backend and --framework do not go with a listener's address")
        _try_listener(console, address, config.resolve(None, {"timeout": timeout}).timeout)
        return
    frameworks = list(dict.fromkeys(name.lower() for name in framework or FRAMEWORKS))
    for name in frameworks:
        if name not in FRAMEWORKS:
            raise UsageError(f"{name!r} is not a framework{config.nearest(name, FRAMEWORKS)}")
    chosen = config.resolve(None, {"backend": backend, "timeout": timeout}).backend
    registry.check_name(chosen, "backend")
    here = launch.detect()
    if here.launcher == "none":
        results = []
        for name in [chosen] if backend else sorted(registry.installed()):
            with console.status(Text(f"checking {name} on two ranks")):
                results.append(_on_two_ranks(name, frameworks, timeout))
    else:
        results = [checkup.examine(chosen, frameworks, timeout)]
        if here.rank:
            return
        console.print(f"{here.launcher} started {here.world_size or len(results[0].ranks)} ranks:")
        for rank, facts in enumerate(results[0].ranks):
            console.print(f"  rank {rank}: {facts}", soft_wrap=True)
    _show(console, results, frameworks)
    # What the user asked about must work. The rest may be absent, but not broken.
    findings = [(bool(backend), result.overall) for result in results]
    findings += [(bool(framework), f) for result in results for f in result.frameworks.values()]
    if any(f.status == "broken" or (asked and f.status != "ok") for asked, f in findings):
        raise Exit(1)
