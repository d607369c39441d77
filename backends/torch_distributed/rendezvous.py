"""Finding the store through which ranks meet, and waiting there until all have come."""

from __future__ import annotations

import ipaddress
import os
import socket
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from commlib.errors import CommTimeout, ConfigError, PeerError, UsageError
from commlib.protocol import Job

from .. import mpi
from .stores import LOOPBACK, SERVERS, Server, dist, is_own

_CONNECT_SECONDS = 30.0  # once every rank has come to an address
_NOTICE_SECONDS = 0.5  # for the others to read a refusal, before rank 0's store goes
# A process keeps its launcher's store, and any server of it, for later calls of init.
_stores: dict[tuple[str, int] | None, tuple[Any, Server | None]] = {}


@dataclass(frozen=True)
class Meeting:
    store: Any  # private to one communicator
    server: Server | None  # which lives as long as this does
    rank: int
    world_size: int
    one_host: bool
    host: str | None  # the address for gloo, or None to let it choose
    timeout: timedelta


class _Clock:
    def __init__(self, job: Job) -> None:
        self._job, self._start = job, time.monotonic()

    def is_late(self) -> bool:
        return time.monotonic() - self._start > self._job.timeout

    def timeout(self, rank: int, who: str) -> CommTimeout:
        return CommTimeout(f"rank {rank}: start-up timed out after {self._job.timeout:g} s. {who}")

    def pause(self) -> None:
        self._job.check()
        time.sleep(min(0.0005 + (time.monotonic() - self._start) / 16, 0.05))


def _answers(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def _connect(job: Job, host: str, port: int, clock: _Clock, timeout: timedelta) -> Any:
    while not _answers(host, port):  # TCPStore's own retries ignore Ctrl-C
        if clock.is_late():
            raise clock.timeout(job.rank, f"Rank 0 never joined: nothing listens at {host}:{port}.")
        clock.pause()
    return dist.TCPStore(host, port, is_master=False, timeout=timeout)


def _address_over_mpi(job: Job) -> tuple[str, int, Server | None]:
    world = mpi.world(job)
    server = None if job.rank else Server(LOOPBACK if job.one_host else None)
    text = f"{LOOPBACK if job.one_host else socket.gethostname()} {server.port}" if server else ""
    address = bytearray(text.ljust(300), "ascii")
    with job.watchdog("sharing rank 0's address"):
        world.Bcast(address)
    host, port = address.decode().split()
    return host, int(port), server


def _launchers_address(job: Job) -> tuple[str, int, Server | None]:
    if job.address is None:
        if job.launcher != "mpirun":
            raise ConfigError("RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not")
        return _address_over_mpi(job)
    host, port = job.address
    # A program may have pointed the variables away from the store of torchrun's agent.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and _answers(host, port):
        return host, port, None
    if job.one_host and not is_own(host):
        host = LOOPBACK
    return host, port, None if job.rank else Server(host if job.one_host else None, port, True)


def _wrapped(group: Any) -> Any:
    if isinstance(group, dist.device_mesh.DeviceMesh):
        if group.ndim != 1:
            raise UsageError('wrap takes one axis of a DeviceMesh, as in wrap(mesh["dp"])')
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"backend 'torch' can wrap only a torch process group: {group!r}")
    return group


def _store(job: Job, clock: _Clock, timeout: timedelta) -> tuple[Any, Server | None]:
    if job.launcher == "address":
        assert job.address is not None
        host, port = job.address
        server = None if job.rank else SERVERS.get(port) or Server(host, port)
        return _connect(job, host, port if server is None else server.port, clock, timeout), server
    if job.launcher == "threads":
        return job.group.setdefault("store", dist.HashStore()), None
    if job.wrapping:
        return _wrapped(job.group).get_group_store(), None
    if job.world_size == 1:
        return dist.HashStore(), None
    # A trainer that started torch.distributed itself has taken the port.
    is_taken = dist.is_initialized() and dist.get_world_size() == job.world_size
    if is_taken and job.address not in _stores:
        return dist.group.WORLD.get_group_store(), None
    if job.address not in _stores:
        host, port, server = _launchers_address(job)
        _stores[job.address] = _connect(job, host, port, clock, timeout), server
    return _stores[job.address]


