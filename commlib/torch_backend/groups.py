"""The groups that torch makes with this backend, and the communicator of each."""

from __future__ import annotations

import multiprocessing
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
import torch.distributed

import commlib
from commlib.config import resolve
from commlib.eager import eager
from commlib.start import launch
from commlib.torch_backend.calls import Calls
from commlib.torch_backend.errors import for_torch

NAME = "commlib"
_M = TypeVar("_M", bound="_Member")
dist: Any = torch.distributed  # much of what is needed here has no annotations
_WORLD: list[commlib.Communicator] = []  # the default group's, while that has this backend


@eager
class _Member(Calls):
    """A rank's part in one group. `mpi_ranks` are the members' ranks in MPI, if MPI carries it."""

    mpi_ranks: list[int] | None = None

    def getBackendName(self) -> str:
        return NAME

    def shutdown(self) -> None:
        """torch calls this from `destroy_process_group`."""
        if self.comm in _WORLD:
            _WORLD.clear()
        settle_earlier = self.backlog.settler()
        try:
            self.comm.close()
        except commlib.CommError as error:
            raise for_torch(error, self.context) from None
        settle_earlier()

    def abort(self) -> None:
        self.comm.abort("its process group was aborted")
        self.shutdown()


class CpuBackend(_Member, torch._C._distributed_c10d.Backend):
    """A group's backend for CPU tensors, from torch 2.14 on. The dispatcher calls its methods."""

    # torch's own properties recurse without end on a subclass that does not replace them.
    supports_coalescing = supports_splitting = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False

    def __init__(self, rank: int, size: int) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, rank, size)


class Group(_Member, dist.ProcessGroup):  # type: ignore[misc]
    """A whole process group. torch calls its methods directly, without the dispatcher."""

    def __init__(self, store: Any, rank: int, size: int, backend: CpuBackend | None) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._store, self._name, self._description = store, "", ""
        self._backend = backend  # whose Python half torch does not keep alive
        # Even with no backend, this tells checkpoints that the group serves the CPU.
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


@cache
def _route_gathers_into_out() -> object:
    """Before torch 2.14, one operator that Inductor emits cannot reach a group written in Python.

    This kernel does what torch's own does, for any group, but calls the group from Python.
    """
    c10d: Any = torch._C._distributed_c10d

    def all_gather(input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> Any:
        group = c10d._resolve_process_group(group) if isinstance(group, str) else group
        c10d._register_work(out, group._allgather_base(out, input.contiguous()))
        return out

    library: Any = torch.library
    kernels = library.Library("_c10d_functional", "IMPL")
    kernels.impl("all_gather_into_tensor_out", all_gather, "CPU")
    return kernels  # which the cache keeps alive


def _all_match_mpirun(store: Any, rank: int, size: int) -> bool:
    """True if mpirun started every member itself, and gave each the rank that torch has."""
    here = launch.of_mpirun()
    matches = here is not None and here.rank == rank and here.world_size in (0, size)
    matches &= multiprocessing.parent_process() is None and find_spec("mpi4py") is not None
    store.set(f"mpirun/{rank}", str(matches))
    keys = [f"mpirun/{member}" for member in range(size)]
    return matches and set(store.multi_get(keys)) == {b"True"}


def _connect(store: Any, rank: int, size: int, seconds: float) -> commlib.Communicator:
    """Starts a communicator of its own for a group, over MPI where that is possible."""
    backend = resolve(None, {}).backend
    options: dict[str, Any] = {"timeout": seconds, "device": "cpu"}
    if backend == "mpi" or (backend == "auto" and _all_match_mpirun(store, rank, size)):
        comm = commlib.init("mpi", **options)
        if (comm.rank, comm.world_size) == (rank, size):
            return comm
        text = (
            f"torch calls this process rank {rank} of {size}, but MPI calls it rank {comm.rank} of "
            f"{comm.world_size}. Give torch the ranks of MPI, or set COMMLIB_BACKEND=torch"
        )
        comm.abort(text)
        comm.close()
        raise commlib.ConfigError(text)
    # A group with no backend tells `wrap` the store, the rank and the size.
    members = dist.ProcessGroup(dist.PrefixStore("transport", store), rank, size)
    is_plug_in = backend not in ("auto", "local", "nccl")
    return commlib.wrap(members, backend=backend if is_plug_in else None, **options)


def create(options: Any, _: object) -> Group | CpuBackend:
    """torch calls this on the members of each new group. The default group lists no ranks."""
    store, rank, size = options.store, options.group_rank, options.group_size
    ranks, seconds = list(options.global_ranks_in_group), options.timeout.total_seconds()
    is_default = not dist.is_initialized()
    context = f"\nThese ranks count within the process group of the global ranks {ranks}."
    context *= ranks != list(range(len(ranks)))
    is_part = bool(_WORLD) and not is_default
    try:
        comm = _WORLD[0].subgroup(ranks) if is_part else _connect(store, rank, size, seconds)
    except commlib.CommError as error:
        raise for_torch(error, context) from None
    if is_default:
        _WORLD[:] = [comm]
    mpi_ranks = None if comm.backend != "mpi" else ranks if is_part else list(range(size))

    def serving(member: _M) -> _M:
        member.set_up(comm, seconds, context)
        member.mpi_ranks = mpi_ranks
        return member

    if not hasattr(options, "process_group"):  # before torch 2.14
        _route_gathers_into_out()
        return serving(Group(store, rank, size, None))
    backend = serving(CpuBackend(rank, size))
    is_mixed = options.process_group.name() != "custom"  # as it has the type of any GPU's backend
    return backend if is_mixed else serving(Group(store, rank, size, backend))
