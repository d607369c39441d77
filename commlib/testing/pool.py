"""Ranks that outlive a test: copies of this pytest under mpirun, which run tests on request."""

from __future__ import annotations

import faulthandler
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

from commlib.start import launch, mpirun
from commlib.testing.collecting import Address
from commlib.testing.outcomes import Outcome

PYTHON = sys.executable  # the command that starts a rank
_START_SECONDS = 300.0
_STRAGGLER_SECONDS = 15.0  # how long the other ranks get once one has failed
_decode = msgspec.json.Decoder(list[Outcome]).decode

Kind = tuple[int, frozenset[tuple[str, str]]]  # a pool's size, and its own environment variables


class Pool:
    def __init__(self, config: pytest.Config, size: int, env: Mapping[str, str]) -> None:
        command = [*mpirun.command(size), PYTHON, "-m", "pytest"]
        self._temporary = tempfile.TemporaryDirectory(prefix="commlib-ranks-")
        self._folder = Path(self._temporary.name)
        self._size = size
        self._ranks: dict[socket.socket, tuple[int, int]] = {}  # (rank, process id)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._folder / "socket"))
        self._listener.listen(size)
        self.usable = True
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [*command, f"--commlib-serve={self._folder}", *config.invocation_params.args],
                cwd=config.invocation_params.dir,
                env={**mpirun.environment(), **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(errors="replace")[-8000:] if path.exists() else ""

    def _started(self) -> bool:
        end = time.monotonic() + _START_SECONDS
        while len(self._ranks) < self._size:
            if self._process.poll() is not None or time.monotonic() > end:
                return False
            if select.select([self._listener], [], [], 0.2)[0]:
                connection, _ = self._listener.accept()
                rank, pid = map(int, _line(connection).split())
                self._ranks[connection] = (rank, pid)
        return True

    def run(
        self, test: Address, next_test: Address | None, deadline: float
    ) -> dict[int, list[Outcome]]:
        """Runs a test on every rank. `next_test` is the one that they will probably run next."""
        self.usable = False
        if not self._started():
            return {0: [Outcome("failed", self._read("log"), "the ranks did not start")]}
        # Collecting is a step of its own, so that slow imports count against no test's deadline.
        outcomes = self._ask([test, next_test], _START_SECONDS)
        if all(own[0].status == "passed" for own in outcomes.values()):
            outcomes = self._ask("go", deadline + 5)  # the ranks' own alarms come first
        self.usable = all(each.in_step for own in outcomes.values() for each in own)
        return outcomes

    def _ask(self, request: object, seconds: float) -> dict[int, list[Outcome]]:
        for connection in self._ranks:
            with suppress(OSError):  # reading its answer will show that it is gone
                _write(connection, request)
        outcomes: dict[int, list[Outcome]] = {}
        waiting = dict(self._ranks)
        end = time.monotonic() + seconds
        while waiting and (left := end - time.monotonic()) > 0:
            for connection in select.select(list(waiting), [], [], left)[0]:
                rank, _ = waiting.pop(connection)
                line = _line(connection)
                outcomes[rank] = _decode(line) if line else [self._death(rank)]
                if outcomes[rank][0].status != "passed":
                    end = min(end, time.monotonic() + _STRAGGLER_SECONDS)
        for rank, pid in waiting.values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
            time.sleep(0.3)
            stack = self._read(f"stack{rank}")
            outcomes[rank] = [Outcome("failed", stack, "this rank hung", in_step=False)]
        return outcomes

    def _death(self, rank: int) -> Outcome:
        time.sleep(0.2)  # for the launcher's own report
        text = self._read(f"stack{rank}") + self._read("log")
        return Outcome("failed", text, "this rank's process ended", in_step=False)

    def dismiss(self) -> None:
        """Tells the ranks to end, and does not wait for that."""
        for connection, (_, pid) in self._ranks.items():
            connection.close()
            if not self.usable and self._process.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._ranks.clear()

    def close(self) -> None:
        self.dismiss()
        for stop in (self._process.terminate, self._process.kill):
            try:
                self._process.wait(20 if self.usable else 2)
            except subprocess.TimeoutExpired:
                stop()
        self._process.wait()
        self._listener.close()
        self._temporary.cleanup()


def _write(connection: socket.socket, message: object) -> None:
    connection.sendall(msgspec.json.encode(message) + b"\n")


def _line(connection: socket.socket) -> bytes:
    """Each side sends one line and then waits, so nothing is read past it. Empty at the end."""
    line = b""
    with suppress(OSError):
        while not line.endswith(b"\n") and (more := connection.recv(1 << 16)):
            line += more
    return line if line.endswith(b"\n") else b""


def serve(
    folder: str,
    find: Callable[[Address], pytest.Item | None],
    run: Callable[[pytest.Item | None, pytest.Item | None], list[Outcome]],
) -> None:
    """Acts as one rank of a pool: finds and runs tests on request, until the pool closes."""
    rank = launch.detect().rank
    with open(f"{folder}/stack{rank}", "w") as stack, socket.socket(socket.AF_UNIX) as connection:
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR1, stack)
        connection.connect(f"{folder}/socket")
        connection.sendall(f"{rank} {os.getpid()}\n".encode())
        while line := _line(connection):
            test, next_test = msgspec.json.decode(line, type=tuple[Address, Address | None])
            items = find(test), find(next_test) if next_test else None
            _write(connection, [Outcome("passed")])
            if _line(connection):
                _write(connection, run(*items))
