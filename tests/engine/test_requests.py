"""Cancelling, awaiting, receiving from any rank, and what a dropped request does."""

import asyncio
import gc
import threading
import time
from collections import UserDict

import numpy as np
import pytest

import commlib
from commlib.testing.conformance.samples import MIB, assert_same, noise

HOSTS = ["local", "mpi", "torch"]


@pytest.mark.ranks(2, backends=HOSTS, timeout=2)
def test_awaiting_neither_blocks_the_loop_nor_spins(comm):
    async def main():
        ticks, start = 0, time.process_time()
        receives = [asyncio.ensure_future(comm.irecv(0, tag=tag)) for tag in range(200)]
        comm.send(None, 0)
        while not receives[0].done():
            ticks += 1
            await asyncio.sleep(0.05)
        assert ticks > 5 and time.process_time() - start < 0.7
        assert await asyncio.gather(*receives) == list(range(200))
        late = comm.irecv(0, tag=999)
        with pytest.raises(commlib.CommTimeout, match="still pending"):
            await late
        comm.send(None, 0)
        assert await late == "late"

    if comm.rank:
        asyncio.run(main())
        return
    comm.recv(1)
    time.sleep(1)
    for tag in range(200):
        comm.send(tag, 1, tag=tag)
    comm.recv(1, timeout=30)
    comm.send("late", 1, tag=999)


@pytest.mark.ranks(2, backends=HOSTS)
def test_a_peers_failure_wakes_an_awaiting_task(comm):
    async def main():
        request = comm.irecv(0)
        comm.send(None, 0)
        await request

    if comm.rank:
        with pytest.raises(commlib.PeerError, match="rank 0 raised KeyError"):
            asyncio.run(main())
    else:
        with pytest.raises(KeyError), comm:
            comm.recv(1)
            raise KeyError


@pytest.mark.ranks(2, backends=HOSTS)
def test_a_request_dropped_in_a_cycle_fills_its_out(comm):
    outs = [np.zeros(3), np.zeros(MIB), np.zeros((MIB, 2))[:, 0], UserDict(x=np.zeros(3))]
    gc.disable()
    try:
        for tag, out in enumerate(outs):
            if comm.rank:
                cycle = [comm.irecv(0, tag=tag, out=out)]
                cycle.append(cycle)
            else:
                comm.send({"x": np.ones(3)} if tag == 3 else out + 1, 1, tag=tag)
        comm.barrier()
        assert comm.rank == 0 or outs[0].all()
        comm.close()
    finally:
        gc.enable()
    assert comm.rank == 0 or (all(out.all() for out in outs[:3]) and outs[3]["x"].all())


@pytest.mark.ranks(2, backends=HOSTS)
def test_one_receives_slow_out_holds_up_no_other_call(comm):
    entered, released = threading.Event(), threading.Event()

    class Slow(UserDict):
        def __getitem__(self, key):
            entered.set()
            assert released.wait(30), "another call waited for this one"
            return super().__getitem__(key)

    if comm.rank == 0:
        comm.recv(1)
        comm.send({"x": np.ones(3)}, 1, tag=1)
        comm.recv(1)
        comm.send("quick", 1, tag=2)
        return
    request = comm.irecv(0, tag=1, out=Slow(x=np.zeros(3)))
    comm.send(None, 0)
    while not entered.is_set():
        with pytest.raises(commlib.CommTimeout):
            comm.recv(0, tag=2, timeout=0.01)
    comm.send(None, 0)
    assert comm.recv(0, tag=2) == "quick"
    released.set()
    assert request.wait()["x"].all()


@pytest.mark.ranks(2, backends=HOSTS)
def test_draining_many_requests_takes_few_calls(comm):
    pending, calls = [comm.irecv(0, tag=tag) for tag in range(2000 * comm.rank)], 0
    comm.barrier()
    for tag in reversed(range(2000 * (1 - comm.rank))):
        comm.send(tag, 1, tag=tag)
    comm.barrier()
    while pending:
        _, pending = commlib.wait_any(pending)
        calls += 1
    assert calls <= 2


@pytest.mark.ranks(2, backends=HOSTS)
def test_wait_any_spans_communicators(comm):
    with commlib.init(comm.backend, timeout=30) as other:
        never, coming = comm.irecv(1 - comm.rank), other.irecv(1 - comm.rank)
        other.send(noise(1, MIB), 1 - comm.rank)
        assert commlib.wait_any([never, coming]) == ([coming], [never])
        assert_same(coming.wait(), noise(1, MIB))
        assert never.cancel() and commlib.wait_any([never]) == ([never], [])
        other.barrier()


@pytest.mark.ranks(2, backends=HOSTS, timeout=20)
def test_one_groups_pending_collective_holds_up_no_other_groups(comm):
    x, other = np.ones(100, np.float32), comm.split(0)
    comm.all_reduce(x), other.all_reduce(x)  # so that both groups are open
    if comm.rank == 0:
        request = comm.iall_reduce(x, check=False)
    assert (other.all_reduce(x) == 2).all()
    comm.sendrecv(None, 1 - comm.rank, 1 - comm.rank)
    if comm.rank == 1:
        request = comm.iall_reduce(x, check=False)
    assert (request.wait() == 2).all()
