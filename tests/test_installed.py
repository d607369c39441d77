"""commlib as users install it: outside the checkout, and with a vendor's plug-in beside it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import jobs
import pytest

pytestmark = pytest.mark.job

SEND = """
    import commlib, commlib_backends as backends, numpy as np
    with commlib.init() as comm:
        if comm.rank == 0:
            comm.send({"x": np.arange(4)}, 1)
        else:
            print(comm.backend, comm.recv(0)["x"].sum(), commlib.__file__, backends.__file__)
"""


def pip(*arguments, env=None):
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    result = jobs.run(
        [*command, "--no-deps", "--no-index", "--no-build-isolation"], env, deadline=900
    )
    assert result.code == 0, result.output


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with a wheel built from a git URL, and the example plug-in, installed in `site`."""
    folder = tmp_path_factory.mktemp("installed")
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info", "build", "_built")
    for name in ("commlib", "backends", "examples/socket_backend"):
        shutil.copytree(jobs.ROOT / name, folder / "source" / name, ignore=junk)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(jobs.ROOT / name, folder / "source")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Test"]):
        subprocess.run(["git", *step], cwd=folder / "source", check=True)
    pip("wheel", "--wheel-dir", folder, f"git+file://{folder}/source")
    plug_in = folder / "source/examples/socket_backend"
    pip("install", "--no-compile", "--target", folder / "site", *folder.glob("*.whl"), plug_in)
    return folder


def engine_in(site, **env):
    code = "import commlib.core.state as s, commlib.compiled as c; print(c.IN_USE, s.__file__)"
    env = {"PYTHONPATH": str(site), "COMMLIB_COMPILED": "", **env}
    return jobs.run([sys.executable, "-c", code], env, cwd=site.parent).output.strip()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_compiled_engine_runs_only_while_its_sources_are_unchanged(installed, tmp_path):
    site = shutil.copytree(installed / "site", tmp_path / "site")
    assert engine_in(site).startswith(f"compiled {site}/commlib/_built/")
    assert engine_in(site, COMMLIB_COMPILED="0").endswith(f"=0 {site}/commlib/core/state.py")
    for name in (
        "commlib/wire/tree.py",
        "commlib/core/state.pxd",
        "commlib_backends/mpi/transport.py",
    ):
        path = site / name
        before, times = path.read_bytes(), path.stat()
        path.write_bytes(before[:-1] + b"#")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert engine_in(site).endswith(f"install commlib again {site}/commlib/core/state.py")
        path.write_bytes(before)


def test_an_install_by_path_with_no_compiler_works(installed, tmp_path):
    site = tmp_path / "site"
    pip("install", "--target", site, installed / "source", env={"CC": "/no/compiler"})
    assert engine_in(site).endswith(f"C compiler is at hand {site}/commlib/core/state.py")
    doctor = [sys.executable, "-m", "commlib", "doctor", "--backend=mpi", "--framework=numpy"]
    result = jobs.run(doctor, {"PYTHONPATH": str(site), "COMMLIB_COMPILED": ""}, cwd=tmp_path)
    assert result.code == 0 and "engine: Python source" in result.output, result.output


def test_the_wheel_holds_two_typed_packages(installed):
    names = zipfile.ZipFile(next(installed.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {
        "commlib",
        "commlib_backends",
    }
    assert {"commlib/py.typed", "commlib_backends/py.typed"} <= set(names)


@pytest.mark.parametrize(
    ("launcher", "backend"), [(jobs.under_mpirun, "mpi"), (jobs.under_torchrun, "torch")]
)
def test_a_send_works_under_each_launcher(installed, launcher, backend):
    site, script = installed / "site", jobs.script(installed, SEND)
    result = jobs.run(launcher(2, script), {"PYTHONPATH": str(site)}, cwd=installed)
    expected = f"{backend} 6 {site}/commlib/__init__.py {site}/commlib_backends/__init__.py"
    assert result.code == 0 and expected in result.output, result.output


def test_a_vendors_plug_in_passes_the_conformance_suite(installed):
    suite = ["--pyargs", "commlib.testing.conformance", "--commlib-backend", "sockets"]
    command = [sys.executable, "-m", "pytest", "-q", *suite]
    result = jobs.run(command, {"PYTHONPATH": str(installed / "site")}, installed, deadline=600)
    assert result.code == 0 and "skipped" not in result.output, result.output


def test_data_parallel_training_needs_no_torch(installed):
    """Python sees only commlib, its three dependencies and MPI."""
    bare = installed / "bare"
    bare.mkdir()
    for pattern in ("numpy*", "ml_dtypes*", "msgspec*", "mpi4py*"):
        for path in Path(sysconfig.get_path("platlib")).glob(pattern):
            (bare / path.name).symlink_to(path)
    env = {"PYTHONPATH": f"{installed / 'site'}:{bare}"}
    env["LD_LIBRARY_PATH"] = f"{sys.prefix}/lib"  # where the mpich wheel puts its library
    assert jobs.run([sys.executable, "-S", "-c", "import torch"], env).code
    example = jobs.ROOT / "examples/data_parallel.py"
    result = jobs.run(jobs.under_mpirun(3, "-S", example), env, cwd=installed)
    assert result.code == 0 and "3 ranks; the weights equal" in result.output, result.output
