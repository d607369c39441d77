"""The conformance suite again: with less shared memory, and on joined and shrunk communicators."""

import importlib
import pkgutil
from types import FunctionType

import jobs
import pytest
from shm import limits

import commlib
from commlib.cli.checkup import neighbours_of
from commlib.testing import conformance

PROCESSES = ["mpi", "torch"]
MIXED = limits.NO_COPIES_IN_MPI | {"PYTEST_PLUGINS": "shm.limits"}


def conformance_tests():
    for found in pkgutil.iter_modules(conformance.__path__):
        module = importlib.import_module(f"{conformance.__name__}.{found.name}")
        yield from (value for name, value in vars(module).items() if name.startswith("test_"))


def with_the_suite(alone=jobs.SOAK, **changes):
    """Gives a class a copy of each conformance test, with these changes to its `ranks` mark.

    A test that the class has itself takes the place of the one with that name. A world of one
    has no peer to share memory with or to join, so it runs only if `alone` is true.
    """

    def changed(mark):
        sizes = [size for size in mark.args if alone or size > 1] or mark.args
        return pytest.mark.ranks(*sizes, **mark.kwargs | changes).mark

    def add_to(cls):
        for test in conformance_tests():
            if hasattr(cls, test.__name__):
                continue
            copy = FunctionType(test.__code__, test.__globals__, argdefs=test.__defaults__)
            copy.pytestmark = [
                changed(mark) if mark.name == "ranks" else mark for mark in test.pytestmark
            ]
            setattr(cls, test.__name__, staticmethod(copy))
        return cls

    return add_to


def sharing(comm):
    """Says for each rank how it uses shared memory, in the words of `commlib doctor`."""
    for _ in range(2):  # by the second, each has answered the others' hellos
        comm.all_to_all([None] * comm.world_size)
    return comm.all_gather(neighbours_of(comm).describe())


@with_the_suite(backends=PROCESSES)
class TestOff:
    @pytest.fixture
    def _commlib_world(self, _commlib_world, monkeypatch):
        monkeypatch.setenv("COMMLIB_SHARED_MEMORY", "false")  # also for a test's own init
        return _commlib_world

    @pytest.mark.ranks(2, backends=PROCESSES)
    def test_no_rank_shares_memory(self, comm):
        assert not any("copied" in text for text in sharing(comm))


@with_the_suite(backends=PROCESSES, env=MIXED)
class TestMixed:
    @pytest.mark.ranks(3, backends=PROCESSES, env=MIXED)
    def test_rank_1_may_copy_nothing_and_rank_2_shares_no_memory(self, comm):
        first, second, third = sharing(comm)
        assert "copied" in first and "copied" not in third
        assert ("copied twice" in second) == limits.CAN_FORBID


@with_the_suite(backends=["mpi"])
class TestJoined:
    @pytest.fixture
    def comm(self, comm):
        if comm.world_size == 1:
            return comm
        half = comm.split(comm.rank > 0)
        listener = half.listen("127.0.0.1:0") if comm.rank == 0 else None
        address = comm.broadcast(listener and listener.address)
        return half.connect(address) if comm.rank else listener.accept()

    @pytest.mark.ranks(3, backends=["mpi"])
    def test_rank_0_is_a_job_of_its_own(self, comm):
        assert comm.remote_ranks == (range(1) if comm.rank else range(1, 3))


@with_the_suite(alone=True, backends=["torch"], on_peer_loss="isolate")
class TestShrunk:
    @pytest.fixture
    def comm(self, comm):
        return comm.shrink()

    @pytest.mark.ranks(3, backends=["torch"], on_peer_loss="isolate")
    def test_leaving_with_an_exception_tells_the_peers(self, comm):
        """Under "isolate", only the calls that need the lost rank fail."""
        assert comm.previous_ranks == [0, 1, 2]
        if comm.rank == 1:
            with pytest.raises(KeyError), comm:
                comm.recv(0), comm.recv(2)
                raise KeyError("lost batch")
            return
        comm.send("here", 1)
        for call in (lambda: comm.recv(1), lambda: comm.send(1, 1), comm.barrier):
            with pytest.raises(commlib.PeerError, match="rank 1 raised KeyError: 'lost batch'"):
                call()
        assert comm.sendrecv(comm.rank, 2 - comm.rank, 2 - comm.rank) == 2 - comm.rank
