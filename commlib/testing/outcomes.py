"""One test's outcome on each rank, and the single report that they make together."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import msgspec
import pytest
from _pytest.runner import runtestprotocol

Phase = Literal["setup", "call", "teardown"]


class Outcome(msgspec.Struct):
    status: Literal["passed", "failed", "skipped"]
    text: str = ""
    summary: str = ""
    output: str = ""
    xfail: str | None = None
    in_step: bool = True  # false if this rank may have missed an init that the others made
    phase: Phase = "call"

    @property
    def is_echo(self) -> bool:
        """Whether it failed only because another rank did."""
        return "PeerError" in self.summary.partition(":")[0]


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(*_: Any) -> None:
        pytest.fail(f"this rank was still running after the test's deadline of {seconds:g} s")

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


class _Subtests(list[pytest.TestReport]):
    """Their reports go straight to the log, past whoever runs the test."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.append(report)


def _failure(report: pytest.TestReport, output: str = "") -> Outcome:
    crash = getattr(report.longrepr, "reprcrash", None)
    summary = report.longreprtext if crash is None else crash.message
    phase = report.when or "call"
    return Outcome("failed", report.longreprtext, summary, output, None, phase != "setup", phase)


def run_here(item: pytest.Item, next_item: pytest.Item | None, deadline: float) -> list[Outcome]:
    """Gives the test's outcome, and then its teardown's if that failed."""
    item.config.pluginmanager.register(subtests := _Subtests())
    try:
        with _alarm(deadline):
            *reports, teardown = runtestprotocol(item, log=False, nextitem=next_item)
    finally:
        item.config.pluginmanager.unregister(subtests)
    output, last = "".join(text for _, text in teardown.sections), reports[-1]
    if last.failed or subtests:
        outcome = _failure(last if last.failed else subtests[0], output)
    else:
        reason = last.longrepr[2] if isinstance(last.longrepr, tuple) else ""
        outcome = Outcome("skipped" if last.skipped else "passed", reason, output=output)
        outcome.xfail = getattr(last, "wasxfail", None)
    return [outcome, *([_failure(teardown)] if teardown.failed else [])]


def leave_scopes(item: pytest.Item, next_item: pytest.Item | None) -> list[Outcome]:
    """Tears down the fixtures that the next test does not share, and gives any failure."""
    call = pytest.CallInfo.from_call(
        lambda: item.session._setupstate.teardown_exact(next_item), "teardown"
    )
    return (
        [] if call.excinfo is None else [_failure(pytest.TestReport.from_item_and_call(item, call))]
    )


def _described(failed: list[tuple[int, Outcome]]) -> str:
    failed = sorted(failed, key=lambda pair: pair[1].is_echo)
    rank, cause = failed[0]
    parts = [f"rank {rank}: {cause.summary}".partition("\n")[0]]
    return "\n\n".join(parts + [f"{f' rank {rank} ':-^40}\n{each.text}" for rank, each in failed])


def log(item: pytest.Item, by_rank: Mapping[int, list[Outcome]], seconds: float) -> None:
    outcomes = [(rank, each) for rank in sorted(by_rank) for each in by_rank[rank]]
    failed = [(rank, each) for rank, each in outcomes if each.status == "failed"]
    skipped = [each for _, each in outcomes if each.status == "skipped"]
    if expected := [each for each in skipped if each.xfail is not None]:
        # It has failed as expected, even if other ranks passed, or only heard of that.
        failed = [(r, e) for r, e in failed if not (e.is_echo or e.text.startswith("[XPASS("))]
    sections = [(f"Captured on rank {r}", each.output) for r, each in outcomes if each.output]
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    phases: list[Phase] = ["setup", "call", "teardown"]
    if any(each.phase == "setup" for _, each in failed):
        phases.remove("call")
    for phase in phases:
        report = pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, phase)
        if here := [(rank, each) for rank, each in failed if each.phase == phase]:
            report.outcome, report.longrepr = "failed", _described(here)
        elif phase == "call":
            first = (expected or skipped or [outcomes[0][1]])[0]
            if first.xfail is not None:
                report.wasxfail = first.xfail
            if skipped:
                place = str(item.path), (item.location[1] or 0) + 1
                report.outcome, report.longrepr = "skipped", (*place, first.text)
        if phase == phases[-2]:
            report.sections, report.duration = sections, seconds
        item.ihook.pytest_runtest_logreport(report=report)
