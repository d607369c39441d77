"""Each call of torch.distributed, against gloo in the same process, or against plain torch."""

import threading
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from worlds import WAYS, on_ranks, world

import commlib

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
ORDINARY = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, so that no order of adding rounds."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def every_call(group, make, mode):
    """Yields what each call leaves behind. `make(seed, rows)` gives a tensor of two columns."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root = size - 1

    def call(function, *arguments, **options):
        work = function(*arguments, group=group, async_op=mode != "blocking", **options)
        if mode == "future" and isinstance(work, dist.Work) and group.name() == "commlib":
            work.get_future().wait()
        elif mode != "blocking":
            work.wait()

    def one_each(seed):
        return [make(seed + r, 1) for r in range(size)]

    call(dist.barrier)
    call(dist.broadcast, x := make(rank, 1), group_src=root)
    yield x
    call(dist.all_reduce, x := make(rank, 1))
    yield x
    call(dist.all_reduce_coalesced, xs := [make(rank, 1), make(rank + 1, 2)])
    yield xs
    call(dist.reduce, x := make(rank, 1), group_dst=root)
    yield x if rank == root else None
    call(dist.all_gather, xs := one_each(9), make(rank, 1))
    yield xs
    call(dist.all_gather_into_tensor, x := make(9, size), make(rank, 1))
    yield x
    lists = [[make(9, 1), make(9, 2)] for _ in range(size)]
    call(dist.all_gather_coalesced, lists, [make(rank, 1), make(rank + 1, 2)])
    yield lists
    call(dist.gather, make(rank, 1), xs := one_each(9) if rank == root else None, group_dst=root)
    yield xs
    call(dist.scatter, x := make(9, 1), one_each(0) if rank == root else None, group_src=root)
    yield x
    call(dist.reduce_scatter, x := make(9, 1), one_each(rank))
    yield x
    call(dist.reduce_scatter_tensor, x := make(9, 1), make(rank, size))
    yield x
    call(dist.all_to_all_single, x := make(9, size), make(rank, size))
    yield x
    x, y, unit = make(9, size * rank), make(rank, sum(range(size))), len(make(0, 1))
    call(dist.all_to_all_single, x, y, [rank * unit] * size, [r * unit for r in range(size)])
    yield x
    if size > 1:
        sending = dist.isend(make(rank, 1), group=group, group_dst=(rank + 1) % size, tag=5)
        dist.recv(x := make(9, 1), group=group, group_src=(rank - 1) % size, tag=5)
        sending.wait()
        yield x


def compare(ours, gloo, mode, rows=3, dtype=torch.float32, strided=False):
    """gloo gets contiguous tensors, as it misreads or refuses strided ones in several calls."""
    bases = []

    def plain(seed, count):
        return values(seed, count * rows, 2, dtype=dtype)

    def view(seed, count):
        bases.append(torch.full((count * rows, 4), 7, dtype=dtype))
        return bases[-1][:, ::2].copy_(plain(seed, count))

    results = every_call(ours, view if strided else plain, mode)
    for got, want in zip(results, every_call(gloo, plain, mode), strict=True):
        same(got, want)
    assert all((base[:, 1::2] == 7).all() for base in bases)


@pytest.mark.parametrize("way", WAYS)
@on_ranks(3)
def test_every_call_gives_gloos_values(comm, way):
    with world(comm, way):
        ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
        assert (dist.get_backend(), ours.comm.backend) == (
            "commlib",
            "torch" if way == "gloo" else "mpi",
        )
        for mode, rows in product(["blocking", "wait", "future"], [3, 20_000]):
            compare(ours, gloo, mode, rows, strided=mode == "wait")
        compare(ours, gloo, "blocking", strided=True)
        for dtype in [torch.bfloat16, torch.int64, torch.uint8]:
            compare(ours, gloo, "blocking", dtype=dtype)
        for ranks in ([0, 2], [1]):
            groups = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
            if comm.rank in ranks:
                compare(*groups, "wait")
                dist.destroy_process_group(groups[0])


@on_ranks(3)
def test_every_dtype_and_op_gives_gloos_values(comm):
    cases = [*product(FLOATS + INTEGERS, ORDINARY), *product(INTEGERS, BITWISE)]
    cases += [*product([torch.bool], ORDINARY + BITWISE), (torch.complex64, ReduceOp.SUM)]
    with world(comm):
        gloo = dist.new_group(backend="gloo")
        for (dtype, op), shape in product(cases, [(), (3, 11)]):
            got, want = (values(comm.rank, *shape, dtype=dtype) for _ in range(2))
            part = torch.zeros(1, 11, dtype=dtype)
            if shape and not dtype.is_complex:
                dist.reduce_scatter_tensor(part, got, op)
            dist.all_reduce(got, op)
            dist.all_reduce(want, op, gloo)
            want = want.view(torch.uint8) != 0 if dtype == torch.bool else want  # gloo leaves a 3
            same(got, want)
            if shape and not dtype.is_complex:
                same(part[0], want[comm.rank])


@on_ranks(3)
def test_calls_that_gloo_lacks(comm):
    rank, ranks = comm.rank, range(3)
    inputs = [values(r, 6) * 3 for r in ranks]
    with world(comm):
        for op, factor in [(ReduceOp.AVG, 1 / 3), (dist._make_nccl_premul_sum(0.5), 0.5)]:
            dist.all_reduce(x := inputs[rank].clone(), op)
            same(x, (sum(inputs).double() * factor).float())
            dist.reduce_scatter_tensor(part := torch.empty(2), kept := inputs[rank].clone(), op)
            same([part, kept], [x.chunk(3)[rank], inputs[rank]])
        uneven = [values(r, r, 2) for r in ranks]
        dist.all_gather(out := [torch.empty(r, 2) for r in ranks], uneven[rank])
        same(out, uneven)
        out = [torch.empty(r, 2) for r in ranks] if rank == 1 else None
        dist.gather(uneven[rank], out, dst=1)
        same(out, uneven if rank == 1 else None)
        dist.scatter(x := torch.empty(rank, 2), uneven if rank == 1 else None, src=1)
        same(x, uneven[rank])
        dist.reduce_scatter(x, uneven)
        same(x, 3 * uneven[rank])
        dist.all_to_all(out := [torch.empty(rank, 2) for _ in ranks], [x + rank for x in uneven])
        same(out, [uneven[rank] + r for r in ranks])
        for dtype in (torch.int16, torch.float8_e4m3fn):
            dist.all_reduce(x := torch.ones(3).to(dtype))
            same(x.float(), torch.full((3,), 3.0))
        dist.all_gather_into_tensor(x := torch.empty(3, 6), inputs[rank])
        same(x, torch.stack(inputs))
        dist.all_gather_into_tensor(x := torch.empty(3), inputs[rank][0])
        same(x, torch.stack(inputs)[:, 0])
        dist.reduce_scatter_tensor(x := torch.empty(()), inputs[rank][:3])
        same(x, sum(inputs)[rank])
        dist.all_to_all_single(x := torch.empty(6), inputs[rank].view(3, 2))
        same(x, torch.cat([each.chunk(3)[rank] for each in inputs]))
        x = inputs[rank].clone()  # in place, as FSDP2 gathers
        dist.all_gather_into_tensor(x, x.chunk(3)[rank])
        same(x, torch.cat([inputs[r].chunk(3)[r] for r in ranks]))


@on_ranks(3)
def test_sparse_tensors_objects_and_functional_collectives(comm):
    rank, ranks = comm.rank, range(3)
    with world(comm):
        ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
        for blocks in (True, False):
            got, want = (
                torch.sparse_coo_tensor(
                    torch.tensor([[4, 1, 4][:n]]).long(),
                    values(n, n, 2),
                    (5, 2),
                    check_invariants=True,
                )
                for n in [[3, 0, 2][rank]] * 2
            )
            dist.all_reduce(want, group=gloo)
            if blocks:
                dist.all_reduce(got)
            else:
                same(dist.all_reduce(got, async_op=True).get_future().wait(), [want])
            same(got, want)
        dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
        assert objects == [{"rank": "x" * r} for r in ranks]
        dist.broadcast_object_list(objects := [rank, None], src=2)
        assert objects == [2, None]
        dist.scatter_object_list(objects := [None], ["a", "bb", "ccc"], src=1)
        assert objects == ["a", "bb", "ccc"][rank : rank + 1]
        x = values(rank, 6, 2)
        for function, *arguments in [
            (functional.all_reduce, x, "max"),
            (functional.broadcast, x, 1),
            (functional.all_gather_tensor, x, 1),
            (functional.reduce_scatter_tensor, x, "sum", 0),
            (functional.all_to_all_single, x, None, None),
            (functional.all_reduce_coalesced, [x, x[0]], "sum"),
            (functional.all_gather_into_tensor_coalesced, [x, x[0]]),
            (functional.reduce_scatter_tensor_coalesced, [x, x[:3]], "sum", [0, 0]),
        ]:
            same(function(*arguments, ours), function(*arguments, gloo))
        operators = torch.ops._c10d_functional
        for group in (ours, gloo):
            out = operators.all_gather_into_tensor_out(
                x, 3, group.group_name, out=torch.empty(18, 2)
            )
            same(operators.wait_tensor(out), torch.cat([values(r, 6, 2) for r in ranks]))
        dist.all_reduce(pending := functional.all_reduce(torch.ones(2), "sum", ours))
        same(pending + 0, torch.full((2,), 9.0))
        with dist._coalescing_manager():
            dist.all_reduce(a := torch.ones(2))
            dist.all_reduce(b := torch.ones(3, dtype=torch.int8))
        assert a.tolist() + b.tolist() == [3] * 5


@on_ranks(3)
def test_messages_from_any_rank_and_in_batches(comm):
    rank, x = comm.rank, torch.zeros(100_000)
    with world(comm):
        group = dist.new_group([1, 2])
        if rank == 1:
            assert dist.recv(x, group=group, tag=3) == 2 and (x == 2).all()
        elif rank == 2:
            dist.send(x + 2, 1, group, tag=3)
        if rank == 0:
            dist.send(torch.tensor(5.0), 1)
        elif rank == 1:
            assert dist.recv(x[:1], 0) == 0 and x[0] == 5
        batch = [
            dist.P2POp(dist.irecv, x, (rank - 1) % 3),
            dist.P2POp(dist.isend, torch.full_like(x, rank), (rank + 1) % 3),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(batch))
        assert (x == (rank - 1) % 3).all()


@on_ranks(2)
def test_futures_complete_by_themselves_and_may_wait_for_each_other(comm):
    def twice(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    with world(comm):
        x, over = torch.ones(300_000), threading.Event()
        if comm.rank:
            comm.recv(0)
        work = dist.all_reduce(x, async_op=True)
        work.get_future().then(twice).add_done_callback(lambda _: over.set())
        if not comm.rank:
            assert not work.is_completed()
            comm.send("started", 1)
        assert over.wait(60) and (x == 4).all()
        assert work.is_completed() and work.is_success() and work.result()[0] is x
        futures = [dist.all_reduce(torch.tensor(n), async_op=True).get_future() for n in range(30)]
        assert [future.wait()[0] for future in futures[::-1]] == list(range(58, -2, -2))


@on_ranks(2)
def test_autograd_and_inference_mode_see_what_they_see_on_gloo(comm):
    with world(comm):
        weight = torch.nn.Parameter(torch.full((2,), comm.rank + 1.0))
        loss = (weight * weight).sum()
        dist.broadcast(weight, 1)
        loss.backward()
        same(weight.grad, torch.full((2,), 4.0))
        with torch.inference_mode():
            work = dist.all_gather_into_tensor(x := torch.empty(4), weight + 1, async_op=True)
        work.wait()
        same(x, torch.full((4,), 3.0))


@on_ranks(2)
def test_a_groups_own_methods_take_torchs_short_forms(comm):
    with world(comm):
        group, x = dist.group.WORLD, torch.tensor([comm.rank + 2.0])
        group.allreduce(x, ReduceOp.PRODUCT).wait()
        group.allreduce([x]).wait()
        group.reduce(x, 1, ReduceOp.SUM).wait()
        group.allgather(out := [torch.empty(1), torch.empty(1)], x).wait()
        group.broadcast(x, root=1).wait()
        group.barrier().wait()
        assert [*out, x] == [12, 24, 24]
        assert (group.name(), group.group_desc) == ("commlib", "default_pg")


@pytest.mark.parametrize("way", ["shared", "gloo"])
@on_ranks(3)
def test_wrap_gives_a_communicator_of_the_group(comm, way):
    with world(comm, way):
        for ranks in (None, [0, 2]):
            group = dist.new_group(ranks) if ranks else dist.group.WORLD
            if comm.rank in (ranks or range(3)):
                with commlib.wrap(group, timeout=50) as wrapped:
                    assert wrapped.backend == ("torch" if way == "gloo" else "mpi")
                    assert wrapped.all_gather(comm.rank) == (ranks or [0, 1, 2])
                dist.barrier(group)


@on_ranks(3)
def test_a_group_beside_another_default_backend(comm):
    with world(comm, backend="gloo"):
        for ranks, carrier in [([0, 1, 2], "mpi"), ([1, 2], "torch")]:
            group = dist.new_group(ranks, backend="commlib")
            if comm.rank in ranks:
                dist.all_reduce(x := torch.tensor(1.0 * comm.rank), ReduceOp.AVG, group)
                assert (x, group.comm.backend) == (sum(ranks) / len(ranks), carrier)


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="an older torch has no Python backends")
@on_ranks(3)
def test_one_half_of_a_group(comm):
    with world(comm, backend="cpu:commlib,cuda:gloo"):
        assert type(dist.group.WORLD) is dist.ProcessGroup
        gloo = dist.new_group(backend="gloo")
        for mode in ("blocking", "wait"):
            compare(dist.new_group(), gloo, mode)
        x, (after, before) = torch.zeros(1), [(comm.rank + step) % 3 for step in (1, -1)]
        batch = [dist.P2POp(dist.irecv, x, before), dist.P2POp(dist.isend, x + comm.rank, after)]
        assert all(work.wait() for work in dist.batch_isend_irecv(batch)) and x == before
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(x).backward()
        assert model.module.weight.grad == 1
        with pytest.raises(commlib.MismatchError):
            dist.all_reduce(torch.ones(1 + comm.rank))
