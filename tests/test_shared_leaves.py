"""Leaves that share memory: a call gives what separate copies would, or changes nothing."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import commlib
from commlib.arrays.overlap import Footprint, clusters
from commlib.testing.conformance.samples import assert_same, noise

REFUSALS = commlib.MismatchError, commlib.UsageError
# Sizes on each side of the limits for inlining an array, and for fusing it in a reduction.
ROWS = [2, 2, 2, 3, 3, 40, 7000, 100_000]
COLUMNS = 3


@cache
def noise_of(rank):
    return noise(rank, 8 * (25 * max(ROWS)))


def same_bytes(found, expected):
    return np.array_equal(found.view(np.uint64), expected.view(np.uint64))


class Cut:
    """A random way to view `rows` by COLUMNS numbers in a buffer of bytes."""

    def __init__(self, rng, rows, dtype, start=None):
        self.rows, self.dtype = rows, np.dtype(dtype)
        self.order = rng.choice(["rows", "rows", "rows", "columns", "every other", "reversed"])
        self.start = rng.choice([0, 0, 1, 3, rows, 3 * rows, 6 * rows]) if start is None else start
        self.in_torch = self.order != "reversed" and rng.random() < 0.3

    def view(self, memory):
        step = 2 if self.order == "every other" else 1
        flat = memory[8 * self.start :].view(self.dtype)[::step][: self.rows * COLUMNS]
        if self.order == "columns":
            return flat.reshape(COLUMNS, -1).T
        return (flat[::-1] if self.order == "reversed" else flat).reshape(-1, COLUMNS)

    def leaf(self, memory):
        return torch.from_numpy(self.view(memory)) if self.in_torch else self.view(memory)


class Case:
    """A call's input and its `out`, as views of one buffer. Every rank cuts its own alike."""

    def __init__(self, seed, rank):
        rng = random.Random(seed)
        self.seed, rows = seed, rng.choice(ROWS)
        kinds = [
            (rng.choice([rows, rows, rows, 1]), rng.choice([np.int64, np.int64, np.int32]))
            for _ in range(rng.choice([1, 2, 2, 3, 4]))
        ]
        packed = [6 * rows * place for place in range(len(kinds))]
        self.inputs = [
            Cut(rng, *kind, start)
            for kind, start in zip(kinds, packed if rng.random() < 0.25 else [None] * 4)
        ]
        relation = rng.choice(["in place", "in place", "anywhere", "apart", "shifted"])
        starts = {"apart": rng.sample(packed, len(packed)), "shifted": [at + 1 for at in packed]}
        self.outs = [Cut(rng, *k, at) for k, at in zip(kinds, starts.get(relation, [None] * 4))]
        if relation == "in place":
            self.outs = self.inputs
        self._bytes, self._nesting = 8 * (24 * rows + 8), rng.choice([list, tuple, dict])
        self._is_one_tree = relation == "in place" and rng.random() < 0.5
        self.memory = self.first_memory(rank).copy()
        self.obj = self.tree([cut.leaf(self.memory) for cut in self.inputs])
        self.out = self.tree([cut.leaf(self.memory) for cut in self.outs])
        if self._is_one_tree:
            self.out = self.obj
        self._before = self.first_memory(rank)

    def first_memory(self, rank):
        return noise_of(rank)[8 * self.seed :][: self._bytes]

    def tree(self, leaves):
        if self._nesting is dict:
            return {"first": leaves[0], "rest": dict(enumerate(leaves[1:]))}
        return self._nesting(leaves)

    def values(self, rank):
        memory = self.first_memory(rank)
        return [cut.view(memory).copy() for cut in self.inputs]

    def check(self, call, expected):
        """Runs the call, and says how it ended."""
        model = self._before.copy()
        views = [cut.view(model) for cut in self.outs]
        for view, value in zip(views, expected):
            view[...] = value
        fits = all(map(np.array_equal, views, expected))
        try:
            call()
        except REFUSALS as error:
            assert same_bytes(self.memory, self._before), f"seed {self.seed}: {error}"
            assert not fits, f"seed {self.seed} was refused: {error}"
            assert "out" in str(error)
            return "refused"
        assert fits, f"seed {self.seed}: out cannot hold the result"
        assert same_bytes(self.memory, model), f"seed {self.seed}"
        shared = any(np.may_share_memory(*pair) for pair in itertools.combinations(views, 2))
        return "shared" if shared else "apart"

    def assert_arrived(self, message, expected):
        leaves = message
        if self._nesting is dict:
            leaves = [message["first"], *message["rest"].values()]
        assert_same([np.asarray(leaf) for leaf in leaves], expected)


