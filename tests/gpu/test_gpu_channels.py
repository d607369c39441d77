"""Channels with GPU arrays, and CUDA graphs from CuPy."""

import pytest
from devices import (
    ANY,
    DIRECT,
    LARGE,
    capture,
    cp,
    late,
    on_the_gpu_only,
    open_channel,
    own_gpu,
    same,
    side_stream,
    stream_held,
    values,
)

import commlib

pytestmark = pytest.mark.gpu

LENGTHS = (3, 5, LARGE)


@pytest.mark.ranks(2, backends=[*ANY, "local"], deadline=120)
def test_channels_carry_gpu_arrays_alone_and_in_mixed_trees(comm):
    def message(step, mixed):
        arrays = [late(values(step, LARGE)), *(cp.asarray(values(step, n)) for n in (3, 5))]
        return [*arrays, values(step), step] if mixed else arrays

    with own_gpu(comm), side_stream():
        for mixed in (False, True):
            channel = open_channel(comm, message(0, mixed))
            for step in range(3):
                if comm.rank == 0:
                    with pytest.raises(commlib.MismatchError, match="Nothing was sent"):
                        channel.send([cp.zeros(LARGE + 1, "f4")])
                    sent = message(step, mixed)
                    channel.send(sent)
                    sent[0].fill(9)
                    continue
                got = channel.recv(out=message(9, mixed) if step else None)
                for array, n in zip(got, (LARGE, 3, 5)):
                    same(array, values(step, n))
                if mixed:
                    assert (got[3] == values(step)).all() and got[4] == step


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_a_channel_of_one_array_takes_any_layout(comm):
    with own_gpu(comm), side_stream():
        channel = open_channel(comm, cp.zeros(LARGE, "f4"))
        for step in range(4):
            column, whole = cp.zeros((LARGE, 2), "f4")[:, 1], cp.zeros(LARGE, "f4")
            move = channel.recv if comm.rank else channel.send
            with pytest.raises(commlib.MismatchError, match="Nothing was"):
                move(cp.zeros(LARGE, "i4"))
            array = column if (step >> comm.rank) & 1 else whole
            array[...] = late(values(step + 9 * comm.rank))
            assert move(array) is (array if comm.rank else None)
            same(array, values(step))
    stats = comm.stats()
    assert (stats.bytes_received if comm.rank else stats.bytes_sent) >= 4 * 4 * LARGE


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_gpu_channel_needs_neither_the_stream_nor_the_peers_host(comm):
    arrays = [cp.asarray(values(comm.rank, n)) for n in LENGTHS]
    channel = open_channel(comm, arrays)
    move = channel.recv if comm.rank else channel.send
    move(arrays)
    arrays[0].get()
    arrays = [cp.asarray(values(2 + comm.rank, n)) for n in LENGTHS]
    with stream_held(), on_the_gpu_only():
        if comm.rank:
            move(arrays)
        comm.barrier()
        if not comm.rank:
            move(arrays)
    for array, n in zip(arrays, LENGTHS):
        same(array, values(2, n))


@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_graph_replays_channels_and_all_reduce(comm):
    stream, graphs = side_stream(), []
    with stream:
        table = cp.zeros((5, 2), "f4")
        message = [cp.zeros(3, "f4"), table[:, 1], cp.zeros(LARGE, "f4")]
        gradients = [cp.zeros(n, dtype) for n in LENGTHS for dtype in ("f4", "i2")]
        channel = open_channel(comm, message)

        def step():
            (channel.recv if comm.rank else channel.send)(message)
            highest = comm.all_reduce(gradients, op="max", check=False)
            comm.all_reduce(gradients, out=gradients, check=False)
            return highest

        step()
        stream.synchronize()
    with capture(stream, graphs), on_the_gpu_only():
        highest = step()
    with stream:
        for seed in (10, 20, 30):
            for array in (*message, *gradients):
                array[...] = cp.asarray(values(seed + comm.rank, array.shape, array.dtype))
            bystanders = [cp.full(n, 7, "u1") for n in (20, 32, 12, 4 * LARGE)]
            graphs[0].launch()
            other = comm.sendrecv(message[2], 1 - comm.rank, 1 - comm.rank)
            same(other, values(seed))
            for array in message:
                same(array, values(seed, array.shape))
            for total, top in zip(gradients, highest):
                a, b = (values(seed + rank, total.shape, total.dtype) for rank in (0, 1))
                same(total, a + b)
                same(top, a.clip(b))
            assert all((array.get() == 7).all() for array in bystanders)
    graphs.clear()


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_what_needs_a_header_is_refused_during_capture(comm):
    peer, graphs = 1 - comm.rank, []
    with own_gpu(comm):
        x, stream = cp.ones(3, "f4"), side_stream()
        x += 0
        x.get()
        mixed = open_channel(comm, [x, 1])
        calls = [
            lambda: comm.send(x, peer),
            lambda: comm.isend(x, peer),
            lambda: comm.recv(peer),
            lambda: comm.irecv(peer, out=x),
            lambda: comm.sendrecv(x, peer, peer),
            lambda: comm.send_channel(peer, like=x),
            lambda: comm.recv_channel(peer),
            lambda: mixed.recv() if comm.rank else mixed.send([x, 1]),
            lambda: comm.all_reduce(x),
            lambda: comm.all_reduce([x, 1], check=False),
            lambda: comm.broadcast(x, out=x),
            lambda: comm.all_gather(x),
            lambda: comm.reduce_scatter(x),
        ]
        with capture(stream, graphs):
            for call in calls:
                with pytest.raises(commlib.UsageError, match="send_channel and recv_channel"):
                    call()
            x += comm.rank
        with stream:
            graphs[0].launch()
            assert comm.sendrecv(x, peer, peer).tolist() == [1 + peer] * 3
