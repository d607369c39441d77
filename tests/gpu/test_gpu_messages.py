"""GPU arrays in messages: values, layouts, `out=`, streams and lifetime."""

import gc
import threading
import time
from itertools import product

import numpy as np
import pytest
from devices import (
    ANY,
    DIRECT,
    DTYPES,
    LARGE,
    busy,
    cp,
    forbid,
    late,
    noise,
    on_the_gpu_only,
    own_gpu,
    same,
    side_stream,
    standin_only,
    stream_held,
    swap,
    values,
)

import commlib

pytestmark = pytest.mark.gpu
REUSES_COMM = True


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_every_dtype_and_layout_arrives_bit_for_bit(comm):
    views = [
        lambda a: a.T,
        lambda a: a[::2, 1::3],
        lambda a: a[::-1],
        lambda a: a[:, 2],
        lambda a: a[1, 1, ...],
        lambda a: a[:0],
    ]
    with own_gpu(comm):
        for shape in [(), (1, 0, 2), (7,), (70_000,)]:
            got = swap(comm, [cp.asarray(noise(comm.rank, shape, dtype)) for dtype in DTYPES])
            for array, dtype in zip(got, DTYPES, strict=True):
                same(array, noise(1 - comm.rank, shape, dtype))
                assert array.device.id == own_gpu(comm).id
        for shape, view in product([(4, 5), (400, 300)], views):
            got = swap(comm, view(cp.asarray(values(comm.rank, shape))))
            same(got, view(values(1 - comm.rank, shape)))
        got = swap(comm, cp.broadcast_to(cp.asarray(values(comm.rank, 5)), (3, 5)))
        same(got, np.broadcast_to(values(1 - comm.rank, 5), (3, 5)))


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_mixed_trees_arrive_where_they_are_wanted(comm):
    def host_tree(seed):
        return {"small": values(seed, 3), "large": values(seed), "bytes": values(seed, 5, "u1")}

    def tree(seed):
        on_gpu = {key: cp.asarray(array) for key, array in host_tree(seed).items()}
        return {"gpu": on_gpu, "host": host_tree(seed), "tied": on_gpu["large"], "step": seed}

    expected = host_tree(1 - comm.rank)
    with own_gpu(comm):
        got = swap(comm, tree(comm.rank))
        assert got["tied"] is got["gpu"]["large"] and got["step"] == 1 - comm.rank
        as_numpy = swap(comm, tree(comm.rank), framework="numpy")
        as_cupy = swap(comm, tree(comm.rank), framework="cupy")
        out = tree(7)
        out["gpu"], out["host"], out["tied"] = out["host"], out["gpu"], out["host"]["large"]
        assert swap(comm, tree(comm.rank), out=out) is out
        for key, array in expected.items():
            for on_gpu in (got["gpu"], as_cupy["gpu"], as_cupy["host"], out["host"]):
                same(on_gpu[key], array)
            for on_host in (got["host"], as_numpy["gpu"], as_numpy["host"], out["gpu"]):
                np.testing.assert_array_equal(on_host[key], array, strict=True)


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_out_is_filled_in_place_or_refused_with_nothing_lost(comm):
    peer = 1 - comm.rank
    with own_gpu(comm):
        for length in (5, LARGE):
            table = cp.zeros((length, 3), "f4")
            swap(comm, cp.asarray(values(comm.rank, length)), out=table[:, 1])
            same(table, values(peer, length)[:, None] * np.array([0, 1, 0], "f4"))
            both = late(values(comm.rank, length))
            assert swap(comm, both, out=both) is both
            same(both, values(peer, length))

        comm.send(cp.asarray(values(comm.rank)), peer)
        assert comm.probe(peer) == commlib.ArraySpec((LARGE,), "float32", "cupy", "cuda")
        with pytest.raises(commlib.MismatchError, match="float64"):
            comm.recv(peer, out=cp.zeros(LARGE, "f8"))
        with pytest.raises(commlib.UsageError, match="broadcast"):
            comm.recv(peer, out=cp.broadcast_to(cp.zeros(1, "f4"), (LARGE,)))
        with pytest.raises(commlib.UsageError, match="no arrays on the host"):
            comm.recv(peer, device="cpu")
        with pytest.raises(commlib.UsageError, match="GPU 99"):
            comm.recv(peer, device=99)
        same(comm.recv(peer), values(peer))


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_calls_only_enqueue(comm):
    peer = 1 - comm.rank
    mine = [cp.asarray(values(comm.rank, n)) for n in (3, 5, LARGE)]
    out = [cp.zeros(n, "f4") for n in (3, 5, LARGE)]

    def calls():
        comm.send(mine, peer)
        got = [comm.recv_any()[1], swap(comm, mine)]
        receive = comm.irecv(peer, out=out)
        commlib.wait_all([comm.isend(mine, peer), receive])
        total = comm.all_reduce(mine)
        return [*got, out, swap(comm, mine), comm.all_gather(mine)[peer]], total

    calls()
    cp.cuda.get_current_stream().synchronize()
    with stream_held(), on_the_gpu_only():
        messages, total = calls()
    for message, (i, n) in product(messages, enumerate((3, 5, LARGE))):
        same(message[i], values(peer, n))
    same(total[2], values(0) + values(1))


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_calls_follow_the_current_or_the_chosen_stream(comm):
    peer = 1 - comm.rank
    with own_gpu(comm):
        for length, parked in product((5, LARGE), (False, True)):
            with side_stream():
                mine = late(values(comm.rank, length))
                comm.send(mine, peer)
                mine.fill(9)
                out = late(values(9, length))
                time.sleep(0.02 * parked)
                same(comm.recv(peer, out=out), values(peer, length))

        stream = side_stream()
        with stream:
            mine = late(values(comm.rank))
        with comm.using(stream=stream):
            got = swap(comm, mine)
        with stream:
            same(got, values(peer))

        for parked in (False, True):
            with side_stream():  # the requests outlive their stream
                mine = late(values(comm.rank))
                send = comm.isend(mine, peer)
                time.sleep(0.05 * parked)
                out = late(values(9))
                receive = comm.irecv(peer, out=out)
            commlib.wait_all([receive, send])
            mine.fill(9)
            cp.cuda.get_current_stream().synchronize()
            time.sleep(0.04)  # in case the side stream has yet to overwrite `out`
            same(out, values(peer))


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_memory_lives_until_its_transfer_ends(comm):
    peer = 1 - comm.rank
    with own_gpu(comm):
        for send, lengths in product((comm.send, comm.isend), ([LARGE], [3, 5])):
            arrays = [cp.asarray(values(comm.rank, n)) for n in lengths]
            cp.cuda.get_current_stream().synchronize()
            with side_stream():
                busy()
                send(arrays, peer)
            del arrays
            for n in lengths:
                cp.full(n, 9, "f4")  # takes the memory, if it was freed
            for array, n in zip(comm.recv(peer), lengths, strict=True):
                same(array, values(peer, n))

        out = cp.zeros(LARGE, "f4")
        request = comm.irecv(peer, out=out)
        comm.send(late(values(comm.rank)), peer)
        while not request.done():
            pass
        same(out, values(peer))


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_using_routes_through_the_host_for_one_thread_and_block(comm):
    peer, mine = 1 - comm.rank, late(values(comm.rank))
    with pytest.raises(KeyError), comm.using(direct=False):
        with forbid("nccl"):
            same(swap(comm, mine), values(peer))
            same(comm.all_reduce(mine), values(0) + values(1))
        with on_the_gpu_only():
            thread = threading.Thread(target=comm.send, args=(mine, peer))
            thread.start()
            thread.join()
            got = comm.recv(peer)
        same(got, values(peer))
        raise KeyError
    with on_the_gpu_only():
        got = swap(comm, mine)
    same(got, values(peer))
    with pytest.raises(commlib.UsageError, match="stream must be"):
        comm.using(stream="fast")


