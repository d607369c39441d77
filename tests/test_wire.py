"""The decoder, fuzzed: any bytes give a valid frame or ProtocolError, in bounded memory."""

import struct
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from engine.mock_peer import CONTROL, HEAD, LIMIT, LONG, MESSAGE, PULL_LANE, MockPeer, signal
from hypothesis import given, settings
from hypothesis import strategies as st

import commlib
from commlib._kernel import read_frame
from commlib.arrays import adapter_named
from commlib.testing.conformance.samples import assert_same, noise, tree
from commlib.trees.flat import Flat
from commlib.trees.layout import read_header, read_message
from commlib.trees.packing import PackedMessage
from commlib.trees.unpacking import Destination
from commlib.wire import frames

adapter_named("torch")  # a message may import the framework that it names, and nothing else

NONE, FALSE, TRUE, INT, UINT, FLOAT, STR, BYTES, EXTENSION = range(9)
LIST, TUPLE, DICT, STATE_DICT, CLASS, ARRAY, TIE = range(9, 16)
NOTHING = object()
fuzz = settings(max_examples=400, derandomize=True, deadline=None, database=None)


def frame_of(obj):
    return bytes(PackedMessage(Flat(obj), LIMIT).frame()[0])


SMALL_TREES = [{"x": noise(n, (2, n), np.int16), (n, None): [noise(n, ()), n]} for n in range(1, 9)]
MESSAGES = [[tree(seed, 40), {(1, "k"): np.str_("é")}] for seed in range(20)]
MESSAGES += [*SMALL_TREES, noise(1, (2, 2)), [noise(1, 70_000), np.array(["text"])]]
CONTROLS = [frames.Goodbye("bye", False, 1), frames.Leave(7, 1, "left"), frames.RollCall(0, 9)]
SEEDS = [*map(frame_of, MESSAGES), *(bytes(frames.control_frame(each)) for each in CONTROLS)]


def decode(data):
    """The message, or NOTHING. Whatever is accepted can be used."""
    with suppress(commlib.ProtocolError, commlib.UnsupportedType):  # the latter for unknown classes
        if data[8:9] == bytes([CONTROL]):
            frames.read_control(data[HEAD.size :])
            return NOTHING
        message = read_frame(bytes(data), LIMIT)
        layout, scalars = read_message(message)
        assert message.length <= len(data) and layout.nbytes <= 1.2 * LIMIT
        destination = Destination(layout, None, "numpy")
        return destination.deliver(message.frame, scalars, destination.host_buffers(), ())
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


def node(kind, count, *parts):
    return b"".join([bytes([kind]), number(count), *parts])


def text(value):
    return node(STR, len(value), value)


def array(place, dtype, shape, values=b""):
    """`dtype` is a code or a name."""
    name = bytes([dtype]) if isinstance(dtype, int) else node(255, len(dtype), dtype)
    return b"".join([bytes([ARRAY, place]), name, bytes([len(shape)]), *map(number, shape), values])


def wrapped(body, sizes=()):
    if sizes:
        words = [*sizes, *[0] * len(sizes), 1, 0, PULL_LANE, len(sizes), 0]
        body += struct.pack(f"<{len(words)}Q", *words)
    return HEAD.pack(HEAD.size + len(body), MESSAGE, bool(sizes), 0, 0, 0, 0) + body


def test_a_frame_is_laid_out_as_documented():
    x, large = np.arange(400, dtype=np.int16).reshape(2, 200), np.zeros(70_000, np.uint8)
    items = text(b"x"), array(0, 2, (2, 200), x.tobytes()), text(b"step"), node(UINT, 3)
    frame = wrapped(node(DICT, 2, *items))
    assert frame_of({"x": x, "step": 3}) == frame
    assert_same(decode(frame), {"x": x, "step": 3})
    items = array(0, 5, [70_000]), node(TIE, 0), node(INT, 4), bytes([NONE, TRUE])
    assert frame_of((large, large, -5, None, True)) == wrapped(node(TUPLE, 5, *items), [70_000])
    for obj in SMALL_TREES:
        assert_same(decode(frame_of(obj)), obj)


@pytest.mark.parametrize("length", [1_500_000, 1 << 40])
def test_a_frame_counts_towards_the_limit_before_it_is_decoded_or_has_memory(length):
    frame, mock = wrapped(node(LIST, 750_000, node(LIST, 0) * 750_000)), MockPeer()
    mock.say(signal(LONG, 2 * length, frame[:1000]))
    tracemalloc.start()
    try:
        with pytest.raises(commlib.ProtocolError, match="past max_message_bytes"):
            read_frame(frame, LIMIT)
        mock.engine.step(True)
        assert tracemalloc.get_traced_memory()[1] < 600_000  # a route has two buffers of 256 KiB
    finally:
        tracemalloc.stop()
    assert "past max_message_bytes" in str(mock.engine.failure)


