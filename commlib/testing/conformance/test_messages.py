"""What arrives equals what was sent, and a refused call changes nothing."""

import gc
import math

import numpy as np
import pytest

import commlib
from commlib.testing.conformance.samples import DTYPES, MIB, assert_same, noise, tree


def around(comm, obj, **options):
    comm.send(obj, (comm.rank + 1) % comm.world_size)
    return comm.recv((comm.rank - 1) % comm.world_size, **options)


@pytest.mark.ranks(1, 2)
def test_every_dtype_size_and_layout(comm):
    for dtype in DTYPES:
        for shape in [(), (1, 0, 2), (3, 5), (70_000,)]:
            array = noise(1, shape, dtype)
            assert_same(around(comm, array), array)
            assert_same(around(comm, {"x": array}), {"x": array})
    for side in (6, 400):
        base = noise(2, (side, side), np.float32)
        frozen = base.copy()
        frozen.flags.writeable = False
        views = [base.T, np.asfortranarray(base), base[::2, ::3], base[::-1], base[:, 1], frozen]
        for view in [*views, np.broadcast_to(base[0], base.shape)]:
            got = around(comm, view)
            assert_same(got, view)
            assert got.flags.c_contiguous and got.flags.writeable
        values = np.arange(side * side, dtype=">i4")
        assert_same(around(comm, values), values.astype("=i4"))


@pytest.mark.ranks(1, 2, 3)
def test_random_trees(comm):
    before = (comm.rank - 1) % comm.world_size
    for seed in range(40):
        assert_same(around(comm, tree([seed, comm.rank])), tree([seed, before]))


@pytest.mark.ranks(2)
def test_small_trees_in_turn(comm):
    """Each arrives while its receive waits, whichever calls the two sides use."""
    grid = noise(0, (6, 8), np.int32)
    odd = [grid.T, grid[::2], grid[:0], np.array(["text"]), noise(1, 65_537), None]
    messages = [{"x": grid[: n + 1], "odd": leaf, 7: (n, "é")} for n, leaf in enumerate(odd)]
    messages += [None, [], *(tree(seed, 3000) for seed in range(30))]
    messages += [[noise(n, 64 << 10) for n in range(count)] for count in (3, 4)]
    for message in messages:
        for send in (comm.send, lambda *args: comm.isend(*args).wait()):
            if comm.rank == 0:
                send(message, 1)
                assert_same(comm.recv(1), message)
            else:
                send(comm.recv(0), 0)


@pytest.mark.ranks(2)
def test_sizes_at_the_edges_of_frames(comm):
    for edge in (64 << 10, 192 << 10, 256 << 10):
        for size in (edge - 49, edge - 1, edge, edge + 1):
            parts = np.array_split(noise(size, size), 4)
            for message in (noise(size, size), parts, noise(size, size).tobytes()):
                assert_same(around(comm, message), message)


@pytest.mark.ranks(2)
def test_each_message_keeps_its_own_shape_and_contents(comm):
    sent = [noise(n, (1, n, 8), np.float32) for n in (128, 129, 128, 3000, 3001, 3000)]
    got = [around(comm, array) for array in sent]
    assert_same(got, sent)


@pytest.mark.ranks(2)
def test_out_is_filled_in_place(comm):
    for rows in (4, 30_000):
        column, table = noise(1, rows, np.float64), np.zeros((rows, 3))
        around(comm, column, out=table[:, 1])
        assert_same(table[:, 1], column)
        assert not table[:, [0, 2]].any()

        message = {"a": column, "b": [column[:2], 7], "c": (1.5, column[:1])}
        out = {"c": (0.0, np.zeros(1)), "b": [np.zeros(2), 0], "a": np.zeros(rows)}
        a = out["a"]
        assert around(comm, message, out=out) is out and out["a"] is a
        assert_same({key: out[key] for key in message}, message)


