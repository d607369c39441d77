"""The logic of scripts/gpu-check, on the stand-in."""

import os
import re
import runpy
import shutil
import sys
from importlib.util import find_spec
from zipfile import ZipFile

import jobs
import pytest

pytestmark = [
    pytest.mark.job,
    pytest.mark.skipif("standin" not in find_spec("cupy").origin, reason="needs the stand-in"),
]

ONE_BY_ONE = ("--allow-stand-in", "--jobs=1")
HEAD = "import time, pytest\npytestmark = pytest.mark.gpu\n"
PASSES = "def test_passes():\n    import cupy\n    assert cupy.ones(3).sum().item() == 3\n"
FAILS = "def test_fails():\n    assert 'found' == 'wanted'\n"
SKIPS = "def test_skips():\n    pytest.skip('no such framework')\n"
HANGS = """
@pytest.mark.ranks(2, backends=["mpi"], deadline=100)
def test_hangs_on_both_ranks(comm):
    time.sleep(100)
"""
TINY_PROJECT = """
build-system.requires = ["setuptools"]
tool.setuptools.packages = ["commlib"]
[project]
name = "commlib"
version = "0"
dependencies = ["needed"]
optional-dependencies = { mpi = [], testing = [] }
"""


def check(folder, files, *arguments, real_torch=False):
    (folder / "quick").mkdir()
    if not real_torch:  # so that the probe is quick
        (folder / "quick" / "torch.py").touch()
    search = os.pathsep.join([str(folder / "quick"), os.environ["PYTHONPATH"]])
    paths = [jobs.script(folder, HEAD + body, f"test_{name}.py") for name, body in files.items()]
    report = folder / "report.md"
    command = [jobs.ROOT / "scripts" / "gpu-check", "--report", report, *paths, *arguments]
    result = jobs.run(command, {"PYTHON": sys.executable, "PYTHONPATH": search}, deadline=200)
    text = report.read_text()
    rows = re.findall(r"(?m)^\| (?:\S*test_)?([\w-]+)(?:\.py)? \| ([a-z ]+) \|", text)
    return result, text, dict(rows[1:])


def test_without_a_gpu_it_says_so_and_runs_nothing(tmp_path):
    result, report, statuses = check(tmp_path, {"good": PASSES})
    assert result.code == 2 and "No GPU" in result.output, result.output
    assert report.startswith("# No GPU") and not statuses


def test_a_runtime_that_runs_no_kernel_is_no_gpu(tmp_path):
    (tmp_path / "cupy.py").write_text("import numpy\narange = numpy.zeros\n")
    source = f"""
        import runpy, sys
        sys.path[:0] = [{str(tmp_path)!r}, "scripts"]
        runpy.run_module("gpu_check.probe", run_name="__main__")
    """
    result = jobs.run([sys.executable, jobs.script(tmp_path, source)], cwd=jobs.ROOT)
    assert '"runs on": "nothing"' in result.output and "wrong sum" in result.output, result.output


def test_a_clean_run_names_the_stand_in_the_versions_and_what_was_skipped(tmp_path):
    files = {"good": PASSES + SKIPS, "absent": SKIPS}
    result, report, statuses = check(
        tmp_path, files, "pipeline-torch", "--allow-stand-in", real_torch=True
    )
    assert result.code == 0, result.output
    assert statuses == {"good": "passed", "absent": "skipped", "pipeline-torch": "skipped"}
    assert report.startswith("# Not a GPU run") and "Not a GPU run" in result.output
    assert "1 passed, 1 skipped" in report and "no such framework" in report
    assert re.search(r"numpy \d", report) and sys.version.split()[0] in report


def test_it_goes_on_after_a_hang_and_a_failure_and_gives_each_ranks_stack(tmp_path):
    files = {"stuck": FAILS + HANGS, "bad": FAILS, "good": PASSES}
    result, report, statuses = check(tmp_path, files, *ONE_BY_ONE, "--step-seconds=20")
    assert result.code == 1, result.output
    assert list(statuses.items()) == [("stuck", "stopped"), ("bad", "failed"), ("good", "passed")]
    stuck = report.split("\n## ")[1]
    assert "'found' == 'wanted'" in stuck and stuck.count(" in test_hangs_on_both_ranks") == 2
    assert not any(map(jobs.is_running, re.findall(r"Process (\d+)", stuck)))


