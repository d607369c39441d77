"""The examples in the README and docs/ run, and what the pages point to exists.

On the pages that a newcomer follows, each Python block is a file that its first line names, and
the shell blocks run those files. On other pages, each Python block is a script for two ranks.
"""

import os
import re
import tomllib

import jobs
import pytest

from commlib.config import resolve

PAGES = [jobs.ROOT / "README.md", *sorted(jobs.ROOT.glob("docs/*.md"))]
FOLLOWED = [jobs.ROOT / "README.md", jobs.ROOT / "docs" / "tutorial.md"]
REFERENCE = [page for page in PAGES if page not in FOLLOWED]
# These reinstall commlib. CI runs the scripts, and tests/test_installed.py an install.
INSTALLS = ("pip install ", "scripts/")
FOR_VLLM = "to_vllm.py"  # test_vllm_readme.py runs it, and the command that starts its server


def blocks(page, language=r"\w*"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text())


def cases(language, pages=REFERENCE):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in pages
        for number, code in enumerate(blocks(page, language))
    ]


def with_start(prefix):
    return [case for case in cases("python") if case.values[0].startswith(prefix)]


GPU, TESTS = with_start("# needs a GPU"), with_start("# test_")
ALONE = with_start("# without_launcher")


@pytest.mark.parametrize("code", [c for c in cases("python") if c not in GPU + TESTS + ALONE])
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


@pytest.mark.parametrize("text", [c for c in cases("toml") if "[commlib]" in c.values[0]])
def test_config_files(text, tmp_path):
    (tmp_path / "job.toml").write_text(text)
    assert resolve(tmp_path / "job.toml", {}).backend != "auto"


def files_of(page):
    return {re.match(r"# (\w+\.py)\n", code)[1]: code for code in blocks(page, "python")}


def steps_of(page):
    """Lists the page's shell commands, each with the lines that it is shown to print."""
    for block in blocks(page, "sh"):
        lines = [line for line in block.splitlines() if not line.startswith(INSTALLS)]
        if lines and "vllm serve" not in block:
            yield "\n".join(lines), []
    for block in blocks(page, "console"):
        command, *shown = block.splitlines()
        yield command.removeprefix("$ "), shown


def shell_in(folder, page):
    """Saves the page's files, and gives the variables under which its commands start quickly."""
    (port,) = jobs.free_ports(1)
    for name, code in files_of(page).items():
        (folder / name).write_text(code.replace(":29600", f":{port}"))
    (folder / "bin").mkdir()
    for name, options in {
        "python": "",
        "commlib": "-m commlib",
        "pytest": "-m pytest -W ignore::pytest.PytestAssertRewriteWarning",
        "torchrun": "-m torch.distributed.run --standalone --local-addr=127.0.0.1",
    }.items():
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{jobs.WARM}" {options} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    return {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "COMMLIB_DEVICE": "cpu"}


@pytest.mark.job
@pytest.mark.parametrize(
    ("page", "command", "shown"),
    [
        pytest.param(page, *step, id=f"{page.stem}-{number}")
        for page in FOLLOWED
        for number, step in enumerate(steps_of(page))
    ],
)
def test_commands_print_what_the_page_shows(page, command, shown, tmp_path):
    script = f"{command}\nif [[ $! ]]; then wait $!; fi"
    result = jobs.run(["bash", "-ec", script], shell_in(tmp_path, page), tmp_path)
    is_mistake = any("commlib.errors." in line for line in shown)
    assert bool(result.code) == is_mistake, result.output
    # The first rank to raise may end the job before another has printed the same error.
    unlike = r"\s+|^\[rank \d\]|(?<=MismatchError: )rank \d" if is_mistake else r"\s+"
    printed = [re.sub(unlike, "", line) for line in result.output.splitlines()]
    for line in shown:
        pattern = ".*".join(map(re.escape, re.sub(unlike, "", line).split("...")))
        assert any(re.fullmatch(pattern, each) for each in printed), f"{line}\n{result.output}"


@pytest.mark.parametrize("page", FOLLOWED, ids=lambda page: page.stem)
def test_no_block_of_a_followed_page_is_left_out(page):
    assert len(blocks(page)) == len(blocks(page, "(?:python|sh|console)"))
    commands = " ".join(command for command, _ in steps_of(page)).split()
    assert set(files_of(page)) <= {*commands, FOR_VLLM}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_name_real_extras_and_scripts(page):
    project = tomllib.loads((jobs.ROOT / "pyproject.toml").read_text())["project"]
    text = page.read_text()
    for extras in re.findall(r'pip install (?:-e )?"(?:\.|commlib)\[(.*?)\]', text):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])
    for path in re.findall(r"\b(?:scripts|examples|benchmarks|tests)/[\w./-]*\w", text):
        assert (jobs.ROOT / path).exists(), path


def anchors_of(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text())
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def table_rows(section):
    text = (jobs.ROOT / "docs" / "contributing.md").read_text().split(f"## {section}\n")[1]
    rows = re.findall(r"(?m)^\|.*`.*", text.split("\n## ")[0])
    return [[re.findall(r"`(.*?)`", cell) for cell in row.split("|")[1:-1]] for row in rows]


def test_contributors_are_sent_to_real_files():
    paths = [name for _, names in table_rows("Where to make a change") for name in names]
    assert paths
    for path in [path for path in paths if "." in path or "/" in path]:
        assert (jobs.ROOT / "commlib" / path).exists() or (jobs.ROOT / path).exists(), path


def test_the_path_of_a_message_names_real_functions():
    steps = [row for row in table_rows("One message through the kernel") if len(row) == 4]
    assert steps
    for _, files, functions, _ in steps:
        source = "".join((jobs.ROOT / "commlib" / "_kernel" / name).read_text() for name in files)
        for name in ".".join(functions).split("."):
            assert re.search(rf"(?m)^ *(cp?def|def) [^=(#\n]*\b{name}[(:]", source), name
