"""The decoder, fuzzed: any bytes give a valid frame or ProtocolError, in bounded memory."""

import sys
import tracemalloc
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlib
from commlib.arrays import adapter_named
from commlib.testing.conformance.samples import assert_same, noise, tree
from commlib.wire import compact, frames
from commlib.wire.header import layout_of
from commlib.wire.scalars import encode
from commlib.wire.tree import Flat, build

adapter_named("torch")  # a message may import the framework that it names, and nothing else

LIMIT = 1 << 20
NOTHING = object()
fuzz = settings(max_examples=400, derandomize=True, deadline=None, database=None)


def frame_of(obj):
    flat = Flat(obj)
    layout = flat.layout(False)
    inline = [flat.arrays[i].tobytes() for i, _ in layout.packed]
    return bytes(frames.tree_frame((0, 0), layout, encode(flat.scalars), inline, 0, 0))


SEEDS = [frame_of([tree(seed, 40), {(1, "k"): np.str_("é")}]) for seed in range(20)]
SMALL_TREES = [{"x": noise(n, (2, n), np.int16), (n, None): [noise(n, ()), n]} for n in range(1, 9)]
SEEDS += map(frame_of, SMALL_TREES)
SEEDS += [frames.ARRAY_PREFIX[2].pack(frames.ARRAY, 0, 1, 2, 0, 0, 2, 2) + b"abcd"]
SEEDS += [bytes(frames.control_frame(frames.Goodbye("bye", False, 1, 2, [3])))]


def read_slowly(data):
    """The message on the general path, or NOTHING. Whatever is accepted can be used."""
    with suppress(commlib.ProtocolError):
        frame, length = frames.read_frame(memoryview(data), LIMIT)
        assert length <= len(data)
        if isinstance(frame, frames.Envelope):
            layout = frame.layout
            assert layout.nbytes <= LIMIT and len(frame.inline) == layout.inline_bytes
            arrays = [np.empty(spec[2], dtype) for spec, dtype in zip(layout.specs, layout.dtypes)]
            for i, offset in () if layout.bundled else layout.packed:
                arrays[i] = np.ndarray(arrays[i].shape, arrays[i].dtype, frame.inline, offset)
            with suppress(commlib.UnsupportedType):  # a class that is not registered
                return build(layout.tree, arrays, frame.scalars)
    return NOTHING


def read_quickly(data):
    try:
        return compact.unpack(memoryview(data), (0, 0), LIMIT)[0]
    except Exception:
        return NOTHING


def read(data):
    modules = set(sys.modules)
    tracemalloc.start()
    try:
        slow, quick = read_slowly(data), read_quickly(data)
        assert tracemalloc.get_traced_memory()[1] < 2 * LIMIT
    finally:
        tracemalloc.stop()
    assert all(name.startswith("encodings.") for name in set(sys.modules) - modules)
    if quick is not NOTHING:
        assert_same(quick, slow)


def wrapped(header, scalars=b"", serial=0):
    length = 56 + len(header) + len(scalars)
    fields = (frames.TREE, 0, 0, length, serial, 0, len(header), len(scalars))
    return frames.TREE_PREFIX.pack(*fields) + header + scalars


def test_both_paths_write_and_read_the_same_frame():
    for obj in SMALL_TREES:
        assert compact.pack(Flat(obj), (0, 0), LIMIT) == frame_of(obj)
        assert_same(read_quickly(frame_of(obj)), obj)


@fuzz
@given(st.binary(max_size=100), st.binary(max_size=20))
def test_any_bytes(data, more):
    for frame in (data, wrapped(data), wrapped(encode((-1, [], False)), more)):
        read(frame)


@fuzz
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4))
def test_damaged_frames(seed, damage):
    data = bytearray(seed)
    for position, byte in damage:
        data[position % len(data)] = byte
    read(data)
    read(data[: damage[0][0] % len(data)] if damage else data)


SIZES = st.sampled_from([-1, 0, 0, 1, 3, 2**20, 2**31, 2**62, 2**64 - 1])
JUNK = st.recursive(
    st.integers(-3, 3)
    | st.text(max_size=2)
    | st.builds(msgspec.msgpack.Ext, st.integers(-1, 4), st.binary()),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=1)
    ),
    max_leaves=4,
)
NODES = st.recursive(
    st.integers(-2, 1),
    lambda inner: st.one_of(
        st.tuples(st.integers(0, 1), st.lists(inner, max_size=2)),
        st.tuples(st.just(2), st.lists(inner, max_size=2), st.lists(JUNK, max_size=2)),
        st.tuples(st.just(3), st.tuples(inner), st.just("os.system"), st.just(["command"])),
    ),
    max_leaves=4,
)
SPECS = st.tuples(
    st.sampled_from(["numpy", "torch", "os"]),
    st.sampled_from(["int8", "float64", "O", "U99999999", "M8[zz]", "M8[0s]", "V8", "i4,O"]),
    st.lists(SIZES, max_size=3),
    st.booleans(),
)


@fuzz
@given(NODES, st.lists(SPECS, max_size=2), st.lists(JUNK, max_size=2), st.booleans())
def test_well_formed_nonsense(node, specs, scalars, serial):
    read(wrapped(encode((node, specs, False)), encode(scalars), serial))


@pytest.mark.parametrize(
    "header",
    [
        b"\x93" + b"\x92\x00\x91" * 100_000,
        b"\x93\x92\x00\xdd\xff\xff\xff\xff",
        encode((0, [("numpy", "object", (1,), False)], False)),
        encode((0, [("numpy", "int8", (0, 2**62), False)], False)),
        encode((1, [("numpy", "int8", (1,), False)], False)),
    ],
    ids=["deep", "long", "object", "vast", "no-such-leaf"],
)
def test_hostile_headers(header):
    with pytest.raises(commlib.ProtocolError):
        layout_of(header)


@pytest.mark.ranks(2)
def test_garbage_from_a_peer_fails_the_communicator(comm):
    if comm.rank == 0:
        with pytest.raises(commlib.ProtocolError, match="rank 0 <- rank 1: .*header"):
            comm.recv(1)
        return
    engine = comm._endpoint.engine
    with engine.lock:
        engine.links[0].transmit(bytearray(wrapped(b"garbage")))
    with pytest.raises(commlib.PeerError, match="rank 0 failed with ProtocolError"):
        comm.recv(0)


@pytest.mark.ranks(4, backends=["mpi", "torch"])
def test_different_wire_versions_say_so_at_start_up(comm, monkeypatch):
    comm.close()
    if comm.rank == 3:
        monkeypatch.setattr(frames, "VERSION", frames.VERSION + 1)
    with pytest.raises(commlib.CommError, match="speaks wire version"):
        commlib.init(comm.backend, timeout=20)
