"""Tests for a real Slurm, which scripts/matrix runs."""

import shlex
import subprocess
import sys

import pytest

SUM = "import commlib; c = commlib.init(timeout=20); print('sum', c.all_reduce(1), c.backend)"


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, input="")
    return result.returncode, result.stdout + result.stderr


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "sum.py").write_text(SUM)
    return [sys.executable, str(path)]


def test_commlib_run_inside_a_step(script):
    _, output = run("srun", "-n1", "-c2", script[0], "-m", "commlib", "run", script[1])
    assert output.count("sum 2 mpi") == 2, output


def test_an_interactive_shell_and_what_it_starts(script, tmp_path):
    python, batch = shlex.join(script), tmp_path / "batch"
    typed = f"{python}; srun --overlap -n2 {python}; sbatch -W -n2 -o {batch} --wrap '{python}'"
    shell = shlex.join(["srun", "-n2", "--pty", "bash", "-c", typed])
    _, output = run("script", "-qec", shell, "/dev/null")
    assert output.count("sum 1 local") == 1 and output.count("sum 2 torch") == 2, output
    assert "sum 1 local" in batch.read_text()


def test_an_exception_ends_the_step():
    source = "import commlib, time; time.sleep(100 / commlib.init().rank)"
    code, output = run("srun", "-n2", sys.executable, "-c", source)
    assert code and "ZeroDivisionError" in output


def test_mpi_without_its_flag_names_the_flag(script):
    code, output = run("srun", "-n2", "--mpi=none", "env", "COMMLIB_BACKEND=mpi", *script)
    assert code and ("pass --mpi=pmi" in output or "PMI" in output), output
