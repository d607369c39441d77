"""Living beside the trainer's own torch and MPI, through restarts, and as ranks leave."""

import gc
import os
import sys

import jobs
import numpy as np
import pytest

import commlib


def on_mpi(tmp_path, source, env=None, ranks=2, python=sys.executable):
    command = jobs.under_mpirun(ranks, jobs.script(tmp_path, source), python=python)
    result = jobs.run(command, env, deadline=90)
    assert result.code == 0 and result.output.count("all well") == ranks, result.output


@pytest.mark.job
def test_a_later_process_group_finds_its_port_and_variables_as_they_were(tmp_path):
    source = """
        import os, datetime, commlib, torch.distributed as dist
        before = dict(os.environ)
        with commlib.init("torch") as comm, commlib.init("mpi"):
            assert os.environ == before and not dist.is_initialized()
            wait = datetime.timedelta(seconds=20)
            dist.init_process_group("gloo", rank=comm.rank, world_size=2, timeout=wait)
            dist.barrier()
            dist.destroy_process_group()
        print("all well")
    """
    env = {"MASTER_ADDR": "127.0.0.2", "MASTER_PORT": str(jobs.free_ports(1)[0])}
    on_mpi(tmp_path, source, env | {"GLOO_SOCKET_IFNAME": "lo"}, python=jobs.WARM)


@pytest.mark.job
def test_finalize_closes_what_is_open(tmp_path):
    source = """
        import time, commlib, numpy as np, pytest
        from mpi4py import MPI
        commlib.init("mpi").close()
        comm = commlib.wrap(MPI.COMM_WORLD, shared_memory=False)
        comm.split(0).all_reduce(np.ones(100_000))
        comm.recv(0) if comm.rank else comm.isend(np.ones(1_000_000), 1)
        MPI.Finalize()
        time.sleep(0.2)
        for call, text in [(comm.barrier, "closed"), (lambda: commlib.init("mpi"), "finalized")]:
            with pytest.raises(commlib.UsageError, match=text):
                call()
        print("all well")
    """
    on_mpi(tmp_path, source)


@pytest.mark.job
def test_an_mpi_that_commlib_starts_by_hand_is_as_asked_for_and_is_finalized(tmp_path):
    source = """
        import atexit, mpi4py
        mpi4py.rc(initialize=False, thread_level="serialized")
        from mpi4py import MPI
        atexit.register(lambda: MPI.Is_finalized() and print("all well"))
        import commlib
        assert commlib.init("mpi").all_reduce(1) == 2
        assert MPI.Query_thread() == MPI.THREAD_SERIALIZED
    """
    on_mpi(tmp_path, source)


@pytest.mark.job
@pytest.mark.parametrize("level", ["serialized", "funneled"])
def test_threads_take_turns_or_are_refused_below_thread_multiple(tmp_path, level):
    source = f"""
        from concurrent.futures import ThreadPoolExecutor
        import mpi4py, commlib, numpy as np, pytest
        mpi4py.rc.thread_level = "{level}"

        def talk(comm):
            for step in range(500):
                x = np.full(20_000, step)
                assert (comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank) == step).all()
            assert (comm.all_reduce(x) == 2 * step).all()

        comms = [commlib.init("mpi", timeout=20, shared_memory=False) for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            if "{level}" == "serialized":
                list(pool.map(talk, comms))
            else:
                for call in (lambda: talk(comms[0]), comms[0].irecv(0, tag=1).wait, comms[0].close):
                    with pytest.raises(commlib.UsageError, match="thread that started it"):
                        pool.submit(call).result()
        talk(comms[0])
        print("all well")
    """
    on_mpi(tmp_path, source)


