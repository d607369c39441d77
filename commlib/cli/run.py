"""`commlib run`."""

from __future__ import annotations

import os
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from commlib import config
from commlib.cli import launchers
from commlib.cli.job import Job
from commlib.cli.launchers import Launcher
from commlib.errors import UsageError
from commlib.start import launch


def _labelled(rank: int | None, stream: int, line: bytes) -> None:
    target = (sys.stdout if stream == 1 else sys.stderr).buffer
    target.write((b"[launcher] " if rank is None else b"[rank %d] " % rank) + line)
    target.flush()


def run(
    script: Annotated[str, Argument(help="The Python file that each rank runs.")],
    arguments: Annotated[list[str] | None, Argument(help="The script's own arguments.")] = None,
    ranks: Annotated[int, Option("--ranks", "-n", min=1, help="How many ranks to start.")] = 2,
    backend: Annotated[str | None, Option(help="Sets COMMLIB_BACKEND for the ranks.")] = None,
    launcher: Annotated[
        Launcher | None, Option(help="Default: mpirun, or torchrun where there is no MPI.")
    ] = None,
    module: Annotated[
        bool, Option("--module", "-m", help="The script is a module's name.")
    ] = False,
    keep_going: Annotated[
        bool, Option("--keep-going", help="Leave the other ranks running when one fails.")
    ] = False,
) -> None:
    """Run a script on ranks of this machine, and end with the first failure's exit code."""
    if not module and not os.path.isfile(script):
        raise UsageError(f"there is no file {script!r}; give a Python script, as in: run train.py")
    if (here := launch.detect()).world_size > 1 or here.rank:
        raise UsageError(f"{here.launcher} has started ranks already; have it run {script} itself")
    chosen = config.resolve(None, {"backend": backend}).backend
    if launchers.uses_threads(chosen) and ranks > 1:
        raise UsageError(
            f"backend {chosen!r} runs ranks as threads, so it cannot start processes; choose "
            "another, or use commlib.testing.run_ranks"
        )
    command = launchers.keep_going if keep_going else launchers.command
    job = Job(command(ranks, chosen, launcher), ranks, _labelled, keep_going)
    argv = [*["-m"] * module, script, *(arguments or ())]
    ending = job.run(argv, {"COMMLIB_BACKEND": chosen} if backend else {})
    if ending.code:
        print(f"commlib: {ending.reason}", file=sys.stderr)
    raise Exit(ending.code)