def receiving(receive):
    def run(comm, case):
        peer = 1 - comm.rank
        comm.send(case.obj, peer)
        outcome = case.check(lambda: receive(comm, peer, case.out), case.values(peer))
        if outcome == "refused":
            case.assert_arrived(comm.recv(peer), case.values(peer))
        return outcome

    return run


def exchanging(find_peer):
    def run(comm, case):
        peer = find_peer(comm)
        expected = case.values(peer)
        outcome = case.check(lambda: comm.sendrecv(case.obj, peer, peer, out=case.out), expected)
        if outcome == "refused":
            comm.send(case.obj, peer, tag=1)  # it follows obj if that was sent, too
            comm.recv(peer, tag=1)
            waiting = comm.irecv(peer)
            if not waiting.cancel():
                case.assert_arrived(waiting.wait(), expected)
        return outcome

    return run


def through_a_channel(comm, case):
    outcome = None
    if comm.rank == 0:
        comm.send_channel(1, like=case.obj).send(case.obj)
    else:
        channel = comm.recv_channel(0)
        outcome = case.check(lambda: channel.recv(out=case.out), case.values(0))
        if outcome == "refused":
            case.assert_arrived(channel.recv(), case.values(0))
    return comm.broadcast(outcome, root=1)


def broadcasting(comm, case):
    obj = None if comm.rank else case.obj
    return case.check(lambda: comm.broadcast(obj, out=case.out), case.values(0))


def reducing(reduce):
    def run(comm, case):
        expected = list(map(sum, zip(*map(case.values, range(comm.world_size)))))
        return case.check(lambda: reduce(comm, case.obj, case.out), expected)

    return run


CALLS = {
    "recv": receiving(lambda comm, peer, out: comm.recv(peer, out=out)),
    "irecv": receiving(lambda comm, peer, out: comm.irecv(peer, out=out).wait()),
    "recv_any": receiving(lambda comm, peer, out: comm.recv_any(out=out)),
    "irecv_any": receiving(lambda comm, peer, out: comm.irecv_any(out=out).wait()),
    "sendrecv": exchanging(lambda comm: 1 - comm.rank),
    "sendrecv with itself": exchanging(lambda comm: comm.rank),
    "channel": through_a_channel,
    "broadcast": broadcasting,
    "all_reduce": reducing(lambda comm, obj, out: comm.all_reduce(obj, out=out)),
    "all_reduce, unchecked": reducing(
        lambda comm, obj, out: comm.all_reduce(obj, out=out, check=False)
    ),
    "iall_reduce": reducing(lambda comm, obj, out: comm.iall_reduce(obj, out=out).wait()),
}


@pytest.mark.ranks(2, backends=["local", "mpi", "torch"], deadline=120)
def test_random_trees_of_overlapping_views_agree_with_numpy(comm):
    for number, (name, run) in enumerate(CALLS.items()):
        seeds = range(1000 * number, 1000 * number + 40)
        outcomes = Counter(run(comm, Case(seed, comm.rank)) for seed in seeds)
        assert set(outcomes) == {"apart", "shared", "refused"}, (name, outcomes)


