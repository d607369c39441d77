"""The pytest plug-in, as a user meets it."""

import re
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

    @pytest.mark.ranks(2, deadline=2, timeout=30)
    def test_one_rank_hangs(comm):
        if comm.rank == 1:
            time.sleep(10)  # the hanging line

    @pytest.mark.ranks(2, backends=["mpi"], deadline=2, timeout=30)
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


ON_DEMAND = {
    "test_plain.py": """
        import os
        if "PMI_RANK" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ:
            open("imported by a rank", "w").close()
        def test_plain(): pass
    """,
    "inner/conftest.py": """
        import pytest

        @pytest.fixture(scope="package")
        def seen():
            return []

        def pytest_collection_modifyitems(items):
            for item in items:
                if "known_bug" in item.name:
                    item.add_marker(pytest.mark.xfail(strict=True))
    """,
    "inner/test_first.py": """
        import pytest

        @pytest.mark.ranks(2)
        def test_first(comm, seen):
            seen.append("first")
    """,
    "inner/test_second.py": """
        import os, time
        import pytest

        if "1" in map(os.environ.get, ["OMPI_COMM_WORLD_RANK", "PMI_RANK"]):
            time.sleep(3)

        @pytest.mark.ranks(2, deadline=2.5, timeout=2)
        def test_after_a_slow_import(comm, seen):
            assert seen == ["first"]

        @pytest.mark.ranks(2)
        def test_known_bug(comm):
            assert comm.rank == 0

        class TestInside:
            @pytest.mark.xdist_group("named")
            @pytest.mark.ranks(2, env={"COLOUR": "red"})
            def test_with_env(self, comm):
                assert os.environ["COLOUR"] == "red"

            @pytest.mark.ranks(2)
            def test_without_env(self, comm):
                assert "COLOUR" not in os.environ
    """,
    "inner/__init__.py": "",
}


@pytest.mark.parametrize(
    ("arguments", "summary"),
    [
        ([], "5 passed, 1 xfailed"),
        (["-n1", "--dist=loadgroup", "inner/test_second.py::TestInside"], "2 passed"),
        (["--commlib-backend=local", "-k", "env"], "1 passed, 1 skipped"),
    ],
    ids=["plain", "xdist", "threads"],
)
def test_ranks_collect_only_the_files_that_they_run(tmp_path, arguments, summary):
    (tmp_path / "inner").mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\ncommlib_backends = mpi")
    for name, source in ON_DEMAND.items():
        jobs.script(tmp_path, source, name)
    result = jobs.run([sys.executable, "-m", "pytest", "-q", *arguments], cwd=tmp_path)
    assert result.code == 0 and summary in result.output, result.output
    assert not (tmp_path / "imported by a rank").exists()


BOTH_WAYS = """
    import os, warnings
    import pytest

    pytestmark = [pytest.mark.ranks(2)] * ("WITH_RANKS" in os.environ)

    @pytest.fixture
    def last():
        return "0" not in map(os.environ.get, ["OMPI_COMM_WORLD_RANK", "PMI_RANK"])

    @pytest.fixture
    def breaks_afterwards(last):
        yield
        assert not last

    @pytest.fixture
    def breaks_beforehand():
        raise KeyError

    def test_passes(): pass
    def test_skips(): pytest.skip("why")
    def test_setup(breaks_beforehand): pass
    def test_teardown(breaks_afterwards): pass
    def test_call_and_teardown(breaks_afterwards): assert False
    def test_skip_and_teardown(breaks_afterwards): pytest.skip("why")
    async def test_async(): pass
    def test_returns_an_awaitable(): return type("A", (), {"__await__": None})()

    def test_subtest(subtests, last):
        with subtests.test("one"):
            assert not last

    def test_passing_subtest(subtests):
        with subtests.test("one"):
            pass

    @pytest.mark.filterwarnings("error")
    def test_warns(last):
        if last:
            warnings.warn("an error")

    @pytest.mark.filterwarnings("error")
    def test_returns(): return False

    @pytest.mark.filterwarnings("error")
    def test_unraisable():
        type("Bad", (), {"__del__": lambda self: 1 / 0})()

    @pytest.mark.xfail(strict=True)
    def test_strict_xpass(): pass

    @pytest.mark.xfail(strict=True)
    def test_strict_xfail(last): assert not last

    @pytest.mark.xfail
    def test_xpass(): pass

    @pytest.mark.xfail(raises=KeyError)
    def test_xfail_of_another_kind(last): assert not last

    class TestScope:
        @pytest.fixture(scope="class")
        @classmethod
        def wide(cls):
            yield
            raise KeyError

        def test_first(self, wide): pass
        def test_last(self, wide): pass

    def test_after_it(): pass
"""


@pytest.mark.parametrize("way", ["mpi", "local", "mpirun"])
def test_a_test_with_ranks_ends_as_it_would_without(tmp_path, way):
    jobs.script(tmp_path, BOTH_WAYS, "test_user.py")
    backend = "local" if way == "local" else "mpi"
    options = ["-m", "pytest", "-q", "--tb=no", "-rA", f"--commlib-backend={backend}"]

    def verdicts(command, env):
        output = jobs.run(command, env, tmp_path).output
        return set(
            re.findall(r"(?m)^(PASSED|FAILED|ERROR|XFAIL|XPASS) \S+::(\w+)(?![:\w])", output)
        )

    alone = verdicts([sys.executable, *options], {})
    command = jobs.under_mpirun(2, *options) if way == "mpirun" else [sys.executable, *options]
    assert verdicts(command, {"WITH_RANKS": "1"}) == alone
    assert {("FAILED", "test_subtest"), ("ERROR", "test_last"), ("XPASS", "test_xpass")} < alone
