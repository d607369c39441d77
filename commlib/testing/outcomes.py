"""One test's outcome on each rank, and the single report that they make together."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import msgspec
import pytest
from _pytest.runner import runtestprotocol


class Outcome(msgspec.Struct):
    status: Literal["passed", "failed", "skipped"]
    text: str = ""
    summary: str = ""
    output: str = ""
    xfail: str | None = None
    in_step: bool = True  # false if this rank may have missed an init that the others made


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


def run_here(item: pytest.Item, next_item: pytest.Item | None, deadline: float) -> Outcome:
    with _alarm(deadline):
        reports = runtestprotocol(item, log=False, nextitem=next_item)
    output = "".join(text for _, text in reports[-1].sections)
    for report in reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            summary = report.longreprtext if crash is None else crash.message
            in_step = report.when != "setup"
            return Outcome("failed", report.longreprtext, summary, output, None, in_step)
    for report in reports:
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            return Outcome("skipped", reason, xfail=getattr(report, "wasxfail", None))
    return Outcome("passed", output=output)


def log(item: pytest.Item, outcomes: Mapping[int, Outcome], seconds: float) -> None:
    failed = [(rank, each) for rank, each in sorted(outcomes.items()) if each.status == "failed"]
    skipped = [each for each in outcomes.values() if each.status == "skipped"]
    status: Literal["passed", "failed", "skipped"] = "passed"
    details: Any = None
    extra: dict[str, Any] = {}
    if failed:
        # A PeerError only echoes another rank's failure, so the cause goes first.
        failed.sort(key=lambda pair: "PeerError" in pair[1].summary.partition(":")[0])
        rank, cause = failed[0]
        parts = [f"rank {rank}: {cause.summary}".partition("\n")[0]]
        parts += [f"{f' rank {rank} ':-^40}\n{each.text}" for rank, each in failed]
        status, details = "failed", "\n\n".join(parts)
    elif skipped:
        status, details = "skipped", (str(item.path), (item.location[1] or 0) + 1, skipped[0].text)
        extra = {} if skipped[0].xfail is None else {"wasxfail": skipped[0].xfail}
    sections = [
        (f"Captured on rank {r}", each.output) for r, each in outcomes.items() if each.output
    ]
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    place = (item.nodeid, item.location, keywords)
    for report in (
        pytest.TestReport(*place, "passed", None, "setup"),
        pytest.TestReport(*place, status, details, "call", sections, seconds, **extra),
        pytest.TestReport(*place, "passed", None, "teardown"),
    ):
        item.ihook.pytest_runtest_logreport(report=report)
