"""The encoding of differences, on bytes alone."""

import numpy as np
import pytest

from commlib.weights import deltas


def changed(rng, old, itemsize, share):
    """Gives other bytes: some elements move by a unit in the last place, and some anywhere."""
    new = old.copy().reshape(-1, itemsize)
    chosen = np.flatnonzero(rng.random(len(new)) < share)
    new[chosen[::2], 0] += rng.choice(np.array([1, 255], np.uint8), len(chosen[::2]))
    new[chosen[1::2]] = rng.integers(0, 256, (len(chosen[1::2]), itemsize), np.uint8)
    return new.reshape(-1)


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 12, 16])
def test_a_delta_gives_the_new_bytes_and_is_smaller_than_they_are(itemsize):
    rng = np.random.default_rng(itemsize)
    for _ in range(60):
        count, share = int(rng.choice([1, 7, 300, 100_000])), rng.choice([0, 1e-5, 0.01, 0.2, 1])
        old = rng.integers(0, 256, count * itemsize, np.uint8)
        new = changed(rng, old, itemsize, share)
        delta = deltas.encode(old, new, itemsize)
        if delta is None:
            assert share == 1 or count <= 300
            continue
        assert len(delta) < len(new) and bool(delta) == (old != new).any()
        assert deltas.apply(old, delta, itemsize) and np.array_equal(old, new)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_the_largest_steps_and_both_ends(dtype):
    top = np.iinfo(dtype).max
    values = np.array([0, 1, top // 2, top // 2 + 1, top], dtype)
    for first in values:
        for second in values:
            old = np.full(70_000, first)
            new = old.copy()
            new[[0, -1]] = second
            delta = deltas.encode(old.view("u1"), new.view("u1"), old.itemsize)
            assert deltas.apply(old.view("u1"), delta, old.itemsize) and np.array_equal(old, new)


def test_steps_of_one_unit_take_under_a_byte_and_a_half_each():
    rng = np.random.default_rng(0)
    old = rng.integers(0, 2**16, 1 << 20, np.uint16)
    new = old + (rng.random(len(old)) < 0.005) * rng.choice(np.array([1, 65535], "u2"), len(old))
    assert len(deltas.encode(old.view("u1"), new.view("u1"), 2)) < 1.5 * (old != new).sum()


def test_a_damaged_delta_never_raises():
    rng = np.random.default_rng(0)
    old = rng.integers(0, 256, 20_000, np.uint8)
    new = changed(rng, old, 2, 0.01)
    delta, refused = deltas.encode(old, new, 2), 0
    for at in range(len(delta)):
        flipped = bytearray(delta)
        flipped[at] ^= 1 << int(rng.integers(8))
        refused += not deltas.apply(old.copy(), bytes(flipped), 2)
        assert not at or not deltas.apply(old.copy(), delta[:at], 2)
    assert refused


def test_a_hash_sees_every_bit_of_the_elements_and_nothing_else():
    assert deltas.hash_of(np.array([0.0])) != deltas.hash_of(np.array([-0.0]))
    square = np.arange(9).reshape(3, 3)
    assert deltas.hash_of(square.T) == deltas.hash_of(square.T.copy()) != deltas.hash_of(square)
    record = np.dtype([("a", "u1"), ("b", "u4")], align=True)
    one, other = np.zeros(8, "u1").view(record), np.full(8, 9, "u1").view(record)
    other["a"] = other["b"] = 0
    assert deltas.hash_of(one) == deltas.hash_of(other)
    other["b"] = 1
    assert deltas.hash_of(one) != deltas.hash_of(other)
