"""The stated limits bound what is really held, whatever is in flight."""

import gc
import re
import threading
import tracemalloc

import jobs
import numpy as np
import pytest

import commlib
from commlib.testing import run_ranks
from commlib.testing.conformance.samples import MIB, assert_same, noise

HOSTS = ["local", "mpi", "torch"]
UNCLAIMED = {
    "boxes": lambda step: [[i % 100, 1, 2, 3] for i in range(700 + step % 100)],
    "tiny": lambda step: None,
    "text": lambda step: "x" * 3 * MIB,
    "arrays": lambda step: noise(step, MIB),
}


@pytest.mark.parametrize("kind", UNCLAIMED)
@pytest.mark.ranks(2, backends=["mpi"], max_buffered_bytes=MIB)
def test_the_budget_bounds_the_memory_of_unclaimed_messages(comm, kind):
    count = {"boxes": 600, "tiny": 6000}.get(kind, 8)
    with commlib.init("mpi", timeout=60) as beside:
        if comm.rank == 0:
            beside.barrier()
            sends = [comm.isend(UNCLAIMED[kind](step), 1, tag=step) for step in range(count)]
            with pytest.raises(commlib.CommTimeout):
                sends[-1].wait(timeout=0.3)
            beside.barrier()
            commlib.wait_all(sends)
            return
        tracemalloc.start()
        try:
            beside.barrier()
            beside.barrier()
            held = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert held < 1.25 * (1 + 2) * MIB  # the budget, and the sender's window
        for step in range(count):
            assert_same(comm.recv(0, tag=step), UNCLAIMED[kind](step))


@pytest.mark.ranks(2, backends=HOSTS, max_message_bytes=100_000)
def test_keys_and_shapes_count_towards_the_limit_on_the_sender(comm):
    for obj in ({f"{i:0500}": None for i in range(300)}, [[]] * 60_000, [np.ones(0)] * 30_000):
        with pytest.raises(commlib.UsageError, match="max_message_bytes"):
            comm.send(obj, 1 - comm.rank)
        with pytest.raises(commlib.CommError, match="max_message_bytes"):
            comm.broadcast(None if comm.rank else obj)
    assert comm.all_reduce(1) == 2


@pytest.mark.ranks(2, backends=["torch"], max_buffered_bytes=0)
def test_pending_transfers_take_few_threads(comm):
    before, x = threading.active_count(), np.ones(65_537, np.uint8)
    if comm.rank == 0:
        requests = [comm.isend(x, 1, tag=tag) for tag in range(500)]
    comm.barrier()
    if comm.rank == 1:
        requests = [comm.irecv(0, tag=tag) for tag in reversed(range(500))]
    most = threading.active_count()
    for request in requests:
        request.wait()
        most = max(most, threading.active_count())
    assert most - before < 30


@pytest.mark.job
def test_gloo_says_when_no_thread_can_start(tmp_path):
    source = """
        import threading, time, commlib, numpy as np
        with commlib.init("torch", max_buffered_bytes=0, timeout=30, shared_memory=False) as comm:
            if comm.rank == 0:
                def refuse(self):
                    raise RuntimeError("can't start new thread")
                start, threading.Thread.start = threading.Thread.start, refuse
                try:
                    commlib.wait_all([comm.isend(np.ones(20_000), 1) for _ in range(40)])
                finally:
                    threading.Thread.start = start
            else:
                comm.recv(0, tag=1)
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)))
    assert result.code and "CommError: rank 0: its transport has run out" in result.output
    assert "threads" in result.output and "CommTimeout" not in result.output, result.output


def test_caches_keep_no_large_tree():
    def tree(step):
        return {f"{step}.{i:060}": np.ones(1, np.float32) for i in range(6000)}

    def work(comm):
        sizes = []
        for step in range(8):
            comm.all_reduce(comm.sendrecv(tree(step), 0, 0))
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes

    tracemalloc.start()
    try:
        (sizes,) = run_ranks(work, 1)
        gc.collect()
        after_close = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert sizes[-1] < 1.2 * sizes[2] and after_close < sizes[0] / 2


def test_no_collective_gives_a_rank_a_table_of_all_pairs():
    def received(comm):
        size, counts = comm.world_size, []
        for call, expected in (
            (lambda: comm.scatter(None if comm.rank else [bytes(9000)] * size), bytes(9000)),
            (lambda: comm.gather(comm.rank, root=1), list(range(size)) if comm.rank == 1 else None),
            (lambda: comm.all_to_all([comm.rank] * size), list(range(size))),
        ):
            before = comm.stats().bytes_received
            assert call() == expected
            counts.append(comm.stats().bytes_received - before)
        return [counts[0] - 9000, *counts[1:]]

    few, many = (np.max(run_ranks(received, size)[1:], axis=0) for size in (12, 48))
    assert (many < 8 * few).all(), (few, many)


@pytest.mark.job
@pytest.mark.parametrize("make", ["comm.split(0)", "commlib.init('mpi')"])
def test_mpi_says_when_it_has_no_more_communicators(tmp_path, make):
    source = f"""
        import commlib, numpy as np
        from mpi4py import MPI
        with commlib.init("mpi", timeout=30, shared_memory=False) as comm:
            if "MPICH" not in MPI.Get_library_version():
                raise SystemExit("only MPICH has so few")
            taken = [MPI.COMM_WORLD.Dup() for _ in range(2030)]
            for _ in range(30):
                taken.append({make})
                taken[-1].all_reduce(np.ones(100_000))
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)))
    if "only MPICH has so few\n" in result.output:
        pytest.skip("needs MPICH's limit")
    assert re.search(r"(?s)CommError: rank.*Too many communicators", result.output), result.output
