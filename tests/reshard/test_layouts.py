"""The arithmetic of indices against NumPy's, and what layouts cost to plan."""

import sys
import tracemalloc
import zlib

import numpy as np
import pytest

import commlib
from commlib import Part
from commlib.reshard import runs
from commlib.reshard.axes import Axis
from commlib.reshard.checksums import GpuFolder, checksum
from commlib.testing.conformance.samples import MIB


def random_runs(rng, length):
    """Gives some slices end to end, as runs and as indices."""
    slices = []
    for _ in range(rng.choice([1, 1, 2, 12])):
        step = int(rng.choice([1, 1, 2, 3, 4, 7, -1, -2, -6]))
        slices.append(range(length)[slice(*sorted(rng.integers(0, length, 2)))][::step])
    listed = runs.concatenated([runs.span(s.start, s.stop, s.step) for s in slices])
    return listed, np.array([index for each in slices for index in each], int)


def test_runs_select_what_their_indices_do():
    rng = np.random.default_rng(0)
    for _ in range(300):
        listed, indices = random_runs(rng, 60)
        assert np.array_equal(runs.indices_of(listed), indices)
        assert np.array_equal(runs.indices_of(runs.of_indices(indices)), indices)
        start, stop, step = map(int, rng.integers([0, 0, 1], [20, 200, 5]))
        window = runs.window(listed, start, stop, step)
        assert np.array_equal(runs.indices_of(window), indices[start:stop:step])
        for may_reverse in (True, False):
            assert np.array_equal(np.arange(60)[runs.subscript((listed,), may_reverse)], indices)


def test_each_share_of_a_target_is_found_in_exactly_the_sources_that_hold_it():
    rng = np.random.default_rng(1)
    for _ in range(200):
        length = int(rng.choice([9, 100, 20_000]))
        held = dict(filter(lambda each: each[0], (random_runs(rng, length) for _ in range(3))))
        wanted, indices = random_runs(rng, length)
        if not wanted or (length > 100 and sum(map(len, held)) > 100):
            continue
        axis, places = Axis(length, frozenset(held)), []
        for share in axis.shares_of(wanted):
            places += (own := runs.indices_of(share.places)).tolist()
            assert axis.first_index(share) in indices[own]
            for source, theirs in held.items():
                if share.label in axis.classes_in(source):
                    found = theirs[runs.indices_of(axis.within(share, source))]
                    assert np.array_equal(found, indices[own])
                else:
                    assert not np.isin(indices[own], theirs).any()
        assert sorted(places) == list(range(len(indices)))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_a_checksum_tells_any_bit_any_swap_and_negation(dtype):
    rng = np.random.default_rng(0)
    array = rng.integers(1, 100, 8200).astype(dtype)
    others = [array, -array, array[::-1], np.roll(array, 4096)]
    for bit in [*range(64), *rng.integers(64, 8 * array.nbytes, 100), 8 * array.nbytes - 1]:
        others.append(array.copy())
        others[-1].view("u1")[bit // 8] ^= 1 << int(bit) % 8
    assert len(set(map(checksum, others))) == len({each.tobytes() for each in others})
    assert checksum(np.repeat(array, 2)[::2]) == checksum(array)


def test_torchs_operations_fold_as_numpys_do(monkeypatch):
    """On host tensors, so it proves the arithmetic only."""
    import torch

    from commlib.arrays.torch_runtime import RUNTIME

    monkeypatch.setattr(RUNTIME, "empty", lambda nbytes: torch.empty(nbytes, dtype=torch.uint8))
    monkeypatch.setattr(RUNTIME, "pinned", lambda nbytes: np.empty(nbytes, np.uint8))
    whole, folder = torch.randn(10_000).half(), GpuFolder(RUNTIME)
    for values in (whole, whole[1:4097], whole[::3], whole[5]):
        assert zlib.crc32(folder.folded(values).numpy()) == checksum(values.numpy())


@pytest.mark.parametrize(("have", "want"), [(2, 1), (1, 2), (2, 3), (64, -1), (-2, 2)])
def test_stepped_slices_take_no_memory_for_each_index(have, want):
    def parts(array, step):
        indices = [np.s_[r::step] if step > 0 else np.s_[-1 - r :: step] for r in range(abs(step))]
        return [Part(array[index], array.shape, index) for index in indices]

    whole = np.arange(2_000_000, dtype=np.float32)
    out = np.zeros_like(whole)
    with commlib.init(backend="local") as comm:
        comm.reshard(whole[:1], out=out[:1])
        tracemalloc.start()
        try:
            comm.reshard(parts(whole, have), out=parts(out, want))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 24 * MIB and (out == whole).all()


def views_of_one_buffer(count):
    flat, out = np.arange(4.0 * count), np.zeros(4 * count)
    rows = [np.s_[4 * n : 4 * n + 4] for n in range(count)]
    windows = [np.s_[4 * n : 4 * n + 6] for n in range(count)]
    return {
        "beside the buffer": (
            {"flat": flat, **dict(enumerate(flat[r] for r in rows))},
            {0: out[:4]},
        ),
        "tied": (dict.fromkeys(range(count), flat[:4]), dict.fromkeys(range(count), out[:4])),
        "in place": ([Part(flat[r], flat.shape, r) for r in rows], flat),
        "a chain": (flat, [Part(out[r], flat.shape, r) for r in windows]),
    }


@pytest.mark.parametrize("case", views_of_one_buffer(1))
def test_the_work_grows_about_as_the_views_of_one_buffer_do(case):
    def calls(count):
        (own, out), made = views_of_one_buffer(count)[case], []
        with commlib.init(backend="local") as comm:
            sys.setprofile(lambda frame, event, _: event == "call" and made.append(None))
            try:
                comm.reshard(own, out=out, strict=False)
            finally:
                sys.setprofile(None)
        return len(made)

    assert calls(200) < 16 * calls(20)
