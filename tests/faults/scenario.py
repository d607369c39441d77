"""One rank of a job in which rank 1 goes wrong: scenario.py BACKEND FAULT PHASE FOLDER."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import commlib

backend, fault, phase, folder = sys.argv[1:]
names = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
rank = next(int(os.environ[name]) for name in names if name in os.environ)
Path(folder, f"pid{rank}").write_text(str(os.getpid()))
# Only silence has to wait for the timeout. Any other fault must be noticed long before it.
silent = fault == "stop" or phase == "start"
big = np.full(10 if phase == "start" else 16 << 20, 7, np.int32)


def go_wrong(comm):
    Path(folder, "time").write_text(repr(time.time()))
    if fault == "raise":
        raise KeyError("the batch is missing")
    if fault == "close":
        comm.close()
        time.sleep(30)
    if fault == "exit":
        sys.exit(0)
    os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


def work():
    if rank == 1 and phase == "start":
        go_wrong(None)
    comm = commlib.init(backend, timeout=4 if phase == "start" else 60)
    timeout = 2 if silent else None
    comm.all_reduce(big[:10])
    comm.barrier()
    if rank == 1:
        if phase == "transfer":
            comm.isend(big, 0)
        else:
            comm.iall_reduce(big, op="max")
        time.sleep(0.003)
        go_wrong(comm)
    while True:
        if phase == "transfer":
            got = comm.recv(1, timeout=timeout)
        else:
            got = comm.all_reduce(big, op="max", timeout=timeout)
        arrived = time.time()
        if not (got == 7).all():
            Path(folder, "corrupt").touch()
        # Rank 1 was still delivering, as a rank that closes or exits must.
        Path(folder, f"time{rank}").write_text(repr(arrived))


try:
    work()
except commlib.CommError as error:
    report = {"kind": type(error).__name__, "text": str(error), "time": time.time()}
    Path(folder, f"error{rank}").write_text(json.dumps(report))
    raise
