"""Collectives on GPU arrays, against NumPy."""

import time
from functools import reduce
from itertools import product

import numpy as np
import pytest
from devices import (
    ANY,
    DIRECT,
    DTYPES,
    LARGE,
    cp,
    forbid,
    late,
    on_the_gpu_only,
    own_gpu,
    same,
    side_stream,
    standin_only,
    values,
)

import commlib
from commlib.testing.conformance.samples import UFUNCS

pytestmark = pytest.mark.gpu
REUSES_COMM = True


def numpys(op, arrays):
    total = reduce(UFUNCS[op], arrays)
    return (total / len(arrays) if op == "mean" else total).astype(arrays[0].dtype)


def everyones(comm, shape=LARGE, dtype=np.float32):
    return [values(rank, shape, dtype) for rank in range(comm.world_size)]


def close(array, expected):
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    wide = "complex128" if expected.dtype.kind == "c" else "float64"
    tolerance = 1e-2 if expected.itemsize == 2 else 1e-6
    np.testing.assert_allclose(array.get().astype(wide), expected.astype(wide), tolerance)


@pytest.mark.ranks(3, backends=ANY, deadline=240)
def test_reductions_give_numpys_answer(comm):
    rank = comm.rank
    with own_gpu(comm):
        for op in UFUNCS:
            refused = {"mean": "biu", "min": "c", "max": "c"}.get(op, "")
            inputs = [everyones(comm, (4, 3), d) for d in DTYPES if d.kind not in refused]
            if op in ("min", "max"):
                for arrays in inputs:
                    if arrays[0].dtype.kind in "fV":
                        arrays[1][0, 0] = np.nan
            mine = [cp.asarray(arrays[rank]) for arrays in inputs]
            totals, at_root = comm.all_reduce(mine, op=op), comm.reduce(mine, root=1, op=op)
            assert (at_root is None) == (rank != 1)
            for i, arrays in enumerate(inputs):
                close(totals[i], numpys(op, arrays))
                same(mine[i], arrays[rank])
                if rank == 1:
                    close(at_root[i], numpys(op, arrays))
                if arrays[0].dtype.char in "?hfF":
                    for dim in (0, -1):
                        part = np.array_split(numpys(op, arrays), 3, dim)[rank]
                        close(comm.reduce_scatter(mine[i], op=op, dim=dim), part)
            comm.all_reduce(mine, op=op, out=mine)
            for array, arrays in zip(mine, inputs):
                close(array, numpys(op, arrays))
        few = everyones(comm, 2)
        same(comm.reduce_scatter(cp.asarray(few[rank])), np.array_split(sum(few), 3)[rank])


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_all_reduce_takes_trees_views_and_streams(comm):
    rank, total = comm.rank, sum(everyones(comm, (600, 500)))
    with own_gpu(comm), side_stream():
        tree = {
            "big": late(values(rank, (600, 500))),
            "small": cp.asarray(values(rank, (600, 500)))[:5, 1],
            "none": cp.zeros((0, 2)),
            "host": values(rank, (600, 500))[0],
            "count": rank + 1,
        }
        for got in (comm.all_reduce(tree), comm.all_reduce(tree, out=tree)):
            same(got["big"], total)
            same(got["small"], total[:5, 1])
            np.testing.assert_array_equal(got["host"], total[0])
            assert got["count"] == 3 and got["none"].shape == (0, 2)

        table = late(values(rank, (600, 500)))
        comm.all_reduce(table[:, 1], out=table[:, 1])
        comm.all_reduce(table[2:4], out=table[3:5])
        expected = values(rank, (600, 500))
        expected[:, 1] = total[:, 1]
        expected[3:5] = total[2:4]
        expected[3:5, 1] *= 2
        same(table, expected)

        with pytest.raises(commlib.MismatchError, match="disagree"):
            comm.all_reduce(cp.zeros(3 + rank))
        same(comm.all_reduce(late(values(rank)), check=False), values(0) + values(1))


@pytest.mark.ranks(3, backends=ANY, deadline=120)
def test_collectives_that_move_messages(comm):
    rank, ranks = comm.rank, range(3)
    with own_gpu(comm), side_stream():
        state = {"w": late(values(rank)), "b": cp.asarray(values(rank, (4, 2)))[:, 0], "n": rank}
        fresh = comm.broadcast(state if rank == 1 else None, root=1)
        for got in (fresh, comm.broadcast(state, root=1, out=state)):
            same(got["w"], values(1))
            same(got["b"], values(1, (4, 2))[:, 0])
            assert got["n"] == 1

        for lengths in ([4, 4, 4], [LARGE] * 3, [0, 3, LARGE]):
            parts = [values(r, (2, lengths[r])) for r in ranks]
            mine = late(parts[rank])
            for got, part in zip(comm.all_gather(mine), parts, strict=True):
                same(got, part)
            same(comm.all_gather(mine, dim=-1), np.concatenate(parts, -1))
            joined = comm.gather(mine, root=2, dim=1)
            if rank == 2:
                same(joined, np.concatenate(parts, 1))
            dealt = comm.scatter([cp.asarray(part) for part in parts] if rank == 0 else None)
            same(dealt, parts[rank])
            sent = [{"x": cp.asarray(values((rank, r), lengths[r])), "by": rank} for r in ranks]
            for src, got in enumerate(comm.all_to_all(sent)):
                same(got["x"], values((src, rank), lengths[rank]))
                assert got["by"] == src


@pytest.mark.ranks(4, backends=DIRECT, deadline=120)
def test_sub_groups_and_overlapping_reductions(comm):
    rank = comm.rank
    members = {"pp": [rank % 2, rank % 2 + 2], "dp": [rank // 2 * 2, rank // 2 * 2 + 1]}
    with comm.mesh(pp=2, dp=2) as mesh:
        for (axis, group), check in product(mesh.items(), (True, False)):
            mine = late(values(rank))
            with on_the_gpu_only():
                total = group.all_reduce(mine, check=check)
                parts = group.all_gather(mine)
                other = group.sendrecv(mine, 1 - group.rank, 1 - group.rank)
            same(total, sum(map(values, members[axis])))
            same(parts[1], values(members[axis][1]))
            same(other, values(members[axis][1 - group.rank]))

        # Ranks need one order for each communicator, but none across them.
        groups = {"all": comm, "dp": mesh["dp"]}
        arrays = {name: late(values(rank)) for name in groups}
        requests = []
        for name in sorted(groups, reverse=rank % 2):
            requests.append(groups[name].iall_reduce(arrays[name], out=arrays[name], check=False))
            time.sleep(0.01)
        requests.append(comm.iall_reduce([late(values(rank, 5, "i2"))], op="max"))
        with side_stream():
            *_, (highest,) = commlib.wait_all(requests)
            same(arrays["all"], sum(everyones(comm)))
            same(arrays["dp"], sum(map(values, members["dp"])))
            same(highest, numpys("max", everyones(comm, 5, "i2")))


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_small_gradients_are_fused_and_closed_groups_free_their_links(comm):
    gradients = [cp.asarray(values(i, 9)) for i in range(50)]
    before, links = cp.standin.counts["nccl"], cp.standin.open_communicators()
    with forbid("cold"):
        same(comm.all_reduce(gradients)[49], 2 * values(49, 9))
    assert cp.standin.counts["nccl"] == before + 1
    for _ in range(3):
        with comm.split(0) as group:
            total = group.all_reduce(late(values(0)))
        same(total, 2 * values(0))
    assert cp.standin.open_communicators() <= links
