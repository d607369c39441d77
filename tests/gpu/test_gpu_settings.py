"""The variables that commlib sets for NCCL, and the environments that it warns of."""

import os
import re
import socket

import jobs
import pytest
from devices import cp, standin_only

import commlib

pytestmark = pytest.mark.gpu


def nccl_variables():
    return {name: value for name, value in os.environ.items() if "NCCL" in name}


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_variables_are_set_only_where_init_finds_a_shared_gpu(fresh_nccl, caplog, unlinked):
    from cupy.cuda import nccl
    from mpi4py import MPI

    with commlib.init("nccl", timeout=60), commlib.wrap(MPI.COMM_WORLD, backend="nccl"):
        assert not nccl_variables()
    with commlib.wrap(MPI.COMM_WORLD, backend="nccl", device=0, timeout=60) as comm:
        assert ("ranks 0 and 1 share a GPU" in caplog.text) == (comm.rank == 0)
        assert not nccl_variables()
    cp.standin.restart_nccl()
    os.environ["NCCL_IB_DISABLE"] = "0"
    with commlib.init("nccl", device=0, timeout=60):
        assert nccl_variables().keys() == {"NCCL_HOSTID", "NCCL_IB_DISABLE"}
        assert nccl.variables["NCCL_SOCKET_IFNAME"] == "lo"
        assert nccl.variables["NCCL_IB_DISABLE"] == os.environ["NCCL_IB_DISABLE"] == "0"


@standin_only
@pytest.mark.parametrize("device", [None, 0])
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_a_host_id_that_a_parent_was_given_is_not_used(fresh_nccl, device):
    os.environ["NCCL_HOSTID"] = f"commlib-{socket.gethostname()}-{os.getppid()}"
    with commlib.init("nccl", device=device, timeout=60) as comm:
        ids = comm.all_gather(os.environ.get("NCCL_HOSTID"))
    assert ids == [None, None] if device is None else len(set(ids)) == 2


def test_the_docs_name_each_variable():
    sources = ("backends/nccl_settings.py", "backends/torch_distributed/nccl.py")
    text = "".join((jobs.ROOT / source).read_text() for source in sources)
    names = set(re.findall(r'"((?:TORCH_|NCCL_|CUDA_)[A-Z_]+)"', text))
    page = (jobs.ROOT / "docs" / "gpu.md").read_text()
    assert names and not {name for name in names if name not in page}


@standin_only
@pytest.mark.ranks(1, backends=["nccl"], deadline=120)
def test_init_warns_of_what_serializes_nccls_communicators(caplog, monkeypatch):
    for name in (
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "CUDA_LAUNCH_BLOCKING",
        "NCCL_LAUNCH_ORDER_IMPLICIT",
    ):
        for value in ("8", "1"):
            with monkeypatch.context() as patch:
                patch.setenv(name, value)
                commlib.init("nccl", timeout=60).close()
            assert (f"{name}=1" in caplog.text) == (value == "1")


@standin_only
@pytest.mark.ranks(1, backends=["nccl"], deadline=120)
def test_init_warns_of_two_nccls_in_one_place(caplog, monkeypatch, tmp_path):
    for version in (12, 13):
        folder = tmp_path / str(version) / f"nvidia_nccl_cu{version}-2.28.9.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: nvidia-nccl-cu{version}\nVersion: 2.28.9\n")
        monkeypatch.syspath_prepend(folder.parent)
    commlib.init("nccl", timeout=60).close()
    assert "are both installed" in caplog.text
