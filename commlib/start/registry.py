"""Finding backends, ours and vendors' alike, through the `commlib.backends` entry points."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from commlib.config import nearest
from commlib.errors import BackendUnavailable, ConfigError, UsageError
from commlib.protocol import Job, MeetingPlace, P2PBackend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# What "auto" means under each launcher: the first backend whose package is installed.
_DEFAULTS = {
    "mpirun": (("mpi", "mpi4py"), ("torch", "torch")),
    "torchrun": (("torch", "torch"),),
    "srun": (("torch", "torch"), ("mpi", "mpi4py")),
    "address": (("torch", "torch"),),
    "threads": (("local", "commlib"),),
    "none": (("local", "commlib"),),
}
_WRAPPERS = {"mpi4py": "mpi", "torch": "torch"}  # by the package that made the group
_METHODS = ("isend", "irecv", "idle", "close", "abort", "rank", "world_size")


@cache
def installed() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow to import

    return {point.name.lower(): point for point in entry_points(group="commlib.backends")}


def default_for(launcher: str) -> str:
    choices = _DEFAULTS[launcher]
    return next((name for name, package in choices if find_spec(package)), choices[0][0])


def owner_of(group: object) -> str:
    for kind in type(group).__mro__:
        if (name := _WRAPPERS.get(kind.__module__.partition(".")[0])) is not None:
            return name
    raise UsageError(
        f"wrap takes an mpi4py communicator or a torch process group, not {group!r}. "
        "Only the group's members may call it"
    )


def check_name(name: str, option: str) -> None:
    if name != "auto" and name not in installed():
        raise ConfigError(
            f"{option} {name!r} is not installed{nearest(name, [*installed(), 'auto'])}"
        )


def meeting_place(*names: str, host: str) -> MeetingPlace:
    """Asks the first of these backends that has one."""
    starts = [installed()[name].load() for name in names]
    place: MeetingPlace = next(s for s in starts if hasattr(s, "meeting_place")).meeting_place(host)
    return place


def start(name: str, job: Job) -> P2PBackend:
    try:
        backend: P2PBackend = installed()[name].load()(job)
    except ImportError as error:
        raise BackendUnavailable(f"backend {name!r} cannot be imported: {error}") from error
    if missing := [method for method in _METHODS if not hasattr(backend, method)]:
        raise BackendUnavailable(f"backend {name!r} is not a P2PBackend: it lacks {missing}")
    return backend
