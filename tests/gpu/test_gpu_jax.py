"""Who keeps which memory alive, as JAX arrays cross to the transport's runtime and back."""

import gc
import time

import ml_dtypes
import numpy as np
import pytest
from devices import DIRECT, LARGE, REAL, busy, cp, own_gpu, standin_only, swap, values

from commlib import arrays

pytestmark = pytest.mark.gpu
REUSES_COMM = True

DTYPES = [np.float32, ml_dtypes.bfloat16]


class Jax:
    """JAX on this rank's GPU, or its stand-in."""

    def __init__(self, module, comm):
        self.module, self.device = module, module.local_devices()[own_gpu(comm).id]
        if REAL:
            self._matrix = self.put(np.eye(4096, dtype="f4"))
            self.busy()

    def put(self, array):
        return self.module.device_put(array, self.device)

    def busy(self):
        """Queues long kernels on XLA's own stream."""
        if not REAL:
            self.module.busy(self.device)
        for _ in range(50 * REAL):
            self._matrix = self._matrix @ self._matrix


@pytest.fixture
def jax(comm, monkeypatch):
    module = pytest.importorskip("jax")
    if not REAL:
        import xla as module

        from commlib.arrays import jax_adapter

        monkeypatch.setattr(jax_adapter, "jax", module)
        monkeypatch.setitem(arrays.ADAPTERS, module.Array, jax_adapter.ADAPTER)
    elif module.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    return Jax(module, comm)


def same(array, expected):
    got = np.asarray(array)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes(), f"{got} is not {expected}"


def until_commlib_lets_go():
    cp.cuda.get_current_stream().synchronize()
    time.sleep(0.03)


@pytest.mark.parametrize("call", ["message", "all_reduce"])
@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_result_may_be_dropped_while_jax_has_yet_to_read_it(comm, jax, call):
    peer, step = 1 - comm.rank, jax.module.jit(lambda x: x + x)
    move = comm.all_reduce if call == "all_reduce" else lambda x: swap(comm, x)
    for dtype in DTYPES:
        mine, other = jax.put(values(comm.rank, dtype=dtype)), jax.put(values(9, dtype=dtype))
        np.asarray(step(move(mine)))
        jax.busy()
        received = move(mine)
        until_commlib_lets_go()
        jax.busy()
        result = step(received)
        del received
        move(other)  # it lands in the same memory, if that has been freed
        expected = values(peer) + values(comm.rank) * (call == "all_reduce")
        same(result, (2 * expected).astype(dtype))


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_reduction_keeps_the_copies_that_it_reads(comm, jax):
    def reductions(seed):
        def made(shape):
            return jax.put(values(seed, shape, ml_dtypes.bfloat16))

        calls = (
            lambda: comm.all_reduce([made(3), made(5)])[1],
            lambda: comm.all_reduce(made(LARGE), op="mean"),
            lambda: comm.reduce_scatter(made((3, 4)), dim=1),
        )
        for call in calls:
            busy(0.05)  # commlib's reads come late, and XLA has reused any freed memory by then
            result = call()
            for shape in (3, 5, LARGE, (3, 4)):
                jax.put(values(9, shape, np.uint16))
            yield result

    list(reductions(comm.rank))  # loading a kernel would wait for the stream
    fused, mean, block = reductions(comm.rank)
    total = {shape: values(0, shape) + values(1, shape) for shape in (5, LARGE, (3, 4))}
    same(fused, total[5].astype(ml_dtypes.bfloat16))
    same(mean, (total[LARGE] / 2).astype(ml_dtypes.bfloat16))
    same(block, np.split(total[3, 4], 2, 1)[comm.rank].astype(ml_dtypes.bfloat16))


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_an_array_may_be_donated_as_soon_as_a_call_has_it(comm, jax):
    peer, step = 1 - comm.rank, jax.module.jit(lambda x: x + x, donate_argnums=0)
    np.asarray(step(jax.put(values(0))))
    calls = [
        (lambda x: comm.send(x, peer), lambda _: comm.recv(peer), values(peer)),
        (lambda x: comm.isend(x, peer), lambda _: comm.recv(peer), values(peer)),
        (comm.all_reduce, lambda total: total, values(0) + values(1)),
        (comm.iall_reduce, lambda request: request.wait(), values(0) + values(1)),
    ]
    for start, finish, expected in calls:
        mine = jax.put(values(comm.rank))
        busy(0.05)
        started = start(mine)
        doubled = step(mine)
        assert mine.is_deleted()
        same(finish(started), expected)
        same(doubled, 2 * values(comm.rank))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_real_jax_shares_no_memory_across_dlpack(dtype):
    """It runs on the host, with torch's tensors in the place of the transport's."""
    jax, _ = pytest.importorskip("jax"), pytest.importorskip("torch")
    adapter, runtime = arrays.adapter_named("jax"), arrays.runtime_named("torch")
    mine = jax.device_put(values(0, dtype=dtype), jax.local_devices(backend="cpu")[0])
    flat = runtime.flat(adapter.lower(mine, runtime))
    back = adapter.lift(flat, adapter.describe(mine), runtime).block_until_ready()
    assert flat.numpy().tobytes() == values(0, dtype=dtype).tobytes()
    flat.zero_()
    same(mine, values(0, dtype=dtype))
    same(back, values(0, dtype=dtype))


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_no_copy_outlives_its_use(comm, jax):
    gc.collect()
    allocated = cp.standin.allocated_bytes()
    for dtype in DTYPES:
        mine = [jax.put(values(comm.rank, n, dtype)) for n in (3, 5, LARGE)]
        same(swap(comm, mine)[2], values(1 - comm.rank, dtype=dtype))
        same(comm.all_reduce(mine)[0], (values(0, 3) + values(1, 3)).astype(dtype))
        same(comm.all_gather(mine)[0][1], values(0, 5, dtype))
    del mine
    end = time.monotonic() + 20
    while cp.standin.allocated_bytes() > allocated and time.monotonic() < end:
        gc.collect()
        time.sleep(0.01)
    assert cp.standin.allocated_bytes() <= allocated
