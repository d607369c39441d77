"""Requests can be cancelled and awaited, and neither loses a message."""

import asyncio

import numpy as np
import pytest

import commlib
from commlib.testing.conformance.samples import MIB, assert_same, noise


@pytest.mark.ranks(2)
def test_a_cancelled_receive_takes_nothing(comm):
    peer, out = 1 - comm.rank, np.zeros(MIB, np.uint8)
    first, second, third = comm.irecv(peer, out=out), comm.irecv_any(), comm.irecv(peer)
    assert first.cancel() and second.cancel() and first.cancel() and first.done()
    with pytest.raises(commlib.UsageError, match="cancelled"):
        first.wait()
    comm.barrier()
    comm.send(noise(1, MIB), peer)
    while not third.done():
        pass
    assert not third.cancel() and not out.any()
    assert_same(third.wait(), noise(1, MIB))
    reduction = comm.iall_reduce(1)
    assert not reduction.cancel() and reduction.wait() == 2


@pytest.mark.ranks(2, max_buffered_bytes=0)
def test_only_a_send_that_has_not_started_can_be_cancelled(comm):
    with commlib.init(comm.backend, timeout=60) as beside:
        if comm.rank == 0:
            sends = [comm.isend(noise(i, 60_000), 1) for i in range(80)]
            cancelled = [i for i in (0, 70, 79) if sends[i].cancel()]
            beside.send(cancelled, 1)
            comm.send("last", 1)
            assert cancelled == [70, 79]
        else:
            for i in sorted(set(range(80)) - set(beside.recv(0))):
                assert_same(comm.recv(0), noise(i, 60_000))
            assert comm.recv(0) == "last"


@pytest.mark.ranks(3)
def test_irecv_any_names_the_source(comm):
    with comm.split(0, key=-comm.rank) as group:
        if group.rank:
            group.send(noise(group.rank, MIB), 0, tag=3)
            return
        got = dict(commlib.wait_all([group.irecv_any(tag=3) for _ in range(2)]))
        assert_same([got[1], got[2]], [noise(1, MIB), noise(2, MIB)])


@pytest.mark.ranks(2)
def test_awaiting_requests(comm):
    peer = 1 - comm.rank

    async def main():
        abandoned = comm.irecv(peer)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(abandoned, 0.01)
        assert abandoned.done()  # it was cancelled with its task
        assert await comm.iall_reduce(comm.rank) == 1
        both = comm.irecv(peer), comm.isend(noise(comm.rank, MIB), peer)
        assert_same(await asyncio.gather(*both), [noise(peer, MIB), None])

    asyncio.run(main())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_task_that_is_cancelled_before_its_first_step_loses_nothing(comm, has_arrived):
    peer = 1 - comm.rank

    async def main():
        if has_arrived:
            comm.send("first", peer)
        comm.barrier()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(comm.irecv(peer), 0)
        asyncio.ensure_future(comm.irecv_any()).cancel()
        await asyncio.sleep(0)
        if not has_arrived:
            comm.barrier()
            comm.send("first", peer)
        request = comm.irecv(peer)
        tasks = [asyncio.ensure_future(request) for _ in range(2)]
        assert await asyncio.gather(*tasks) == ["first", "first"]

    asyncio.run(main())
