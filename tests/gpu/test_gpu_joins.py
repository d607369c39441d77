"""GPU arrays between joined jobs, and through the host wherever NCCL cannot link the ranks."""

import os
import sys
import threading

import jobs
import pytest
from devices import cp, forbid, joined, late, real_only, same, standin_only, swap, values

import commlib

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("process_group")]


def check_calls(comm):
    peer = 1 - comm.rank
    moved = swap(comm, late(values(comm.rank)))
    want = cp.zeros_like(moved) if comm.rank else None
    comm.reshard(None if comm.rank else moved, out=want)
    return [
        (moved, values(peer)),
        (want if comm.rank else moved, values(1)),
        (comm.all_reduce(moved), values(0) + values(1)),
    ]


def check_the_host_is_used(comm, caplog, reason):
    for array, expected in check_calls(comm):
        same(array, expected)
    notices = [each.getMessage() for each in caplog.records if each.name == "commlib"]
    notices = [notice for notice in notices if "through the host" in notice]
    assert len(notices) == (comm.rank == 0)
    assert all(reason in notice and "\n" not in notice for notice in notices), notices


@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_gpu_arrays_move_between_joined_jobs(comm):
    with joined(comm) as both:
        assert both.device == comm.device
        with forbid("to_host"):
            results = check_calls(both)
        for array, expected in results:
            same(array, expected)


@standin_only
@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_a_join_connects_no_collectives_until_they_are_used(comm):
    before = cp.standin.counts["cold"]
    with joined(comm):
        assert cp.standin.counts["cold"] - before == 2  # to send to the peer, and to receive


@standin_only
@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_jobs_that_share_a_gpu_join_and_get_no_variable(comm, caplog, unlinked):
    variables = dict(os.environ)
    with joined(comm, device=0) as both, cp.cuda.Device(0):
        check_the_host_is_used(both, caplog, "ranks 0 and 1 share a GPU")
    assert dict(os.environ) == variables


def another_version(patch, _):
    patch.setattr("cupy.cuda.nccl.get_version", lambda: 23007)


def no_cumem(patch, _):
    patch.setenv("NCCL_CUMEM_ENABLE", "0")


def confined_to_loopback(patch, _):
    patch.setattr("commlib_backends.nccl_settings._network", {"NCCL_SOCKET_IFNAME": "lo"})


def refused_for_a_hidden_reason(patch, _):
    patch.setitem(sys.modules["cupy.cuda.nccl"].variables, "NCCL_CUMEM_ENABLE", "0")


def no_process_group(patch, _):
    patch.delattr("torch.distributed.ProcessGroupNCCL")


def fails_alone(patch, process_group):
    def refuse(*_):
        raise RuntimeError("no\ninterface")

    patch.setattr(process_group.ProcessGroupNCCL, "eager_connect_single_device", refuse)


def fails_to_connect(patch, process_group):
    patch.delattr(process_group.ProcessGroupNCCL, "_start_coalescing")


def sees_no_gpu(patch, _):
    patch.setattr("torch.cuda.is_available", lambda: False)


OBSTACLES = {
    another_version: "version is 2.28.9 on rank 0 but 2.30.7 on rank 1",
    no_cumem: "NCCL_CUMEM_ENABLE is not 0 on rank 0 but 0 on rank 1",
    confined_to_loopback: "but loopback of",
    refused_for_a_hidden_reason: "INVALID_USAGE",
    no_process_group: "has no ProcessGroupNCCL",
    fails_alone: "on rank 1 (RuntimeError: no interface)",
    fails_to_connect: "on rank 1 (AttributeError",
    sees_no_gpu: "rank 1 has no GPU link",
}


