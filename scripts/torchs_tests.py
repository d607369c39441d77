"""Runs the distributed tests in torch's own wheel on gloo and on commlib, and compares them.

    python scripts/torchs_tests.py [PATTERN]

It needs the package expecttest, and fails unless commlib passes every test that gloo passes on a
CPU and that torch opens to another backend. PATTERN is a regular expression for the tests' names.

torch's own runner starts new ranks for each test. These ranks are kept until a test fails, and
make a new process group for each test.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import unittest
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

SIZES = (3, 4, 8)  # a test runs with the first of these numbers of ranks that it accepts
WRONG_SIZE = "needs another size"
DEADLINE = 300


class Ranks:
    """Processes that run torch's tests. torch reads the backend and the size as it is imported."""

    def __init__(self) -> None:
        import torch._dynamo  # noqa: F401, which each forked rank would otherwise import again
        from torch.testing._internal import common_distributed

        import commlib.torch_backend  # noqa: F401

        self._common: Any = common_distributed
        for backends in self._common.DistTestCases.backend_feature.values():
            backends.add(os.environ["BACKEND"])
        from torch.testing._internal.distributed import distributed_test

        self._tests: Any = distributed_test
        bases = self._tests.TestDistBackend, self._tests.DistributedTest._DistTestBase
        self.case: Any = type("Case", bases, {})
        self.case.setUpClass()
        self._ranks: list[tuple[Any, Connection]] = []

    def _serve(self, rank: int, pipe: Connection) -> None:
        dist = self._tests.dist
        while True:
            name, store = pipe.recv()
            reports, _unread = multiprocessing.Pipe()
            try:
                self.case._run(rank, name, store, reports)
            except SystemExit as end:
                if dist.is_initialized() and end.code != self.case.TEST_ERROR_EXIT_CODE:
                    dist.destroy_process_group()
                pipe.send(end.code)

    def _start(self) -> None:
        self._common.initialize_temp_directories()
        self._tests.Barrier.init()
        for rank in range(int(os.environ["WORLD_SIZE"])):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(
                target=self._serve, args=(rank, theirs)
            )
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def stop(self) -> None:
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._ranks = []
        self._common.cleanup_temp_dir()

    def _skip_reason(self, name: str, folder: str) -> str | None:
        """Runs a test. Gives "" if it passed, None if it failed, or else why it was skipped."""
        if reason := getattr(getattr(self.case, name), "__unittest_skip_why__", ""):
            return reason
        if not self._ranks:
            self._start()
        for _, pipe in self._ranks:
            pipe.send((name, f"{folder}/store"))
        try:
            codes = {pipe.recv() if pipe.poll(DEADLINE) else None for _, pipe in self._ranks}
        except EOFError:
            return None
        reasons = {0: "", **dict(self._common.TEST_SKIPS.values())}
        return reasons[max(codes)] if codes <= set(reasons) else None

    def run(self, name: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            reason = self._skip_reason(name, folder)
        if reason is None:
            self.stop()
            return "failed"
        return WRONG_SIZE if "world size" in reason else "skipped" if reason else "passed"


def run_here(pattern: str) -> dict[str, str]:
    ranks, outcomes = Ranks(), {}
    names = unittest.TestLoader().getTestCaseNames(ranks.case)
    try:
        for name in filter(re.compile(pattern).search, names):
            outcomes[name] = ranks.run(name)
            print(f"{os.environ['BACKEND']}: {name} {outcomes[name]}", flush=True)
    finally:
        ranks.stop()
    return outcomes


def run_apart(backend: str, pattern: str) -> dict[str, str]:
    outcomes: dict[str, str] = {}
    env = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "outcomes.json")
            env |= {"BACKEND": backend, "WORLD_SIZE": str(size)}
            command = [sys.executable, __file__, pattern, str(report)]
            subprocess.run(command, env=os.environ | env, check=True)
            outcomes |= json.loads(report.read_text())
        pattern = f"^({'|'.join(name for name in outcomes if outcomes[name] == WRONG_SIZE)})$"
    return outcomes


def main(pattern: str = "", report: str | None = None) -> int:
    if report is not None:
        Path(report).write_text(json.dumps(run_here(pattern)))
        return 0
    ours, gloos = run_apart("commlib", pattern), run_apart("gloo", pattern)
    passing = [name for name, outcome in gloos.items() if outcome == "passed"]
    open_to_us = [name for name in passing if ours[name] in ("passed", "failed")]
    failed = [name for name in open_to_us if ours[name] == "failed"]
    print(
        f"Of torch's {len(gloos)} tests, gloo passes {len(passing)}. {len(open_to_us)} of those "
        f"are open to another backend, and commlib passes {len(open_to_us) - len(failed)}.",
        *(f"FAILED {name}" for name in failed),
        sep="\n",
    )
    return int(bool(failed) or not open_to_us)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
