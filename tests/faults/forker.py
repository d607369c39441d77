"""Starts ranks by forking, with no launcher to end them, and so imports torch only once.

forker.py SCRIPT JOBS, where JOBS is a JSON list of [port, folder, arguments].
"""

import gc
import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch.distributed  # noqa: F401

script, jobs = sys.argv[1], json.loads(sys.argv[2])
RANKS, AT_ONCE, DEADLINE = 3, 4, 40
running = []
gc.freeze()  # or each rank spends its exit collecting torch


def become(rank, port, folder, arguments):
    log = os.open(Path(folder, "output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), TMPDIR=folder)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
    sys.exit()


while jobs or running:
    if jobs and len(running) < AT_ONCE:
        job, pids = jobs.pop(), []
        for rank in range(RANKS):
            pids.append(os.fork())
            if not pids[-1]:
                become(rank, *job)
        running.append((job[1], pids, {}, time.monotonic() + DEADLINE))
    for entry in list(running):
        folder, pids, codes, end = entry
        over = {0, 2} <= set(codes) or time.monotonic() > end
        for rank, pid in enumerate(pids):
            if rank not in codes:
                if over:  # as the job's owner would end a stopped rank
                    os.kill(pid, signal.SIGKILL)
                ended, status = os.waitpid(pid, 0 if over else os.WNOHANG)
                if ended:
                    codes[rank] = os.waitstatus_to_exitcode(status)
        if len(codes) == RANKS:
            Path(folder, "codes").write_text(json.dumps([codes[0], codes[2]]))
            running.remove(entry)
    time.sleep(0.02)
