"""Builds commlib from the checkout into a folder of its own, with no network.

It imports nothing of commlib's, and changes nothing in the environment that runs it.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from gpu_check import processes
from gpu_check.processes import ROOT, Run

_EXTRAS = ("mpi", "testing")
_FOR_EXAMPLES = ("transformers>=5",)
_LEFT_OUT = (".*", "build", "dist", "*.egg-info", "__pycache__", "_built", "*.so", "*.whl")
_PIP = (sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-cache-dir")


def is_installed() -> bool:
    """True if this environment runs the checkout's own code, as after scripts/setup."""
    origin = getattr(find_spec("commlib"), "origin", None)
    is_registered = any(True for _ in distributions(name="commlib"))
    return is_registered and origin is not None and Path(origin).parents[1] == ROOT


def _requirements() -> list[str]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    extras = [each for extra in _EXTRAS for each in project["optional-dependencies"][extra]]
    return [*settings["build-system"]["requires"], *project["dependencies"], *extras]


def _add_missing(needs: Sequence[str], folder: Path, wheels: Path | None) -> None:
    """Installs whatever the environment lacks, or has too old. pip names what it cannot find."""
    search = ["--find-links", str(wheels)] if wheels else []
    plan = [*_PIP, *search, "--dry-run", "--report", "-", *needs]
    found = json.loads(subprocess.run(plan, check=True, stdout=subprocess.PIPE).stdout)
    if files := [each["download_info"]["url"] for each in found["install"]]:
        subprocess.run([*_PIP, "--no-deps", "--target", str(folder), *files], check=True)


def _build(folder: Path, wheels: Path | None) -> None:
    """Leaves a copy of the checkout whose `commlib` is the built one, which all steps import."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*_LEFT_OUT), dirs_exist_ok=True)
    needs, packages = _requirements(), folder.with_name("packages")
    try:
        _add_missing([*needs, *_FOR_EXAMPLES], packages, wheels)
    except subprocess.CalledProcessError:
        print("Trying again without the examples' packages.")
        _add_missing(needs, packages, wheels)
    options = ["--no-deps", "--no-build-isolation", "--upgrade", "--target", str(folder)]
    subprocess.run([*_PIP, *options, str(folder)], check=True)
    for leftover in folder.glob("*.egg-info"):
        shutil.rmtree(leftover)


def paths(work: Path) -> list[str]:
    """Where `install` puts commlib, and then the packages that it needs."""
    return [str(work / "checkout"), str(work / "packages")]


def install(work: Path, wheels: Path | None, environment: Mapping[str, str], seconds: float) -> Run:
    checkout, packages = paths(work)
    command = [sys.executable, "-m", __name__, checkout, *([str(wheels)] if wheels else [])]
    return processes.run(command, processes.with_paths(environment, packages), seconds, work)


if __name__ == "__main__":
    try:
        _build(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
    except subprocess.CalledProcessError:
        sys.exit("commlib was not built. If pip lacks a package, name its folder with --wheels.")
