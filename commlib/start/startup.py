"""`init` and `wrap`."""

from __future__ import annotations

import os
from dataclasses import replace
from numbers import Integral
from typing import Any

from commlib.communicator import Communicator, Regrouping
from commlib.config import Config, ConfigSource, resolve
from commlib.eager import eager
from commlib.errors import BackendUnavailable, ConfigError
from commlib.start import joining, launch, listening, registry, shrinking, watchdog
from commlib.start.exit_hooks import HOOKS
from commlib.start.launch import Launch
from commlib.start.opening import Opening

Regrouping.listen, Regrouping.connect = listening.listen, joining.connect
Regrouping.shrink = shrinking.shrink


@eager
def init(
    backend: str | None = None,
    *,
    config: ConfigSource | None = None,
    address: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    **options: Any,
) -> Communicator:
    """Connects the job's ranks, and returns their `Communicator`. Every rank calls it.

    Start the ranks with `commlib run -n 2 script.py`, mpirun, torchrun or srun. Under plain
    `python` the job has one rank. With `address`, `rank` and `world_size`, the launcher is ignored,
    and rank 0 listens at that "host:port".

    `backend` is "mpi", "torch", "nccl", "local" or a plug-in's name; by default the launcher
    decides. `options` are the other fields of `Config`. `config` is a `Config`, a mapping, or the
    path of a TOML, JSON or YAML file. Arguments beat COMMLIB_* variables, which beat `config`.

    Raises `ConfigError` for a wrong option or launcher's variable, `BackendUnavailable` if a
    package is missing, and `CommTimeout` if a rank never joins. While the communicator is open, an
    uncaught exception or a non-zero `sys.exit` ends the whole job.
    """
    by_hand = not (address is None and rank is None and world_size is None)
    here = _given(address, rank, world_size) if by_hand else launch.detect()
    hooked = here.shared is None
    if hooked:
        HOOKS.add()
    try:
        settings = resolve(config, {"backend": backend, **options})
        if settings.backend != "local" or here.world_size != 1:
            here = _whole_world(here, settings)
        if hooked and here.world_size == 1:
            hooked = False
            HOOKS.release(False)
        name, host = backends_for(settings, here.launcher)
        comm = Opening(name, host, settings, here, here.shared).run()
    except BaseException:
        if hooked:
            HOOKS.release(here.world_size != 1)
        raise
    if hooked:
        comm._session.on_release = HOOKS.release
        if here.launcher == "srun" and settings.on_peer_loss == "fail":
            HOOKS.step = os.environ.get("SLURM_STEP_ID")
    return comm


def backends_for(settings: Config, launcher: str) -> tuple[str, str]:
    """Gives the backend, and the host backend."""
    default = registry.default_for(launcher)
    name, host = (default if n == "auto" else n for n in (settings.backend, settings.host_backend))
    if launcher == "address" and "mpi" in (name, host if name != "torch" else None):
        raise ConfigError("backend 'mpi' needs mpirun or srun, so it cannot meet at an address")
    return name, host


def _given(address: Any, rank: Any, size: Any) -> Launch:
    given = {"address": address, "rank": rank, "world_size": size}
    if missing := [name for name, value in given.items() if value is None]:
        raise ConfigError(f"address, rank and world_size go together; {missing[0]} is missing")
    if not all(isinstance(n, Integral) and not isinstance(n, bool) for n in (rank, size)):
        raise ConfigError(f"rank and world_size must be integers, not {rank!r} and {size!r}")
    if not 0 <= rank < size:
        raise ConfigError(f"rank={rank} does not fit world_size={size}")
    return Launch("address", int(rank), int(size), None, False, launch.parse_address(address))


def _whole_world(here: Launch, settings: Config) -> Launch:
    """Makes sure that no rank runs alone while anything says that there are others."""
    if not here.world_size:
        here = replace(here, world_size=_size_from_mpi(here, settings.timeout))
    whole = launch.widened(here)
    launch.check(whole)
    return whole


def _size_from_mpi(here: Launch, seconds: float) -> int:
    advice = (
        f"{here.evidence} says that an MPI launcher started this process, but not with how many. "
        "Set RANK and WORLD_SIZE, or give mpi4py that launcher's own MPI library"
    )
    try:
        with watchdog.watching("starting MPI", here.rank, 0, seconds, ""):
            world = registry.installed()["mpi"].load().library().COMM_WORLD
    except BackendUnavailable as error:
        raise ConfigError(f"{advice}. {error}") from None
    if world.rank != here.rank or world.size < launch.least_size():
        raise ConfigError(f"{advice}: its present one sees rank {world.rank} of {world.size}")
    return int(world.size)


@eager
def wrap(group: object, **options: Any) -> Communicator:
    """Returns a `Communicator` of the ranks of `group`. Every member of `group` calls it.

    `group` is an mpi4py communicator, a torch process group, or one axis of a DeviceMesh; anything
    else raises `UsageError`. `options` are `init`'s. commlib uses a private copy of `group`, so
    closing the communicator leaves `group` working.
    """
    is_on_mpi = getattr(group, "mpi_ranks", None) is not None  # see `commlib.torch_backend`
    owner = "mpi" if is_on_mpi else registry.owner_of(group)
    settings = resolve(options.pop("config", None), options)
    # The group decides the transport, so a backend that the environment chose does not apply.
    name = (
        owner if options.get("backend") is None or settings.backend == "auto" else settings.backend
    )
    here = launch.detect()
    if here.launcher == "address" or not here.world_size:
        here = Launch(local_rank=here.local_rank, one_host=False)
    return Opening(name, owner, settings, here, group).run()
