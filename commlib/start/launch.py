"""Who started this process, and which rank it is."""

from __future__ import annotations

import os
import re
import threading
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from commlib.errors import ConfigError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Launch:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    one_host: bool = True
    address: tuple[str, int] | None = None
    shared: Any = None  # between the threads of one process


THREAD = threading.local()  # `launch` is set in threads that are ranks


def _number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    if text and not (text.isascii() and text.isdigit()):
        raise ConfigError(f"the launcher's variable {name} must be a whole number, not {text!r}")
    return int(text) if text else None


def _first_host(nodelist: str) -> str:
    """The first name in a list such as "gpu[03-05,09],cpu1"."""
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", nodelist)
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", first[0]) if first else ""


# Launchers nest, so the innermost comes first: (launcher, rank, size, local rank, local size).
_FAMILIES = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("mpirun", *(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    ("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)


def detect() -> Launch:
    launch: Launch | None = getattr(THREAD, "launch", None)
    if launch is not None:
        return launch
    env = os.environ
    for launcher, *names in _FAMILIES:
        if not (env.get(names[0]) and env.get(names[1])):
            continue
        rank, size, local_rank, local_size = (_number(env, name) for name in names)
        if rank is None or size is None or rank >= size:
            raise ConfigError(f"{names[0]}={rank} does not fit {names[1]}={size}")
        host, port = env.get("MASTER_ADDR", ""), _number(env, "MASTER_PORT")
        one_host = size in (1, local_size) or (local_size is None and host in _LOOPBACK)
        if names[0] == "PMI_RANK" and local_rank is None and "SLURM_STEP_NODELIST" in env:
            continue  # srun --mpi=pmi2, which says more through its own variables
        if launcher == "srun":
            one_host = size == 1 or env.get("SLURM_STEP_NUM_NODES") == "1"
            host = host or _first_host(env.get("SLURM_STEP_NODELIST", ""))
            step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
            port = port or 20000 + zlib.crc32(step.encode()) % 10000
        address = (host, port) if host and port else None
        return Launch(launcher, rank, size, local_rank, one_host, address)
    return Launch(local_rank=_number(env, "LOCAL_RANK"))
