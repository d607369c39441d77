"""Memory, threads and file handles stay within bounds."""

import gc
import math
import os
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import commlib
from commlib.testing import run_ranks

MIB = 1 << 20
PROCESSES = ["mpi", "torch"]


def status(field):
    text = Path("/proc/self/status").read_text()
    return int(text.partition(f"{field}:")[2].split()[0])


def memory():
    return status("RssAnon") * 1024


def assert_flat(work, warm_up, rounds, slack):
    def usage():
        gc.collect()
        return np.array([memory(), status("Threads"), len(os.listdir("/proc/self/fd"))])

    work(warm_up)
    before = usage()
    work(rounds)
    grown = usage() - before
    assert (grown <= [slack, 2, 2]).all(), f"bytes, threads and files grew by {grown}"


class Peak:
    def __enter__(self):
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        self.start = status("VmRSS")
        return self

    def __exit__(self, *_):
        self.extra = (status("VmHWM") - self.start) * 1024


@pytest.mark.ranks(2, backends=PROCESSES, deadline=900)
def test_a_million_messages_leave_everything_flat(comm):
    total = 1_000_000
    large = np.zeros(70_000, np.uint8)

    def stream(count):
        for step in range(count):
            size, rare = step % 50, step % 1000 == 0
            if comm.rank == 0:
                comm.send({step: large} if rare else large[:size], 1, tag=step)
            else:
                got = comm.recv(0, tag=step)
                assert step in got if rare else len(got) == size
        comm.barrier()

    assert_flat(stream, 10_000, total, slack=8 * MIB)


@pytest.mark.ranks(2, backends=PROCESSES, max_buffered_bytes=16 * MIB)
def test_a_fast_sender_and_a_slow_receiver_stay_within_the_budget(comm):
    for size, count in (
        (4 * MIB, 40),
        (60_000, 2000),
        (4000, 20_000 if comm.backend == "mpi" else 0),
    ):
        array = np.ones(size, np.uint8)
        comm.barrier()
        with Peak() as peak:
            if comm.rank == 0:
                for _ in range(count):
                    comm.send(array, 1)
            elif count:
                time.sleep(0.5)
                for _ in range(count):
                    comm.recv(0, out=array)
        assert peak.extra < (16 + 8) * MIB, (size, peak.extra / MIB)


@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_large_array_into_out_makes_no_second_copy(comm):
    array = np.full(64 * MIB, comm.rank, np.uint8)
    with Peak() as peak:
        request = comm.irecv(0, out={"x": array}) if comm.rank else None
        comm.barrier()
        request.wait() if comm.rank else comm.send({"x": array}, 1)
    assert peak.extra < 8 * MIB and not array.any()


@pytest.mark.ranks(2, backends=["local", *PROCESSES])
def test_a_thousand_splits_leak_nothing(comm):
    def split_and_close(count):
        for step in range(count):
            with comm.split(0) as group:
                group.send(np.ones(1000), 1 - group.rank)  # never received
                group.probe(1 - group.rank)
                if step % 50 == 0:
                    assert group.all_reduce(np.ones(1)) == 2  # opens the backend's own group
        comm.barrier()

    assert_flat(split_and_close, 100, 1000, slack=3 * MIB)


@pytest.mark.ranks(2, backends=["mpi"])
def test_more_groups_than_mpi_has_communicators(comm):
    for _ in range(2100):
        with comm.split(0) as group:
            assert group.all_reduce(np.ones(1), check=False) == 2


@pytest.mark.ranks(2, backends=["mpi"])
def test_payload_lanes_come_full_circle(comm):
    """The first message is still unclaimed, and over budget, when its lane is needed again."""
    with commlib.init("mpi", max_buffered_bytes=0, timeout=60) as strict:
        array = np.zeros(70_000, np.uint8)
        if comm.rank == 0:
            first = strict.isend(array + 1, 1, tag=1)
            for _ in range(8200):
                strict.send(array, 1)
            first.wait()
        else:
            assert not any(strict.recv(0)[-1] for _ in range(8200))
            assert strict.recv(0, tag=1).all()


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[5:10], lambda x: np.from_dlpack(x)[1:].data]
)
def test_a_received_array_keeps_its_memory_while_any_view_lives(framework, keep):
    def receive_twice(comm):
        comm.send(np.ones(8 * MIB, np.uint8), 0)
        view = keep(comm.recv(0, framework=framework))
        comm.send(np.zeros(8 * MIB, np.uint8), 0)
        return view, comm.recv(0)

    ((view, later),) = run_ranks(receive_twice, 1, device="cpu")
    assert np.asarray(view).all() and not later.any()


def test_threads_never_share_a_reused_block():
    def echo(comm):
        for step in range(100):
            comm.send(np.full(MIB, comm.rank + step, np.uint8), comm.rank)
            got = comm.recv(comm.rank)
            time.sleep(0)
            assert got.min() == got.max() == comm.rank + step

    run_ranks(echo, 4)


def test_a_dropped_arrays_memory_is_given_back():
    with commlib.init("local") as comm:
        block = weakref.ref(comm.sendrecv(np.zeros(MIB, np.uint8), 0, 0).base)
        end = time.monotonic() + 30
        while block() is not None:
            gc.collect()
            assert time.monotonic() < end
            time.sleep(0.1)


def test_cost_follows_the_peers_and_not_the_world():
    def count(comm):
        links = len(comm._view.engine.peers)
        comm.barrier()
        comm.all_gather(comm.rank)
        comm.all_reduce(np.ones(4))
        sent = comm.stats().messages_sent
        comm.barrier()
        return links, sent

    for size in (8, 32):
        links, sent = np.max(run_ranks(count, size), axis=0)
        assert links <= 2 * math.log2(size) and sent <= 4 * math.log2(size)
