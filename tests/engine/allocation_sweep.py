"""Fails each allocation of each call in turn: mpirun -n 2 python allocation_sweep.py [CALL...].

A failure would hit whichever thread allocates next, so no other thread runs on rank 0.
"""

import _testcapi
import gc
import os
import sys
import threading
from functools import partial

from interrupt_sweep import sweep

import commlib
from commlib.runtime import closing

_MOST = 2000 if os.environ.get("SOAK") else 150  # a wait allocates for as long as it lasts
_MISSES = 3  # calls in a row that end before the failure is due


class Shortage:
    mark = "MemoryError"

    def __init__(self):
        self.place, self.misses, self.notes = -1, 0, ""

    def attempt(self, call):
        """Gives (whether more attempts are due, the result)."""
        self.place += 1
        result, is_spent, ticks = None, True, [None] * (self.place + 1)
        stop = _testcapi.remove_mem_hooks
        _testcapi.set_nomemory(self.place, self.place + 1)
        try:
            result = call()
        except BaseException as error:
            stop()
            self.notes = " ".join([repr(error), *getattr(error, "__notes__", ())])
            if isinstance(error, commlib.CommError) and not isinstance(error, MemoryError):
                raise
            # Some of CPython's and NumPy's own functions fail without saying why.
            assert isinstance(error, MemoryError | SystemError), error
            self.misses = 0
            return True, None
        try:
            for _ in ticks:
                object()
        except MemoryError:
            is_spent = False
        stop()
        self.notes, self.misses = "", 0 if is_spent else self.misses + 1
        return self.misses < _MISSES and self.place < _MOST, result


def alone(comm):
    if comm.rank == 0:
        comm._session._background.stop()
    return comm


def is_free(engine):
    """True if another thread can take the engine's lock."""
    thread = threading.Thread(target=engine.locked, args=[bool], daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


def main(*names):
    engines = []

    def start(shared_memory):
        comm = alone(commlib.init("mpi", timeout=10, shared_memory=shared_memory))
        for _ in range(3):  # until both ranks have moved to shared memory
            comm.barrier()
        engines.append(comm._view.engine)
        return comm

    closing._GRACE_SECONDS = 0.02  # for a peer whose transport no longer answers
    gc.disable()  # or the failures would hit other objects' finalizers
    with alone(commlib.init("mpi", timeout=20)) as job:
        for name in names:
            for shared_memory in (True, False):
                outcomes = sweep(job, name, Shortage(), partial(start, shared_memory))
                assert all(map(is_free, engines))
                engines.clear()
                gc.collect()
                if job.rank == 0:
                    print("swept", name, outcomes["harmless"], outcomes["failed"], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
