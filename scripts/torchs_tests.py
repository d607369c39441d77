"""Runs the distributed tests in torch's own wheel on gloo and on commlib, and compares them.

    python scripts/torchs_tests.py [PATTERN]

It needs the package expecttest, and fails unless commlib passes every test that gloo passes on a
CPU and that torch opens to another backend. PATTERN is a regular expression for the tests' names.
"""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

RANKS = 3  # the tests of sub-groups need that many


def torchs_case(backend: str) -> Any:
    """Gives torch's test class, which reads its backend from the environment as it is imported."""
    import torch._dynamo  # noqa: F401, which each forked rank would otherwise import again
    from torch.testing._internal.common_distributed import DistTestCases

    import commlib.torch_backend  # noqa: F401

    for backends in DistTestCases.backend_feature.values():
        backends.add(backend)
    from torch.testing._internal.distributed import distributed_test

    tests: Any = distributed_test

    class Case(tests.TestDistBackend, tests.DistributedTest._DistTestBase):  # type: ignore[misc]
        def setUp(self) -> None:
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Case


def run_here(backend: str, pattern: str) -> dict[str, str]:
    case, outcomes = torchs_case(backend), {}
    for name in filter(re.compile(pattern).search, unittest.TestLoader().getTestCaseNames(case)):
        result = unittest.TestResult()
        gc.freeze()  # or each forked rank's first garbage collection copies all of torch
        unittest.TestSuite([case(name)]).run(result)
        failures = [text for _, text in result.errors + result.failures]
        outcomes[name] = "failed" if failures else "skipped" if result.skipped else "passed"
        print(f"{backend}: {name} {outcomes[name]}", *failures, sep="\n", flush=True)
    return outcomes


def run_apart(backend: str, pattern: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "outcomes.json")
        env = {"BACKEND": backend, "WORLD_SIZE": str(RANKS), "CUDA_VISIBLE_DEVICES": ""}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, __file__, pattern, str(report)]
        subprocess.run(command, env=os.environ | env, check=True)
        return dict(json.loads(report.read_text()))


def main(pattern: str = "", report: str | None = None) -> int:
    if report is not None:
        Path(report).write_text(json.dumps(run_here(os.environ["BACKEND"], pattern)))
        return 0
    ours, gloos = run_apart("commlib", pattern), run_apart("gloo", pattern)
    passing = [name for name, outcome in gloos.items() if outcome == "passed"]
    open_to_us = [name for name in passing if ours[name] != "skipped"]
    failed = [name for name in open_to_us if ours[name] == "failed"]
    print(
        f"Of torch's {len(gloos)} tests, gloo passes {len(passing)}. {len(open_to_us)} of those are "
        f"open to another backend, and commlib passes {len(open_to_us) - len(failed)}.",
        *(f"FAILED {name}" for name in failed),
        sep="\n",
    )
    return int(bool(failed) or not open_to_us)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
