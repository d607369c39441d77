"""Starting under each launcher, and inside a trainer that has a group already."""

import os
import sys

import jobs
import numpy as np
import pytest
import torch
import torch.distributed as dist

import commlib

EXCHANGE = """
    import commlib, numpy as np
    with commlib.init() as comm:
        after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
        got = comm.sendrecv(np.full(50_000, comm.rank), after, before)
        print(f"{comm.backend} {comm.rank}/{comm.world_size} local {comm.local_rank} got {got[-1]}")
"""


@pytest.mark.job
def test_importing_commlib_imports_no_framework():
    code = "import commlib, commlib.pipeline, commlib.sequence, sys; print(*sys.modules)"
    result = jobs.run([sys.executable, "-c", code])
    loaded = set(result.output.split())
    assert "commlib" in loaded
    assert not loaded & {"torch", "jax", "cupy", "mpi4py", "typer", "rich", "pytest", "ml_dtypes"}


@pytest.mark.job
def test_slurm_with_and_without_srun(tmp_path):
    script = jobs.script(tmp_path, EXCHANGE)
    batch = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    step = batch | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost"}
    step |= {"SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(jobs.free_ports(1)[0])}
    worlds = [batch, step, step | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"}]
    processes = [jobs.start([jobs.WARM, script], env) for env in worlds]
    assert [jobs.finish(process).output.splitlines()[-1] for process in processes] == [
        "local 0/1 local 0 got 0",
        "torch 0/2 local 0 got 1",
        "torch 1/2 local 1 got 0",
    ]


@pytest.mark.job
def test_a_launcher_that_does_not_match_the_mpi_library(tmp_path):
    """A singleton MPI under another build's variables is what mismatched builds come to."""
    script = jobs.script(
        tmp_path,
        """
        import os
        from mpi4py import MPI
        import commlib
        os.environ.update(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
        commlib.init("mpi")
        """,
    )
    result = jobs.run([sys.executable, script])
    assert result.code and "started 2 ranks, but the MPI library sees 1" in result.output
    assert "MPI build" in result.output


@pytest.mark.job
def test_an_mpi_without_thread_multiple(tmp_path):
    script = jobs.script(
        tmp_path,
        """
        import threading
        import mpi4py
        mpi4py.rc.thread_level = "funneled"
        import commlib, numpy as np
        with commlib.init("mpi", timeout=20) as comm:
            total = comm.iall_reduce(np.ones(300_000))
            comm.send(np.ones(300_000), 1 - comm.rank)
            assert comm.recv(1 - comm.rank).all() and (total.wait() == 2).all()
            print(f"threads: {threading.active_count()}")
        """,
    )
    result = jobs.run(jobs.under_mpirun(2, script))
    assert result.code == 0 and result.output.count("threads: 1") == 2, result.output


@pytest.mark.ranks(2, backends=["mpi"])
def test_a_backend_that_cannot_use_the_launcher_says_so(comm):
    with pytest.raises(commlib.ConfigError, match="threads, but mpirun started 2 processes"):
        commlib.init("local")


@pytest.mark.ranks(2)
def test_a_second_communicator_beside_the_first(comm):
    peer = 1 - comm.rank
    with commlib.init(comm.backend, timeout=30) as second:
        comm.send("first", peer)
        second.send("second", peer)
        requests = [second.irecv(peer), comm.irecv(peer)]
        assert commlib.wait_any(requests)[0]
        assert commlib.wait_all(requests) == ["second", "first"]
    assert comm.all_gather(comm.local_rank) == [0, 1]


@pytest.mark.ranks(3, backends=["mpi"])
def test_wrapping_an_mpi_communicator(comm, monkeypatch):
    from mpi4py import MPI

    monkeypatch.setenv("NCCL_HOSTID", str(os.getpid()))  # the ranks may share a GPU
    group = MPI.COMM_WORLD.Split(MPI.UNDEFINED if comm.rank == 1 else 0, -comm.rank)
    if comm.rank == 1:
        with pytest.raises(commlib.UsageError, match="intracommunicator"):
            commlib.wrap(group)
        return
    theirs = group.irecv()
    for backend in (None, "nccl"):
        with commlib.wrap(group, backend=backend, timeout=30) as wrapped:
            assert (wrapped.backend, wrapped.rank) == (backend or "mpi", group.rank)
            assert wrapped.all_gather(comm.rank) == [2, 0]
    group.send("the trainer's", 1 - group.rank)
    assert theirs.wait() == "the trainer's"
    group.Free()


@pytest.mark.ranks(3, backends=["torch"])
def test_wrapping_a_torch_group(comm, tmp_path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_tensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = comm.broadcast(None if comm.rank else f"file://{tmp_path}/store")
    dist.init_process_group("gloo", init_method=store, rank=comm.rank, world_size=3)
    try:
        pair, mesh = dist.new_group([0, 2]), init_device_mesh("cpu", (3,), mesh_dim_names=("dp",))
        for group in (dist.group.WORLD, mesh["dp"], mesh.get_group("dp")):
            with commlib.wrap(group, timeout=30) as wrapped:
                assert wrapped.all_reduce(np.ones(2)).tolist() == [3, 3]
        if comm.rank == 1:
            with pytest.raises(commlib.UsageError, match="members"):
                commlib.wrap(pair)
        else:
            with commlib.wrap(pair, timeout=30) as wrapped:
                assert wrapped.all_gather(comm.rank) == [0, 2]
        sharded = distribute_tensor(torch.ones(3), mesh)
        with pytest.raises(commlib.UnsupportedType, match="DTensor"):
            comm.send(sharded, 0)
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total.item() == 3
        comm.barrier()
    finally:
        dist.destroy_process_group()


@pytest.mark.job
def test_wrap_installs_no_hook_and_a_sharded_jax_array_is_refused(tmp_path):
    script = jobs.script(
        tmp_path,
        """
        import sys
        import commlib, jax
        from mpi4py import MPI
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ["x"])
        array = jax.device_put(jax.numpy.ones(2), jax.NamedSharding(mesh, jax.P("x")))
        hook = sys.excepthook
        with commlib.wrap(MPI.COMM_WORLD) as comm:
            print("same hook:", sys.excepthook is hook)
            comm.send(array, 0)
        """,
    )
    output = jobs.run([sys.executable, script]).output
    assert "same hook: True" in output and "obj is a JAX array sharded over" in output, output


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.ranks(2, backends=["mpi", "torch", "nccl"])
def test_forked_workers_leave_the_parent_working(comm):
    peer = 1 - comm.rank
    pending = comm.irecv(peer, tag=1)
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    for batch in loader:
        assert torch.equal(comm.sendrecv(batch, peer, peer), batch)
    child = os.fork()
    if not child:
        try:
            comm.send(np.ones(1), peer)
        except commlib.UsageError as error:
            comm.close()
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    comm.send("still here", peer, tag=1)
    assert pending.wait() == "still here"


def open_files(pid):
    folder = f"/proc/{pid}/fd"
    return {os.path.realpath(f"{folder}/{fd}").rpartition("/")[2] for fd in os.listdir(folder)}


@pytest.mark.ranks(2, backends=["mpi", "torch"])
def test_a_one_host_job_listens_on_loopback_only(comm):
    comm.all_reduce(np.ones(2))
    own = open_files("self") - open_files(os.getppid())  # the launcher's are its own business
    listening = set()
    for table in ("tcp", "tcp6"):
        with open(f"/proc/self/net/{table}") as rows:
            fields = [row.split() for row in rows]
        listening |= {f[1][:-5] for f in fields if f[3] == "0A" and f"socket:[{f[9]}]" in own}
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        pytest.skip("Open MPI listens on every interface")
    assert listening <= {"0100007F"} and (listening or comm.backend == "mpi")


@pytest.mark.job
@pytest.mark.parametrize("backend", ["mpi", "torch"])
def test_a_non_zero_exit_ends_the_job_unless_it_is_caught(tmp_path, backend):
    source = """
        import contextlib, sys, time, commlib
        comm = commlib.init(timeout=60)
        with contextlib.suppress(SystemExit):
            sys.exit(4)
        comm.barrier()
        if comm.rank == 0:
            sys.exit(3)
        try:
            comm.recv(0)
        except commlib.PeerError as error:
            print(error)
        time.sleep(60)
    """
    command = jobs.under_mpirun(2, jobs.script(tmp_path, source))
    result = jobs.run(command, {"COMMLIB_BACKEND": backend}, deadline=40)
    assert result.code and "rank 0 raised SystemExit: 3" in result.output, result.output


@pytest.mark.job
@pytest.mark.parametrize("still_open", [False, True])
def test_the_exit_hooks_go_with_the_communicator_and_cut_no_save_short(tmp_path, still_open):
    source = f"""
        import atexit, sys, time, commlib
        from commlib.start import exit_hooks
        exit_hooks._THREADS_SECONDS = 0.1
        before = sys.excepthook, sys.exit
        comm = commlib.init()
        if not {still_open}:
            comm.close()
            assert (sys.excepthook, sys.exit) == before
        if comm.rank == 0:
            atexit.register(lambda: print("saved", time.sleep(1)))
            raise KeyError("afterwards")
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source)))
    assert result.code and "saved" in result.output, result.output
    assert "AssertionError" not in result.output