def _host() -> str:
    """Containers may share a name and yet not a loopback interface."""
    network = "/proc/self/ns/net"
    return f"{socket.gethostname()}/{os.stat(network).st_ino if os.path.exists(network) else ''}"


def _claim(store: Any, rank: int, size: int) -> None:
    """With no launcher, nothing else checks that the ranks make up one world."""
    own, process = f"{size}, as rank {rank} says", f"{os.getpid()} on {socket.gethostname()}"
    first = store.compare_set("size", "", own).decode()
    if int(first.partition(",")[0]) != size:
        store.set("refusal", f"world_size is both {first}, and {own}")
    elif (holder := store.compare_set(f"rank/{rank}", "", process).decode()) != process:
        store.set("refusal", f"rank {rank} is given twice: to process {holder}, and to {process}")


def _roll_call(store: Any, rank: int, size: int, clock: _Clock) -> list[bytes]:
    """Gives each rank's entry: a random word, and its host.

    A store outlives a communicator, and torchrun's outlives a restart, so it may hold entries of
    ranks that are gone. Rank 0 posts the entries that it sees, until every rank has signed those.
    """
    own = f"{os.urandom(8).hex()} {_host()}".encode()
    store.set(f"entry/{rank}", own)
    keys = [f"entry/{peer}" for peer in range(size)]
    entries: list[bytes] = []
    signatures: list[str] = []
    while True:
        if store.check(["refusal"]):
            refusal = ConfigError(store.get("refusal").decode())
            time.sleep(0 if rank else _NOTICE_SECONDS)
            raise refusal
        if rank == 0 and store.check(keys):
            store.set("roll", b"\n".join(store.multi_get(keys)))
        roll = store.get("roll") if store.check(["roll"]) else b""
        if own in (listed := roll.split(b"\n")) and listed != entries:
            entries = listed
            signatures = [f"signed/{listed[0][:16].decode()}/{peer}" for peer in range(size)]
            signatures = [f"{key}/{zlib.crc32(roll)}" for key in signatures]
            store.set(signatures[rank], "yes")
        if signatures and store.check(signatures):
            return entries
        if clock.is_late():
            missing = [str(r) for r, key in enumerate(signatures or keys) if not store.check([key])]
            raise clock.timeout(rank, f"Rank {', '.join(missing or '0')} never joined.")
        clock.pause()


def _route_to(host: str, port: int) -> str | None:
    """Gives this host's address on the way to another, unless that stays on loopback."""
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # which sends nothing
        own: str = probe.getsockname()[0]
    return None if ipaddress.ip_address(own).is_loopback else own


def _meet_once(job: Job, clock: _Clock) -> Meeting:
    rank, size, by_address = job.rank, job.world_size, job.launcher == "address"
    if job.wrapping:
        rank, size = _wrapped(job.group).rank(), _wrapped(job.group).size()
    timeout = timedelta(seconds=min(job.timeout, _CONNECT_SECONDS if by_address else 1e6))
    whole, server = _store(job, clock, timeout)
    store = dist.PrefixStore("commlib", whole)
    if by_address:
        _claim(store, rank, size)
    entries = [entry.decode().partition(" ") for entry in _roll_call(store, rank, size, clock)]
    one_host = len({host for _, _, host in entries}) == 1
    host = LOOPBACK if one_host else _route_to(whole.host, whole.port) if by_address else None
    private = dist.PrefixStore(entries[0][0], store)
    return Meeting(private, server, rank, size, one_host, host, timeout)


def meet(job: Job) -> Meeting:
    clock = _Clock(job)
    while True:
        try:
            return _meet_once(job, clock)
        except dist.DistError as error:
            # At an address, that may have been the store of rank 0's last communicator.
            if job.launcher != "address" or clock.is_late():
                raise PeerError(
                    f"rank {job.rank}: rank 0's store went away in start-up. {job.absent()}", rank=0
                ) from error
        clock.pause()
