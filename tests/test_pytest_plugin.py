"""The pytest plug-in, as a user meets it."""

import sys
import xml.etree.ElementTree as xml

import jobs
import pytest

pytestmark = pytest.mark.job

TESTS = """
    import os, signal, time
    import pytest

    @pytest.fixture
    def peer(comm):
        return 1 - comm.rank

    @pytest.mark.ranks(2)
    def test_one_rank_fails(comm):
        assert comm.rank == 0, "only on rank one"
        comm.barrier()

    @pytest.mark.ranks(2, deadline=1, timeout=30)
    def test_one_rank_hangs(comm):
        if comm.rank == 1:
            time.sleep(10)  # the hanging line

    @pytest.mark.ranks(2, backends=["mpi"], deadline=0.5, timeout=30)
    def test_unstoppable_hang(comm):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        time.sleep(100 * comm.rank)

    @pytest.mark.ranks(2, backends=["mpi"])
    def test_unstoppable_crash(comm):
        if comm.rank == 1:
            os.abort()

    @pytest.mark.parametrize("value", [1, 2])
    @pytest.mark.ranks(2)
    def test_passes(comm, value):
        assert comm.all_reduce(value) == 2 * value

    @pytest.mark.ranks(2)
    def test_fixture(comm, peer):
        assert comm.sendrecv(comm.rank, peer, peer) == peer

    @pytest.mark.xfail
    @pytest.mark.ranks(2)
    def test_known_bug(comm):
        assert comm.rank == 0

    @pytest.mark.ranks(3, backends=["mpi"])
    def test_three(comm):
        assert comm.world_size == 3
"""


def outcomes(path):
    return {
        case.get("name"): next(((part.tag, part.text or "") for part in case), ("passed", ""))
        for case in xml.parse(path).iter("testcase")
    }


def test_plain_pytest_starts_the_ranks_and_outlives_their_faults(tmp_path):
    jobs.script(tmp_path, TESTS, "test_user.py")
    backends = ["--commlib-backend=mpi", "--commlib-backend=local"]
    result = jobs.run([sys.executable, "-m", "pytest", *backends, "--junitxml=r.xml"], cwd=tmp_path)
    found = outcomes(tmp_path / "r.xml")
    for world in ("mpi-2", "local-2"):
        assert "only on rank one" in found.pop(f"test_one_rank_fails[{world}]")[1], result.output
        assert "the hanging line" in found.pop(f"test_one_rank_hangs[{world}]")[1]
        assert found.pop(f"test_known_bug[{world}]")[0] == "skipped"
    assert "in test_unstoppable_hang" in found.pop("test_unstoppable_hang[mpi-2]")[1]
    assert "in test_unstoppable_crash" in found.pop("test_unstoppable_crash[mpi-2]")[1]
    assert found.pop("test_fixture[local-2]")[0] == "skipped"
    assert [tag for tag, _ in found.values()] == ["passed"] * 6, result.output


def test_pytest_under_mpirun(tmp_path):
    jobs.script(tmp_path, TESTS, "test_user.py")
    options = ["-q", "--commlib-backend=mpi", "-k", "not unstoppable"]
    result = jobs.run(jobs.under_mpirun(2, "-m", "pytest", *options), cwd=tmp_path)
    summary = "2 failed, 3 passed, 1 skipped, 2 deselected, 1 xfailed"
    assert result.code and summary in result.output, result.output
    assert "rank 1: AssertionError: only on rank one" in result.output
