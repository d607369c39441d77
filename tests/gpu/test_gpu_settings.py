"""The variables that commlib sets for NCCL, and the environments that it warns of."""

import os
import re

import jobs
import pytest
from devices import standin_only

import commlib

pytestmark = pytest.mark.gpu


def nccl_variables():
    return {name: value for name, value in os.environ.items() if "NCCL" in name}


@pytest.fixture
def no_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "NCCL" not in k})


@standin_only
@pytest.mark.ranks(2, backends=["nccl"], deadline=120)
def test_variables_are_set_only_where_init_finds_a_shared_gpu(no_variables):
    from mpi4py import MPI

    with commlib.init("nccl", timeout=60), commlib.wrap(MPI.COMM_WORLD, backend="nccl"):
        assert not nccl_variables()
    with pytest.raises(commlib.CommError):
        commlib.wrap(MPI.COMM_WORLD, backend="nccl", device=0, timeout=60)
    assert not nccl_variables()
    os.environ["NCCL_IB_DISABLE"] = "0"
    with commlib.init("nccl", device=0, timeout=60):
        assert nccl_variables().keys() == {"NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE"}
        assert os.environ["NCCL_IB_DISABLE"] == "0"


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
