"""Sub-groups, and traffic from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import commlib
from commlib.testing.conformance.samples import MIB, assert_same, noise


@pytest.mark.ranks(4)
def test_split_and_mesh(comm):
    rank = comm.rank
    three = comm.split(None if rank == 1 else "x", key=-rank)
    assert (three is None) == (rank == 1)
    if three is not None:
        assert three.all_gather(rank) == [3, 2, 0]
        with pytest.raises(commlib.UsageError, match="ranks 0 to 2"):
            three.send(1, 3)
        with three.split(three.rank // 2) as nested:
            assert_same(nested.all_reduce(np.full(MIB, rank)), np.full(MIB, 5 if rank else 0))
    with comm.mesh(pp=2, dp=-1) as mesh:
        assert mesh["dp"].all_gather(rank) == [rank // 2 * 2, rank // 2 * 2 + 1]
        assert mesh["pp"].all_gather(rank) == [rank % 2, rank % 2 + 2]
        mesh["pp"].send(rank, 1 - mesh["pp"].rank)
        assert mesh["pp"].recv_any() == (1 - mesh["pp"].rank, rank ^ 2)
    with pytest.raises(commlib.UsageError, match="closed"):
        mesh["dp"].barrier()
    for axes in ({"a": 3}, {"a": -1, "b": -1}, {"a": 0}, {}):
        with pytest.raises(commlib.UsageError, match="mesh"):
            comm.mesh(**axes)


@pytest.mark.ranks(2)
def test_groups_with_the_same_members_do_not_mix(comm):
    peer = 1 - comm.rank
    groups = [comm, comm.split(0), comm.split(0)]
    for size in (4, MIB):
        for index, group in enumerate(groups):
            group.send(noise(index, size), peer)
        for index in (2, 0, 1):
            assert_same(groups[index].recv(peer), noise(index, size))
    order = groups if comm.rank else groups[::-1]
    requests = {group: group.iall_reduce(np.full(3, groups.index(group))) for group in order}
    assert [requests[group].wait()[0] for group in groups] == [0, 2, 4]


@pytest.mark.ranks(2)
def test_closing_a_sub_group_tells_its_members_only(comm):
    group = comm.split(0)
    if comm.rank == 0:
        group.send(np.ones(MIB), 1, tag=1)  # never received
        for call in (lambda: group.recv(1), lambda: group.send(np.ones(1), 1), group.barrier):
            with pytest.raises(commlib.PeerError, match="rank 1 closed this sub-group"):
                call()
    else:
        group.probe(0, tag=1)
    group.close()
    assert comm.all_reduce(1) == 2


@pytest.mark.ranks(2)
def test_an_exception_in_a_sub_groups_block_reaches_its_members(comm):
    kind, text = (
        (KeyError, "lost") if comm.rank else (commlib.PeerError, "1 raised KeyError: 'lost")
    )
    with pytest.raises(kind, match=text), comm.mesh(dp=-1) as mesh:
        if comm.rank:
            raise KeyError("lost batch")
        mesh["dp"].recv(1)
    assert comm.all_reduce(1) == 2


def size_of(src, dst, thread, step):
    return int(
        np.random.default_rng([src, dst, thread, step]).choice([0, 8, 5000, 70_000, 400_000])
    )


@pytest.mark.ranks(4)
def test_random_traffic_from_several_threads(comm):
    """Each thread has a tag. Nothing is lost, repeated or reordered."""
    me, ranks, steps, threads = comm.rank, range(comm.world_size), 25, 3
    together = threading.Barrier(2 * threads)

    def sender(thread):
        rng, sent, requests = np.random.default_rng([me, thread]), [0] * len(ranks), []
        together.wait()
        for dst in map(int, rng.permutation(list(ranks) * steps)):
            place = [me, dst, thread, sent[dst]]
            sent[dst] += 1
            if rng.random() < 0.5:
                comm.send(noise(place, size_of(*place)), dst, tag=thread)
            else:
                requests.append(comm.isend(noise(place, size_of(*place)), dst, tag=thread))
        commlib.wait_all(requests)

    def receiver(thread):
        rng, got = np.random.default_rng([thread, me, 1]), [0] * len(ranks)
        together.wait()
        while unfinished := [src for src in ranks if got[src] < steps]:
            src, way = int(rng.choice(unfinished)), rng.integers(3)
            if way == 0:
                src, array = comm.recv_any(tag=thread)
            else:
                array = (
                    comm.recv(src, tag=thread) if way == 1 else comm.irecv(src, tag=thread).wait()
                )
            place = [src, me, thread, got[src]]
            got[src] += 1
            assert_same(array, noise(place, size_of(*place)))

    with ThreadPoolExecutor(2 * threads) as pool:
        jobs = [pool.submit(job, thread) for job in (sender, receiver) for thread in range(threads)]
    for job in jobs:
        job.result()
    comm.barrier()
    for thread in range(threads):
        with pytest.raises(commlib.CommTimeout):
            comm.recv_any(tag=thread, timeout=0)
    comm.barrier()
