import os

import pytest
from devices import REAL


@pytest.fixture
def process_group(monkeypatch):
    """Gives the torch backend a GPU: the real one, or else the stand-in's."""
    torch = pytest.importorskip("torch")
    if REAL:
        if not torch.cuda.is_available():
            pytest.skip("torch sees no GPU")
        return None
    import process_group

    from commlib_backends.torch_distributed import nccl

    monkeypatch.setattr(nccl.TorchNccl, "runtime", "cupy")
    monkeypatch.setattr(nccl.dist, "ProcessGroupNCCL", process_group.ProcessGroupNCCL, False)
    monkeypatch.setattr(nccl.dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: process_group.allocator)
    return process_group


@pytest.fixture
def fresh_nccl(monkeypatch):
    """Gives the stand-in's NCCL as in a new process, which has none of its variables."""
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "NCCL" not in k})
    monkeypatch.setattr("commlib_backends.nccl_settings._network", {})
    monkeypatch.setattr("cupy.cuda.nccl.variables", {})


@pytest.fixture
def unlinked():
    """Lets GPU arrays go through the host for want of a link."""


@pytest.fixture(autouse=True)
def _links_did_open(request, caplog):
    """A test would otherwise pass through the host, and say nothing about NCCL."""
    yield
    notices = [each.getMessage() for when in ("setup", "call") for each in caplog.get_records(when)]
    if "unlinked" not in request.fixturenames:
        assert not [notice for notice in notices if "through the host" in notice]
