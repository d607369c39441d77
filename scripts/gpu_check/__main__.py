"""Runs commlib's GPU tests, the pipeline example and the GPU benchmark, and writes one report.

The exit code is 0 if no step failed, 1 if one failed, hung or had no time, and 2 with no GPU.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from commlib.errors import CommError
from commlib.start import mpirun
from gpu_check import processes, report, steps
from gpu_check.processes import ROOT, STOP
from gpu_check.report import Result

_PROBE_SECONDS = 60.0
_PROGRAM_SHARE = 0.1  # of the whole time, which is kept back for each program


class Check:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._end = args, monotonic() + args.seconds
        self._environment = mpirun.environment() | {"HF_HUB_OFFLINE": "1"}
        self._results = {step: Result(step, "not run", "no time was left") for step in args.steps}
        self._saving = threading.Lock()
        self._facts = self._probe()

    def _probe(self) -> dict[str, str]:
        command = [sys.executable, "-m", "gpu_check.probe"]
        run = processes.run(command, self._environment, _PROBE_SECONDS)
        for line in run.output.splitlines():
            if line.startswith("facts: "):
                return dict(json.loads(line.removeprefix("facts: ")))
        return {"GPUs": f"the probe gave no answer\n{run.output}{run.stacks}", "runs on": "nothing"}

    def _result(self, step: str, end: float) -> Result:
        seconds = min(end - monotonic(), self._args.step_seconds)
        if seconds <= 0 or STOP.is_set():
            return self._results[step]
        if steps.needs_torch(step) and self._facts["torch sees a GPU"] != "yes":
            return Result(step, "skipped", "torch sees no GPU")
        try:
            command, variables = steps.command(step)
        except CommError as error:
            return Result(step, "failed", str(error))
        return report.judge(step, processes.run(command, self._environment | variables, seconds))

    def _step(self, step: str, end: float) -> None:
        result = self._result(step, end)
        with self._saving:  # after each step, so that a report is left however this ends
            self._results[step] = result
            print(f"{result.status:8} {step}  {result.detail}".rstrip(), flush=True)
            page = report.page(report.title(self._facts), self._facts, [*self._results.values()])
            self._args.report.write_text(page)

    def run(self) -> int:
        args, place = self._args, self._facts["runs on"]
        if place != "GPU" and not (place == "stand-in" and args.allow_stand_in):
            args.report.write_text(report.page(report.NO_GPU, self._facts, []))
            print(f"{report.NO_GPU}. It needs an NVIDIA GPU, and CuPy in {sys.executable}.")
            print(f"GPUs: {self._facts['GPUs']}")
            return 2
        if place == "stand-in":
            paths = [str(ROOT / "tests" / "standin"), self._environment["PYTHONPATH"]]
            self._environment["PYTHONPATH"] = os.pathsep.join(paths)
        print(report.title(self._facts), flush=True)
        programs = [step for step in self._results if step in steps.PROGRAMS]
        files = [step for step in self._results if step not in programs]
        share = _PROGRAM_SHARE * args.seconds
        with ThreadPoolExecutor(args.jobs) as pool:
            list(pool.map(lambda file: self._step(file, self._end - share * len(programs)), files))
        for done, program in enumerate(programs, 1):
            self._step(program, self._end - share * (len(programs) - done))
        results = list(self._results.values())
        print(f"{report.tally(results)} The report is {args.report}")
        return 0 if all(result.is_fine for result in results) else 1


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add, everything = parser.add_argument, [*steps.TEST_FILES, *steps.PROGRAMS]
    only = f"run only these: test files, {', '.join(steps.PROGRAMS)}"
    jobs = max(1, min(3, len(os.sched_getaffinity(0)) // 4))
    add("steps", nargs="*", type=steps.named, default=everything, help=only)
    add("--report", type=Path, default=ROOT / "build" / "gpu-check.md", help="where to write it")
    add("--seconds", type=positive, default=460, help="for the whole check (default: 460)")
    add("--step-seconds", type=positive, default=150, help="for each step (default: 150)")
    add("--jobs", type=positive, default=jobs, help=f"test files at a time (default: {jobs})")
    add("--allow-stand-in", action="store_true", help="with no GPU, go on with CuPy's stand-in")
    args = parser.parse_args()
    args.report.parent.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: STOP.set())
    return Check(args).run()


if __name__ == "__main__":
    sys.exit(main())
