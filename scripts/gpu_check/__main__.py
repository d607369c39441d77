"""Runs commlib's examples, tests and benchmark on the GPU, and writes one report.

The exit code is 0 if no step failed, 1 if one failed, hung or had no time, and 2 with no GPU.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from gpu_check import steps
from gpu_check.check import Check
from gpu_check.processes import ROOT, STOP


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise ValueError(text)
    return Path(text).resolve()


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    only = f"run only these: test files, {', '.join(steps.PROGRAMS)}"
    jobs = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    add("steps", nargs="*", type=steps.named, default=steps.ALL, help=only)
    add("--wheels", type=folder, help="a folder of wheels, for the packages that are missing")
    add("--report", type=Path, default=ROOT / "build" / "gpu-check.md", help="where to write it")
    add("--seconds", type=positive, default=460, help="for the whole check (default: 460)")
    add("--step-seconds", type=positive, default=150, help="for each step (default: 150)")
    add("--jobs", type=positive, default=jobs, help=f"steps at a time (default: {jobs})")
    add("--allow-stand-in", action="store_true", help="with no GPU, go on with CuPy's stand-in")
    args = parser.parse_args()
    args.report.parent.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: STOP.set())
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as work:
        return Check(args, Path(work)).run()


if __name__ == "__main__":
    sys.exit(main())