@pytest.mark.ranks(2)
def test_a_refused_receive_leaves_the_message(comm):
    peer = 1 - comm.rank
    for rows in (2, 50_000):
        message = {"ok": np.ones(3), "x": noise(1, (rows, 2), np.float32)}
        comm.send(message, peer)
        frozen = np.zeros((rows, 2), np.float32)
        frozen.flags.writeable = False
        for bad, error, text in [
            (np.zeros((rows, 3), np.float32), commlib.MismatchError, rf"\[{rows}, 3\].*{rows}, 2"),
            (np.zeros((rows, 2), np.int32), commlib.MismatchError, "int32.*float32"),
            (None, commlib.MismatchError, "NoneType"),
            (frozen, commlib.UsageError, "read-only"),
        ]:
            out = {"ok": np.zeros(3), "x": bad}
            with pytest.raises(error, match=rf'out\["x"\] is.*{text}.*still waiting'):
                comm.recv(peer, out=out)
            assert not out["ok"].any()
        with pytest.raises(commlib.MismatchError, match="lacks.*'x'.*extra.*'y'"):
            comm.irecv(peer, out={"ok": np.zeros(3), "y": 0}).wait()
        assert_same(comm.recv(peer), message)
    comm.send(np.ones(3), peer)
    with pytest.raises(commlib.MismatchError, match=r"float64\[4\].*float64\[3\]"):
        comm.recv(peer, out=np.zeros(4))
    assert_same(comm.recv(peer), np.ones(3))


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused_before_anything_is_sent(comm):
    peer, x = 1 - comm.rank, np.ones(2)
    around(comm, x)
    for rank in (-1, 2, True, 1.0, "1", None, [1]):
        for call in (comm.recv, comm.irecv, comm.probe, lambda r: comm.send(x, r)):
            with pytest.raises(commlib.UsageError, match="src|dst"):
                call(rank)
    for tag in (-1, 2**31, 2**32 - 1, 0.0, None):
        with pytest.raises(commlib.UsageError, match="tag"):
            comm.send(x, peer, tag=tag)
        with pytest.raises(commlib.UsageError, match="tag"):
            comm.recv(peer, tag=tag)
    for timeout in (-1, math.nan, "3"):
        with pytest.raises(commlib.UsageError, match="timeout"):
            comm.send(x, peer, timeout=timeout)
    with pytest.raises(commlib.UsageError, match="src"):
        comm.sendrecv(x, peer, 9)
    for leaf in (object(), iter([1]), np.array([None]), np.zeros(2, "i4,O"), np.ma.zeros(2)):
        with pytest.raises(commlib.UnsupportedType, match=r'obj\["a"\]\[1\] is'):
            comm.send({"big": np.ones(MIB), "a": [0, leaf]}, peer)
    assert around(comm, "first") == "first"


@pytest.mark.ranks(1, 2)
def test_tags_in_any_order_and_each_tag_in_order(comm):
    peer = comm.world_size - 1 - comm.rank
    tags = [1, 2, 2**31 - 1, 1, 2, 0]
    messages = [noise(i, 10 if i % 2 else MIB) for i in range(len(tags))]
    for tag, message in zip(tags, messages):
        comm.send(message, np.int64(peer), tag=tag)
    for i in (5, 2, 1, 4, 0, 3):
        assert_same(comm.recv(peer, tag=tags[i]), messages[i])


@pytest.mark.ranks(2)
def test_a_send_does_not_need_its_receive(comm):
    big = np.full(64 * MIB, comm.rank, np.uint8)
    assert (around(comm, big) == 1 - comm.rank).all()
    if comm.rank == 0:
        for _ in range(100):
            comm.send(big[:50_000], 1)
        comm.send(big[: 4 * MIB], 1)
    comm.barrier()
    if comm.rank == 1:
        assert sum(comm.recv(0).size for _ in range(101)) == 5_000_000 + 4 * MIB


@pytest.mark.ranks(2)
def test_the_sender_may_change_its_array_once_send_returns(comm):
    for size in (10, MIB):
        array = np.ones(size)
        comm.send(array, 1 - comm.rank)
        array[:] = 2
        assert (comm.recv(1 - comm.rank) == 1).all()


@pytest.mark.ranks(1, 2, 3)
def test_sendrecv_around_a_ring(comm):
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
    for size in (3, 2 * MIB):
        mine = noise(comm.rank, size)
        assert_same(comm.sendrecv(mine, after, before), noise(before, size))
        assert_same(comm.sendrecv(mine, before, after), noise(after, size))
        assert comm.sendrecv(mine, after, before, out=mine) is mine
        assert_same(mine, noise(before, size))


