"""Closes what is still open at exit, and ends the whole job when one rank has gone wrong."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, NoReturn

from commlib.session import OPEN, Session, reporting
from commlib.start.attempt import call_off_all

_SURVIVORS_SECONDS = 1.0  # for them to print their PeerError before the launcher ends them
_THREADS_SECONDS = 10.0  # threads that never end must not keep the job alive


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


class _Hooks:
    """Stands in for `sys.excepthook` and `sys.exit` while a job's communicator is open."""

    def __init__(self) -> None:
        self.step: str | None = None  # Slurm's, if srun started the ranks
        self.ending = False
        self._users = 0  # communicators that are starting, or are open
        self._failed = False  # whether the last one to go did
        self._owner = 0
        self._excepthook, self._exit = sys.excepthook, sys.exit
        self._installed = False

    def add(self) -> None:
        self._users += 1
        self._owner = os.getpid()
        if not self._installed:
            self._installed = True
            self._excepthook, self._exit = sys.excepthook, sys.exit
            sys.excepthook, sys.exit = self.excepthook, self.exit

    def _is_needed(self) -> bool:
        return self._users > 0 or self._failed

    def release(self, failed: bool) -> None:
        """A communicator that failed keeps the hooks, as its exception is on its way to them."""
        self._users -= 1
        self._failed = failed
        # Somebody else's hook may have been put on top, and would call this one.
        if not self._is_needed() and (sys.excepthook, sys.exit) == (self.excepthook, self.exit):
            self._installed = False
            sys.excepthook, sys.exit = self._excepthook, self._exit

    def excepthook(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._excepthook(kind, error, trace)
        self.end_job(error, 1)

    def exit(self, status: Any = None, /) -> NoReturn:
        if status is None or status == 0 or not self._is_needed():
            self._exit(status)
        raise _FailingExit(status)

    def end_job(self, error: BaseException, status: int) -> None:
        if not self._is_needed() or os.getpid() != self._owner or _is_interactive():
            return
        self.ending, sys.last_value = True, error
        for session in OPEN[::-1]:
            session.close(session.whole, error=error)
        sys.stdout.flush()
        sys.stderr.flush()
        atexit.register(time.sleep, _SURVIVORS_SECONDS)
        if "mpi4py.MPI" in sys.modules:
            from mpi4py.run import set_abort_status

            set_abort_status(status)  # or MPI_Finalize would wait for every other rank
        timer = threading.Timer(_THREADS_SECONDS, _exit_despite_threads, [status])
        timer.daemon = True
        atexit.register(timer.cancel)  # the first to run, once the threads have ended
        timer.start()


def _exit_despite_threads(status: int) -> None:
    atexit._run_exitfuncs()
    os._exit(status)


class _FailingExit(SystemExit):
    """Python has no hook for an exit's status, but reads `code` once nothing has caught this."""

    @property
    def code(self) -> Any:
        status = self.args[0]
        if sys._getframe().f_back is None:
            error = SystemExit(status).with_traceback(self.__traceback__)
            HOOKS.end_job(error, (status % 256 or 1) if isinstance(status, int) else 1)
        return status

    @code.setter
    def code(self, status: Any) -> None:
        self.args = (status,)


_FailingExit.__name__ = _FailingExit.__qualname__ = "SystemExit"
HOOKS = _Hooks()


def _close(session: Session) -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    session.close(session.whole, "exited", uncaught)


def _end_step(step: str) -> None:
    """srun leaves the other ranks running, unless it was given --kill-on-bad-exit."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # this rank keeps its own exit code
    with suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(["scancel", "--quiet", "--signal=TERM", step], timeout=_THREADS_SECONDS)


@atexit.register
def _close_at_exit() -> None:
    undefined_data = False
    call_off_all()
    for session in OPEN[::-1]:
        if reporting("at exit", partial(_close, session)):
            undefined_data |= session.gpu.links.spoilt
    if HOOKS.ending and HOOKS.step is not None:
        _end_step(f"{os.environ.get('SLURM_JOB_ID')}.{HOOKS.step}")
    if undefined_data:  # the program has used it unawares, and an exit handler cannot set a status
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
