"""What is run, in order of importance: first what a new user would run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from gpu_check.processes import ROOT

_PIPELINE = ("examples/pipeline_finetune.py", "--tiny")
# Each example, with the backend of its two ranks, or None if it starts its own.
EXAMPLES = {
    "pipeline-nccl": ("nccl", _PIPELINE),
    "pipeline-torch": ("torch", _PIPELINE),
    "train-and-serve": (None, ("examples/train_and_serve.py", "--tiny")),
    "generate": ("mpi", ("examples/generate.py", "--tiny")),
}
TEST_FILES = (
    "tests/gpu/test_gpu_joins.py",
    "tests/gpu/test_gpu_messages.py",
    "tests/gpu/test_gpu_jax.py",
    "tests/gpu/test_gpu_collectives.py",
    "tests/gpu/test_gpu_nonblocking.py",
    "tests/gpu/test_gpu_torch_backend.py",
    "tests/gpu/test_gpu_graphs.py",
    "tests/gpu/test_gpu_channels.py",
    "tests/gpu/test_gpu_failures.py",
    "tests/gpu/test_gpu_places.py",
    "tests/gpu/test_gpu_order.py",
    "tests/gpu/test_gpu_frameworks.py",
    "tests/gpu/test_gpu_memory.py",
    "tests/gpu/test_gpu_lifecycle.py",
    "tests/reshard/test_reshard.py",
    "tests/elastic/test_surviving.py",
    "tests/weights/test_feed_on_gpus.py",
    "tests/test_pipeline_examples.py",
    "tests/test_sequence.py",
    "tests/test_docs.py",
    "tests/gpu/test_gpu_settings.py",
)
BENCHMARK = "benchmark"  # which runs alone
PROGRAMS = EXAMPLES | {BENCHMARK: ("nccl", ("benchmarks/gpu.py", "--rounds", "7", "--trips", "4"))}
ALL = (*EXAMPLES, *TEST_FILES, BENCHMARK)


def needs_nccl(step: str) -> bool:
    return step in PROGRAMS and PROGRAMS[step][0] in ("nccl", "torch")


def command(step: str, tests: Sequence[str] = ()) -> tuple[list[str], dict[str, str]]:
    """Gives the step's command, and the variables that it adds. `tests` narrows a file's."""
    if step not in PROGRAMS:
        options = ["-v", "-rfEs", "--tb=short", "--color=no", "-p", "no:cacheprovider", "-m", "gpu"]
        return [sys.executable, "-m", "pytest", *options, *(tests or [step])], {}
    backend, arguments = PROGRAMS[step]
    if backend is None:
        return [sys.executable, *arguments], {"COMMLIB_DEVICE": "cuda"}
    launcher = [sys.executable, "-m", "commlib", "run", "-n", "2"]
    return [*launcher, *arguments], {"COMMLIB_BACKEND": backend, "COMMLIB_DEVICE": "cuda"}


def named(text: str) -> str:
    """Takes a step from the command line, where a file's path starts at the caller's folder."""
    if text in ALL:
        return text
    if not (path := Path(text).resolve()).is_file():
        raise ValueError(text)
    return str(path.relative_to(ROOT) if path.is_relative_to(ROOT) else path)
