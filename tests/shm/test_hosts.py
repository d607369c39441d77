"""Whatever a host allows or denies, the data is right, and nothing is left behind."""

import os
import shutil
import sys
from pathlib import Path

import jobs
import limits
import pytest

pytestmark = pytest.mark.job

HERE = Path(__file__).parent
ENV = {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])}
ENV |= limits.NO_COPIES_IN_MPI
SCRIPT = """
    import os, resource, signal, sys
    import commlib, limits, numpy as np
    from commlib.cli.checkup import neighbours_of

    {before}
    with commlib.init("torch", timeout=60) as comm:
        {after}
        peer = 1 - comm.rank
        for size in (1, 1000, 70_000, 3_000_000):
            x = np.arange(size)
            assert (comm.sendrecv([x + comm.rank], peer, peer)[0] == x + peer).all()
            assert (comm.all_reduce(x) == 2 * x).all()
        print(neighbours_of(comm).describe())
"""
ONCE, TWICE = "in use with 1 peer; large arrays are copied once", "are copied twice"


def run_pair(tmp_path, before="", after="", pythons=([jobs.WARM], [jobs.WARM])):
    """Gives each rank's output."""
    path = jobs.script(tmp_path, SCRIPT.format(before=before, after=after))
    env = ENV | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    env["MASTER_PORT"] = str(jobs.free_ports(1)[0])
    started = [
        jobs.start([*python, path], env | {"RANK": str(rank)})
        for rank, python in enumerate(pythons)
    ]
    results = [jobs.finish(process) for process in started]
    assert not any(result.code for result in results), results
    return [result.output for result in results]


def unshare(*options):
    if not shutil.which("unshare") or jobs.run(["unshare", *options, "true"]).code:
        pytest.skip("needs the right to make namespaces")
    return ["unshare", *options]


@pytest.mark.parametrize(
    "mount",
    [
        "mount -t tmpfs -o size=4k none /dev/shm",
        "mount -t tmpfs -o size=1m none /dev/shm && head -c 1m /dev/zero >/dev/shm/full",
        "mount -t tmpfs none /dev && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9",
    ],
    ids=["tiny", "full", "missing"],
)
def test_dev_shm_plays_no_part(tmp_path, mount):
    inside = [*unshare("--mount"), "sh", "-c", f'{mount} && exec "$@"', "sh", jobs.WARM]
    assert all(ONCE in output for output in run_pair(tmp_path, pythons=[inside] * 2))


def test_a_rank_in_another_pid_namespace_stays_on_the_backend(tmp_path):
    inside = unshare("--pid", "--fork", "--mount-proc")
    for output in run_pair(tmp_path, pythons=[[jobs.WARM], [*inside, sys.executable]]):
        assert "not in use with 1 peer" in output


@pytest.mark.skipif(not limits.CAN_FORBID, reason="the calls' numbers are not known here")
def test_copies_that_the_kernel_refuses_go_through_the_ring(tmp_path):
    outputs = run_pair(tmp_path, before="limits.forbid_copies()")
    assert all(f"{TWICE}, as process_vm_readv says: Operation not" in each for each in outputs)
    run_pair(tmp_path, after="comm.barrier(); limits.forbid_copies()")


@pytest.mark.skipif(not limits.CAN_FORBID, reason="the calls' numbers are not known here")
def test_copies_that_the_kernel_refuses_to_mpi_give_no_wrong_sum(tmp_path):
    source = """
        import commlib, limits, numpy as np

        limits.forbid_copies()
        with commlib.init("mpi", shared_memory=False, timeout=30) as comm:
            print(f"sums: {np.unique(comm.all_reduce(np.ones(1_000_000, np.int32)))}")
    """
    env = ENV | {"MPIR_CVAR_CH4_CMA_ENABLE": "1"}
    result = jobs.run(jobs.under_mpirun(3, jobs.script(tmp_path, source)), env)
    if result.code:
        assert "set MPIR_CVAR_CH4_CMA_ENABLE=0" in result.output and "sums: [" not in result.output
    else:
        assert result.output.count("sums: [3]") == 3


def test_a_python_without_memfd_create_shares_memory_too(tmp_path):
    """conda's is one."""
    outputs = run_pair(tmp_path, before="vars(os).pop('memfd_create', None)")
    assert all(ONCE in output for output in outputs)


@pytest.mark.parametrize(("room", "why"), [(0, "none could be made"), (8192, "not be mapped")])
def test_memory_that_cannot_be_had_leaves_the_backend(tmp_path, room, why):
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    assert all(why in output for output in run_pair(tmp_path, before=limit))
