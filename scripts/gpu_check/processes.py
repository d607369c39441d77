"""Runs one command with a deadline, takes the stacks of what hangs, and leaves no process."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep

ROOT = Path(__file__).resolve().parents[2]
STOP = threading.Event()  # set on Ctrl-C

_MARK = "GPU_CHECK_STEP"  # names the step's folder, in the environment of all its processes
_STACK_SECONDS = 0.5
_SUMMARY_SECONDS = 8.0  # for an interrupted pytest to print the failures so far


@dataclass(frozen=True)
class Run:
    code: int | None  # None if it had to be stopped
    seconds: float
    output: str
    stacks: str = ""


def _members(folder: Path) -> list[int]:
    """Finds the step's processes by their environment, since launchers give ranks new sessions."""
    mark, members = f"{_MARK}={folder}".encode(), []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if mark in environment.read_bytes().split(b"\0"):
                members.append(int(environment.parent.name))
    return sorted(members)


def _signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _stacks(folder: Path) -> str:
    files = {pid: file for pid in _members(folder) if (file := folder / f"{pid}.stack").exists()}
    _signal(files, signal.SIGUSR2)
    sleep(_STACK_SECONDS)
    return "\n".join(f"Process {pid}\n{file.read_text()}" for pid, file in files.items())


def with_paths(environment: Mapping[str, str], *first: str) -> dict[str, str]:
    """Gives the environment with these folders at the front of PYTHONPATH."""
    paths = filter(None, [*first, environment.get("PYTHONPATH")])
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}


def run(command: Sequence[str], environment: Mapping[str, str], seconds: float, cwd: Path) -> Run:
    start, environment = monotonic(), with_paths(environment, str(Path(__file__).with_name("site")))
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env={**environment, _MARK: name, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            while process.poll() is None and monotonic() < start + seconds and not STOP.wait(0.05):
                pass
            code, stacks = process.poll(), ""
            if code is None:
                stacks = _stacks(folder)
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SUMMARY_SECONDS)
        finally:
            _signal(_members(folder), signal.SIGKILL)
        text = (folder / "output").read_text(errors="replace")
    return Run(code, monotonic() - start, text, stacks)
