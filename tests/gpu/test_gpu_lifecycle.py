"""Binding devices, choosing a path, and closing."""

import gc
import logging
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jobs
import pytest
from devices import (
    ANY,
    DIRECT,
    LARGE,
    REAL,
    busy,
    cp,
    forbid,
    joined,
    late,
    own_gpu,
    real_only,
    same,
    standin_only,
    swap,
    values,
)

import commlib

pytestmark = pytest.mark.gpu


@pytest.mark.ranks(2, 3, backends=["nccl"], deadline=120)
def test_each_rank_is_bound_to_its_gpu_and_sharing_gets_one_notice(caplog):
    count = cp.cuda.runtime.getDeviceCount()
    cp.cuda.Device(0).use()
    if not REAL:
        cp.standin.contexts.clear()
    with caplog.at_level(logging.WARNING, "commlib"), commlib.init("nccl", timeout=60) as comm:
        device, size = comm.local_rank % count, comm.world_size
        assert comm.local_rank == comm.rank
        assert comm.device == f"cuda:{device}" and cp.cuda.runtime.getDevice() == device
        comm.send(late(values(comm.rank)), (comm.rank + 1) % size)
        time.sleep(0.1)  # commlib's own threads park the message
        got = comm.recv((comm.rank - 1) % size)
        assert got.device.id == device
        same(got, values((comm.rank - 1) % size))
    notices = [record.getMessage() for record in caplog.records]
    assert len(notices) == (size > count and comm.rank == 0)
    assert all("slow" in notice and "\n" not in notice for notice in notices)
    if not REAL:
        assert {on for name, on in cp.standin.contexts if name.startswith("commlib")} == {device}


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_clones_with_one_host_name_share_no_gpu(comm, monkeypatch, caplog, unlinked):
    read = Path.read_text

    def read_on_a_clone(path, *arguments, **options):
        return read(path, *arguments, **options) + "clone" * comm.rank * (path.name == "boot_id")

    monkeypatch.setattr(Path, "read_text", read_on_a_clone)
    commlib.init("nccl", device=0, timeout=60).close()
    assert "share a GPU" not in caplog.text


@standin_only
@pytest.mark.parametrize("start", ["init", "wrap"])
@pytest.mark.ranks(2, backends=["nccl", "mpi"], deadline=120)
def test_the_gpu_that_a_program_has_chosen_stays_its_own(comm, start, process_group):
    from mpi4py import MPI

    chosen, peer = 1 - comm.rank, 1 - comm.rank
    opener = commlib.init if start == "init" else partial(commlib.wrap, MPI.COMM_WORLD)
    with cp.cuda.Device(chosen), opener(backend=comm.backend, timeout=60) as other:
        assert other.device == f"cuda:{chosen}" and cp.cuda.runtime.getDevice() == chosen
        with joined(other) as both:
            assert both.device == other.device and cp.cuda.runtime.getDevice() == chosen
            got = swap(both, late(values(comm.rank)))
            assert got.device.id == chosen
            same(got, values(peer))


@standin_only
@pytest.mark.parametrize("device", [None, 1])
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_wrap_never_changes_the_current_gpu(device, unlinked):
    from mpi4py import MPI

    with cp.cuda.Device(0), commlib.wrap(MPI.COMM_WORLD, backend="nccl", device=device) as comm:
        assert comm.device == f"cuda:{device or 0}" and cp.cuda.runtime.getDevice() == 0


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_an_array_on_another_gpu_lands_on_the_receivers_own(comm):
    if cp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cp.cuda.Device(0):
        mine = late(values(comm.rank))
    got = [comm.sendrecv(mine, 1 - comm.rank, 1 - comm.rank), comm.all_gather(mine)[1 - comm.rank]]
    for array in got:
        assert array.device.id == comm.rank
        same(array, values(1 - comm.rank))
    same(comm.all_gather(mine)[comm.rank], values(comm.rank))


@pytest.mark.ranks(1, backends=["nccl"], deadline=120)
def test_a_device_that_nccl_cannot_use_is_refused():
    with pytest.raises(commlib.ConfigError, match="device is 99"):
        commlib.init("nccl", device="cuda:99")
    with pytest.raises(commlib.ConfigError, match="needs a GPU"):
        commlib.init("nccl", device="cpu")