@pytest.mark.ranks(2)
def test_requests(comm):
    peer = 1 - comm.rank
    late, first, second = comm.irecv(peer, tag=9), comm.irecv(peer), comm.irecv(peer)
    with pytest.raises(commlib.CommTimeout, match="tag 9.*still pending"):
        late.wait(timeout=0.01)
    comm.barrier()
    sends = [comm.isend(noise(1, MIB), peer), comm.isend("second", peer)]
    gc.collect()  # the array that was sent has no other owner
    while not first.done():
        pass
    assert first.wait() is first.wait()
    assert_same(commlib.wait_all([first, second, *sends]), [noise(1, MIB), "second", None, None])
    assert commlib.wait_any([late, second]) == ([second], [late])
    with pytest.raises(commlib.CommTimeout):
        commlib.wait_any([late], timeout=0)
    comm.barrier()
    comm.send(None, peer, tag=9)
    assert commlib.wait_any([late]) == ([late], []) and late.wait() is None
    assert commlib.wait_all([]) == [] and commlib.wait_any([]) == ([], [])


@pytest.mark.ranks(2)
def test_dropped_requests_complete(comm):
    out = {"small": np.zeros(3), "large": np.zeros((MIB, 2))[:, 0]}
    if comm.rank == 1:
        comm.irecv(0, out=out)
        assert comm.recv(0) == "after"
        assert_same(comm.recv(0, tag=1), noise(1, 8 * MIB))
        comm.close()
        assert out["small"].all() and out["large"].all()
    else:
        comm.isend({"small": np.ones(3), "large": np.ones(MIB)}, 1)
        comm.isend("after", 1)
        comm.isend(noise(1, 8 * MIB), 1, tag=1)
        comm.close()


