"""Running out of GPU memory, and the calls that wait for NCCL's kernels: allocating and loading."""

import gc
import time
from contextlib import contextmanager

import pytest
from devices import (
    DIRECT,
    LARGE,
    busy,
    cp,
    forbid,
    open_channel,
    real_only,
    same,
    standin_only,
    swap,
    values,
)

pytestmark = pytest.mark.gpu

HUGE = 2 << 20  # float32 elements


@contextmanager
def cupy_limited(room):
    pool = cp.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + room)
    try:
        yield
    finally:
        pool.set_limit(size=0)


@contextmanager
def torch_limited(torch, room):
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("when", ["receiving", "parking", "delivering"])
@pytest.mark.ranks(2, backends=["nccl"], deadline=120, timeout=20)
def test_a_receive_without_gpu_memory_loses_nothing(comm, when):
    if comm.rank == 0:
        comm.recv(1)
        comm.send(cp.asarray(values(0, HUGE)), 1)
    else:
        out = cp.zeros(HUGE, "f4")
        with cupy_limited((6 if when == "delivering" else 1) * HUGE):
            comm.send(None, 0)
            if when != "receiving":
                comm.probe(0)
                time.sleep(0.2)
            with pytest.raises(MemoryError):
                comm.recv(0)
            same(comm.recv(0, out=out), values(0, HUGE))
    comm.barrier()


@real_only
@pytest.mark.parametrize("pause", [0, 0.2])
@pytest.mark.ranks(2, backends=DIRECT, deadline=120, timeout=20)
def test_torch_without_gpu_memory_loses_nothing(comm, pause):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    x = torch.full((6 * HUGE,), float(comm.rank)).to(comm.device)
    if comm.rank == 0:
        comm.recv(1)
        comm.send(x, 1)
    else:
        with torch_limited(torch, HUGE):
            comm.send(None, 0)
            time.sleep(pause)
            with pytest.raises(MemoryError):
                comm.recv(0)
            comm.recv(0, out=x)
        assert not x.cpu().any()
    comm.barrier()


@standin_only
@pytest.mark.parametrize("thread", ["caller", "background"])
@pytest.mark.ranks(2, backends=["nccl"], deadline=30, timeout=5)
def test_an_allocation_that_waits_for_nccl_does_not_deadlock(comm, thread):
    """The second message's transfer waits for an answer to the first, which needs memory."""
    first, second = cp.asarray(values(1)), cp.asarray(values(2))
    if comm.rank == 0:
        comm.recv(1)
        comm.isend(first, 1, tag=1)
        comm.isend(second, 1, tag=2)
    else:
        out = cp.zeros(LARGE, "f4")
        with cp.standin.short_of_memory():
            request = comm.irecv(0, tag=2, out=out)
            comm.send(None, 0)
            request.wait()
            if thread == "background":
                same(out, values(2))
            same(comm.recv(0, tag=1), values(1))
        same(out, values(2))
    comm.barrier()


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_contiguous_arrays_need_no_kernel(comm):
    """CuPy needs CUDA's headers to compile one, and its first launch waits for NCCL's kernels."""
    peer, lengths = 1 - comm.rank, (3, 5, LARGE)
    mine, out = ([cp.asarray(values(comm.rank, n)) for n in lengths] for _ in range(2))
    channel = open_channel(comm, mine)
    with forbid("kernel"):
        comm.send(mine, peer)
        time.sleep(0.05)
        results = [comm.recv(peer), swap(comm, mine, out=out), comm.all_gather(mine)[peer]]
        totals = comm.all_reduce(mine)
        (channel.recv if comm.rank else channel.send)(mine)
    for i, n in enumerate(lengths):
        for result in results:
            same(result[i], values(peer, n))
        same(totals[i], values(0, n) + values(1, n))
        same(mine[i], values(0, n))


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_reshard_holds_a_few_batches_however_slow_the_receivers_stream(comm):
    tree = {str(i): cp.zeros(2 << 20, "f2" if comm.rank else "f4") for i in range(16)}
    arguments, pool = {"out" if comm.rank else "obj": tree}, cp.get_default_memory_pool()
    comm.reshard(**arguments, cast=True)
    tree["0"].get()
    comm.barrier()
    before = pool.used_bytes()
    if comm.rank:
        busy(1)
    comm.reshard(**arguments, cast=True)
    assert pool.used_bytes() - before <= 24 << 20  # of 64 MiB of casts
