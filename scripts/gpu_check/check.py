"""One run of the check: it probes, installs, runs the steps, and keeps the report current."""

from __future__ import annotations

import argparse
import json
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from gpu_check import install, processes, report, steps
from gpu_check.processes import ROOT, STOP
from gpu_check.report import Result

_KEPT_SHARE = 0.1  # of the whole time, which is kept back for the benchmark
_INSTALL = "install"
_THROUGH_THE_HOST = "GPU arrays go through the host"  # commlib's notice, where NCCL did not link
# The stand-in's pointers must reach neither a real GPU nor a CUDA-aware MPI.
_STAND_IN = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMPI_MCA_opal_cuda_support": "0",
    "OMPI_MCA_accelerator": "null",
    "MPIR_CVAR_ENABLE_GPU": "0",
}


class Check:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self._args, self._work, self._end = args, work, monotonic() + args.seconds
        self._environment = {"OMP_NUM_THREADS": "1", **os.environ, "HF_HUB_OFFLINE": "1"}
        self._folder = ROOT  # from which the steps run
        self._results = {step: Result(step, "not run", "no time was left") for step in args.steps}
        self._facts: dict[str, str] = {}
        self._saving = threading.Lock()

    def run(self) -> int:
        """Gives the exit code."""
        self._facts = self._probe()
        if self._facts["runs on"] == "nothing" and self._args.allow_stand_in:
            standin = str(ROOT / "tests" / "standin")
            self._environment = processes.with_paths(self._environment, standin) | _STAND_IN
            self._facts = self._probe()
        place = self._facts["runs on"]
        if place != "GPU" and not (place == "stand-in" and self._args.allow_stand_in):
            heading = report.NO_ANSWER if place == "unknown" else report.NO_GPU
            self._args.report.write_text(report.page(heading, self._facts, []))
            print(f"{heading}. It needs an NVIDIA GPU, and CuPy in {sys.executable}.")
            print(f"GPUs: {self._facts['GPUs']}")
            return 1 if place == "unknown" else 2
        print(report.title(self._facts), flush=True)
        if install.is_installed() or self._install():
            self._run_steps()
        results = list(self._results.values())
        print(f"{report.tally(results)} The report is {self._args.report}")
        return 0 if all(result.is_fine for result in results) else 1

    def _probe(self) -> dict[str, str]:
        command = [sys.executable, "-m", "gpu_check.probe"]
        run = processes.run(command, self._environment, self._args.step_seconds, self._work)
        for line in run.output.splitlines():
            if line.startswith("facts: "):
                return dict(json.loads(line.removeprefix("facts: ")))
        return {"GPUs": f"the probe gave no answer\n{run.output}{run.stacks}", "runs on": "unknown"}

    def _install(self) -> bool:
        seconds = self._end - monotonic()
        run = install.install(self._work, self._args.wheels, self._environment, seconds)
        result, paths = report.judge(_INSTALL, run), install.paths(self._work)
        if result.is_fine:
            self._folder = Path(paths[0])
            self._environment = processes.with_paths(self._environment, *paths)
            self._facts |= self._probe()  # which now finds the packages that were added
            self._results = {_INSTALL: result, **self._results}
        else:
            print(run.output, end="")
            self._results = {}
        self._save(result)
        return result.is_fine

    def _run_steps(self) -> None:
        shared = [step for step in self._args.steps if step != steps.BENCHMARK]
        has_benchmark = steps.BENCHMARK in self._args.steps
        end = self._end - _KEPT_SHARE * self._args.seconds * has_benchmark
        with ThreadPoolExecutor(self._args.jobs) as pool:
            list(pool.map(lambda step: self._save(self._result(step, end)), shared))
        if has_benchmark:
            self._save(self._result(steps.BENCHMARK, self._end))
        if self._args.jobs > 1 and len(shared) > 1:  # so the steps may have starved each other
            failed = [self._results[step] for step in shared if not self._results[step].is_fine]
            for first in sorted(failed, key=lambda result: result.status != "failed"):
                again = self._result(first.step, self._end, report.failed_tests(first))
                if again is not first:
                    self._save(report.second_try(first, again))

    def _result(self, step: str, end: float, tests: Sequence[str] = ()) -> Result:
        seconds = min(end - monotonic(), self._args.step_seconds)
        if seconds <= 0 or STOP.is_set():
            return self._results[step]
        if step in steps.EXAMPLES and self._facts["the examples can use a GPU"] != "yes":
            return Result(step, "skipped", self._facts["the examples can use a GPU"])
        command, variables = steps.command(step, tests)
        run = processes.run(command, self._environment | variables, seconds, self._folder)
        result = report.judge(step, run)
        if step in steps.PROGRAMS and result.is_fine and _THROUGH_THE_HOST in run.output:
            status = "failed" if steps.needs_nccl(step) else "passed"
            return Result(step, status, _THROUGH_THE_HOST, run)
        return result

    def _save(self, result: Result) -> None:
        with self._saving:  # after each step, so that a report is left however this ends
            self._results[result.step] = result
            print(f"{result.status:8} {result.step}  {result.detail}".rstrip(), flush=True)
            page = report.page(report.title(self._facts), self._facts, [*self._results.values()])
            self._args.report.write_text(page)
