"""The decoder, fuzzed: any bytes give a valid frame or ProtocolError, in bounded memory."""

import struct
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
from commlib.wire import frames
from commlib.wire.layout import read_header
from commlib.wire.packing import pack
from commlib.wire.scalars import encode
from commlib.wire.tree import flatten
from commlib.wire.unpacking import new_destination, read_layout, read_scalars

adapter_named("torch")  # a message may import the framework that it names, and nothing else

LIMIT = 1 << 20
NOTHING = object()
fuzz = settings(max_examples=400, derandomize=True, deadline=None, database=None)


def frame_of(obj):
    return bytes(pack(flatten(obj), LIMIT).frame(0, 0))


SEEDS = [frame_of([tree(seed, 40), {(1, "k"): np.str_("é")}]) for seed in range(20)]
SMALL_TREES = [{"x": noise(n, (2, n), np.int16), (n, None): [noise(n, ()), n]} for n in range(1, 9)]
SEEDS += map(frame_of, [*SMALL_TREES, noise(1, (2, 2)), [noise(1, 70_000), np.array(["text"])]])
CONTROLS = [frames.Goodbye("bye", False, 1), frames.Credit(0, 5, [7]), frames.Ask(0, 1, 9)]
SEEDS += [bytes(frames.control_frame(control)) for control in CONTROLS]


def decode(data):
    """The message, or NOTHING. Whatever is accepted can be used."""
    with suppress(commlib.ProtocolError):
        frame = frames.read_frame(bytes(data), LIMIT)
        if isinstance(frame, frames.Envelope):
            layout = read_layout(frame)
            scalars = read_scalars(frame, layout)
            assert frame.length <= len(data) and layout.nbytes <= LIMIT
            with suppress(commlib.UnsupportedType):  # a class that is not registered
                destination = new_destination(layout, None, "numpy", True)
                return destination.deliver(frame, scalars, destination.host_buffers(), ())
    return NOTHING


def read(data):
    modules = set(sys.modules)
    tracemalloc.start()
    try:
        decode(data)
        assert tracemalloc.get_traced_memory()[1] < 2 * LIMIT
    finally:
        tracemalloc.stop()
    assert all(name.startswith("encodings.") for name in set(sys.modules) - modules)


def number(value):
    """As docs/wire-format.md says: seven bits to a byte, lowest first."""
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + number(value // 128)


def header_of(node, leaves=(), direct=False):
    """A leaf is (place, dtype code or name, shape)."""
    parts = [number(2 * len(leaves) + direct)]
    for place, dtype, shape in leaves:
        name = bytes([dtype]) if isinstance(dtype, int) else bytes([255, len(dtype)]) + dtype
        parts += [bytes([place]), name, bytes([len(shape)]), *map(number, shape)]
    return b"".join([*parts, encode(node)])


def wrapped(header, scalars=b"", inline=b"", sizes=()):
    payloads = frames.payload_section(sizes, []) if sizes else b""
    body = payloads + header + scalars + inline
    kind = 2 if sizes else 1
    return struct.pack("<6Q", kind, 48 + len(body), 0, 0, len(header), len(scalars)) + body


def test_a_frame_is_laid_out_as_documented():
    x = np.arange(400, dtype=np.int16).reshape(2, 200)
    header = header_of((2, [0, -1], ["x", "step"]), [(0, 2, (2, 200))])
    frame = wrapped(header, encode([3]), x.tobytes())
    assert frame_of({"x": x, "step": 3}) == frame
    assert_same(decode(frame), {"x": x, "step": 3})
    for obj in SMALL_TREES:
        assert_same(decode(frame_of(obj)), obj)


def test_a_header_counts_towards_the_limit_before_it_is_decoded():
    frame = wrapped(header_of((0, [(0, [])] * 500_000)))
    tracemalloc.start()
    try:
        with pytest.raises(commlib.ProtocolError, match="past max_message_bytes"):
            frames.read_frame(frame, LIMIT)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@fuzz
@given(st.binary(max_size=100), st.binary(max_size=20))
def test_any_bytes(data, more):
    for frame in (data, wrapped(data), wrapped(header_of(-1), more)):
        read(frame)


@fuzz
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4))
def test_damaged_frames(seed, damage):
    data = bytearray(seed)
    for position, byte in damage:
        data[position % len(data)] = byte
    read(data)
    read(data[: damage[0][0] % len(data)] if damage else data)


SIZES = st.sampled_from([0, 0, 1, 3, 70_000, 2**20, 2**31, 2**62, 2**64 - 1])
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
    st.sampled_from([0, 1, 2, 4, 5, 9]),
    st.sampled_from([1, 11, 99, b"O", b"U99999999", b"M8[zz]", b"M8[0s]", b"V8", b"i4,O"]),
    st.lists(SIZES, max_size=3),
)


@fuzz
@given(NODES, st.lists(SPECS, max_size=2), st.lists(JUNK, max_size=2), st.lists(SIZES, max_size=1))
def test_well_formed_nonsense(node, specs, scalars, sizes):
    read(wrapped(header_of(node, specs), encode(scalars), sizes=sizes))


@pytest.mark.parametrize(
    "header",
    [
        b"\x00" + b"\x92\x00\x91" * 100_000,
        b"\x00\x92\x00\xdd\xff\xff\xff\xff",
        number(2**61) + b"\x00\x01\x00",
        header_of(0, [(0, b"object", (1,))]),
        header_of(0, [(0, 1, (0, 2**62))]),
        header_of(0, [(0, 1, (2**32, 2**32))]),
        header_of((0, [0, 1, 2, 3]), [(0, 1, (2**62 - 1,))] * 4),
        header_of(1, [(0, 1, (1,))]),
    ],
    ids=["deep", "long", "many", "object", "vast", "wrapping", "wrapping-sum", "no-such-leaf"],
)
def test_hostile_headers(header):
    with pytest.raises(commlib.ProtocolError):
        read_header(header)


@pytest.mark.ranks(2)
def test_garbage_from_a_peer_fails_the_communicator(comm):
    if comm.rank == 0:
        with pytest.raises(commlib.ProtocolError, match="rank 0 <- rank 1: .*header"):
            comm.recv(1)
        return
    engine = comm._view.engine
    engine.change(engine.core.peers[0].connection.going.send_frame, bytearray(wrapped(b"garbage")))
    with pytest.raises(commlib.PeerError, match="rank 0 failed with ProtocolError"):
        comm.recv(0)


@pytest.mark.ranks(4, backends=["mpi", "torch"])
def test_different_wire_versions_say_so_at_start_up(comm, monkeypatch):
    comm.close()
    if comm.rank == 3:
        monkeypatch.setattr(frames, "VERSION", frames.VERSION + 1)
    with pytest.raises(commlib.CommError, match="speaks wire version"):
        commlib.init(comm.backend, timeout=20)
