"""Running a script on local ranks, with labelled output and an orderly end. See also rank.py."""

from __future__ import annotations

import json
import math
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from commlib.start import mpirun

Output = Callable[[int | None, int, bytes], None]  # rank (None: the launcher), stream, one line

_SURVIVORS_SECONDS = 3.0  # after a failure, for the other ranks to say what they saw
_STOP_SECONDS = 10.0  # after a signal, for the ranks' own handlers
_KILL_SECONDS = 3.0
_LONGEST_LINE = 1 << 20


@dataclass(frozen=True)
class Ending:
    code: int  # as a shell would give it
    reason: str = ""
    interrupted: bool = False


def _ending(who: str, code: int) -> Ending:
    if code >= 0:
        return Ending(code, f"{who} with exit code {code}")
    return Ending(128 - code, f"{who} with signal {-code} ({signal.strsignal(-code)})")


class _Lines:
    """Reads many pipes, and hands on whole lines, so that ranks never cut into each other's."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self.selector = selectors.DefaultSelector()
        self._partial: dict[int, bytes] = {}

    def follow(self, pipe: int, rank: int | None, stream: int) -> None:
        self.selector.register(pipe, selectors.EVENT_READ, (rank, stream))

    def pump(self, seconds: float) -> None:
        for key, _ in self.selector.select(seconds):
            data = os.read(key.fd, 1 << 16)
            lines = (self._partial.pop(key.fd, b"") + data).splitlines(keepends=True)
            if not data:
                self.selector.unregister(key.fd)
            elif not lines[-1].endswith(b"\n") and len(lines[-1]) < _LONGEST_LINE:
                self._partial[key.fd] = lines.pop()
            for line in lines:
                rank, stream = key.data
                self._output(rank, stream, line if line.endswith((b"\n", b"\r")) else line + b"\n")

    def drain(self, seconds: float) -> None:
        """Until every writer has gone. A process that left its rank's group may never go."""
        deadline = monotonic() + seconds
        while self.selector.get_map() and monotonic() < deadline:
            self.pump(0.05)
        self.pump(0)


class Job:
    def __init__(
        self, launcher: Sequence[str], ranks: int, output: Output, keep_going: bool = False
    ) -> None:
        self._keep_going = keep_going
        self._launcher, self._ranks, self._lines = launcher, ranks, _Lines(output)
        self._controls: list[int] = []
        self._signals: list[int] = []

    def run(self, argv: Sequence[str], env: Mapping[str, str], seconds: float = math.inf) -> Ending:
        with ExitStack() as stack, ExitStack() as writers:
            stack.enter_context(self._lines.selector)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="commlib-run-")))
            self._failures = folder / "failures"
            self._failures.touch()
            # Launchers read a ":" or an abbreviated option of their own into a command line.
            (folder / "argv").write_text(json.dumps(list(argv)))
            for rank in range(self._ranks):
                self._open_pipes(folder, rank, stack, writers)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    before = signal.signal(number, lambda number, _: self._signals.append(number))
                    stack.callback(signal.signal, number, before)
            rank_py = str(Path(__file__).with_name("rank.py"))
            process = subprocess.Popen(
                [*self._launcher, sys.executable, "-P", "-u", rank_py, str(folder)],
                env={**mpirun.environment(), **env, "COMMLIB_JOB": folder.name},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C reaches each rank once, from here
            )
            stack.enter_context(process)
            assert process.stdout is not None
            self._lines.follow(process.stdout.fileno(), None, 2)
            try:
                ending = self._watch(process, seconds)
            finally:
                writers.close()  # at which every guard kills its group
                _end(process)
            self._lines.drain(_KILL_SECONDS)
        return ending

    def _open_pipes(self, folder: Path, rank: int, readers: ExitStack, writers: ExitStack) -> None:
        def opened(path: Path, mode: int, owner: ExitStack) -> int:
            pipe = os.open(path, mode | os.O_NONBLOCK)
            owner.callback(os.close, pipe)
            return pipe

        for stream in (1, 2):
            os.mkfifo(path := folder / f"{rank}.{stream}")
            self._lines.follow(opened(path, os.O_RDONLY, readers), rank, stream)
            opened(path, os.O_WRONLY, writers)  # or the pipe would end before the rank opens it
        os.mkfifo(path := folder / f"{rank}.control")
        self._controls.append(opened(path, os.O_RDWR, writers))

    def _first_failure(self) -> Ending | None:
        """A PeerError only follows from another rank's end, though it may be reported sooner."""
        first: dict[int, tuple[int, bool]] = {}
        for line in self._failures.read_text().split("\n")[:-1]:
            rank, code, blames_peer = json.loads(line)
            first.setdefault(rank, (code, blames_peer))
        if not first:
            return None
        rank = min(first, key=lambda rank: first[rank][1])
        return _ending(f"rank {rank} failed first,", first[rank][0])

    def _watch(self, process: subprocess.Popen[bytes], seconds: float) -> Ending:
        def pump_while(condition: Callable[[], bool], seconds: float) -> None:
            deadline = monotonic() + seconds
            while process.poll() is None and condition() and monotonic() < deadline:
                self._lines.pump(0.05)

        pump_while(
            lambda: not self._signals and (self._keep_going or self._first_failure() is None),
            seconds,
        )
        if self._first_failure() is not None:
            pump_while(lambda: not self._signals, _SURVIVORS_SECONDS)
        ending, signals = self._first_failure(), len(self._signals)
        if process.returncode is not None:
            return ending or _ending("the launcher ended", process.returncode)
        number = self._signals[0] if signals else signal.SIGTERM
        for control in self._controls:
            os.write(control, bytes([number]))
        pump_while(lambda: len(self._signals) == signals, _STOP_SECONDS)
        if signals:
            return Ending(128 + number, f"stopped by {signal.Signals(number).name}", True)
        return ending or Ending(124, f"the ranks still ran after {seconds:g} s")


def _end(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_KILL_SECONDS)
