"""What a message may hold, and the limits on it."""

import dataclasses
import enum
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import commlib
from commlib.testing.conformance.samples import assert_same


@commlib.register
@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: np.ndarray
    step: int

    def __post_init__(self):
        object.__setattr__(self, "step", self.step + 1)


Pair = commlib.register(namedtuple("Pair", "left right"))


@pytest.fixture(scope="module")
def alone():
    with commlib.init("local", device="cpu") as comm:
        yield comm


def echo(comm, obj, **options):
    comm.send(obj, 0)
    return comm.recv(0, **options)


ATOMS = st.none() | st.booleans() | st.integers() | st.binary() | st.text(st.characters())
KEYS = st.recursive(ATOMS | st.floats(allow_nan=False), lambda inner: st.tuples(inner, inner))
NATIVE = npst.scalar_dtypes().filter(lambda dtype: dtype.isnative)
ARRAYS = npst.arrays(
    NATIVE | npst.unicode_string_dtypes(endianness="="), npst.array_shapes(min_dims=0, min_side=0)
)
TREES = st.recursive(
    ATOMS | st.floats() | ARRAYS | NATIVE.flatmap(npst.from_dtype),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(tree=TREES)
def test_any_tree_arrives_as_it_was_sent(alone, tree):
    assert_same(echo(alone, tree), tree)


@pytest.mark.ranks(2)
def test_values_that_python_calls_equal_stay_apart(comm):
    equals = [1, True, 1.0, np.int8(1), 0.0, -0.0, 0, False, 2**64, -(2**63) - 1, "\udc80", "é"]
    for value in equals * 2:
        message = {value: value, (value, None): [value]}
        assert_same(comm.sendrecv(message, 1 - comm.rank, 1 - comm.rank), message)


@pytest.mark.ranks(2)
def test_registered_classes_and_other_mappings(comm):
    peer = 1 - comm.rank
    batch = Batch(np.arange(3), step=1)
    got = comm.sendrecv([Pair(batch, 2), OrderedDict(b=1, a=2), UserDict(x=3)], peer, peer)
    assert type(got[0]) is Pair and type(got[0].left) is Batch and got[0].left.step == 2
    assert_same([got[0].left.tokens, *got[1:]], [np.arange(3), {"b": 1, "a": 2}, {"x": 3}])
    out = Batch(np.zeros(3, int), step=70)
    assert comm.sendrecv(batch, peer, peer, out=out) is out
    assert out.step == 2 and out.tokens.tolist() == [0, 1, 2]


@pytest.mark.ranks(2, backends=["mpi", "torch"])
def test_a_class_must_be_registered_on_both_sides(comm):
    cls = dataclasses.make_dataclass(f"OnlyOn{comm.backend}", ["x"])
    if comm.rank == 0:
        with pytest.raises(commlib.UnsupportedType, match="call commlib.register"):
            comm.send(cls(5), 1)
        comm.send(commlib.register(cls)(5), 1)
    else:
        with pytest.raises(commlib.UnsupportedType, match="OnlyOn.*not passed to commlib.register"):
            comm.recv(0)
        commlib.register(dataclasses.make_dataclass(cls.__name__, ["y"]))
        with pytest.raises(commlib.UnsupportedType, match=r"\['x'\].*\['y'\]"):
            comm.recv(0)
        assert commlib.register(cls)(5) == comm.recv(0)


def test_subclasses_and_odd_keys_are_refused(alone):
    for value in (enum.IntEnum("Color", "red").red, type("Text", (str,), {})(), object()):
        with pytest.raises(commlib.UnsupportedType, match=r"obj\[0\].left is a"):
            alone.send([Pair(value, 0)], 0)
    with pytest.raises(commlib.UnsupportedType, match="object as a key"):
        alone.send({object(): 1}, 0)
    with pytest.raises(commlib.UnsupportedType, match="dataclass or a named tuple"):
        commlib.register(dict)


def test_limits_on_a_tree(alone):
    loop = {"a": []}
    loop["a"].append(loop)
    with pytest.raises(commlib.UsageError, match=r'obj\["a"\]\[0\] contains itself'):
        alone.send(loop, 0)
    nested = 0
    for _ in range(100):
        nested = [nested]
    assert echo(alone, nested) == nested
    with pytest.raises(commlib.UsageError, match="more than 100 deep"):
        alone.send([nested], 0)
    with pytest.raises(commlib.UsageError, match="2,000,000 values"):
        alone.send([[None] * 2_000_000] * 10**6, 0)


@pytest.mark.ranks(2, backends=["mpi", "torch"])
def test_a_state_dict_of_100_000_leaves(comm):
    values = np.arange(400_000, dtype=np.float32).reshape(-1, 4)
    if comm.rank == 0:
        comm.send({f"layer{i}.weight": row for i, row in enumerate(values)}, 1)
    else:
        got = comm.recv(0)
        assert list(got)[-1] == "layer99999.weight"
        assert_same(np.stack(list(got.values())), values)


@pytest.mark.ranks(2)
def test_the_lowest_max_message_bytes_holds_on_the_sender(comm):
    limit = 10_000 if comm.rank else 10**9
    with commlib.init(comm.backend, max_message_bytes=limit, timeout=30) as strict:
        for message in (np.zeros(10_001, np.uint8), b"x" * 10_001, np.broadcast_to(0, (2**40,))):
            with pytest.raises(commlib.UsageError, match="max_message_bytes is 10,000"):
                strict.send(message, 1 - comm.rank)
        assert strict.all_reduce(np.ones(10_000, np.int8), op="max").all()
        assert len(strict.all_gather(np.ones(10_000, np.int8), dim=0)) == 20_000
        assert strict.sendrecv(np.zeros(10_000, np.uint8), 1 - comm.rank, 1 - comm.rank).size


@pytest.mark.ranks(2, backends=["local", "mpi", "torch"], deadline=300)
def test_an_array_past_two_gibibytes(comm):
    size, marks = 2**31 + 8, [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, 2**31 + 7]
    if comm.rank == 0:
        array = np.zeros(size, np.uint8)
        array[marks] = range(1, 7)
        comm.send(array, 1)
    else:
        got = comm.recv(0)
        assert got.shape == (size,) and got[marks].tolist() == [1, 2, 3, 4, 5, 6]
        assert np.count_nonzero(got) == 6
