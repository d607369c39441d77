"""Ending a start-up that cannot be interrupted, and naming the ranks that never came.

MPI_Init holds the interpreter's lock, so the watchdog is a process: this file, run as a script.
The script imports only the standard library.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LAST_MARKS_SECONDS = 0.2


def absent(folder: str, world_size: int) -> str:
    """A sentence about the ranks of a one-host job that have not marked their arrival."""
    try:
        present = set(os.listdir(folder))
    except OSError:
        present = set()
    missing = [str(rank) for rank in range(world_size) if str(rank) not in present]
    if not present or not missing:
        return "Some rank has not called init, or has chosen another backend."
    return f"Rank {', '.join(missing)} never joined."


@contextmanager
def roll_call(folder: str, rank: int) -> Iterator[None]:
    """Marks this rank's arrival. The mark stays after a failure, for the others' reports."""
    from commlib.interrupts import ignoring  # which the script could not import

    mark = os.path.join(folder, str(rank))
    if folder:
        with ignoring(OSError):  # it only makes a message better
            os.makedirs(folder, mode=0o700, exist_ok=True)
            os.close(os.open(mark, os.O_CREAT | os.O_EXCL, 0o600))
    yield
    if folder:
        with ignoring(OSError):
            os.unlink(mark)
            os.rmdir(folder)


@contextmanager
def watching(what: str, rank: int, world_size: int, seconds: float, folder: str) -> Iterator[None]:
    if world_size == 1 or seconds > 1e8:
        yield
        return
    text = f"commlib: CommTimeout: rank {rank}: {what} timed out after {seconds:g} s."
    arguments = map(str, (os.getpid(), seconds, text, folder, world_size))
    command = [sys.executable, "-I", "-S", __file__, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        try:
            yield
        finally:
            process.kill()


def _watch(pid: str, seconds: str, text: str, folder: str, world_size: str) -> None:
    try:
        if select.select([sys.stdin], [], [], float(seconds))[0]:
            return  # the rank is gone
        report = f"{text} {absent(folder, int(world_size))}"
    except KeyboardInterrupt:
        report = "commlib: interrupted during start-up."
    print(f"{report} This step cannot be cancelled, so the process ends.", file=sys.stderr)
    sys.stderr.flush()
    if not select.select([sys.stdin], [], [], _LAST_MARKS_SECONDS)[
        0
    ]:  # let the launcher pass it on
        os.kill(int(pid), signal.SIGKILL)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
