"""A backend's optional members: commlib uses them where it can, and does the rest itself."""

from types import SimpleNamespace

import numpy as np
import pytest

import commlib
from commlib.start import registry
from commlib.testing import run_ranks
from commlib_backends import local


class Declining:
    """Collectives that note what they were offered, and leave the work to commlib."""

    dtypes = frozenset({"float32"})

    def __init__(self, calls):
        self.calls = calls

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append(
            (name, *[each for each in arguments if isinstance(each, str)])
        )


@pytest.fixture
def install(monkeypatch):
    def install(start):
        point = SimpleNamespace(load=lambda: start)
        monkeypatch.setitem(registry.installed(), "vendor", point)

    return install


def test_warm_up_and_native_collectives_are_offered_the_work(install):
    calls = [[], []]

    def start(job):
        backend, own = local.start(job), calls[job.rank]
        backend.warm_up = lambda: own.append(("warm_up",))
        backend.open_collectives = lambda members, name: Declining(own)
        return backend

    def work(comm):
        big = np.full(100_000, comm.rank + 1, np.float16)
        assert (comm.all_reduce(big) == 3).all() and (comm.reduce_scatter(big) == 3).all()
        assert (comm.all_reduce(big.astype(np.int64)) == 3).all()  # a dtype that it lacks
        assert (comm.broadcast(None if comm.rank else big) == 1).all()
        assert [part[0] for part in comm.all_gather(big) + comm.all_to_all([big] * 2)] == [1, 2] * 2

    install(start)
    run_ranks(work, 2, backend="vendor", deadline=60)
    reductions = [("reduce", "float32", "sum"), ("reduce_scatter", "float32", "sum")]
    others = [("broadcast",), ("all_gather",), ("all_to_all",), ("close",)]
    assert calls[0] == calls[1] == [("warm_up",), *reductions, *others]


def test_a_backend_that_lacks_a_method_is_told_which(install):
    install(lambda job: SimpleNamespace(rank=0, world_size=1, isend=0, irecv=0, idle=0, close=0))
    with pytest.raises(commlib.BackendUnavailable, match=r"lacks \['abort'\]"):
        commlib.init("vendor")


def test_a_native_collectives_error_gives_way_to_the_rank_that_caused_it(install):
    def lost():
        raise ConnectionError("somebody has gone")

    def start(job):
        backend, native = local.start(job), Declining([])
        native.reduce = lambda *_: SimpleNamespace(done=lambda: job.rank in culprits or lost())
        backend.open_collectives = lambda members, name: native
        return backend

    def work(comm):
        if comm.rank in culprits:
            with pytest.raises(KeyError), comm:
                comm.all_reduce(np.ones(100_000, np.float32))
                raise KeyError("the cause")
        else:
            with pytest.raises(commlib.PeerError, match=text):
                comm.all_reduce(np.ones(100_000, np.float32))

    install(start)
    for culprits, text in (([1], "rank 1 raised KeyError"), ([], "somebody has gone")):  # noqa: B007
        run_ranks(work, 2, backend="vendor", deadline=60)
