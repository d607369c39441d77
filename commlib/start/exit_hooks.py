"""Ending the whole job when one rank has an uncaught exception."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from functools import cache
from types import TracebackType

from commlib.session import OPEN

_SURVIVORS_SECONDS = 1.0  # for them to print their PeerError before the launcher ends them
_EXIT_SECONDS = 10.0


@cache
def install() -> None:
    previous = sys.excepthook
    owner = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if os.getpid() != owner or hasattr(sys, "ps1") or sys.flags.inspect:
            return
        for session in OPEN[::-1]:
            session.abort_group(session.whole, error)
        sys.stdout.flush()
        sys.stderr.flush()
        atexit.register(time.sleep, _SURVIVORS_SECONDS)
        if "mpi4py.MPI" in sys.modules:
            from mpi4py.run import set_abort_status

            set_abort_status(1)  # or MPI_Finalize would wait for every other rank
        # Threads that never end must not keep the job alive.
        timer = threading.Timer(_EXIT_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()

    sys.excepthook = hook
