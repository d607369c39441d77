import os
from contextlib import suppress

import pytest
from devices import REAL

import commlib
from commlib.testing import plugin


@pytest.fixture(scope="module")
def _kept():
    """The communicators that earlier tests of a file have left in good order."""
    kept = {}
    yield kept
    for each in kept.values():
        each.close()


@pytest.fixture
def comm(request, _commlib_world, _kept):
    """Is fresh, unless the file sets REUSES_COMM: starting NCCL takes longer than most tests."""
    world = _commlib_world
    if world.threads or not getattr(request.module, "REUSES_COMM", False):
        yield request.getfixturevalue("comm")
        return
    key = repr((world.backend, world.options))
    opened = _kept.pop(key, None) or commlib.init(world.backend, **world.options)
    request.node.stash[plugin._COMM] = opened  # so that a failed test fails it on every rank
    yield opened
    with suppress(commlib.CommError):
        opened.barrier()
        _kept[key] = opened
    if key not in _kept:
        opened.close()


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
