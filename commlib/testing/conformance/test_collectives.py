"""Every collective against NumPy, on seeded random inputs that each rank can make for all."""

from functools import reduce

import numpy as np
import pytest

import commlib
from commlib.testing.conformance.samples import DTYPES, MIB, UFUNCS, assert_same, noise, tree


def is_float(dtype):
    return "float" in dtype.name


def ops_for(dtype):
    if dtype.kind == "c":
        return ["sum", "prod", "mean"]
    return list(UFUNCS) if is_float(dtype) else ["sum", "prod", "min", "max"]


def operands(seed, ranks, shape, dtype):
    """Integers use all their bits. Floats are small and whole, so no order of summing rounds."""
    if dtype.kind in "biu":
        return [noise([seed, rank], shape, dtype) for rank in range(ranks)]
    whole = np.arange(-3, 4, dtype=np.float32)
    values = (np.add.outer(whole, 1j * whole).ravel() if dtype.kind == "c" else whole).astype(dtype)
    picks = np.random.default_rng(seed).integers(len(values), size=(ranks, *shape), dtype=np.uint8)
    return [np.asarray(values[pick]) for pick in picks]


def expected(arrays, op):
    dtype = arrays[0].dtype
    work = np.float32 if is_float(dtype) and dtype.itemsize < 4 else dtype
    with np.errstate(all="ignore"):
        total = reduce(UFUNCS[op], [array.astype(work, copy=False) for array in arrays])
        return np.asarray(total / len(arrays) if op == "mean" else total).astype(dtype)


def assert_equal(got, want):
    assert (type(got), got.dtype, got.shape) == (np.ndarray, want.dtype, want.shape)
    if got.tobytes() == want.tobytes():  # which is far quicker to see
        return
    wide = np.float32 if is_float(want.dtype) and want.itemsize < 4 else want.dtype
    np.testing.assert_array_equal(got.astype(wide), want.astype(wide), err_msg=str(want.dtype))


@pytest.mark.ranks(1, 2, 3, 4)
def test_reductions_give_numpys_answer(comm):
    rank, size, rng = comm.rank, comm.world_size, np.random.default_rng(0)
    for op in UFUNCS:
        dtypes = [dtype for dtype in DTYPES if op in ops_for(dtype)]
        shapes = [[(), (0, 3), (37,), (5, 7)][rng.integers(4)] for _ in dtypes] + [(9,)] * len(
            dtypes
        )
        cases = [operands(i, size, *case) for i, case in enumerate(zip(shapes, dtypes * 2))]
        mine, root = [case[rank] for case in cases], int(rng.integers(size))
        before = [array.copy() for array in mine]
        at_root = comm.reduce(mine, op=op, root=root)
        assert (at_root is None) == (rank != root)
        for results in filter(None, (comm.all_reduce(mine, op=op), at_root)):
            for got, case in zip(results, cases, strict=True):
                assert_equal(got, expected(case, op))
        assert_same(mine, before)
    for seed, dtype in enumerate(DTYPES):
        op, dim = rng.choice(ops_for(dtype)), int(rng.integers(-2, 2))
        case = operands(seed, size, tuple(rng.integers(0, 7, 2)), dtype)
        want = np.array_split(expected(case, op), size, dim)[rank]
        assert_equal(comm.reduce_scatter(case[rank], op=str(op), dim=dim), want)


