"""The command's refusals, and `commlib doctor`."""

import re
import sys

import jobs
import pytest

from commlib.cli import main

pytestmark = pytest.mark.job

DOCTOR = ["-m", "commlib", "doctor"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "[/nothing].py"], "there is no file '[/nothing].py'"),
        (["run", "--backend", "mip", __file__], "did you mean 'mpi'"),
        (["run", "--backend", "local", __file__], "runs ranks as threads"),
        (["run", "--backend", "mpi", "--launcher", "torchrun", __file__], "needs mpirun"),
        (["doctor", "--framework", "troch"], "did you mean 'torch'"),
        (["doctor", "--timeout", "0"], "timeout must be a number of seconds above 0"),
        (["trace", "nowhere"], "nowhere is not a folder with traces"),
        (["bench", "--only", "state_dict"], "did you mean 'state-dict'"),
        (["bench", "--seconds", "nan"], "--seconds must be a number above 0"),
        (["bench", "--plot", "plot.txt"], "must end in .png"),
        (["bench", "--json", f"{__file__}/out.json"], "cannot write"),
        (["bench", __file__], "as a file from `commlib bench`"),
    ],
)
def test_bad_input_names_its_cause(monkeypatch, capsys, arguments, cause):
    monkeypatch.setattr(sys, "argv", ["commlib", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 2
    assert cause in capsys.readouterr().err


def test_doctor_tells_what_works_from_what_is_broken(tmp_path):
    (tmp_path / "jax.py").write_text("raise OSError('[bold]no jaxlib')")
    options = ["--backend", "mpi", "--framework", "numpy", "--framework", "jax"]
    result = jobs.run([sys.executable, *DOCTOR, *options], env={"PYTHONPATH": str(tmp_path)})
    assert re.search(r"mpi +ok +ok +broken", result.output), result.output
    assert "importing it fails ([bold]no jaxlib); install it again" in result.output
    assert result.code == 1


def test_doctor_says_how_to_mend_a_backend(tmp_path):
    command = [sys.executable, *DOCTOR, "--backend", "mpi", "--framework", "numpy"]
    result = jobs.run(command, env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")})
    assert re.search(r"mpi +unavailable", result.output), result.output
    assert "pip install mpich" in result.output
    assert result.code == 1


def test_doctor_reports_a_launcher_that_fails(tmp_path):
    mpirun = jobs.script(tmp_path, "#!/bin/sh\necho no slots\nexit 4\n", "mpirun")
    mpirun.chmod(0o755)
    command = [sys.executable, *DOCTOR, "--backend", "mpi"]
    result = jobs.run(command, env={"COMMLIB_MPIRUN": str(mpirun)})
    assert "the launcher ended with exit code 4" in result.output
    assert "[launcher] no slots" in result.output
    assert result.code == 1


def test_doctor_checks_a_launchers_own_ranks():
    result = jobs.run(jobs.under_mpirun(3, *DOCTOR, "--framework", "numpy"))
    assert result.code == 0, result.output
    assert re.findall(r"rank (\d): .*numpy", result.output) == ["0", "1", "2"]
    assert len(re.findall(r"mpi +ok +ok", result.output)) == 1
