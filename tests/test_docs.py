"""Every Python block in the README and docs/ is a whole script, and runs on two ranks."""

import re

import jobs
import pytest

from commlib.config import resolve

PAGES = [jobs.ROOT / "README.md", *sorted(jobs.ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


def with_start(prefix):
    return [block for block in blocks("python") if block.values[0].startswith(prefix)]


GPU, TESTS = with_start("# needs a GPU"), with_start("# test_")
ALONE = with_start("# without_launcher")


@pytest.mark.parametrize("code", [b for b in blocks("python") if b not in GPU + TESTS + ALONE])
@pytest.mark.ranks(2, backends=["mpi"])
def test_scripts(comm, code, monkeypatch):
    monkeypatch.setenv("COMMLIB_DEVICE", "cpu")  # torch cannot use the stand-in's GPUs
    exec(code, {"__name__": "__main__"})


@pytest.mark.gpu
@pytest.mark.parametrize("code", GPU)
@pytest.mark.ranks(2, backends=["nccl"])
def test_gpu_scripts(comm, code, monkeypatch):
    monkeypatch.setenv("COMMLIB_BACKEND", "nccl")
    exec(code, {"__name__": "__main__"})


@pytest.mark.job
@pytest.mark.parametrize("code", ALONE)
def test_scripts_that_start_their_own_ranks(code, tmp_path):
    result = jobs.run([jobs.WARM, jobs.script(tmp_path, code)])
    assert result.code == 0, result.output


@pytest.mark.job
@pytest.mark.parametrize("code", TESTS)
def test_test_files(code, pytester):
    pytester.makepyfile(test_page=code)
    result = pytester.runpytest_subprocess("--commlib-backend=mpi", timeout=120)
    assert result.ret == 0 and result.parseoutcomes()["passed"] >= 2


@pytest.mark.parametrize("text", [b for b in blocks("toml") if "[commlib]" in b.values[0]])
def test_config_files(text, tmp_path):
    (tmp_path / "job.toml").write_text(text)
    assert resolve(tmp_path / "job.toml", {}).backend != "auto"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
