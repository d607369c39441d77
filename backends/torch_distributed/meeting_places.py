"""Finds the store through which a communicator's ranks meet, and has rank 0 serve it."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Any

from commlib.errors import CommTimeout, ConfigError, PeerError, UsageError
from commlib.interrupts import ignoring, never_free
from commlib.network import addresses, blocking, dialling
from commlib.network.addresses import LOOPBACK
from commlib.protocol import Job

from .. import mpi
from .sockets import Sockets
from .stores import Server, client, dist, server_at

_CONNECT_SECONDS = 30.0  # once every rank has come to an address
_CHILD_SECONDS = 2.0  # for a store that has just answered, in a start that may be called off
_NOTICE_SECONDS = 0.5  # for a rank to hear that the store's owner has died
_CUT_SECONDS = 0.2  # for a call to a healthy store to return, as torch logs one that is cut
_ADDRESS_BYTES = 1024
_FURTHER = (
    "Ranks dial each other at further ports that the system picks, so one open or forwarded port "
    "is not enough. Allow TCP between their hosts, both ways"
)
_LOCAL = ". No other host can reach loopback, so listen at 0.0.0.0 or at the host's own address"


class Wait:
    """The deadline of one start, which runs on a thread that `end` frees."""

    def __init__(self, job: Job) -> None:
        self.job, self._start = job, monotonic()
        self.timeout = timedelta(
            seconds=min(job.timeout, _CONNECT_SECONDS if job.launcher == "address" else 1e6)
        )
        self.rank = job.rank
        self.obstacle = "Rank 0's store does not answer."  # what a timeout would be blamed on
        self.sockets = Sockets()  # the connections to the store, if they are commlib's own
        self._ended: float | None = None

    def is_late(self, by: float = 0) -> bool:
        return monotonic() - self._start > self.job.timeout + by

    def timed_out(self, why: str) -> CommTimeout:
        text = f"start-up timed out after {self.job.timeout:g} s. {why}"
        return CommTimeout(f"rank {self.rank}: {text}")

    def check(self) -> None:
        """For the thread that does the work."""
        if self._ended is not None:
            raise PeerError("the start was called off")

    def oversee(self) -> None:
        """For the thread that waits. It leaves the other a moment to say more about a timeout."""
        self.job.check()
        if self.is_late(_NOTICE_SECONDS):
            raise self.timed_out(self.obstacle)

    def end(self) -> None:
        self._ended = self._ended or monotonic()
        is_cut = monotonic() - self._ended > _CUT_SECONDS and self.sockets.cut(connected=True)
        if is_cut and self.job.launcher != "address":
            _KEPT.pop(self.job.address, None)


@dataclass(frozen=True)
class Place:
    store: Any
    server: Server | None = None  # which lives as long as this does
    host: str | None = None  # the address at which this rank has reached the store
    sockets: Sockets | None = None


Address = tuple[list[str], int, Server | None]
# A process keeps its launcher's store, and any server of it, for later calls of init.
_KEPT: dict[tuple[str, int] | None, Place] = {}


def wrapped(group: Any) -> Any:
    if isinstance(group, dist.device_mesh.DeviceMesh):
        if group.ndim != 1:
            raise UsageError('wrap takes one axis of a DeviceMesh, as in wrap(mesh["dp"])')
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"backend 'torch' can wrap only a torch process group: {group!r}")
    return group


def existing(job: Job) -> Place | None:
    """Gives the store if the ranks have one already."""
    if job.launcher == "address":
        return None
    if job.launcher == "threads":
        return Place(job.group.setdefault("store", dist.HashStore()))
    if job.wrapping:
        return Place(wrapped(job.group).get_group_store())
    if job.world_size == 1:
        return Place(dist.HashStore())
    # A trainer that started torch.distributed itself has taken the port.
    is_taken = dist.is_initialized() and dist.get_world_size() == job.world_size
    if is_taken and job.address not in _KEPT:
        return Place(dist.group.WORLD.get_group_store())
    return _KEPT.get(job.address)


def route_to(place: Place) -> str | None:
    """Gives this host's address on the way to the store, whose network the job is known to use."""
    store = place.store
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    with suppress(socket.gaierror):
        if host := place.host or getattr(store, "host", None):
            return addresses.route_to(addresses.resolve(host)[0])
    return None


