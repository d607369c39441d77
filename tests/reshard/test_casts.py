"""A cast gives what the target's own framework gives for it."""

import itertools

import numpy as np
import pytest
import torch

from commlib import Part
from commlib.arrays import adapter_named
from commlib.arrays.dtypes import BY_NAME, EXTENDED
from commlib.testing.conformance.samples import MIB

FLOATS = ["float16", "float32", "float64", *EXTENDED]
# Overflow of each dtype, numbers that are subnormal, and ones that round twice by way of float32.
EDGES = [0, 0.02, 448, 470, 1000, 6e4, 7e4, 3.4e38, 1e300, np.inf, np.nan, 1e-7, 1e-40, 1e-310]
EDGES += [1 + 2.0**-bits + 2.0**-40 for bits in (3, 4, 8, 11)]


def made(framework, dtype, values):
    with np.errstate(all="ignore"):
        return adapter_named(framework).wrap(np.array(values).astype(BY_NAME[dtype]))


def own_cast(framework, values, dtype):
    """`values` is a NumPy array, whose dtype the framework may lack."""
    adapter = adapter_named(framework)
    # Nor can every ml_dtypes cast between its 8-bit floats, which float32 holds exactly.
    widens = adapter.holds(values.dtype.name) or (framework == "numpy" and values.itemsize == 1)
    array = adapter.wrap(values.astype("f4") if widens else values.copy())
    with np.errstate(all="ignore"):
        return array.to(getattr(torch, dtype)) if framework == "torch" else array.astype(dtype)


def check_pairs(comm, source, target, pairs):
    holds = lambda framework, dtype: adapter_named(framework).holds(dtype) is None  # noqa: E731
    pairs = [(a, b) for a, b in pairs if holds(source, a) and holds(target, b)]
    edges = [*EDGES, *np.negative(EDGES)]
    own = {f"{a} {b}": made(source, a, edges) for a, b in pairs}
    out = {f"{a} {b}": made(target, b, np.ones(len(edges))) for a, b in pairs}
    got = comm.reshard(None if comm.rank else own, out=out, cast=True)
    for a, b in pairs:
        expected = own_cast(target, adapter_named(source).read(own[f"{a} {b}"]), b)
        both = [
            adapter_named(target).read(each).astype(float) for each in (got[f"{a} {b}"], expected)
        ]
        np.testing.assert_array_equal(*both, err_msg=f"{source} {a} to {target} {b}")


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.ranks(2, backends=["local"])
def test_every_pair_of_floats_between_numpy_and_torch(comm):
    for source, target in itertools.product(["numpy", "torch"], repeat=2):
        check_pairs(comm, source, target, itertools.product(FLOATS, repeat=2))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.ranks(1, backends=["local"])
def test_to_and_from_jax(comm):
    import jax

    dtypes = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn"]
    with jax.enable_x64(True):
        for source, target in [("torch", "jax"), ("jax", "torch"), ("jax", "jax")]:
            check_pairs(comm, source, target, itertools.product(dtypes, repeat=2))


@pytest.mark.ranks(2, backends=["local", "mpi", "torch"])
def test_the_narrower_dtype_travels_where_the_sender_can_make_it(comm):
    wide, narrow = torch.full((MIB,), 470.0), torch.zeros(MIB, dtype=torch.float8_e4m3fn)
    backwards = Part(torch.zeros(MIB, dtype=torch.bfloat16), [MIB], np.s_[::-1])
    for own, out, itemsize, value in [
        (wide, narrow, 1, 448),
        (wide.numpy(), backwards, 2, 470),
        (wide.half(), 0 * wide, 2, 470),
        (wide.numpy(), narrow.clone(), 4, 448),
    ]:
        before = comm.stats().bytes_received
        comm.reshard(**({"out": out} if comm.rank else {"obj": own}), cast=True)
        if comm.rank:
            assert (comm.stats().bytes_received - before) // MIB == itemsize
            assert getattr(out, "array", out).float().eq(value).all()
