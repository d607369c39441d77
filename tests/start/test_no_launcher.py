"""`init` at an address, and `spawn`."""

import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest

import commlib

pytestmark = pytest.mark.job


@pytest.fixture
def address():
    return f"127.0.0.1:{jobs.free_ports(1)[0]}"


def test_ranks_meet_in_any_order_and_again_whatever_the_variables_say(address, monkeypatch):
    monkeypatch.setenv("RANK", "not even a number")
    monkeypatch.setenv("WORLD_SIZE", "9")

    def work(rank):
        for _ in range(3):
            with commlib.init(address=address, rank=rank, world_size=3, timeout=30) as comm:
                assert (comm.backend, comm.all_gather(comm.local_rank)) == ("torch", [0, 1, 2])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [2, 1, 0]))
    socket.create_server(("127.0.0.1", int(address.partition(":")[2]))).close()


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"rank": None}, "go together; rank is missing"),
        ({"rank": 2}, "rank=2 does not fit world_size=2"),
        ({"rank": "0"}, "must be integers"),
        ({"backend": "mpi"}, "cannot meet at an address"),
        ({"backend": "nccl", "host_backend": "mpi"}, "cannot meet at an address"),
        *(({"address": bad}, "host:port") for bad in ("host", "tcp://h:1", "h:0", "h:70000", 5)),
    ],
)
def test_bad_arguments(address, changes, text):
    with pytest.raises(commlib.ConfigError, match=text):
        commlib.init(**{"address": address, "rank": 0, "world_size": 2} | changes)
    commlib.init("local").close()  # which takes the failed start's exit hook away


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        with pytest.raises(commlib.ConfigError, match=f"cannot listen at {address} .*in use"):
            commlib.init(address=address, rank=0, world_size=1)


@pytest.mark.parametrize(
    ("places", "text"),
    [(["0 3", "1 3", "1 3"], "rank 1 is given twice"), (["0 2", "1 3"], "world_size is both")],
)
def test_ranks_that_make_no_world_all_say_why(tmp_path, address, places, text):
    source = f"""
        import sys, commlib
        rank, size = map(int, sys.argv[1].split())
        commlib.init(address="{address}", rank=rank, world_size=size)
    """
    started = [jobs.start([jobs.WARM, jobs.script(tmp_path, source), p]) for p in places]
    assert all(f"ConfigError: {text}" in jobs.finish(each, 60).output for each in started)


SPAWNS = """
    import multiprocessing, os, signal, sys, time
    from pathlib import Path
    import commlib, numpy as np, pytest

    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def work(comm, what):
        if what == "sum":
            with commlib.init() as again:
                return {"big": again.all_reduce(np.ones(100_000)), "rank": comm.rank}
        if what == "object":
            return object()
        if not os.fork():
            time.sleep(300)
        if comm.rank == 0:
            comm.recv(1) if what != "raise" else time.sleep(300)
        if what == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("the cause") if what == "raise" else Odd(1, 2)

    if __name__ == "__main__":
        multiprocessing.set_executable(warm := sys.argv[1])
        results = commlib.spawn(work, 2, args=["sum"], timeout=60)
        assert [(r["rank"], r["big"].sum()) for r in results] == [(0, 2e5), (1, 2e5)]
        for what, kind, text in [
            ("raise", KeyError, "(?s)raised on rank 1.*in work.*the cause"),
            ("odd", commlib.CommError, "rank 1 raised Odd"),
            ("kill", commlib.PeerError, "rank 1 ended with signal 9"),
            ("object", commlib.UnsupportedType, "the result is"),
        ]:
            # A warm rank is no child of this process, so it proves nothing about what is left.
            multiprocessing.set_executable(sys.executable if what in ("raise", "kill") else warm)
            with pytest.raises(kind, match=text):
                commlib.spawn(work, 2, args=[what])
        with pytest.raises(ChildProcessError):
            os.wait()
        print("all well")
"""


def test_spawn_gives_the_results_or_the_first_failure_and_leaves_nothing(tmp_path):
    """A process that was left would hold the output open, past the deadline."""
    result = jobs.run([sys.executable, jobs.script(tmp_path, SPAWNS), jobs.WARM], deadline=240)
    assert result.code == 0 and "all well" in result.output, result.output


LINGERS = """
    import os, subprocess, sys, time, commlib

    def lingers(comm):
        if not (child := os.fork()):
            sys.exit(3)
        os.waitpid(child, 0)
        if not os.fork():
            time.sleep(100)
        if not (loose := os.fork()):
            os.setsid()
            time.sleep(100)
        return loose, time.time()

    def is_busy(comm):
        print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid)
        sum(range(10**11))

    if __name__ == "__main__":
        ((loose, returned),) = commlib.spawn(lingers, 1)
        os.kill(loose, 9)
        print(time.time() - returned)
        commlib.spawn(is_busy, 1)
"""


def test_spawn_ends_with_its_ranks_and_they_end_with_their_parent(tmp_path):
    with jobs.start([sys.executable, jobs.script(tmp_path, LINGERS)]) as parent:
        watchdog = threading.Timer(90, parent.kill)
        watchdog.start()
        lateness, pids = parent.stdout.readline(), parent.stdout.readline().split()
        time.sleep(0.2)
        watchdog.cancel()
        parent.kill()
    end = time.monotonic() + 10
    while any(map(jobs.is_running, pids)) and time.monotonic() < end:
        time.sleep(0.02)
    assert float(lateness) < 25 and len(pids) == 2 and not any(map(jobs.is_running, pids))


def test_spawn_refuses_before_it_starts_anything():
    with pytest.raises(commlib.UsageError, match="at least 1"):
        commlib.spawn(os.getpid, 0)
    with pytest.raises(commlib.ConfigError, match="did you mean 'timeout'"):
        commlib.spawn(os.getpid, 2, timout=1)