@standin_only
@pytest.mark.parametrize("obstacle", OBSTACLES)
@pytest.mark.ranks(2, backends=["torch"], deadline=120)
def test_jobs_that_nccl_cannot_link_join(
    comm, obstacle, process_group, monkeypatch, caplog, unlinked
):
    links = cp.standin.open_communicators()
    if comm.rank:
        obstacle(monkeypatch, process_group)
    with joined(comm) as both:
        check_the_host_is_used(both, caplog, OBSTACLES[obstacle])
        assert cp.standin.open_communicators() == links


@real_only
@pytest.mark.job
@pytest.mark.parametrize("backend", ["nccl", "torch"])
def test_the_real_nccls_refusal_ends_in_the_host_path(tmp_path, backend):
    """NCCL has read its variables before `init` can set them, so commlib expects no refusal."""
    source = f"""
        import commlib, cupy, torch
        from cupy.cuda import nccl
        cupy.cuda.Device(0).use()
        nccl.NcclCommunicator(1, nccl.get_unique_id(), 0).destroy()
        with commlib.init({backend!r}, device=0, timeout=60) as comm:
            assert comm.all_reduce(cupy.ones(3)).tolist() == [2, 2, 2]
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)))
    assert result.code == 0, result.output
    assert result.output.count("through the host, as the GPU link did not") == 1, result.output


@standin_only
@pytest.mark.ranks(2, backends=["nccl", "torch"], deadline=120)
def test_a_link_that_never_connects_is_given_up(comm, monkeypatch, caplog, unlinked):
    from cupy.cuda import nccl

    links, start, given_up = cp.standin.open_communicators(), nccl.Mesh, threading.Event()
    if comm.rank:
        monkeypatch.setattr(nccl, "Mesh", lambda *place: given_up.wait(60) and start(*place))
    with commlib.init(comm.backend, timeout=4) as other:
        check_the_host_is_used(other, caplog, "still connecting after 2 s")
    given_up.set()
    for name in ("commlib-gpu-open", "commlib-gpu-close"):
        for thread in [each for each in threading.enumerate() if each.name == name]:
            thread.join(2)
    assert cp.standin.open_communicators() == links


JOB = """
    import sys, time, torch, torch.distributed as dist, commlib
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    role, address = sys.argv[1:]
    with commlib.init(timeout=60) as comm:
        dist.init_process_group("nccl")
        mesh = init_device_mesh("cuda", (comm.world_size,))
        whole = torch.arange(3000 * 1001.0, device=comm.device).view(3000, 1001)
        if role == "trainer":
            weights = {"w": distribute_tensor(whole, mesh, [Shard(0)])}
            with comm.listen(address) as listener:
                while (both := listener.poll()) is None:
                    time.sleep(0.05)
                both.reshard(weights, cast=True)
                assert both.broadcast(root=both.remote_ranks[0]) == "equal"
        else:
            weights = {"w": distribute_tensor(0 * whole.bfloat16(), mesh, [Shard(1)])}
            with comm.connect(address) as both:
                both.reshard(out=weights, cast=True)
                assert torch.equal(weights["w"].full_tensor(), whole.bfloat16())
                both.broadcast(None if comm.rank else "equal", root=both.rank - comm.rank)
        dist.destroy_process_group()
    print("resharded")
"""


@real_only
@pytest.mark.job
@pytest.mark.parametrize("ranks", [2, 1])
def test_two_jobs_that_use_nccl_reshard_cuda_dtensors(tmp_path, ranks):
    """On one card, `init` has prepared jobs of two ranks to share it, but not jobs of one."""
    script, address = jobs.script(tmp_path, JOB), f"127.0.0.1:{jobs.free_ports(1)[0]}"
    roles = ("trainer", "server")
    started = [jobs.start(jobs.under_torchrun(ranks, script, role, address)) for role in roles]
    trainer, server = [jobs.finish(each, 90) for each in started]
    for result in (trainer, server):
        assert result.code == 0 and result.output.count("resharded") == ranks, result.output
    is_linked = ranks == 2 and cp.cuda.runtime.getDeviceCount() == 1
    assert trainer.output.count("through the host") == (not is_linked), trainer.output
