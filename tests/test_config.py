"""Options, from wherever people put them."""

import sys
from pathlib import Path

import pytest

import commlib
from commlib.config import resolve
from commlib.start import launch

EXPECTED = commlib.Config(backend="local", timeout=30.0, max_buffered_bytes=1000)
FILES = {
    "flat.toml": 'backend = "local"\ntimeout = 30\nmax_buffered_bytes = 1_000\n',
    "table.TOML": 'lr = 1\n[commlib]\nbackend = " LOCAL "\ntimeout = "30"\n'
    "max_buffered_bytes = 1e3\n",
    "flat.json": '{\n"backend": "Local", "timeout": 30.0, "max_buffered_bytes": "1000"\n}\n',
    "table.yaml": "model: {backend: x}\ncommlib:\n  backend: local\n  timeout: '30'\n"
    "  max_buffered_bytes: 1e3\n  device:\n",
    "flat.yml": "# comment\nbackend: LOCAL\ntimeout: 30\nmax_buffered_bytes: 1000\ntrace: no\n",
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    text = FILES[name]
    for saved in (text, "\ufeff" + text, text.replace("\n", "\r\n"), text.rstrip()):
        (tmp_path / name).write_bytes(saved.encode())
        assert resolve(tmp_path / name, {}) == EXPECTED
    with commlib.init(config=str(tmp_path / name)) as comm:
        assert comm.backend == "local"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.toml", b"timeuot = 3", "did you mean 'timeout'"),
        ("c.toml", b"Backend = 'mpi'", "did you mean 'backend'"),
        ("c.toml", b"backend = 'mpii'", "did you mean 'mpi'"),
        ("c.toml", b"backend = mpi", "c.toml: .*line 1"),
        ("c.toml", b"backend = 'mpi'\n[commlib]\ntimeout = 1", "outside the commlib table"),
        ("c.toml", b"timeout = '1,5'", "timeout must be a number of seconds above 0, not '1,5'"),
        ("c.toml", b"timeout = true", "timeout must be"),
        ("c.toml", b"timeout = nan", "timeout must be"),
        ("c.toml", b"max_buffered_bytes = '1GB'", "whole number of bytes"),
        ("c.toml", b"device = 'gpu'", "device must be"),
        ("c.toml", b"commlib = 3", "expected keys and values"),
        ("c.toml", "timeout = 3".encode("utf-16"), "save it as UTF-8"),
        ("c.json", b'{"timeout": 1, "timeout": 2}', "timeout is given twice"),
        ("c.json", b'{"timeout": 1,}', "line 1"),
        ("c.json", b'{"timeout": NaN}', "timeout must be"),
        ("c.json", b"[]", "expected keys and values"),
        ("c.yaml", b"timeout: 1\ntimeout: 2", "timeout is given twice"),
        ("c.yaml", b"timeout: !!python/name:os.system", "constructor"),
        ("c.ini", b"", r"end in \.toml"),
        ("absent.toml", None, "No such file"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(commlib.ConfigError, match=cause):
        commlib.init(config=tmp_path / name)


def test_arguments_beat_variables_which_beat_config(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_text("timeout = 1\nmax_buffered_bytes = 1\nhost_backend = 'torch'")
    monkeypatch.setenv("COMMLIB_CONFIG", str(tmp_path / "c.toml"))
    monkeypatch.setenv("COMMLIB_TIMEOUT", "2")
    monkeypatch.setenv("COMMLIB_MAX_BUFFERED_BYTES", "2")
    monkeypatch.setenv("COMMLIB_VENDOR_SETTING", "theirs")
    expected = commlib.Config(timeout=3, max_buffered_bytes=2, host_backend="torch", device="cpu")
    for config in ({"commlib": {"timeout": 9, "device": "cpu"}}, commlib.Config(device="cpu")):
        assert resolve(config, {"timeout": 3, "backend": None}) == expected


def test_misspellings_name_the_nearest(monkeypatch):
    with pytest.raises(commlib.ConfigError, match="did you mean 'max_buffered_bytes'"):
        commlib.init(max_buffer_bytes=1)
    with pytest.raises(commlib.ConfigError, match="did you mean 'torch'"):
        commlib.init("pytorch")
    monkeypatch.setenv("COMMLIB_BAKEND", "mpi")
    with pytest.raises(commlib.ConfigError, match="did you mean COMMLIB_BACKEND"):
        commlib.init()


@pytest.mark.job
@pytest.mark.parametrize(
    ("backend", "modules", "extra"),
    [
        ("mpi", ["mpi4py.MPI"], "mpi extra"),
        ("torch", ["torch.distributed", "torch"], "torch extra"),
        ("nccl", ["cupy", "commlib_backends.nccl.link"], "cuda12 or cuda13 extra"),
    ],
)
def test_a_missing_package_names_the_extra(monkeypatch, backend, modules, extra):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(commlib.BackendUnavailable, match=extra):
        commlib.init(backend)


SRUN = {
    "SLURM_PROCID": "3",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "gpu[03-05,09],cpu1",
    "MASTER_PORT": "1234",
}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": "2", "SIZE": "3", "LOCAL_RANK": "2"}.items()
}
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_ADDR": "head"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("none", 0, 1, None, None)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, ("none", 0, 1, None, None)),
        (SRUN, ("srun", 3, 8, 1, ("gpu03", 1234))),
        (SRUN | {"PMI_RANK": "3", "PMI_SIZE": "8"}, ("srun", 3, 8, 1, ("gpu03", 1234))),
        (SRUN | MPICH, ("mpirun", 1, 2, 0, None)),
        (SRUN | OPEN_MPI, ("mpirun", 2, 3, 2, None)),
        (SRUN | MPICH | TORCHRUN, ("torchrun", 0, 4, 0, ("head", 1234))),
    ],
)
def test_the_innermost_launcher_gives_every_value(monkeypatch, variables, expected):
    monkeypatch.setattr(launch.os, "environ", variables)
    found = launch.detect()
    assert (
        found.launcher,
        found.rank,
        found.world_size,
        found.local_rank,
        found.address,
    ) == expected


@pytest.mark.parametrize(("rank", "cause"), [("x", "whole number"), ("2", "does not fit")])
def test_a_broken_launcher_variable_is_named(monkeypatch, rank, cause):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(commlib.ConfigError, match=f"RANK.*{cause}"):
        commlib.init()


def test_a_file_from_the_first_release_still_opens():
    assert resolve(Path(__file__).parent / "samples/released.toml", {}) == commlib.Config(
        backend="mpi",
        timeout=120,
        device="cpu",
        host_backend="torch",
        max_message_bytes=1 << 20,
        max_buffered_bytes=4096,
        trace="traces",
    )