@pytest.mark.ranks(3, backends=["local", "mpi", "torch"], deadline=60)
def test_float_views_of_one_buffer_reduce_in_place(comm):
    """A sum's order may differ between the whole and its part, so their last bits may too."""
    for size in 12, 600_000:
        flats = [np.random.default_rng(rank).normal(size=size) for rank in range(3)]
        flat = flats[comm.rank].copy()
        tree = {"flat": flat, "weight": flat[: size // 2].reshape(2, -1).T, "bias": flat[5:]}
        comm.all_reduce(tree, op="mean", out=tree)
        np.testing.assert_allclose(flat, np.mean(flats, 0), atol=1e-14)
        assert_same(flat, comm.broadcast(None if comm.rank else flat))


@pytest.mark.ranks(1, backends=["local"], deadline=60)
def test_the_check_does_not_compare_all_pairs_of_leaves(comm):
    """All pairs of these columns would be 200 million, which is far past the deadline."""
    table = np.zeros((2, 20_000))
    comm.sendrecv(list(np.arange(40_000.0).reshape(-1, 2)), 0, 0, out=list(table.T))
    assert_same(table.T.flatten(), np.arange(40_000.0))


def test_clusters_hold_every_pair_that_shares_a_byte():
    memory, separated = np.zeros(4000, np.uint8), 0
    for seed in range(1500):
        rng, views, covered = random.Random(seed), [], []
        for _ in range(rng.randint(1, 4)):
            size, ndim = rng.choice([1, 2, 4]), rng.randint(0, 3)
            shape = [rng.choice([0, 1, 2, 2, 3, 3]) for _ in range(ndim)]
            strides = [rng.choice([size, -size, 8, 16, 16, 48, -48, 0]) for _ in range(ndim)]
            first = memory[2000 + rng.randrange(0, 40, 2) :][:size].view(f"u{size}")
            views.append(view := as_strided(first, shape, strides))
            starts = [np.dot(at, strides) + view.ctypes.data for at in np.ndindex(*shape)]
            covered.append([start + byte for start in starts for byte in range(size)])
        groups = clusters([Footprint(v.ctypes.data, v.shape, v.strides, v.itemsize) for v in views])
        for a, b in itertools.combinations_with_replacement(range(len(views)), 2):
            together = any(a in group and b in group for group in groups)
            if a == b:
                assert together or len(set(covered[a])) == len(covered[a]), seed
            else:
                assert together or set(covered[a]).isdisjoint(covered[b]), seed
                separated += not together and np.may_share_memory(views[a], views[b])
    assert separated > 20  # views that only interleave


@dataclass
class Progress:
    step: int
    seen: list


commlib.register(Progress)
CONTAINERS = {
    "dict": lambda step: {"step": step},
    "list": lambda step: [step, None],
    "nested": lambda step: ({"x": np.zeros(0), "steps": [step]},),
    "repeating": lambda step: [[0]] * 2 if step == 0 else [[step], [10 * step]],
    "object": lambda step: Progress(step, [step]),
}


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("steps", [(1, 2, 1), (0, 1, 0), (1, 0, 0), (2, 2, 2)])
@pytest.mark.ranks(3, backends=["local"])
def test_a_container_in_several_places_of_out_gives_each_its_own_scalars(comm, kind, steps):
    make, rank = CONTAINERS[kind], comm.rank
    message = list(map(make, steps))
    calls = [
        lambda out: comm.sendrecv(message, rank, rank, out=out),
        lambda out: comm.isend(message, rank) and comm.irecv(rank, out=out).wait(),
        lambda out: comm.all_reduce(message, op="max", out=out),
        lambda out: comm.broadcast(None if rank else message, out=out) and out,
        lambda out: comm.all_gather(message[rank], out=out),
        lambda out: comm.all_to_all([message[rank]] * 3, out=out),
    ]
    for number, call in enumerate(calls):
        out = [make(0)] * 3
        assert call(out) is out and repr(out) == repr(message), number


@pytest.mark.parametrize("length", [3, 100_000])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.ranks(2)
def test_two_ranks_parts_of_out_may_overlap_only_where_their_values_agree(comm, length, wrap):
    calls = [
        comm.all_gather,
        lambda x, out: comm.gather(x, root=1, out=out),
        lambda x, out: comm.all_to_all([x, x], out=out),
        lambda x, out: comm.iall_gather(x, out=out).wait(),
    ]
    memory = np.zeros(2 * length)
    own = np.full(length, comm.rank + 1.0)
    overlapping = [(memory[:length], memory[at : at + length]) for at in (0, length - 1)]
    for call, parts in itertools.product(calls, [*overlapping, (memory[::2], memory[:length])]):
        out = [{"x": wrap(part)} for part in parts]
        memory.fill(0)
        with pytest.raises(
            commlib.MismatchError, match=r'out\[0\]\["x"\] shares memory with out\[1'
        ):
            call({"x": own}, out=out)
        assert not memory.any()
        got = call({"x": np.full(length, 7.0)}, out=out)
        assert got is None or all((part == 7).all() for part in parts)
    for call in calls:
        out = [[wrap(np.zeros(length)), wrap(np.zeros(length))], [wrap(memory[:length])] * 2]
        with pytest.raises(commlib.MismatchError, match=r"out\[1\]\[0\] shares memory"):
            call([own, own + 1], out=out)
        assert not (out[0][0].any() or out[0][1].any())
    comm.all_gather(own, out=[wrap(memory[::2]), wrap(memory[1::2])])
    assert np.array_equal(memory, np.tile([1, 2], length))


@pytest.mark.ranks(2)
def test_a_small_message_that_an_overlap_refuses_is_not_overtaken(comm):
    for number in (1, 2):
        comm.send([np.full(4, number), np.zeros(4, int)], 1 - comm.rank)
    comm.barrier()
    memory = np.full(5, 9)
    refused = comm.irecv(1 - comm.rank, out=[memory[1:], memory[:-1]])
    assert [comm.recv(1 - comm.rank, timeout=5)[0][0] for _ in range(2)] == [1, 2]
    with pytest.raises(commlib.MismatchError, match="shares memory"):
        refused.wait()
    assert (memory == 9).all()
