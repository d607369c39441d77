"""The options of `commlib bench`, and where its ranks come from."""

from __future__ import annotations

import math
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import commlib
from commlib import config
from commlib.cli import launchers
from commlib.cli.bench import cases, record, suite, tables
from commlib.errors import UsageError
from commlib.start import launch, mpirun
from commlib.testing import run_ranks


def bench(
    saved: Annotated[
        list[Path] | None, Argument(help="Files from --json, to show again and not measure.")
    ] = None,
    backend: Annotated[str | None, Option(help="Default: the config's, or the launcher's.")] = None,
    shared_memory: Annotated[bool | None, Option(help="Default: the config's.")] = None,
    only: Annotated[
        list[str] | None, Option(help="Cases by name or glob, with commas between.")
    ] = None,
    seconds: Annotated[float, Option(help="Time for each case; twice that from 16 MiB.")] = 2.0,
    json: Annotated[Path | None, Option(help="Save the results here.", dir_okay=False)] = None,
    plot: Annotated[Path | None, Option(help="Draw a PNG, SVG or PDF.", dir_okay=False)] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print the tables as Markdown.")] = False,
    names: Annotated[bool, Option("--list", help="List the cases.")] = False,
) -> None:
    """Measure commlib beside the raw transport and the other shape-free ways."""
    chosen = cases.select(only or [])
    if names:
        print("\n".join(f"{case.name:18}{case.title}" for case in chosen))
        return
    if not 0 < seconds < math.inf:
        raise UsageError(f"--seconds must be a number above 0, not {seconds}")
    if saved and (json or backend or shared_memory is not None):
        options = "--json and --backend" if json or backend else "--shared-memory and its opposite"
        raise UsageError(f"{options} are for measuring, so they take no saved files")
    _prepare_outputs(json, plot)
    if saved:
        records = [record.load(path) for path in saved]
        for each in records if only else ():
            each.results = [r for r in each.results if r.name in {case.name for case in chosen}]
    else:
        settings = config.resolve(None, {"backend": backend, "shared_memory": shared_memory})
        records = _measure(settings, chosen, seconds)
    for each in records:
        if json is not None:
            record.save(each, json)
        if markdown:
            print(tables.markdown(each))
        else:
            tables.show(each)
    if plot is not None and records:
        from commlib.cli.bench.plot import draw

        draw(records, plot)


def _prepare_outputs(json: Path | None, plot: Path | None) -> None:
    """Refuses now what would otherwise fail after minutes of measuring."""
    if plot is not None and find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib; install commlib's plot extra")
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot must end in .png, .svg or .pdf, not {plot.name!r}")
    for path in filter(None, (json, plot)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error}") from None
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}: permission denied")


def _measure(
    settings: config.Config, chosen: Sequence[cases.Case], seconds: float
) -> list[record.Record]:
    """The one record on rank 0, and none elsewhere."""
    here, backend = launch.detect(), settings.backend
    if here.launcher == "none":
        if launchers.uses_threads(backend):
            return run_ranks(
                lambda comm: suite.measure(comm, chosen, seconds),
                2,
                deadline=math.inf,
                backend=backend,
            )[:1]
        command = [*launchers.command(2, backend), sys.executable, "-m", "commlib", *sys.argv[1:]]
        if "COMMLIB_JOB" in os.environ:  # or each rank would start two more, without end
            raise UsageError(f"{command[0]} does not tell its ranks who they are; use another")
        env = mpirun.environment() | {"COMMLIB_JOB": f"bench-{os.getpid()}"}
        if sys.stdout.isatty() and sys.stderr.isatty():  # which the launcher's pipes would hide
            env |= {"FORCE_COLOR": "1", "COLUMNS": str(shutil.get_terminal_size().columns)}
        os.execve(command[0], command, env)
    if here.world_size == 1:
        raise UsageError(f"bench needs at least 2 ranks, but {here.launcher} started 1")
    with commlib.init(backend, shared_memory=settings.shared_memory) as comm:
        measured = suite.measure(comm, chosen, seconds)
    return [] if here.rank else [measured]
