"""The torch backend's use of ProcessGroupNCCL: the real one on a GPU, and otherwise a stand-in."""

import os

import numpy as np
import pytest
from devices import (
    capture,
    cp,
    forbid,
    late,
    own_gpu,
    same,
    side_stream,
    standin_only,
    stream_held,
    swap,
    values,
)

import commlib

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("process_group")]


@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_every_call_of_a_link_only_enqueues(comm):
    rank, peer, x = comm.rank, 1 - comm.rank, late(values(comm.rank))

    def calls():
        moved = [swap(comm, x), comm.all_gather(x)[peer], comm.all_to_all([x, x])[peer]]
        root = comm.broadcast(x if rank else None, root=1)
        return moved, root, comm.all_reduce(x), comm.reduce(x, root=1), comm.reduce_scatter(x)

    calls()[-1].get()
    with stream_held(), forbid("synchronize", "to_host"):
        moved, root, total, at_root, block = calls()
    for array in moved:
        same(array, values(peer))
    same(root, values(1))
    same(at_root if rank else total, values(0) + values(1))
    same(block, np.split(values(0) + values(1), 2)[rank])


@standin_only
@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_an_nccl_error_is_raised_at_the_next_barrier_and_ends_no_process(comm, replayed):
    stream, graphs, x = side_stream(), [], cp.zeros(3, "f4")
    comm.all_reduce(x).get()
    with capture(stream, graphs):
        if replayed:
            comm.all_reduce(x, out=x, check=False)
    with pytest.raises(commlib.PeerError, match="failed on the GPU: NCCL"):
        comm.barrier()
        cp.standin.break_nccl(ends_early=True)
        graphs.pop().launch() if replayed else comm.all_reduce(x, out=x, check=False)
        x.get()
        comm.barrier()
    graphs.clear()


@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_the_trainers_settings_neither_apply_nor_change(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_NAN_CHECK", "1")
    monkeypatch.setenv("TORCH_NCCL_CUDA_EVENT_CACHE", "0")
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    with commlib.init("torch", timeout=60) as comm, own_gpu(comm):
        assert np.isnan(comm.all_reduce(cp.asarray(np.float32([np.nan]))).get())
        assert os.environ["TORCH_NCCL_NAN_CHECK"] == "1"
        assert os.environ["TORCH_NCCL_CUDA_EVENT_CACHE"] == "0"
        assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


@standin_only
@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_the_async_allocator_gets_a_notice_and_the_host_path(
    process_group, monkeypatch, caplog, unlinked
):
    monkeypatch.setattr(process_group, "allocator", "cudaMallocAsync")
    with commlib.init("torch", timeout=60) as comm, own_gpu(comm):
        x = cp.asarray(values(comm.rank))
        same(comm.all_to_all([x[:3], x[3:6]])[0], values(0)[3 * comm.rank :][:3])
        assert ("cudaMallocAsync" in caplog.text) == (comm.rank == 0)


@standin_only
@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_a_group_that_reports_its_successes_has_not_failed(process_group, monkeypatch):
    monkeypatch.setattr(process_group, "reports_success", True)
    with commlib.init("torch", timeout=60) as comm:
        same(comm.all_reduce(late(values(comm.rank))), values(0) + values(1))
        comm.barrier()


@standin_only
@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_no_sub_group_comes_to_share_the_stream_of_messages(process_group, monkeypatch):
    """Rank 0 starts a reduction and then sends, and rank 1 joins it once it has the message."""
    monkeypatch.setattr(process_group, "_POOL_SIZE", 4)
    monkeypatch.setattr(
        "commlib.arrays.cupy_runtime.RUNTIME.new_stream",
        lambda device: process_group.pool_stream("commlib's").ptr,
    )
    with commlib.init("torch", timeout=10) as comm:
        x = cp.asarray(values(comm.rank))
        for _ in range(5):
            with comm.split(0) as group:
                group.all_reduce(x).get()
                if comm.rank == 0:
                    request = group.iall_reduce(x, check=False)
                    comm.send(x, 1)
                else:
                    same(comm.recv(0), values(0))
                    request = group.iall_reduce(x, check=False)
                same(request.wait(), values(0) + values(1))
