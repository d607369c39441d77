"""What the kernel makes ahead, or keeps from the last call, never shows in a result."""

import weakref

import numpy as np
import pytest

import commlib
from commlib.testing.conformance.samples import noise

SIZES = [8191, 8192, 16_384, 16_385, 40_001, 65_536, 65_537, 300_000]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("nbytes", SIZES)
def test_alike_messages_keep_their_own_values_after_sends_that_broke_off(comm, nbytes):
    """Each round starts its array at another address, and the receiver is waiting already."""
    sent = [noise(turn, nbytes + 70)[turn:][:nbytes] for turn in range(70)]
    received = []
    for turn, array in enumerate(sent):
        if comm.rank == 0:
            comm.recv(1)
            if turn % 3 == 0:
                with pytest.raises(commlib.UnsupportedType):
                    comm.send([~array, object()], 1)
            comm.send([array, array[::2] if turn % 4 == 0 else turn], 1)
        else:
            comm.send(None, 0)
            received.append(comm.irecv(0).wait() if turn % 5 == 0 else comm.recv(0))
    for turn, (array, second) in enumerate(received):
        assert np.array_equal(array, sent[turn]), turn
        assert np.array_equal(second, sent[turn][::2] if turn % 4 == 0 else turn), turn


@pytest.mark.ranks(2, 3)
def test_reductions_of_trees_in_turn_keep_no_array_and_change_no_earlier_result(comm):
    kinds = [{"a": 5}, {"a": 5, "b": 0, "c": 300}, {"c": 300, "a": 5}, {"a": 50_000, "b": 3}]
    order = np.random.default_rng(0).integers(len(kinds), size=60)

    def tree(turn, rank):
        sizes = kinds[order[turn]].items()
        return {key: noise([turn, rank, size], (size,), np.dtype(np.int32)) for key, size in sizes}

    results = []
    for turn in range(0, len(order), 3):
        requests = [comm.iall_reduce(tree(turn + ahead, comm.rank)) for ahead in range(2)]
        own = tree(turn + 2, comm.rank)
        last = comm.all_reduce(own)
        results += [*commlib.wait_all(requests), last]
        assert requests[0].wait() is results[turn]
        dropped = weakref.ref(own.pop("a"))
        assert dropped() is None or turn < 30  # a tree's first call goes through Python
    for turn, result in enumerate(results):
        for key, total in result.items():
            assert np.array_equal(total, sum(tree(turn, r)[key] for r in range(comm.world_size)))


@pytest.mark.ranks(2)
def test_a_finished_request_still_checks_its_timeout(comm):
    request = comm.isend(np.ones(3), 1 - comm.rank)
    comm.recv(1 - comm.rank)
    assert request.wait() is None
    with pytest.raises(commlib.UsageError, match="timeout"):
        request.wait(-1)