def test_steps_for_which_no_time_is_left_fail_the_check(tmp_path):
    files = {"slow": "time.sleep(100)", "good": PASSES}
    result, _, statuses = check(tmp_path, files, *ONE_BY_ONE, "--seconds=1")
    assert result.code == 1 and statuses["good"] == "not run", result.output


def test_only_the_tests_that_failed_beside_others_run_again(tmp_path):
    flaky = f"""
@pytest.mark.parametrize("name", ["two words"])
def test_fails_once(name):
    import pathlib
    mark = pathlib.Path({str(tmp_path)!r}, name)
    assert mark.exists() or mark.touch(), "the first time"
"""
    files = {"flaky": PASSES + flaky, "bad": FAILS}
    result, report, statuses = check(tmp_path, files, "--allow-stand-in", "--jobs=2")
    assert result.code == 1 and statuses == {"flaky": "passed", "bad": "failed"}, result.output
    assert "at first 1 failed, 1 passed, exit code 1; alone 1 passed |" in report
    assert "the first time" in report


def test_a_probe_that_is_too_slow_is_not_taken_for_no_gpu(tmp_path):
    (tmp_path / "cupy.py").write_text("import time\ntime.sleep(100)\n")
    command = [jobs.ROOT / "scripts" / "gpu-check", "--report", tmp_path / "report.md"]
    variables = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    result = jobs.run([*command, "--step-seconds=1"], variables)
    assert result.code == 1 and "no answer" in result.output, result.output
    assert "No GPU" not in result.output


def empty_wheel(folder, name):
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with ZipFile(folder / f"{name}-0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        for file, text in files.items():
            wheel.writestr(f"{name}-0.dist-info/{file}", text)


@pytest.mark.parametrize("wheels", [[], ["needed"], ["needed", "for_examples"]], ids=len)
def test_a_checkout_that_is_not_installed_is_built_or_says_what_is_missing(tmp_path, wheels):
    """The project here is a tiny one, with the same name and the real script."""
    shutil.copytree(jobs.ROOT / "scripts", tmp_path / "scripts")
    install = tmp_path / "scripts" / "gpu_check" / "install.py"
    install.write_text(install.read_text().replace("transformers>=5", "for_examples"))
    (tmp_path / "scripts" / "torch.py").touch()  # so that the probes are quick
    (tmp_path / "pyproject.toml").write_text(TINY_PROJECT)
    (tmp_path / "commlib").mkdir()
    (tmp_path / "commlib" / "__init__.py").touch()
    for name in wheels:
        empty_wheel(tmp_path, name)
    test = f"def test_it():\n    import {', '.join(['commlib', *wheels])}\n"
    script = jobs.script(tmp_path, f"{HEAD}{test}    assert 'checkout' in commlib.__file__")
    command = [tmp_path / "scripts" / "gpu-check", "--allow-stand-in", "--wheels", ".", script]
    variables = {"PYTHON": sys.executable, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = jobs.run(command, variables, cwd=tmp_path)
    assert result.code == (not wheels), result.output
    assert ("needed" in result.output) == ("--wheels" in result.output) == (not wheels)


def test_every_file_with_gpu_tests_is_a_step(monkeypatch):
    monkeypatch.syspath_prepend(jobs.ROOT / "scripts")
    steps = runpy.run_path(str(jobs.ROOT / "scripts" / "gpu_check" / "steps.py"))
    marked = {
        str(path.relative_to(jobs.ROOT))
        for path in jobs.ROOT.glob("tests/**/test_*.py")
        if re.search(r"(?m)^(@|pytestmark = \[?)pytest\.mark\.gpu", path.read_text())
    }
    assert marked - {"tests/gpu/test_gpu_standin.py"} == set(steps["TEST_FILES"])
