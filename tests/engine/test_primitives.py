"""The compiled primitives do what their Python source does, on any input."""

import runpy
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlib
from commlib import primitives

pytestmark = pytest.mark.skipif(commlib.compiled.IN_USE != "compiled", reason="nothing to compare")

SOURCE = SimpleNamespace(**runpy.run_path(Path(commlib.__file__).parent / "primitives.py"))
BUFFERS = st.sampled_from(
    [
        bytes,
        bytearray,
        memoryview,
        lambda data: memoryview(bytearray(data)),
        lambda data: np.frombuffer(data, np.uint8),
        lambda data: np.frombuffer(bytearray(data), ml_dtypes.bfloat16).reshape(2, -1),
    ]
)
PLACES = st.integers(-2, 26) | st.just(2**62)
fuzz = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def outcome(call):
    try:
        return call()
    except (TypeError, ValueError, struct.error):
        return "refused"


@fuzz
@given(BUFFERS, BUFFERS, PLACES, PLACES, PLACES, st.integers(0, 2**64 - 1))
def test_reading_and_writing(make_target, make_source, first, second, nbytes, word):
    def run(module):
        target, source = make_target(bytes(24)), make_source(bytes(range(200, 224)))
        return [
            outcome(lambda: module.read_word(source, abs(first))),
            outcome(lambda: module.read_bytes(source, first, nbytes)),
            outcome(lambda: module.copy(target, first, source, second, nbytes) or None),
            outcome(lambda: module.write_word(target, abs(second), word) or None),
            module.read_bytes(target, 0, 24),
        ]

    assert run(primitives) == run(SOURCE)


@fuzz
@given(
    st.lists(st.integers(0, 3), max_size=4).map(tuple),
    st.sampled_from([*map(np.dtype, ["?", "f4", ">i4", "U3", "M8[s]", ml_dtypes.bfloat16])]),
    st.sampled_from([lambda a: a, np.transpose, lambda a: np.broadcast_to(a, (1, *a.shape))]),
    st.text(max_size=3),
)
def test_arrays_and_text(shape, dtype, view, text):
    def run(module):
        array = view(module.new_array(shape, dtype))
        flat = [module.is_flat(array, d, w) for d in (dtype, np.dtype("i2")) for w in (False, True)]
        facts = module.shape_of(array), module.dtype_of(array), module.nbytes_of(array)
        memory = module.memory_of(array) if flat[0] and array.size else memoryview(b"")
        return facts, array.flags.num, flat, len(memory), memory.readonly, module.is_ascii(text)

    assert run(primitives) == run(SOURCE)


@fuzz
@given(st.lists(st.tuples(st.integers(0, 24), st.integers(0, 6), st.booleans()), max_size=5))
def test_telling_whether_buffers_are_apart(places):
    memory = np.zeros(30, np.uint8)
    buffers = [(memory.data if raw else memory)[at : at + size] for at, size, raw in places]
    covered = [byte for at, size, _ in places for byte in range(at, at + size)]
    expected = len(set(covered)) == len(covered)
    assert primitives.are_apart(buffers) == SOURCE.are_apart(buffers) == expected


def test_the_lock_admits_one_thread_at_a_time():
    lock, counted = primitives.Lock(), [0]

    def count(_):
        for _ in range(300):
            lock.acquire(), lock.acquire(), lock.release()
            before = counted[0]
            time.sleep(0)
            counted[0] = before + lock._is_owned()
            lock.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert counted == [1200] and not lock._is_owned()
