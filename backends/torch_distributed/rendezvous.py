"""Finding the store through which ranks meet, and waiting there until all have come."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed

from commlib.errors import CommTimeout, ConfigError, PeerError, UsageError
from commlib.protocol import Job

from .. import mpi

dist: Any = torch.distributed  # much of what is needed here has no annotations
LOOPBACK = "127.0.0.1"

_stores: dict[tuple[str, int] | None, Any] = {}  # a process keeps its store for later calls of init


@dataclass(frozen=True)
class Meeting:
    store: Any  # private to one communicator
    rank: int
    world_size: int
    one_host: bool
    timeout: timedelta


def _pause(start: float, job: Job, rank: int, who: str) -> None:
    waited = time.monotonic() - start
    if waited > job.timeout:
        raise CommTimeout(f"rank {rank}: start-up timed out after {job.timeout:g} s. {who}")
    time.sleep(min(0.001 + waited / 8, 0.1))


def _serve(job: Job, port: int, timeout: timedelta) -> Any:
    try:
        # The store's own socket would listen on every interface.
        listener = socket.create_server((LOOPBACK, port)) if job.one_host else None
        return dist.TCPStore(
            LOOPBACK,
            port if listener is None else listener.getsockname()[1],
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=None if listener is None else listener.detach(),
        )
    except (OSError, RuntimeError) as error:
        raise ConfigError(
            f"rank 0 cannot listen on port {port}; set MASTER_PORT: {error}"
        ) from None


def _connect(job: Job, host: str, port: int, timeout: timedelta) -> Any:
    start = time.monotonic()
    while True:  # TCPStore's own retries ignore Ctrl-C
        with suppress(OSError), socket.create_connection((host, port), 1):
            break
        _pause(start, job, job.rank, f"Rank 0 never joined: nothing listens at {host}:{port}.")
    return dist.TCPStore(host, port, is_master=False, timeout=timeout)


def _launchers_store(job: Job, timeout: timedelta) -> Any:
    if job.address is None:
        if job.launcher != "mpirun":
            raise ConfigError("RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not")
        world = mpi.world(job)
        store = None if job.rank else _serve(job, 0, timeout)
        address = bytearray(
            (f"{socket.gethostname()} {store.port}" if store else "").ljust(300), "ascii"
        )
        with job.watchdog("sharing rank 0's address"):
            world.Bcast(address)
        name, number = address.decode().split()
        return store or _connect(job, LOOPBACK if job.one_host else name, int(number), timeout)
    host, port = job.address
    if job.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _connect(job, host, port, timeout)
    if job.rank == 0:
        return _serve(job, port, timeout)
    return _connect(job, LOOPBACK if job.one_host else host, port, timeout)


def _store(job: Job, timeout: timedelta) -> tuple[Any, int, int]:
    group = job.group
    if job.launcher == "threads":
        return group.setdefault("store", dist.HashStore()), job.rank, job.world_size
    if group is not None:
        if isinstance(group, dist.device_mesh.DeviceMesh):
            if group.ndim != 1:
                raise UsageError('wrap takes one axis of a DeviceMesh, as in wrap(mesh["dp"])')
            group = group.get_group()
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(f"backend 'torch' can wrap only a torch process group: {group!r}")
        return group.get_group_store(), group.rank(), group.size()
    if job.world_size == 1:
        return dist.HashStore(), 0, 1
    if job.address not in _stores:
        # A trainer that started torch.distributed itself has taken the port.
        taken = dist.is_initialized() and dist.get_world_size() == job.world_size
        _stores[job.address] = (
            dist.group.WORLD.get_group_store() if taken else _launchers_store(job, timeout)
        )
    return _stores[job.address], job.rank, job.world_size


def _host() -> str:
    """Containers may share a name and yet not a loopback interface."""
    network = "/proc/self/ns/net"
    return f"{socket.gethostname()}/{os.stat(network).st_ino if os.path.exists(network) else ''}"


def meet(job: Job) -> Meeting:
    timeout = timedelta(seconds=min(job.timeout, 1e6))
    try:
        store, rank, size = _store(job, timeout)
        # torchrun's store outlives a restart, and any store outlives a communicator.
        store = dist.PrefixStore(f"commlib/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        store = dist.PrefixStore(str(store.add(f"starts/{rank}", 1)), store)
        store.set(f"host/{rank}", _host())
        keys, start = [f"host/{peer}" for peer in range(size)], time.monotonic()
        while not store.check(keys):
            late = time.monotonic() - start > job.timeout - 0.2
            missing = [str(r) for r, key in enumerate(keys) if late and not store.check([key])]
            _pause(start, job, rank, f"Rank {', '.join(missing)} never joined.")
        return Meeting(store, rank, size, len(set(store.multi_get(keys))) == 1, timeout)
    except dist.DistError as error:
        raise PeerError(
            f"rank {job.rank}: rank 0's store went away in start-up. {job.absent()}"
        ) from error
