"""commlib as users install it: outside the checkout, and with a vendor's plug-in beside it."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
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
def source(tmp_path_factory):
    """A copy of the checkout's sources."""
    folder = tmp_path_factory.mktemp("source")
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info", "build", "*.so")
    for name in ("commlib", "backends", "commlib_vllm", "examples/socket_backend"):
        shutil.copytree(jobs.ROOT / name, folder / name, ignore=junk)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(jobs.ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    """A folder with the one wheel that is compiled, and with that and a plug-in in `site`.

    The wheel comes from the git URL of an unpacked sdist, so the sdist must hold all that it needs.
    """
    folder = tmp_path_factory.mktemp("installed")
    code = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    result = jobs.run([sys.executable, "-c", code], cwd=source)
    assert result.code == 0, result.output
    (sdist,) = folder.glob("*.tar.gz")
    subprocess.run(["tar", "-xf", sdist, "--exclude=*.egg-info"], cwd=folder, check=True)
    clone = folder / sdist.name.removesuffix(".tar.gz")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Test"]):
        subprocess.run(["git", *step], cwd=clone, check=True)
    pip("wheel", "--wheel-dir", folder, f"git+file://{clone}", env={"CFLAGS": "-O0"})
    plug_in = source / "examples/socket_backend"
    pip("install", "--no-compile", "--target", folder / "site", *folder.glob("*.whl"), plug_in)
    return folder


def test_the_sdist_holds_the_kernels_sources_and_nothing_built(installed, source):
    with tarfile.open(next(installed.glob("*.tar.gz"))) as sdist:
        names = {Path(name).name for name in sdist.getnames() if "/_kernel/" in name}
    assert names == {path.name for path in (source / "commlib/_kernel").iterdir()}
    assert {".pyx", ".pxi", ".h", ".pyi"} <= {Path(name).suffix for name in names}


def test_an_install_by_path_gives_the_same_files_as_the_wheel(installed, source, tmp_path):
    """A second compile would take long, so Cython does nothing, and `cc` gives the wheel's."""
    (tmp_path / "Cython").mkdir()
    (tmp_path / "Cython/__init__.py").touch()
    (tmp_path / "native.c").touch()
    stub = f"""
        def cythonize(extensions, **_):
            extensions[0].sources = [{str(tmp_path / "native.c")!r}]
            return extensions
    """
    jobs.script(tmp_path / "Cython", stub, "Build.py")
    (kernel,) = installed.glob("site/commlib/_kernel/*.so")
    compiler = jobs.script(
        tmp_path, f'while [ "$1" != -o ]; do shift; done; cp "{kernel}" "$2"', "cc.sh"
    )
    env = {"CC": f"sh {compiler}", "LDSHARED": f"sh {compiler}", "PYTHONPATH": str(tmp_path)}
    pip("install", "--no-compile", "--target", tmp_path / "site", source, env=env)
    for package in ("commlib", "commlib_backends"):
        folders = [site / "site" / package for site in (installed, tmp_path)]
        result = jobs.run(["diff", "-r", "-x", "__pycache__", *folders])
        assert result.code == 0, result.output


@pytest.mark.parametrize(
    ("compiler", "before", "advice"),
    [
        ("/no/compiler", "sys.modules['ziglang'] = None", "without a C compiler.*pip install zig"),
        ("false", "pass", "the C compiler `false` failed.*CC=none"),
        ("false", "sysconfig.get_path = lambda *_, **__: '/none'", "C headers.*python3-dev"),
    ],
    ids=["no-compiler", "broken-compiler", "no-headers"],
)
def test_a_machine_that_cannot_build_is_told_what_to_install(source, compiler, before, advice):
    code = f"import sys, sysconfig; from setuptools import build_meta; {before}; "
    code += "build_meta.build_wheel('dist')"
    result = jobs.run([sys.executable, "-c", code], {"CC": compiler}, cwd=source)
    assert result.code and re.search(advice, result.output.splitlines()[-1]), result.output


def test_a_source_folder_with_no_kernel_says_how_to_get_one(source):
    """-S keeps an editable install from supplying its own."""
    env = {"PYTHONPATH": sysconfig.get_path("platlib")}
    result = jobs.run([sys.executable, "-B", "-S", "-c", "import commlib"], env, cwd=source)
    assert "kernel has not been built" in result.output.splitlines()[-1], result.output


def test_the_wheel_holds_three_typed_packages(installed):
    names = zipfile.ZipFile(next(installed.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {
        "commlib",
        "commlib_backends",
        "commlib_vllm",
    }
    assert {"commlib/py.typed", "commlib_backends/py.typed", "commlib_vllm/py.typed"} <= set(names)
    assert "commlib/_kernel/native.pyi" in names
    assert [name.split(".")[0] for name in names if name.endswith(".so")] == [
        "commlib/_kernel/native"
    ]


@pytest.mark.parametrize(
    ("launcher", "backend"), [(jobs.under_mpirun, "mpi"), (jobs.under_torchrun, "torch")]
)
def test_a_send_works_under_each_launcher(installed, launcher, backend):
    site, script = installed / "site", jobs.script(installed, SEND)
    env = {"PYTHONPATH": str(site), "COMMLIB_COMPILED": "0"}  # which is accepted, and does nothing
    python = jobs.WARM if backend == "torch" else sys.executable
    result = jobs.run(launcher(2, script, python=python), env, cwd=installed)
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
