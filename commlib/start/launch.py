"""Who started this process, and which rank it is."""

from __future__ import annotations

import os
import re
import sys
import threading
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from commlib.errors import ConfigError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Launch:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1  # 0 if only the MPI library knows
    local_rank: int | None = None
    one_host: bool = True
    address: tuple[str, int] | None = None
    shared: Any = None  # between the threads of one process
    evidence: str = field(default="", compare=False)  # the variables, for an error
    other_hosts: tuple[str, ...] = ()  # further addresses of the host in `address`


THREAD = threading.local()  # `launch` is set in threads that are ranks
SPAWNED: list[Launch] = []  # holds this process's, if `spawn` started it

# Launchers nest, so the innermost comes first: (launcher, rank, size, local rank, local size).
_FAMILIES = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("mpirun", *(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    ("mpirun", "PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH, Intel MPI
    ("mpirun", "PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # the same, with -pmi-port
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
    ("mpirun", "PMIX_RANK", "", "", ""),  # which Open MPI and srun set too
)
# What new local ranks must not inherit.
VARIABLES = {name for _, *names in _FAMILIES for name in names if name}
VARIABLES |= {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "PMI_FD", "PMI_PORT"}


def parse_address(address: object, least_port: int = 1) -> tuple[str, int]:
    found = isinstance(address, str) and re.fullmatch(r"(\[.+\]|[^:/\s]+):([0-9]{1,5})", address)
    if not found or not least_port <= int(found[2]) < 1 << 16:
        raise ConfigError(
            f'address must be "host:port", with a port from {least_port} to 65535, not {address!r}'
        )
    return found[1].strip("[]"), int(found[2])


def _number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    if text and not (text.isascii() and text.isdigit()):
        raise ConfigError(f"the launcher's variable {name} must be a whole number, not {text!r}")
    return int(text) if text else None


def _first_host(nodelist: str) -> str:
    """The first name in a list such as "gpu[03-05,09],cpu1"."""
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", nodelist)
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", first[0]) if first else ""


def _is_interactive_shell(env: Mapping[str, str]) -> bool:
    """Only one task of `srun --pty` stays. A step or batch started from it inherits its mark."""
    if not env.get("SLURM_PTY_PORT") or _number(env, "SLURM_PROCID"):
        return False
    try:
        status = Path(f"/proc/{_number(env, 'SLURM_TASK_PID')}/stat").read_text()
        _, parent, _, _, terminal, *_ = status.rpartition(")")[2].split()
        return terminal != "0" or b".batch]" in Path(f"/proc/{parent}/cmdline").read_bytes()
    except OSError:
        raise ConfigError(
            "SLURM_PTY_PORT says that this is one interactive shell, but SLURM_STEP_NUM_TASKS that "
            "it is one of several ranks. Unset whichever is wrong"
        ) from None


def _read(env: Mapping[str, str], launcher: str, *names: str) -> Launch | None:
    if not env.get(names[0]) or (launcher != "mpirun" and not env.get(names[1])):
        return None
    rank, size, local_rank, local_size = (_number(env, name) for name in names)
    if rank is None or (size is not None and rank >= size):
        raise ConfigError(f"{names[0]}={rank} does not fit {names[1]}={size}")
    if names[0] == "PMI_RANK" and local_rank is None and "SLURM_STEP_NODELIST" in env:
        return None  # srun --mpi=pmi2, which says more through its own variables
    host, port = env.get("MASTER_ADDR", ""), _number(env, "MASTER_PORT")
    one_host = size is not None and size in (1, local_size)
    one_host |= local_size is None and host in _LOOPBACK
    if launcher == "srun":
        if size != 1 and _is_interactive_shell(env):
            return None
        one_host = size == 1 or env.get("SLURM_STEP_NUM_NODES") == "1"
        host = host or (
            _LOOPBACK[1] if one_host else _first_host(env.get("SLURM_STEP_NODELIST", ""))
        )
        step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
        port = port or 20000 + zlib.crc32(step.encode()) % 10000
    evidence = " and ".join(f"{name}={env[name]}" for name in names[:2] if env.get(name))
    address = (host, port) if host and port else None
    return Launch(launcher, rank, size or 0, local_rank, one_host, address, None, evidence)


def _launches(env: Mapping[str, str]) -> list[Launch]:
    found = [launch for family in _FAMILIES if (launch := _read(env, *family))]
    if "SLURM_PROCID" in env or any(launch.launcher != "torchrun" for launch in found[:-1]):
        return [launch for launch in found if not launch.evidence.startswith("PMIX")]
    return found


def detect() -> Launch:
    """Gives the innermost launcher's facts. `check` says whether to trust them."""
    launch: Launch | None = getattr(THREAD, "launch", None)
    if launch is not None or SPAWNED:
        return launch or SPAWNED[0]
    inner, *outer = _launches(os.environ) or [Launch(local_rank=_number(os.environ, "LOCAL_RANK"))]
    if not outer or inner.launcher == "srun" or "TORCHELASTIC_RUN_ID" in os.environ:
        return inner
    if inner.rank != outer[0].rank or inner.world_size not in (0, outer[0].world_size):
        return inner
    if inner.launcher == "mpirun":
        return (
            inner if outer[0].launcher == "srun" else replace(inner, world_size=outer[0].world_size)
        )
    # A job script has copied the real launcher's rank and size, which may be all that it gave.
    local_rank = outer[0].local_rank if inner.local_rank is None else inner.local_rank
    return replace(
        inner if inner.address else outer[0], local_rank=local_rank, one_host=outer[0].one_host
    )


def of_mpirun() -> Launch | None:
    """Gives what mpirun says of this process, unless another launcher has started it since."""
    if "TORCHELASTIC_RUN_ID" in os.environ or SPAWNED:
        return None
    return next((each for each in _launches(os.environ) if each.launcher == "mpirun"), None)


def least_size() -> int:
    """Gives the most ranks that any launcher says there are on this host."""
    return max(_number(os.environ, family[-1]) or 1 for family in _FAMILIES[1:])


def check(here: Launch) -> None:
    """Refuses variables that contradict the launch, or that give only half of one."""
    env = os.environ
    if here.launcher in ("threads", "address"):
        return
    by_hand = here.evidence.startswith("RANK") and "TORCHELASTIC_RUN_ID" not in env
    for other in _launches(env):
        # Only a nested launcher can give each of MPI's ranks several, or another number.
        clashes = by_hand and other.launcher == "mpirun" and other.world_size >= here.world_size
        clashes &= (other.rank, other.world_size) != (here.rank, here.world_size)
        if clashes or (here.world_size == 1 and (other.world_size > 1 or other.rank)):
            raise ConfigError(
                f"the launchers' variables disagree: {here.evidence}, but {other.evidence}. "
                'Unset those that are not this job\'s, or pass backend="local" to run alone'
            )
    if here.launcher == "none" and (_number(env, "RANK") or (_number(env, "WORLD_SIZE") or 1) > 1):
        given, missing = ("RANK", "WORLD_SIZE") if env.get("RANK") else ("WORLD_SIZE", "RANK")
        raise ConfigError(
            f"{given}={env[given]} says that this process is one of several, but {missing} is not "
            f'set. Set it, unset {given}, or pass backend="local" to run alone'
        )


def widened(here: Launch) -> Launch:
    """Gives the program's own torch or MPI world instead, if it has started a larger one."""
    if here.launcher in ("threads", "address"):
        return here
    dist, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        world = mpi.COMM_WORLD
        if world.size > here.world_size:
            here = Launch("mpirun", world.rank, world.size, None, False)
    has_torch = dist is not None and dist.is_available() and dist.is_initialized()
    if dist and has_torch and dist.get_world_size() > here.world_size:
        here = Launch("torchrun", dist.get_rank(), dist.get_world_size(), None, False)
    return here