def address_over_mpi(job: Job) -> Address:
    """Call it on the program's own thread, which may be the only one that MPI allows."""
    if job.launcher != "mpirun":
        raise ConfigError("RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not")
    world = mpi.world(job)
    server = None if job.rank else Server(LOOPBACK if job.one_host else addresses.everywhere())
    words = [str(server.port), *addresses.dialable(server.bound)[:16]] if server else []
    address = bytearray(" ".join(words).ljust(_ADDRESS_BYTES), "ascii")
    with job.watchdog("sharing rank 0's address"):
        world.Bcast(address)
    port, *hosts = address.decode().split()
    return hosts, int(port), server


def _own_numbers(host: str) -> list[str]:
    with ignoring(socket.gaierror):
        return list(filter(addresses.is_own, addresses.resolve(host)))
    return []


def _answers(host: str, port: int, wait: Wait) -> bool:
    connection = dialling.Dialler([host], port).dial(wait.check)
    if connection is not None:
        connection.close()
    return connection is not None


def _address(job: Job, wait: Wait) -> Address:
    assert job.address is not None
    host, port = job.address
    if job.launcher == "address":
        server = None if job.rank else server_at(port) or Server(host, port)
        return [host, *job.other_hosts], port, server
    # A program may have pointed the variables away from the store of torchrun's agent.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and _answers(host, port, wait):
        return [host], port, None
    if job.one_host:
        host = [*_own_numbers(host), LOOPBACK][0]
    return [host], port, None if job.rank else Server(host if job.one_host else None, port, True)


def _dial(hosts: list[str], port: int, wait: Wait) -> str:
    """Waits until rank 0 listens, as torch's own retries ignore Ctrl-C. Gives its address."""
    dialler, start = dialling.Dialler(hosts, port), monotonic()
    while (connection := dialler.dial(wait.check)) is None:
        wait.obstacle = f"Rank 0 never joined: {dialler.obstacle}."
        if wait.is_late():
            raise wait.timed_out(wait.obstacle)
        wait.check()
        blocking.pause(start)
    connection.close()
    return dialler.address


def _reach(hosts: list[str], port: int, wait: Wait) -> str:
    """Gives an address of a store that is known to be open, or says what is in the way."""
    advice = _FURTHER + _LOCAL * all(map(addresses.is_loopback, hosts))
    refusal = f"rank {wait.rank} cannot reach {{}}, where the ranks meet. {advice}"
    return dialling.way_to(hosts, port, wait.check, refusal)


def connect(job: Job, shared: Address | None, wait: Wait) -> Place:
    hosts, port, server = shared or _address(job, wait)
    if server is not None:
        server.serve(job.world_size)
        is_wild = addresses.is_wildcard(server.bound)
        outward = [each for each in _own_numbers(hosts[0]) if not addresses.is_loopback(each)]
        hosts, port = [*outward[:is_wild], server.way_in], server.port
    host = (_reach if job.is_child or shared else _dial)(hosts, port, wait)
    wait.obstacle = f"Rank 0's store at {addresses.joined(host, port)} does not answer."
    patience = _CHILD_SECONDS if job.is_child else wait.timeout.total_seconds()
    place = Place(
        client(host, port, patience, wait.timeout, wait.sockets), server, host, wait.sockets
    )
    if job.launcher != "address":
        _KEPT[job.address] = place
    return place


def _after_fork() -> None:
    never_free(_KEPT.copy())
    _KEPT.clear()


os.register_at_fork(after_in_child=_after_fork)
