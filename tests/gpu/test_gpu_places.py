"""Calls that repeat with the same shapes, while their arrays move between the host and the GPU.

The kernel remembers how it handled a tree of host arrays, and must not treat a GPU array alike.
"""

from itertools import count, product

import numpy as np
import pytest
from devices import ANY, LARGE, cp, late, open_channel, own_gpu, swap, values

import commlib

pytestmark = pytest.mark.gpu
REUSES_COMM = True

PLACES = [("host", "host"), ("host", "gpu"), ("gpu", "gpu")]  # of a tree's two arrays


def tree(places, seed, length):
    arrays = [values((seed, n), length) for n in range(2)]
    return [array if place == "host" else cp.asarray(array) for place, array in zip(places, arrays)]


def check(got, places, *seeds):
    for n, (array, place) in enumerate(zip(got, places, strict=True)):
        assert isinstance(array, np.ndarray if place == "host" else cp.ndarray)
        expected = sum(values((seed, n), len(array)) for seed in seeds)
        np.testing.assert_array_equal(array if place == "host" else array.get(), expected)


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_messages_and_reductions_go_between_any_places(comm):
    rank, seeds = comm.rank, count(2, 2)
    with own_gpu(comm):
        for length, source, target in product((3, LARGE), PLACES, [None, *PLACES]):
            seed, outs = next(seeds), [target and tree(target, 0, length) for _ in range(2)]
            mine = tree(source, seed + rank, length)
            check(swap(comm, mine, out=outs[0]), target or source, seed + 1 - rank)
            check(comm.all_reduce(mine, out=outs[1]), target or source, seed, seed + 1)
            check(mine, source, seed + rank)


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_ranks_that_reduce_in_different_places_are_refused(comm):
    with own_gpu(comm):
        for length in (3, LARGE):
            arrays = values(0, length), late(values(0, length))
            for array in arrays:
                comm.all_reduce(array)
            with pytest.raises(commlib.MismatchError, match="on a GPU"):
                comm.all_reduce(arrays[comm.rank])


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_a_channel_fills_any_place_but_sends_only_from_its_own(comm):
    with own_gpu(comm):
        for length, source in product((3, LARGE), PLACES):
            channel = open_channel(comm, tree(source, 0, length))
            for seed, other in enumerate(PLACES, 1):
                if comm.rank:
                    check(channel.recv(out=tree(other, 0, length)), other, seed)
                    continue
                if other != source:
                    with pytest.raises(commlib.MismatchError, match="Nothing was sent"):
                        channel.send(tree(other, 0, length))
                channel.send(tree(source, seed, length))
