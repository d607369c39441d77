"""reshard over random cuts, against the whole array."""

import numpy as np
import pytest

import commlib
from commlib import Part
from commlib.testing.conformance.samples import DTYPES, assert_same, noise


def _random_index(rng, length):
    start, stop = sorted(map(int, rng.integers(0, length + 1, 2)))
    return [
        slice(None),
        slice(start, stop),
        slice(start, None, int(rng.integers(1, 4))),
        slice(stop, None, -int(rng.integers(1, 4))),
        list(rng.integers(-length, length, stop)) if length else [],
    ][rng.integers(5)]


def _partition(rng, length):
    """Cuts a dimension into blocks, some empty, or into strides, or at random."""
    parts = int(rng.integers(1, 4))
    bounds = [0, *sorted(map(int, rng.integers(0, length + 1, parts - 1))), length]
    return [
        list(map(slice, bounds, bounds[1:])),
        [slice(start, None, parts) for start in range(parts)],
        np.split(rng.permutation(length), bounds[1:-1]),
    ][rng.integers(3)]


def _selected(whole, index):
    lists = [np.arange(length)[each] for length, each in zip(whole.shape, index)]
    return np.array(whole[np.ix_(*lists)])


def random_case(seed, size):
    """Gives each path's whole array, and each rank's indices to have and to want, by path."""
    rng = np.random.default_rng(seed)
    wholes, has, wants = {}, [{} for _ in range(size)], [{} for _ in range(size)]
    for path in "abc":
        shape = tuple(map(int, rng.integers(0, 9, rng.integers(4))))
        shape = (300, 200) if rng.random() < 0.2 else shape
        wholes[path] = noise([seed, ord(path)], shape, DTYPES[rng.integers(len(DTYPES))])
        boxes = [()]
        for length in shape:
            boxes = [(*box, each) for box in boxes for each in _partition(rng, length)]
        boxes += [tuple(_random_index(rng, n) for n in shape) for _ in range(rng.integers(3))]
        for box in boxes:
            for rank in rng.choice(size, min(rng.integers(1, 3), size), replace=False):
                has[rank].setdefault(path, []).append(box)
        for rank in rng.integers(0, size, size + 1):
            index = tuple(_random_index(rng, length) for length in shape)
            wants[rank].setdefault(path, []).append(index)
    return wholes, has, wants


def check_random_cuts(comm, seeds, place=np.asarray, fetch=np.asarray):
    for seed in seeds:
        wholes, has, wants = random_case(seed, comm.world_size)

        def parts(indices, make, wholes=wholes):
            return {
                path: [
                    Part(place(make(_selected(wholes[path], i))), wholes[path].shape, i)
                    for i in own
                ]
                for path, own in indices.items()
            }

        for _ in range(2):  # the second time by the plan of the first
            out = parts(wants[comm.rank], np.zeros_like)
            assert comm.reshard(parts(has[comm.rank], np.array), out=out, strict=True) is out
            for path, own in out.items():
                for part in own:
                    expected = _selected(wholes[path], part.index)
                    assert_same(fetch(part.array), expected, f"seed {seed}, {path}")


@pytest.mark.ranks(1, 2, 3, max_message_bytes=200_000)
def test_random_cuts(comm):
    check_random_cuts(comm, range(12))


@pytest.mark.ranks(2)
def test_a_refusal_leaves_out_and_the_communicator_alone(comm):
    out = {"a": np.zeros(4), "b": np.zeros(4)}
    own = {"a": np.ones(4), "b": Part(np.ones(3), (4,), [0, 1, 3])}
    with pytest.raises(commlib.MismatchError, match=r'element \[2\] of \["b"\], but no rank'):
        comm.reshard(own, out=out if comm.rank else None)
    assert not out["a"].any()
    assert comm.reshard(own, out={"a": out["a"]}, strict=False)["a"].all()
