"""What each step came to, and the Markdown page that says so."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_check.processes import Run

_OUTCOME = re.compile(r"(?m)^\S*::.* (PASSED|FAILED|ERROR|SKIPPED)\b")  # a line of `pytest -v`
_FAILED = re.compile(r"(?m)^(\S*::.*) (?:FAILED|ERROR)\b")
_MOST_CHARACTERS = 40_000
_TITLES = {
    "GPU": "commlib on a GPU",
    "stand-in": "Not a GPU run: commlib on the stand-in for CuPy, which proves logic only",
}
NO_GPU = "No GPU: nothing was checked"
NO_ANSWER = "CUDA gave no answer in time: nothing was checked"


@dataclass(frozen=True)
class Result:
    step: str
    status: str  # passed, skipped, failed, stopped or not run
    detail: str = ""
    run: Run | None = None
    first_run: Run | None = None  # beside other steps, if `run` is a second one

    @property
    def is_fine(self) -> bool:
        return self.status in ("passed", "skipped")


def judge(step: str, run: Run) -> Result:
    counts = Counter(outcome.lower() for outcome in _OUTCOME.findall(run.output))
    details = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
    if run.code is None:
        status = "stopped"
        details.append("it hung, or ran out of time")
    elif run.code:
        status = "failed"
        details.append(f"exit code {run.code}")
    else:
        status = "skipped" if set(counts) == {"skipped"} else "passed"
    return Result(step, status, ", ".join(details), run)


def failed_tests(result: Result) -> list[str]:
    """Names the tests that failed, if the step ran to its end."""
    if result.run is None or result.status != "failed":
        return []
    names = (
        name.partition("::")[2].partition(" <- ")[0] for name in _FAILED.findall(result.run.output)
    )
    return [f"{result.step}::{name}" for name in dict.fromkeys(names)]


def second_try(first: Result, again: Result) -> Result:
    detail = f"at first {first.detail}; alone {again.detail or again.status}"
    return replace(again, detail=detail, first_run=first.run)


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    return "Steps: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + "."


def title(facts: Mapping[str, str]) -> str:
    return _TITLES.get(facts["runs on"], NO_GPU)


def _block(text: str) -> str:
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[: _MOST_CHARACTERS // 2]}\n[...]\n{text[-_MOST_CHARACTERS // 2 :]}"
    return f"````text\n{text.strip()}\n````"


def _output(run: Run) -> list[str]:
    return [_block(run.output), *(["### Stacks", _block(run.stacks)] if run.stacks else [])]


def page(heading: str, facts: Mapping[str, str], results: Sequence[Result]) -> str:
    rows = ["| step | result | seconds | detail |", "| --- | --- | --- | --- |"]
    sections = []
    for result in results:
        run = result.run
        seconds = "" if run is None else f"{run.seconds:.0f}"
        rows.append(f"| {result.step} | {result.status} | {seconds} | {result.detail} |")
        if run is not None:
            sections += [f"## {result.step}: {result.status}", *_output(run)]
        if result.first_run is not None:
            sections += ["### At first, beside other steps", *_output(result.first_run)]
    parts = [f"# {heading}", "\n".join(f"- {name}: {value}" for name, value in facts.items())]
    if results:
        parts += [tally(results), "\n".join(rows), *sections]
    return "\n\n".join(parts) + "\n"