@pytest.mark.ranks(3)
def test_recv_any_and_probe(comm):
    if comm.rank:
        for step in range(3):
            comm.send({"x": np.zeros((comm.rank, MIB // 8)), "step": step}, 0, tag=4)
        return
    spec = commlib.ArraySpec((2, MIB // 8), "float64", "numpy", "cpu")
    assert comm.probe(2, tag=4) == comm.probe(2, tag=4) == {"x": spec, "step": 0}
    steps = {1: [], 2: []}
    for _ in range(6):
        src, message = comm.recv_any(tag=4)
        assert len(message["x"]) == src
        steps[src].append(message["step"])
    assert steps == {1: [0, 1, 2], 2: [0, 1, 2]}
    with pytest.raises(commlib.PeerError, match="every other rank has closed"):
        comm.recv_any()


@pytest.mark.ranks(2)
def test_a_timeout_shows_the_wrong_tag_and_loses_nothing(comm):
    peer = 1 - comm.rank
    comm.send({"hidden": np.zeros((2, 3), np.float32)}, peer, tag=5)
    comm.probe(peer, tag=5)
    with pytest.raises(commlib.CommTimeout) as caught:
        comm.recv(peer, tag=6, timeout=0.05)
    assert f"rank {comm.rank} <- rank {peer}, tag 6: recv timed out" in str(caught.value)
    assert f'from rank {peer}, tag 5: ["hidden"] float32[2, 3]' in str(caught.value)
    comm.barrier()
    comm.send("late", peer, tag=6)
    assert comm.recv(peer, tag=6, timeout=math.inf) == "late"
    assert comm.recv(peer, tag=5)["hidden"].shape == (2, 3)


@pytest.mark.ranks(2, max_buffered_bytes=MIB)
def test_past_the_budget_the_sender_waits(comm):
    with commlib.init(comm.backend, timeout=60) as beside:
        if comm.rank == 0:
            requests = [comm.isend(noise(i, 50_000), 1) for i in range(100)]
            requests[10].wait()
            with pytest.raises(commlib.CommTimeout, match="max_buffered_bytes"):
                requests[-1].wait(timeout=0.1)
            beside.barrier()
            commlib.wait_all(requests)
        else:
            beside.barrier()
            for i in range(100):
                assert_same(comm.recv(0), noise(i, 50_000))


@pytest.mark.ranks(3)
def test_a_closed_peer_is_named_and_its_messages_stay(comm):
    if comm.rank == 2:
        comm.send(noise(1, MIB), 1)
        comm.close()
        with pytest.raises(commlib.UsageError, match="closed"):
            comm.send(np.ones(1), 1)
        return
    for call in (lambda: comm.recv(2, tag=1), lambda: comm.send(np.ones(1), 2), comm.barrier):
        with pytest.raises(commlib.PeerError, match="rank 2 closed"):
            call()
    if comm.rank == 1:
        assert_same(comm.recv(2), noise(1, MIB))
    assert comm.sendrecv(comm.rank, 1 - comm.rank, 1 - comm.rank) == 1 - comm.rank


@pytest.mark.ranks(3)
def test_leaving_with_an_exception_tells_the_peers(comm):
    if comm.rank == 1:
        with pytest.raises(KeyError), comm:
            comm.recv(0), comm.recv(2)
            raise KeyError("lost batch")
        return
    comm.send("here", 1)
    for call in (lambda: comm.recv(2 - comm.rank), lambda: comm.send(1, 0), comm.barrier):
        with pytest.raises(commlib.PeerError, match="rank 1 raised KeyError: 'lost batch'"):
            call()


@pytest.mark.ranks(1, 2)
def test_channels(comm):
    peer = comm.world_size - 1 - comm.rank
    makers = [
        lambda i: noise(i, (4, 5), np.float32),
        lambda i: {"x": noise(i, 7, np.int16), "step": i, "name": "n" * i},
        lambda i: [noise([i, k], 60_000) for k in range(5)],
        lambda i: (),
    ]
    pairs = [(comm.send_channel(peer, like=make(0)), comm.recv_channel(peer)) for make in makers]
    with pytest.raises(commlib.CommTimeout, match="Nothing was transferred"):
        pairs[0][1].recv(timeout=0.01)
    comm.barrier()
    for i in range(12):
        for make, (tx, rx) in zip(makers, pairs):
            tx.send(make(i))
            assert_same(rx.recv(out=make(99) if i % 2 else None), make(i))
    tx, rx = pairs[0]
    with pytest.raises(commlib.MismatchError, match=r"float32\[4, 5\].*float32\[4, 6\]"):
        tx.send(np.zeros((4, 6), np.float32))
    tx.send(makers[0](1))
    with pytest.raises(commlib.MismatchError, match="float64"):
        rx.recv(out=np.zeros((4, 5)))
    assert_same(rx.recv(), makers[0](1))


@pytest.mark.ranks(2)
def test_a_channel_of_one_large_array(comm):
    def make(i):
        array = noise(i, (300, 300), np.float32)
        return array.T if i % 3 == 2 else array

    if comm.rank == 0:
        tx = comm.send_channel(1, like=make(0))
        for i in range(12):
            tx.send(array := make(i))
            array.fill(0)
        with pytest.raises(commlib.MismatchError, match="int32"):
            tx.send(make(0).view(np.int32))
        with pytest.raises(commlib.PeerError, match="rank 1 closed"):
            while True:  # a transport may take a few without a receive
                tx.send(make(0))
        return
    rx = comm.recv_channel(0)
    with pytest.raises(commlib.MismatchError, match="Nothing was received"):
        rx.recv(out=np.zeros((300, 301), np.float32))
    got = [rx.recv(out=make(i + 1) if i % 2 else None) for i in range(12)]
    assert_same(got, [make(i) for i in range(12)])


@pytest.mark.ranks(2)
def test_a_large_channel_and_its_end(comm):
    def make(i):
        return {"big": noise(i, (600, 600), np.float32).T, "step": i}

    if comm.rank == 0:
        tx = comm.send_channel(1, like=make(0))
        for i in range(3):
            tx.send(make(i))
        return
    rx = comm.recv_channel(0)
    for i in range(3):
        assert_same(rx.recv(out=make(9) if i else None), make(i))
    with pytest.raises(commlib.PeerError, match="rank 0 closed"):
        rx.recv()