@standin_only
@pytest.mark.ranks(2, backends=["mpi"], deadline=120)
def test_mpi_gets_gpu_pointers_only_if_it_says_that_it_takes_them(monkeypatch):
    from commlib_backends.mpi import cuda_aware

    def switch(library, name):
        if not hasattr(library, name):
            raise ValueError(name)
        return SimpleNamespace(value=getattr(library, name))

    for direct, symbols in [
        (False, {}),
        (False, {"MPIX_Query_cuda_support": lambda: 0}),
        (False, {"MPIX_Query_cuda_support": lambda: 1, "opal_cuda_support": False}),
        (True, {"MPIX_Query_cuda_support": lambda: 1, "opal_cuda_support": True}),
        (True, {"MPIX_Query_cuda_support": lambda: 1}),
    ]:
        loader = SimpleNamespace(
            CDLL=lambda _, symbols=symbols: SimpleNamespace(**symbols),
            c_bool=SimpleNamespace(in_dll=switch),
        )
        monkeypatch.setattr(cuda_aware, "ctypes", loader)
        with cp.standin.readable_pointers(), commlib.init("mpi", timeout=60) as comm, own_gpu(comm):
            peer, before = 1 - comm.rank, cp.standin.counts["to_host"]
            comm.send([late(values(comm.rank, n)) for n in (3, 5, LARGE)], peer)
            got = comm.recv(peer)
            assert (cp.standin.counts["to_host"] == before) == direct
            same(got[1], values(peer, 5))
            same(got[2], values(peer))
            same(comm.all_reduce(got[2]), values(0) + values(1))


@standin_only
@pytest.mark.ranks(2, backends=["mpi"], deadline=120)
def test_an_mpi_that_only_says_it_is_cuda_aware_works_without_direct(monkeypatch):
    from commlib_backends.mpi import cuda_aware

    monkeypatch.setattr(cuda_aware, "is_cuda_aware", lambda: True)
    calls = []
    monkeypatch.setattr(cuda_aware.CudaAwareMpi, "exchange", lambda *call: calls.append(call))
    with commlib.init("mpi", timeout=60) as comm, comm.using(direct=False):
        same(swap(comm, late(values(comm.rank))), values(1 - comm.rank))
    assert not calls


@real_only
@pytest.mark.ranks(2, backends=["mpi"], deadline=60)
def test_an_mpi_that_says_it_is_cuda_aware_takes_gpu_pointers(comm):
    """Open MPI says so even over a UCX that has no CUDA support. A rank would crash here."""
    from commlib_backends.mpi import cuda_aware

    if not cuda_aware.is_cuda_aware():
        pytest.skip("this MPI does not say that it is CUDA-aware")
    with own_gpu(comm):
        for length in (3, LARGE, 200 * LARGE):  # each size has a protocol of its own
            same(swap(comm, cp.asarray(values(comm.rank, length))), values(1 - comm.rank, length))


@pytest.mark.ranks(2, backends=ANY, deadline=120)
def test_close_delivers_what_is_in_flight(request):
    def exchange(comm):
        peer = 1 - comm.rank
        comm.isend(late(values(9)), peer, tag=1).wait()  # it is parked, and nobody receives it
        comm.isend([cp.asarray(values(comm.rank, n)) for n in (3, 5, LARGE)], peer)
        comm.send(values(comm.rank), peer)
        receives = [comm.irecv(peer), comm.irecv(peer, framework="cupy")]
        busy(0.5)  # the deliveries come after the close
        return commlib.wait_all(receives)

    cp.cuda  # noqa: B018
    with commlib.init(request.getfixturevalue("_commlib_world").backend, timeout=60) as comm:
        peer, device = 1 - comm.rank, own_gpu(comm)
        with device, forbid("synchronize"):
            arrays, uploaded = exchange(comm)
    del comm
    gc.collect()
    with device:
        same(uploaded, values(peer))
        for array, n in zip(arrays, (3, 5, LARGE), strict=True):
            same(array, values(peer, n))


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.ranks(2, backends=DIRECT, deadline=120)
def test_a_rank_may_close_long_before_its_peer(comm, whole):
    before = 0 if REAL else cp.standin.open_communicators()
    closing = commlib.init(comm.backend, timeout=60) if whole else comm.split(0)
    same(closing.all_reduce(late(values(comm.rank))), values(0) + values(1))
    closing.barrier()
    if comm.rank == 0:
        comm.recv(1)
    began = time.monotonic()
    closing.close()
    assert REAL or time.monotonic() < began + 2.5  # commlib would leave NCCL's destroy after 3 s
    if comm.rank == 1:
        comm.send(None, 0)
    comm.barrier()
    for thread in threading.enumerate():
        if thread.name == "commlib-gpu-close":
            thread.join(20)
            assert not thread.is_alive()
    assert REAL or cp.standin.open_communicators() == before


