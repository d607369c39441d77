"""No stall, no growth and a clean exit, whatever the other ranks and the program's children do."""

import _thread
import operator
import os
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import jobs
import pytest

import commlib

ROUNDS = 300 if os.environ.get("SOAK") else 25
SCENES = [
    ("callers_stop", "SIGSTOP"),
    ("callers_stop", "SIGKILL"),
    ("listeners_freeze",),
    ("ranks_freeze_in_init",),
    ("ranks_freeze_in_shrink",),
    ("handlers_raise",),
    ("ranks_fork", "address"),
    ("ranks_fork", "variables"),
    ("generations", ROUNDS),
    ("joins", ROUNDS),
    ("descriptors_run_out",),
]


@pytest.mark.job
@pytest.mark.parametrize("scene", SCENES, ids=lambda scene: "-".join(map(str, scene)))
def test_scene(scene, full_exit):
    result = jobs.run([jobs.WARM, Path(__file__).with_name("mishaps.py"), *scene], deadline=240)
    assert result.code == 0 and "all well" in result.output, result.output


@pytest.mark.ranks(2, backends=["local", "mpi"])
def test_accept_keeps_its_timeout_when_a_rank_of_its_own_is_late(comm):
    with comm.listen("127.0.0.1:0") as listener:
        if comm.rank:
            comm.recv(0)
        why = "rank 0 had stopped waiting" if comm.rank else "some rank of this job has not called"
        with pytest.raises(commlib.CommTimeout, match=f"accept timed out after 0.1 s, as {why}"):
            listener.accept(timeout=0.1)
        comm.send("now", 1 - comm.rank)
        assert listener.poll() is None and comm.all_reduce(1) == 2


@pytest.mark.ranks(3, backends=["local"], on_peer_loss="isolate")
def test_shrinks_timeout_counts_from_the_first_rank_to_call_it(comm):
    comm.barrier()
    start = time.monotonic()
    if comm.rank == 2:
        with pytest.raises(commlib.PeerError, match="left it out"):
            comm.recv(0)
        return
    time.sleep(2.5 * (comm.rank == 0))
    assert comm.shrink(timeout=4).previous_ranks == [0, 1]
    assert time.monotonic() - start < 2.5 + 4


@pytest.mark.ranks(2, backends=["torch"])
def test_a_handlers_exception_survives_the_dropping_of_a_listener(comm):
    def handler(*_):
        raise KeyError

    held = [comm.listen("127.0.0.1:0")]
    address, before = held[0].address, signal.signal(signal.SIGUSR1, handler)
    steps = [partial(_thread.interrupt_main, signal.SIGUSR1), held.clear]
    with pytest.raises(KeyError):
        list(map(operator.call, steps))  # no Python runs between the signal and the drop
        time.sleep(0)
    signal.signal(signal.SIGUSR1, before)
    for _ in range(1000):  # until the dropped listener has freed its port
        with suppress(commlib.ConfigError):
            return comm.listen(address).close()
        time.sleep(0.02)
    pytest.fail("the listener is still open")