@fuzz
@given(st.binary(max_size=100), st.integers(0, 16), st.binary(max_size=20))
def test_any_bytes(data, kind, more):
    for frame in (data, wrapped(data), wrapped(node(kind, len(more), more, data[:1]))):
        read(frame)


@fuzz
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4))
def test_damaged_frames(seed, damage):
    data = bytearray(seed)
    for position, byte in damage:
        data[position % len(data)] = byte
    read(data)
    read(data[: damage[0][0] % len(data)] if damage else data)


def branch(kind, *first):
    return lambda items: node(kind, len(items), *first, *items)


SIZES = st.sampled_from([0, 0, 1, 3, 70_000, 2**20, 2**31, 2**62, 2**64 - 1])
LEAVES = st.one_of(
    st.builds(node, st.sampled_from([INT, UINT, TIE]), SIZES),
    st.builds(text, st.binary(max_size=2)),
    st.builds(
        lambda data, code: node(EXTENSION, len(data), data, number(code)),
        st.binary(),
        st.integers(0, 18) | SIZES,
    ),
    st.builds(
        array,
        st.sampled_from([0, 1, 2, 4, 5, 9, 13]),
        st.sampled_from([1, 11, 99, b"O", b"U99999999", b"M8[zz]", b"M8[0s]", b"V8", b"i4,O"]),
        st.lists(SIZES, max_size=3),
        st.sampled_from([b"", bytes(1), bytes(3), bytes(8)]),
    ),
)
NODES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=2).map(branch(kind)) for kind in (LIST, TUPLE)),
        *(
            st.lists(
                st.tuples(inner | st.just(text(b"command")), inner).map(b"".join), max_size=2
            ).map(each)
            for each in (
                branch(DICT),
                branch(STATE_DICT, node(BYTES, 1, b"\xc1")),
                branch(CLASS, text(b"os.system"), bytes([NONE])),
            )
        ),
    ),
    max_leaves=4,
)


@fuzz
@given(NODES, st.lists(SIZES, max_size=1))
def test_well_formed_nonsense(body, sizes):
    read(wrapped(body, sizes))


@pytest.mark.parametrize(
    "header",
    [
        node(LIST, 1) * 100_000,
        node(DICT, 1) + node(TUPLE, 1) * 100_000,
        node(LIST, 2**32 - 1),
        node(DICT, 1) + node(TUPLE, 2**61),
        node(UINT, 2**64),
        array(0, b"object", (1,)),
        array(0, 1, (0, 2**62)),
        array(0, 1, (2**32, 2**32)),
        node(LIST, 4, array(0, 1, (2**62 - 1,)) * 4),
        node(LIST, 2, array(0, 1, (0,)), node(TIE, 1)),
    ],
    ids=["deep", "deep-key", "long", "long-key", "number", "object", "vast", "wraps", "sum", "tie"],
)
def test_hostile_headers(header):
    with pytest.raises(commlib.ProtocolError):
        read_header(header)
    mock = MockPeer()
    mock.say(wrapped(header))
    mock.post()
    mock.engine.step(True)
    assert isinstance(mock.engine.failure, commlib.ProtocolError)


@pytest.mark.ranks(2)
def test_garbage_from_a_peer_fails_the_communicator(comm):
    if comm.rank == 0:
        with pytest.raises(commlib.ProtocolError, match="rank 0 <- rank 1: .*header"):
            comm.recv(1)
        return
    engine = comm._view.engine
    engine.tell(engine.locked(engine.contact, 0), bytearray(wrapped(b"garbage")))
    with pytest.raises(commlib.PeerError, match="rank 0 failed with ProtocolError"):
        comm.recv(0)


@pytest.mark.ranks(4, backends=["mpi", "torch"])
def test_different_wire_versions_say_so_at_start_up(comm, monkeypatch):
    comm.close()
    if comm.rank == 3:
        monkeypatch.setattr(frames, "VERSION", frames.VERSION + 1)
    # A frame may pass its sender's hello, so a rank can leave init just before the news reaches it.
    with (
        pytest.raises(commlib.CommError, match="speaks wire version"),
        commlib.init(comm.backend, timeout=20) as other,
    ):
        other.barrier()
