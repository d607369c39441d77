"""A world of one is right only when nothing says otherwise."""

import os
import subprocess
import sys

import jobs
import pytest

import commlib
from commlib.start import launch, mpirun
from commlib.testing import run_ranks

SUM = """
    import commlib
    with commlib.init(timeout=60) as comm:
        print(f"sum {comm.all_reduce(1)} on {comm.backend}")
"""
ALONE = {"RANK": "0", "WORLD_SIZE": "1"}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"}
STEP = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost"}


def needs_mpich():
    if "HYDRA" not in jobs.run([mpirun.command(1)[0], "--version"]).output:
        pytest.skip("needs MPICH's launcher")


@pytest.fixture
def variables(monkeypatch):
    for name in launch.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda values: [monkeypatch.setenv(name, value) for name, value in values.items()]


@pytest.mark.job
@pytest.mark.parametrize(
    ("values", "text"),
    [
        (ALONE | MPICH, "RANK=0 and WORLD_SIZE=1, but PMI_RANK=1 and PMI_SIZE=2. Unset"),
        (ALONE | STEP, "WORLD_SIZE=1, but SLURM_PROCID=0 and SLURM_STEP_NUM_TASKS=2"),
        (ALONE | {"PALS_RANKID": "3"}, "WORLD_SIZE=1, but PALS_RANKID=3"),
        (ALONE | MPICH | {"WORLD_SIZE": "2"}, "RANK=0 and WORLD_SIZE=2, but PMI_RANK=1"),
        ({"RANK": "2"}, "RANK=2 says .* WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE=2 says .* RANK is not set"),
        (STEP | {"SLURM_PTY_PORT": "1"}, "SLURM_PTY_PORT .* Unset whichever"),
    ],
)
def test_variables_that_disagree_are_named(variables, values, text):
    variables(values)
    hooks = sys.excepthook, sys.exit
    with pytest.raises(commlib.ConfigError, match=text):
        commlib.init(timeout=5)
    variables(dict.fromkeys(values, "") | ALONE | STEP)
    with commlib.init("local") as comm:
        assert comm.world_size == 1
    assert (sys.excepthook, sys.exit) == hooks


@pytest.mark.job
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (MPICH | {"RANK": "1", "WORLD_SIZE": "2"}, ("mpirun", 1, 2, 1)),
        (MPICH | {"PALS_RANKID": "1", "PALS_LOCAL_RANKID": "0"}, ("mpirun", 1, 2, 0)),
        ({"PALS_RANKID": "1", "PMIX_RANK": "1", "PALS_LOCAL_RANKID": "1"}, ("mpirun", 1, 0, 1)),
        (STEP | {"PMI_ID": "0"}, ("mpirun", 0, 0, None)),
        (STEP | {"PMIX_RANK": "0"}, ("srun", 0, 2, None)),
    ],
)
def test_launchers_that_say_only_a_part(variables, values, expected):
    variables(values)
    here = launch.detect()
    assert (here.launcher, here.rank, here.world_size, here.local_rank) == expected


@pytest.mark.job
@pytest.mark.parametrize(("has_terminal", "size"), [(True, 1), (False, 2)])
def test_an_interactive_shell_is_alone_but_a_step_from_it_is_not(variables, has_terminal, size):
    ours, theirs = os.openpty()
    with subprocess.Popen(
        ["sleep", "30"],
        start_new_session=True,
        preexec_fn=(lambda: os.open(os.ttyname(theirs), os.O_RDWR)) if has_terminal else None,
    ) as task:
        variables(STEP | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(task.pid)})
        found = launch.detect().world_size
        task.kill()
    os.close(ours), os.close(theirs)
    assert found == size


@pytest.mark.job
def test_mpi_says_the_size_that_its_launcher_does_not(tmp_path):
    needs_mpich()
    launcher, *rest = jobs.under_mpirun(2, jobs.script(tmp_path, SUM))
    assert jobs.run([launcher, "-pmi-port", *rest]).output.count("sum 2 on mpi") == 2
    for values in ({"PALS_RANKID": "1"}, {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}):
        output = jobs.run([sys.executable, rest[-1]], values).output
        assert "ConfigError: PALS_RANKID" in output and "sees rank 0 of 1" in output, output


