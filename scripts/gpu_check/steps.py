"""What is run, in order of importance."""

from __future__ import annotations

import sys
from pathlib import Path

from commlib.start import mpirun

TEST_FILES = (
    "tests/gpu/test_gpu_messages.py",
    "tests/gpu/test_gpu_jax.py",
    "tests/gpu/test_gpu_collectives.py",
    "tests/gpu/test_gpu_torch_backend.py",
    "tests/gpu/test_gpu_graphs.py",
    "tests/gpu/test_gpu_channels.py",
    "tests/gpu/test_gpu_failures.py",
    "tests/gpu/test_gpu_order.py",
    "tests/gpu/test_gpu_frameworks.py",
    "tests/gpu/test_gpu_memory.py",
    "tests/gpu/test_gpu_lifecycle.py",
    "tests/reshard/test_reshard.py",
    "tests/elastic/test_surviving.py",
    "tests/test_pipeline_examples.py",
    "tests/test_sequence.py",
    "tests/test_docs.py",
    "tests/gpu/test_gpu_settings.py",
)
_PIPELINE = ("examples/pipeline_finetune.py", "--tiny")
# Each is a script on two ranks, with its backend. They run after the tests, and alone.
PROGRAMS = {
    "pipeline-nccl": ("nccl", _PIPELINE),
    "pipeline-torch": ("torch", _PIPELINE),
    "benchmark": ("nccl", ("benchmarks/gpu.py", "--rounds", "7", "--trips", "4")),
}


def needs_torch(step: str) -> bool:
    return step in PROGRAMS and PROGRAMS[step][1] == _PIPELINE


def command(step: str) -> tuple[list[str], dict[str, str]]:
    """Gives the step's command, and the variables that it adds."""
    if step in PROGRAMS:
        backend, arguments = PROGRAMS[step]
        variables = {"COMMLIB_BACKEND": backend, "COMMLIB_DEVICE": "cuda"}
        return [*mpirun.command(2), sys.executable, *arguments], variables
    options = ["-v", "-rfEs", "--tb=short", "--color=no", "-p", "no:cacheprovider", "-m", "gpu"]
    return [sys.executable, "-m", "pytest", *options, step], {}


def named(text: str) -> str:
    """Takes a step from the command line, where a file's path starts at the caller's folder."""
    if text in PROGRAMS or text in TEST_FILES:
        return text
    if not Path(text).is_file():
        raise ValueError(text)
    return str(Path(text).resolve())