@pytest.mark.job
def test_the_programs_own_spawn_still_works(tmp_path):
    if "Open" not in jobs.run([jobs.under_mpirun(1)[0], "--version"]).output:
        pytest.skip("needs Open MPI")
    source = """
        import sys, commlib
        comm = commlib.init("mpi")
        from mpi4py import MPI
        code = "from mpi4py import MPI; p = MPI.Comm.Get_parent(); p.send(7, 0); p.Disconnect()"
        child = MPI.COMM_SELF.Spawn(sys.executable, ["-c", code], 1)
        print("all well" * (child.recv() == 7))
        child.Disconnect()
    """
    on_mpi(tmp_path, source, ranks=1)


@pytest.mark.job
def test_workers_meet_again_after_a_restart_that_one_agent_counted(tmp_path):
    source = f"""
        import os, time, pathlib, commlib
        mark = pathlib.Path("{tmp_path}/failed")
        restarted = mark.exists()
        with commlib.init(timeout=60) as comm:
            assert comm.all_reduce(1) == 2
            if not restarted and comm.rank:
                mark.touch()
                os._exit(1)
            time.sleep(0 if restarted else 100)
        print("all well")
    """
    agent = [jobs.WARM, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    agent += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{jobs.free_ports(1)[0]}"]
    agent += ["--rdzv-id=x", "--local-addr=127.0.0.1", jobs.script(tmp_path, source)]
    for result in [jobs.finish(each) for each in [jobs.start(agent), jobs.start(agent)]]:
        assert result.code == 0 and "all well" in result.output, result.output


@pytest.mark.job
def test_variables_that_point_away_from_the_agents_store_are_followed(tmp_path):
    path = jobs.script(tmp_path, "import commlib; print('sum', commlib.init().all_reduce(1))")
    env = {"WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_ADDR": "127.0.0.1"}
    env["MASTER_PORT"] = str(jobs.free_ports(1)[0])
    started = [jobs.start([jobs.WARM, path], env | {"RANK": rank}) for rank in "01"]
    assert all("sum 2" in jobs.finish(process).output for process in started)


@pytest.mark.job
@pytest.mark.parametrize("backend", ["mpi", "torch"])
def test_a_sub_group_opens_after_rank_0_has_left(tmp_path, backend):
    source = f"""
        import contextlib, time, commlib, numpy as np
        with commlib.init("{backend}", timeout=30, shared_memory=False) as comm:
            rest = comm.split(1 if comm.rank else None)
            if rest:
                with contextlib.suppress(commlib.PeerError):
                    comm.recv(0)
                time.sleep(2)
                assert (rest.all_reduce(np.ones(500_000)) == 2).all()
        print("all well")
    """
    if backend == "mpi":
        return on_mpi(tmp_path, source, ranks=3)
    env = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_ports(1)[0])}
    path = jobs.script(tmp_path, source)
    for process in [jobs.start([jobs.WARM, path], env | {"RANK": rank}) for rank in "012"]:
        assert "all well" in (output := jobs.finish(process).output), output


@pytest.mark.ranks(2, backends=["mpi", "torch"], shared_memory=False)
def test_dropped_sub_groups_are_freed(comm):
    def descriptors_after(count):
        for _ in range(count):
            assert comm.split(0).all_reduce(np.ones(20_000))[0] == 2
        gc.collect()
        comm.barrier()
        return len(os.listdir("/proc/self/fd"))

    assert descriptors_after(1) >= descriptors_after(2100 if comm.backend == "mpi" else 20) - 2


@pytest.mark.ranks(2)
def test_a_dropped_sub_group_stays_for_its_requests_and_channels(comm):
    first, second = comm.split(0), comm.split(0)
    if comm.rank:
        request, channel = first.irecv(0), second.recv_channel(0)
        del first, second
        comm.barrier()
        assert (request.wait(), channel.recv()) == ("late", 2)
    else:
        channel = second.send_channel(1, like=1)
        comm.barrier()
        first.send("late", 1)
        channel.send(2)
        comm.barrier()
        with pytest.raises(commlib.PeerError, match="rank 1 dropped this sub-group"):
            first.recv(1)
    if comm.rank:
        comm.barrier()