@pytest.mark.ranks(1, backends=[*ANY, "local"], deadline=120)
def test_send_to_self(comm):
    with own_gpu(comm):
        for tag in (1, 2):
            mine = [late(values(tag, n)) for n in (3, 5, LARGE)]
            comm.send(mine, 0, tag=tag)
            mine[2].fill(9)
        for tag in (2, 1):
            for array, n in zip(comm.recv(0, tag=tag), (3, 5, LARGE), strict=True):
                same(array, values(tag, n))
        tx = comm.send_channel(0, like=mine[0])
        tx.send(mine[0])
        same(comm.recv_channel(0).recv(), values(2, 3))
        same(comm.all_reduce(mine[0]), values(2, 3))


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_small_arrays_are_packed_and_nothing_is_left_allocated(comm):
    gc.collect()
    before, allocated = cp.standin.counts.copy(), cp.standin.allocated_bytes()
    got = swap(comm, [cp.asarray(values(i, 9)) for i in range(50)])
    same(got[49], values(49, 9))
    comm.barrier()
    del got
    end = time.monotonic() + 20
    while cp.standin.allocated_bytes() > allocated and time.monotonic() < end:
        time.sleep(0.01)
    assert cp.standin.allocated_bytes() <= allocated
    assert (cp.standin.counts - before)["transfers"] == 2