@pytest.mark.job
def test_a_rank_may_close_after_its_peers_process_has_ended(tmp_path, full_exit):
    source = """
        import os, sys, threading, time, commlib, cupy
        rank, address = int(sys.argv[1]), sys.argv[2]
        with commlib.init("nccl", address=address, rank=rank, world_size=2, timeout=60) as comm:
            assert comm.all_reduce(cupy.ones(3)).tolist() == [2, 2, 2]
            peer = comm.all_gather(os.getpid())[1]
            while rank == 0 and os.path.exists(f"/proc/{peer}"):
                time.sleep(0.01)
        assert rank or "commlib-gpu-close" not in [each.name for each in threading.enumerate()]
    """
    script, address = jobs.script(tmp_path, source), f"127.0.0.1:{jobs.free_ports(1)[0]}"
    ranks = [jobs.start([jobs.WARM, script, rank, address]) for rank in (1, 0)]
    for result in [jobs.finish(rank, 60) for rank in ranks]:
        assert result.code == 0 and "Traceback" not in result.output, result.output


@pytest.mark.job
def test_a_rank_may_close_while_its_peers_process_is_ending(tmp_path, full_exit):
    source = """
        import atexit, pathlib, sys, threading, time
        rank, address = int(sys.argv[1]), sys.argv[2]
        ending, closed = pathlib.Path("ending"), pathlib.Path("closed")

        def wait_for(mark):
            while not mark.exists():
                time.sleep(0.01)

        if rank == 1:  # this runs after commlib's own handlers
            atexit.register(lambda: (ending.touch(), wait_for(closed)))
        import commlib, cupy
        with commlib.init("nccl", address=address, rank=rank, world_size=2, timeout=60) as comm:
            assert comm.all_reduce(cupy.ones(3)).tolist() == [2, 2, 2]
            if rank == 0:
                wait_for(ending)
        if rank == 0:
            threads = [each for each in threading.enumerate() if each.name == "commlib-gpu-close"]
            is_stuck = any(each.join(10) or each.is_alive() for each in threads)
            closed.touch()
            assert not is_stuck
    """
    script, address = jobs.script(tmp_path, source), f"127.0.0.1:{jobs.free_ports(1)[0]}"
    ranks = [jobs.start([jobs.WARM, script, rank, address], cwd=tmp_path) for rank in (0, 1)]
    for result in [jobs.finish(rank, 90) for rank in ranks]:
        assert result.code == 0 and "Traceback" not in result.output, result.output


@pytest.mark.job
def test_a_job_that_exits_without_closing_delivers_its_sends(tmp_path):
    source = """
        import commlib, cupy
        comm = commlib.init("nccl", timeout=60)
        if comm.rank == 0:
            comm.isend(cupy.ones(100_000), 1)
        else:
            print("sum", float(comm.recv(0).sum()))
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)))
    assert result.code == 0 and "sum 100000.0" in result.output, result.output
    assert "Traceback" not in result.output


@pytest.mark.job
def test_the_benchmark_runs_and_calls_the_standin_no_measurement():
    tiny = ["--kib", "1", "--rounds", "1", "--trips", "1"]
    result = jobs.run(jobs.under_mpirun(2, jobs.ROOT / "benchmarks" / "gpu.py", *tiny))
    assert result.code == 0 and "| 1 KiB |" in result.output, result.output
    assert ("No measurement" in result.output) != REAL
    assert ("(met)" in result.output or "(missed)" in result.output) == REAL