@pytest.mark.ranks(2)
def test_repeated_reductions_of_a_large_tree(comm):
    """A repeat needs no new plan. One rank's arrays may be strided while the other's are not."""
    shapes = [(150, 2)] * 3 + [(15_000, 2)] * 2 + [(140_000, 2)]
    for name, op in [("float32", "mean"), ("float64", "max"), ("int16", "sum"), ("bool", "prod")]:
        for seed, way in enumerate(["first", "new", "in place", "out", "strided", "request"]):
            cases = [operands(seed + i, 2, shape, np.dtype(name)) for i, shape in enumerate(shapes)]
            order = "F" if way == "strided" and comm.rank else "C"
            mine = [case[comm.rank].copy(order) for case in cases]
            out = {"in place": mine, "out": [np.zeros_like(x) for x in mine]}.get(way)
            if way == "request":
                results = comm.iall_reduce(mine, op=op).wait()
            else:
                results = comm.all_reduce(mine, op=op, out=out)
            for got, case in zip(out or results, cases, strict=True):
                assert_equal(got, expected(case, op))
            if way != "in place":
                for array, case in zip(mine, cases):
                    assert_equal(array, case[comm.rank])


@pytest.mark.ranks(2, 3)
def test_large_strided_and_in_place_reductions(comm):
    rank, size = comm.rank, comm.world_size
    for name, op in [
        ("float32", "sum"),
        ("float16", "mean"),
        ("float64", "max"),
        ("uint64", "min"),
    ]:
        for rows in (5, 600_001):
            case = operands(1, size, (rows, 2), np.dtype(name))
            want, table = expected(case, op), case[rank].copy()
            assert_equal(comm.all_reduce(table, op=op), want)
            assert_equal(comm.reduce_scatter(table, op=op), np.array_split(want, size)[rank])
            column = table[:, 1]
            assert comm.all_reduce(column, op=op, out=column) is column
            assert_equal(table, np.stack([case[rank][:, 0], want[:, 1]], axis=1))
            table = case[rank].copy()
            comm.all_reduce(table, op=op, out=table, check=False)
            assert_equal(table, want)


@pytest.mark.ranks(3, 4)
def test_every_rank_gets_the_same_bits(comm):
    size = comm.world_size
    for length in (1000, 300_000):
        case = np.random.default_rng(1).standard_normal((size, length), np.float32)
        case[:, 0] = [0.0, -0.0, 0.0, -0.0][:size]
        case[1, 1] = np.nan
        for op in ("sum", "max", "min"):
            got = comm.all_reduce(case[comm.rank], op=op)
            np.testing.assert_allclose(got, expected(list(case), op), atol=1e-5)
            assert_same(comm.all_gather(got), [got] * size)


@pytest.mark.ranks(2)
def test_a_long_tree_is_reduced_whatever_its_arrays_lengths_and_addresses(comm):
    lengths = [1, 8191, 8193, 63, 3 * MIB + 5, 0, 70_001, 2 * MIB - 17]

    def own(rank):
        return [noise([rank, at], length + at)[at:] for at, length in enumerate(lengths)]

    expected = [reduce(np.add, each) for each in zip(*map(own, range(comm.world_size)))]
    arrays = own(comm.rank)
    assert_same(comm.all_reduce(arrays), expected)
    assert_same(comm.all_reduce(arrays, out=arrays), expected)


