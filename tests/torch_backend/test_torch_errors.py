"""Where gloo hangs, aborts or mixes data, every rank gets an error that names the cause."""

import pickle
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from worlds import on_ranks, world

import commlib

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("blocks", [True, False])
@on_ranks(3)
def test_ranks_that_differ_all_raise_and_go_on(comm, blocks):
    odd = comm.rank == 1
    n, dtype = 5 if odd else 4, torch.int32 if odd else torch.float32
    x, grid = torch.ones(n), torch.ones((3, 2) if odd else (2, 3))
    whole, even = torch.ones(3 * n), torch.ones(6)
    sizes = r"(?s)(?=.*float32\[4\])(?=.*float32\[5\])"
    cases = [
        (dist.barrier if odd else dist.all_reduce, [] if odd else [x], "all_reduce.*\n.*barrier"),
        (dist.all_reduce, [x], sizes),
        (dist.all_reduce, [grid], r"\[2, 3\]\n.*\[3, 2\]"),
        (dist.all_reduce, [even.to(dtype)], "float32.*\n.*int32"),
        (dist.all_reduce, [even, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM], "op=max"),
        (dist.all_reduce, [x.to_sparse()], sizes),
        (dist.all_reduce, [even.to_sparse() if odd else even], "sparse"),
        (dist.broadcast, [x, 0], sizes),
        (dist.broadcast, [even.to(dtype), 0], "int32"),
        (dist.broadcast, [even, int(odd)], "root=0.*\n.*root=1"),
        (dist.reduce, [even, int(odd)], "root=0.*\n.*root=1"),
        (dist.all_gather, [list(whole.chunk(3)), x], sizes),
        (dist.all_gather_into_tensor, [whole, x], sizes),
        (dist.all_gather_into_tensor, [whole, torch.ones(4)], r"float32\[15\] cannot hold"),
        (dist.gather, [x, None if comm.rank else list(whole.chunk(3)), 0], sizes),
        (dist.scatter, [x, None if comm.rank else list(whole.chunk(3)), 0], sizes),
        (dist.reduce_scatter_tensor, [x, whole], r"\[12\]\n.*\[15\]"),
        (dist.all_to_all_single, [whole, whole.clone()], sizes),
        (dist.all_to_all_single, [even, even, None, [2, 2, 2 + odd]], "cannot be split"),
        (dist.all_reduce, [even.to("meta" if odd else "cpu")], "cpu:commlib,cuda:nccl"),
    ]
    with world(comm):
        for function, arguments, text in cases:
            with pytest.raises(RuntimeError, match=text) as raised:
                if work := function(*arguments, async_op=not blocks):
                    work.wait()
            assert "rank 1" in str(raised.value)
            assert isinstance(raised.value, commlib.CommError if odd else commlib.MismatchError)
            dist.all_reduce(count := torch.ones(()))
            assert count == 3
        assert all((each == 1).all() for each in (x, grid, whole, even))
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (type(copy), copy.args) == (type(raised.value), raised.value.args)


@on_ranks(3)
def test_errors_of_futures_messages_and_sub_groups(comm):
    x = torch.ones(1 + comm.rank)
    with world(comm):
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(RuntimeError, match="MismatchError: .*ranks disagree"):
            work.get_future().wait()
        assert work.is_completed() and not work.is_success()
        assert isinstance(work.exception(), commlib.MismatchError)
        group = dist.new_group([1, 2])
        if comm.rank:
            with pytest.raises(commlib.MismatchError, match=r"of the global ranks \[1, 2\]"):
                dist.all_reduce(x, group=group)
        if comm.rank == 0:
            dist.send(x, 1)
        elif comm.rank == 1:
            with pytest.raises(commlib.MismatchError, match=r"rank 1 <- rank 0.*\[2\].*\[1\]"):
                dist.recv(x, 0)
            dist.recv(x[:1], 0)


@pytest.mark.parametrize("end", ["barrier", "asynchronous barrier", "destroy"])
@on_ranks(2)
def test_calls_that_nobody_waits_for_fill_their_tensors_or_warn(comm, end):
    with world(comm), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        group = dist.new_group()
        sparse, strided = torch.eye(2)[comm.rank].to_sparse(), torch.ones(50_000, 2)[:, 0]
        kept = dist.all_reduce(torch.ones(5 + comm.rank), group=group, async_op=True)
        for tensor in (torch.ones(2 + comm.rank), strided, sparse):
            dist.all_reduce(tensor, group=group, async_op=True)
        if end == "destroy":
            dist.destroy_process_group(group)
        elif work := dist.barrier(group, async_op=end != "barrier"):
            work.wait()
        assert sparse.to_dense().tolist() == [1, 1] and (strided == 2).all()
        with pytest.raises(commlib.MismatchError, match=r"float32\[6\]"):
            kept.wait()
        del kept
        (text,) = [str(each.message) for each in caught if "Nothing waited" in str(each.message)]
        assert "MismatchError" in text and "rank 1: all_reduce(op=sum) with obj float32[3]" in text


@on_ranks(2)
def test_a_timeout_given_to_wait_leaves_the_call_pending(comm):
    with world(comm):
        if comm.rank:
            comm.recv(0)
        work = dist.all_reduce(x := torch.ones(2), async_op=True)
        if not comm.rank:
            with pytest.raises(commlib.CommTimeout, match="waiting for rank 1"):
                work.wait(timedelta(milliseconds=10))
            comm.send("timed out", 1)
        assert work.wait() and x.tolist() == [2, 2]


@pytest.mark.parametrize("step", ["all_reduce", "backward", "poll"])
@on_ranks(4)
def test_a_rank_that_skips_a_step_is_named_at_the_timeout(comm, step):
    """Rank 0 waits for rank 3 first, which is itself waiting for rank 2."""
    with world(comm):
        group = dist.new_group()
        model = DistributedDataParallel(nn.Linear(2, 2), process_group=group)
        loss = model(torch.ones(2)).sum()
        comm.barrier()
        group.set_timeout(timedelta(seconds=60 if comm.rank else 0.3))
        if comm.rank != 2:
            # On a busy machine, another rank may be late too.
            with pytest.raises(RuntimeError, match=r"timed out(?s:.*)(collective|off): rank.* 2\b"):
                if step == "backward":
                    loss.backward()
                elif work := dist.all_reduce(loss.data, group=group, async_op=step == "poll"):
                    while not work.is_completed():
                        time.sleep(0.01)
                    raise work.exception()
        comm.barrier()


@on_ranks(2)
def test_ddp_raises_when_a_rank_has_gone_on_to_another_call(comm):
    with world(comm):
        model = DistributedDataParallel(nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        with pytest.raises(RuntimeError, match=r"rank 0: all_reduce.*\n *rank 1: barrier"):
            dist.barrier() if comm.rank else loss.backward()


@on_ranks(2)
def test_a_rank_that_destroys_or_aborts_a_group_is_named(comm):
    with world(comm):
        for end, text in [(dist.destroy_process_group, "closed"), (lambda g: g.abort(), "abort")]:
            group = dist.new_group()
            if comm.rank:
                end(group)
            else:
                with pytest.raises(commlib.PeerError, match=f"rank 1 .*{text}") as raised:
                    dist.barrier(group)
                assert raised.value.rank == 1