@pytest.mark.job
@pytest.mark.parametrize("change", ["RANK='0', WORLD_SIZE='1'", "RANK=str(w.rank), WORLD_SIZE='2'"])
@pytest.mark.parametrize("address", [{}, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}])
def test_a_started_mpi_world_is_joined_whatever_rank_says(tmp_path, change, address):
    first = f"import os; from mpi4py.MPI import COMM_WORLD as w; os.environ.update({change})"
    command = jobs.under_mpirun(2, jobs.script(tmp_path, f"    {first}{SUM}"))
    assert jobs.run(command, address | {"COMMLIB_BACKEND": "mpi"}).output.count("sum 2") == 2


@pytest.mark.job
def test_a_started_torch_world_is_joined(tmp_path):
    first = f"""
    import sys, torch.distributed as dist
    dist.init_process_group("gloo", "file://{tmp_path}/store", rank=int(sys.argv[1]), world_size=2)
    """
    path = jobs.script(tmp_path, first + SUM)
    started = [jobs.start([jobs.WARM, path, r], {"GLOO_SOCKET_IFNAME": "lo"}) for r in "01"]
    assert all("sum 2 on torch" in jobs.finish(process).output for process in started)


@pytest.mark.job
def test_commlib_run_stays_on_this_machine_inside_an_allocation(tmp_path):
    (srun := tmp_path / "srun").write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\nexit 1\n')
    srun.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_TASKS_PER_NODE": "1(x2)"}
    env |= dict.fromkeys(["SLURM_JOBID", "SLURM_JOB_ID"], "1") | {"SLURM_NNODES": "2"}
    env |= dict.fromkeys(["SLURM_NODELIST", "SLURM_JOB_NODELIST"], "localhost,127.0.0.2")
    result = jobs.run([sys.executable, "-m", "commlib", "run", jobs.script(tmp_path, SUM)], env)
    assert result.output.count("sum 2 on mpi") == 2, result.output
    calls = (tmp_path / "calls").read_text() if (tmp_path / "calls").exists() else ""
    assert set(calls.split()) <= {"--version"}


@pytest.mark.job
@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_commlib_run_takes_a_module_and_passes_on_no_outer_rank(tmp_path, launcher):
    (tmp_path / "package").mkdir()
    jobs.script(tmp_path / "package", "value = 7", "other.py")
    last = "    import sys; from . import other; print(comm.rank, other.value, sys.argv[1:])"
    jobs.script(tmp_path / "package", SUM + last, "train.py")
    command = [f"{sys.prefix}/bin/commlib", "run", "--launcher", launcher, "-m", "package.train"]
    command.insert(0, jobs.WARM if launcher == "torchrun" else sys.executable)
    result = jobs.run([*command, "-n", "5"], ALONE | {"PMI_RANK": "0", "PMI_SIZE": "1"}, tmp_path)
    assert result.code == 0 and "[rank 1] 1 7 ['-n', '5']" in result.output, result.output


@pytest.mark.parametrize(
    "call",
    [
        lambda comm: comm.send(1, dst=1),
        lambda comm: comm.irecv(src=1),
        lambda comm: comm.broadcast(root=1),
        lambda comm: comm.mesh(dp=2, pp=-1),
        lambda comm: comm.recv_any(timeout=0),
        lambda comm: comm.irecv(0).wait(0),
    ],
)
def test_a_rank_that_misses_its_peers_is_told_how_to_start_them(call):
    with pytest.raises(commlib.CommError, match="to start two, run: commlib run -n 2 "):
        run_ranks(call, 1)


def test_a_rank_among_others_gets_no_such_advice():
    with pytest.raises(commlib.UsageError, match=r"which has only rank 0\.(?!\nThere)"):
        run_ranks(lambda comm: comm.split(comm.rank).send(1, dst=1), 2)