@pytest.mark.ranks(1, 3)
def test_trees_and_numbers_reduce(comm):
    rank, size = comm.rank, comm.world_size
    tied = np.full(MIB // 4, 1.0)
    obj = {"loss": 0.5 * rank, "n": 2**70, "ok": rank == 0, "none": None, "f": np.float32(2)}
    obj |= {"tied": [tied, tied], "w": (np.ones(2), np.ones(2, np.int8))}
    if rank == 1:
        obj = dict(reversed(obj.items()))
    want = {"loss": 0.25 * size * (size - 1), "n": size * 2**70, "ok": True, "none": None}
    want |= {"f": np.float32(2 * size), "tied": [tied * size] * 2}
    want["w"] = (np.full(2, float(size)), np.full(2, size, np.int8))
    for got in (comm.all_reduce(obj), comm.all_reduce(obj, out=obj)):
        assert list(got) == list(obj)
        assert_same({key: got[key] for key in want}, want)
    assert comm.all_reduce(rank, op="max") == size - 1
    assert comm.all_reduce(float(rank), op="mean") == (size - 1) / 2


@pytest.mark.ranks(1, 3)
def test_iall_reduce_keeps_its_place_and_needs_no_wait(comm):
    size, out = comm.world_size, np.zeros(MIB)
    first = comm.iall_reduce(np.ones(3))
    comm.iall_reduce(np.ones(MIB), op="max", out=out)
    third = comm.iall_reduce({"n": 1})
    if size > 1 and comm.rank == 0:
        assert third.wait() == {"n": size}
        comm.send("reduced", 1)
    elif comm.rank == 1:
        assert comm.recv(0) == "reduced"
    assert comm.all_reduce(2) == 2 * size
    assert_same(commlib.wait_all([third, first]), [{"n": size}, np.full(3, float(size))])
    comm.close()
    assert (out == 1).all()


@pytest.mark.ranks(1, 3)
def test_bitwise_ops(comm):
    rank, size = comm.rank, comm.world_size
    for op, function in [("and", np.bitwise_and), ("or", np.bitwise_or), ("xor", np.bitwise_xor)]:
        for dtype, length in [("bool", 9), ("uint8", 200_000), ("int16", 0), ("int64", 7)]:
            case = operands(1, size, (length,), np.dtype(dtype))
            want = reduce(function, case)
            assert_equal(comm.all_reduce(case[rank], op=op), want)
            assert_equal(comm.reduce_scatter(case[rank], op=op), np.array_split(want, size)[rank])
        numbers = [[6 + r, r != 1] for r in range(size)]
        want = [reduce(function, column).item() for column in np.array(numbers).T]
        assert comm.all_reduce(numbers[rank], op=op) == want
        for refused in (np.ones(2), 1.5):
            with pytest.raises(commlib.UsageError, match="only integers and bools"):
                comm.all_reduce(refused, op=op)


def caller(comm, blocks):
    def call(name, *arguments, **options):
        if blocks:
            return getattr(comm, name)(*arguments, **options)
        return getattr(comm, "i" + name)(*arguments, **options).wait()

    return call


@pytest.mark.parametrize("blocks", [True, False])
@pytest.mark.ranks(1, 3)
def test_every_collective_fills_out(comm, blocks):
    rank, size, call = comm.rank, comm.world_size, caller(comm, blocks)
    ranks, root = range(size), size - 1
    for rows, order in [(3, "C"), (0, "C"), (40_000, "C"), (40_000, "F")]:
        case = operands(rows, size, (rows * size, 2), np.dtype("float32"))
        mine, total = case[rank], expected(case, "sum")
        parts = [np.split(array, size) for array in case]

        def room(like, order=order):
            return np.full(like.shape, 9, like.dtype, order)

        for name, obj, options, want in [
            ("broadcast", mine if rank == root else None, {"root": root}, case[root]),
            ("reduce", mine, {"root": root}, total),
            ("reduce_scatter", mine, {}, np.split(total, size)[rank]),
            ("reduce_scatter", mine, {"dim": 1}, np.array_split(total, size, 1)[rank]),
            ("all_gather", mine, {}, case),
            ("all_gather", mine, {"dim": -1}, np.concatenate(case, -1)),
            ("all_gather", mine[:rank], {"dim": 0}, np.concatenate([case[r][:r] for r in ranks])),
            ("gather", mine, {"root": root}, case),
            ("gather", mine, {"root": root, "dim": 0}, np.concatenate(case)),
            ("scatter", parts[root] if rank == root else None, {"root": root}, parts[root][rank]),
            ("all_to_all", parts[rank], {}, [parts[r][rank] for r in ranks]),
        ]:
            out = [*map(room, want)] if isinstance(want, list) else room(want)
            result = call(name, obj, out=out, **options)
            if name in ("reduce", "gather") and rank != root:
                assert result is None and (np.array(out) == 9).all()
            else:
                assert result is out
                assert_same(out, want)
            if not blocks:
                assert_same(call(name, obj, **options), None if result is None else want)
    assert call("barrier") is None
    out = {"a": np.zeros(size), "b": (np.zeros((2 * size, 1), np.int8),)}
    call("all_gather", {"b": (np.ones((2, 1), np.int8),), "a": np.full(1, 2.0)}, dim=0, out=out)
    assert (out["a"] == 2).all() and (out["b"][0] == 1).all()
    got = call("all_gather", (rank, np.ones(2)), out=[(0, np.zeros(2)) for _ in ranks])
    assert_same(got, [(r, np.ones(2)) for r in ranks])


@pytest.mark.ranks(2, 3)
def test_out_may_be_the_input(comm):
    rank, size = comm.rank, comm.world_size
    for length in (2, 50_000):
        case = operands(length, size, (size, length), np.dtype("float32"))
        table = case[rank].copy()
        comm.all_gather(table[rank : rank + 1], dim=0, out=table)
        assert_equal(table, np.stack([case[r][r] for r in range(size)]))
        table = case[rank].copy()
        comm.all_gather(table[0], out=list(table))
        assert_equal(table, np.stack([array[0] for array in case]))
        table = case[rank].copy()
        comm.all_to_all(list(table), out=list(table))
        assert_equal(table, np.stack([array[rank] for array in case]))
        for row in (rank, 0):
            table = case[rank].copy()
            comm.reduce_scatter(table, out=table[row : row + 1])
            assert_equal(table[row], expected(case, "sum")[rank])


@pytest.mark.parametrize("blocks", [True, False])
@pytest.mark.ranks(3)
def test_an_out_that_does_not_fit_on_one_rank_raises_on_all(comm, blocks):
    odd, call = comm.rank == 1, caller(comm, blocks)
    for n in (2, 30_000):
        x, table = np.ones(n), np.zeros((3, n + odd))
        for name, obj, options in [
            ("all_gather", x, {"out": list(table)}),
            ("all_gather", x, {"out": table.reshape(-1), "dim": 0}),
            ("all_gather", x, {"out": list(table) if odd else None}),
            ("gather", x, {"out": list(table), "root": 1}),
            ("scatter", None if comm.rank else [x] * 3, {"out": table[0]}),
            ("all_to_all", [x] * 3, {"out": list(table)}),
            ("reduce_scatter", np.ones(3 * n), {"out": table[0]}),
            ("reduce", x, {"out": table[0], "root": 1}),
        ]:
            with pytest.raises(commlib.MismatchError, match=r"out is float64\[\d+\] but") as raised:
                call(name, obj, **options)
            assert odd or "rank 1: refused" in str(raised.value)
        assert not table.any()
    with pytest.raises(commlib.CommError, match="list of 3 messages as out, but got 2"):
        call("all_gather", 1, out=[0] * (2 if odd else 3))
    assert comm.all_reduce(1) == 3


@pytest.mark.ranks(3)
def test_requests_keep_their_order_beside_blocking_collectives(comm):
    rank, out = comm.rank, np.zeros(3 * MIB, np.uint8)
    comm.iall_gather(np.full(MIB, rank, np.uint8), dim=0, out=out)  # which is dropped
    if rank:
        assert comm.broadcast() == "word"
        assert comm.all_to_all([rank] * 3) == [0, 1, 2]
        comm.barrier()
    else:
        requests = [comm.ibroadcast("word"), comm.iall_to_all([0] * 3), comm.ibarrier()]
        assert commlib.wait_all(requests[::-1]) == [None, [0, 1, 2], "word"]
    comm.close()
    assert_equal(out, np.arange(3, dtype=np.uint8).repeat(MIB))


@pytest.mark.ranks(4)
def test_finish_ends_a_late_request_and_names_the_absent_rank(comm):
    receive = comm.irecv(comm.rank)
    with pytest.raises(commlib.CommTimeout, match="Nothing was transferred"):
        receive.finish(0)
    comm.send("kept", comm.rank)
    assert comm.irecv(comm.rank).finish() == "kept"
    # The other ranks hear of the timeout, or first of a rank that has closed because of it.
    text = None if comm.rank else r"Not in this collective: rank 2\."
    with pytest.raises(commlib.CommError, match=text):
        if comm.rank == 2:
            comm.recv(0)
        else:  # rank 0 waits for rank 3 first, which is waiting itself
            request = comm.ibarrier()
            if comm.rank:
                comm.send("started", 0)
                request.wait()
            assert [comm.recv(1), comm.recv(3)] == ["started"] * 2
            request.finish(0.05)


@pytest.mark.ranks(4)
def test_a_subgroup_needs_only_its_members(comm):
    for refused in ([], [comm.rank] * 2, [comm.rank, 4], 3):
        with pytest.raises(commlib.UsageError, match="rank"):
            comm.subgroup(refused)
    if comm.rank != 1:
        with comm.subgroup([3, 0, 2]) as first, comm.subgroup([3, 0, 2]) as second:
            assert first.rank == [3, 0, 2].index(comm.rank)
            second.isend("second", (first.rank + 1) % 3)
            first.isend("first", (first.rank + 1) % 3)
            assert [each.recv((first.rank - 1) % 3) for each in (first, second)] == [
                "first",
                "second",
            ]
            assert (first.all_reduce(np.ones(MIB, np.float32)) == 3).all()
            if first.rank:
                with first.subgroup([2, 1]) as inner:
                    assert inner.all_gather(comm.rank) == [2, 0]
        with comm.subgroup([3, 0, 2]) as again:
            assert again.all_gather(comm.rank) == [3, 0, 2]
    assert comm.all_reduce(1) == 4


@pytest.mark.ranks(1, 2, 3, 4)
def test_moving_any_messages(comm):
    rank, ranks = comm.rank, range(comm.world_size)
    for seed in range(10):
        root = seed % comm.world_size

        def message(*place, seed=seed):
            return tree([seed, *place], largest=400_000 if seed % 2 else 100)

        everyone = [message(r) for r in ranks]
        assert_same(comm.all_gather(message(rank)), everyone)
        assert_same(comm.gather(message(rank), root=root), everyone if rank == root else None)
        assert_same(comm.scatter(everyone if rank == root else None, root=root), message(rank))
        assert_same(comm.broadcast(everyone if rank == root else None, root=root), everyone)
        got = comm.all_to_all([message(rank, r) for r in ranks])
        assert_same(got, [message(r, rank) for r in ranks])
    assert_same(comm.all_gather(noise(rank, MIB)), [noise(r, MIB) for r in ranks])


@pytest.mark.ranks(1, 2, 3, 4)
def test_joining_along_any_dim(comm):
    for dim in (0, 1, 2, -1, -3):
        for scale in (1, 3000):
            shapes = [[2, 3, 4] for _ in range(comm.world_size)]
            for rank, shape in enumerate(shapes):
                shape[dim] = scale * ((rank + dim) % 3)
            parts = [noise(r, tuple(shape), np.float32) for r, shape in enumerate(shapes)]
            want = np.concatenate(parts, dim)
            assert_same(comm.all_gather(parts[comm.rank], dim=dim), want)
            got = comm.gather({"x": parts[comm.rank]}, dim=dim)
            assert_same(got, None if comm.rank else {"x": want})


@pytest.mark.ranks(1, 3)
def test_broadcast_fills_a_state_dict_in_place(comm):
    def state(seed):
        tied = noise(seed, (500, 100), np.float32)
        small = {f"bias{i}": noise([seed, i], 50_000) for i in range(5)}
        return {"embed": tied, **small, "w": noise(seed, (300, 400), np.int16).T, "head": tied}

    root = comm.world_size - 1
    for keyword_only in (False, True):
        mine = state(comm.rank)
        assert comm.broadcast(None if keyword_only else mine, root=root, out=mine) is mine
        assert_same(mine, state(root))
    out = state(9)
    comm.broadcast(state(root) if comm.rank == root else None, root=root, out=out)
    assert_same(out, state(root))


@pytest.mark.ranks(2, 3)
def test_ranks_that_disagree_all_raise_and_go_on(comm):
    odd, x = comm.rank == 1, np.ones(4, np.float32)
    cases = [
        (lambda: comm.all_reduce(x[: 3 if odd else 4]), r"float32\[4\]", r"float32\[3\]"),
        (lambda: comm.all_reduce(x.astype("i4") if odd else x), "float32", "int32"),
        (lambda: comm.all_reduce({"b" if odd else "a": x}), '"a"', '"b"'),
        (lambda: comm.all_reduce(x, op="max" if odd else "sum"), "op=sum", "op=max"),
        (lambda: comm.iall_reduce(x[: 3 if odd else 4]).wait(), r"\[4\]", r"\[3\]"),
        (lambda: comm.reduce(x, root=int(odd)), "root=0", "root=1"),
        (lambda: comm.broadcast(out=x, root=int(odd)), "root=0", "root=1"),
        (lambda: comm.barrier() if odd else comm.all_gather(x), "all_gather", "barrier"),
        (lambda: comm.all_gather(np.ones((2, 2 + odd)), dim=0), r"\*, 2", r"\*, 3"),
        (lambda: comm.reduce_scatter(np.ones((2, 2)), dim=int(odd)), "dim=0", "dim=1"),
        (lambda: comm.split(0) if odd else comm.mesh(a=-1), "mesh", "split"),
    ]
    for call, others, own in cases:
        with pytest.raises(
            commlib.MismatchError, match=rf"ranks? 0.*{others}.*\n.*rank 1: .*{own}"
        ):
            call()
        assert comm.all_reduce(1) == comm.world_size
    assert (x == 1).all()


@pytest.mark.ranks(3)
def test_an_argument_refused_on_one_rank_raises_on_all(comm):
    odd, x, big = comm.rank == 1, np.ones(4), np.full(MIB, comm.rank)
    cases = [
        (lambda: comm.all_reduce(object() if odd else x), "object"),
        (lambda: comm.all_reduce(x, op="avg" if odd else "sum"), "op must be"),
        (lambda: comm.all_reduce(x, out=np.ones(5) if odd else x), r"float64\[5\]"),
        (lambda: comm.all_to_all([1] * (2 if odd else 3)), "list of 3"),
        (lambda: comm.broadcast(None if comm.rank == 2 else x), "not the root"),
        (lambda: comm.broadcast(out=big[1:] if odd else big), r"out is int64\[1048575\]"),
        (lambda: comm.scatter(None if comm.rank == 2 else [1, 2, 3]), "not the root"),
        (lambda: comm.gather(x, root=7 if odd else 0), "root=7"),
        (lambda: comm.all_gather(x, dim=int(odd)), "no dim=1"),
        (lambda: comm.barrier(timeout=-1 if odd else None), "timeout must be"),
        (lambda: comm.split(1.5 if odd else 0), "color must be"),
    ]
    for call, text in cases:
        with pytest.raises(commlib.CommError if odd else commlib.MismatchError, match=text):
            call()
    for obj, op, text in [
        (np.ones(2, int), "mean", "mean"),
        (3, "mean", "mean"),
        (np.ones(2, complex), "max", "complex"),
        ({"name": "x"}, "sum", "name.*str"),
    ]:
        with pytest.raises((commlib.UsageError, commlib.UnsupportedType), match=text):
            comm.all_reduce(obj, op=op)
    assert (big == comm.rank).all() and (x == 1).all()
    assert comm.all_reduce(1) == 3
