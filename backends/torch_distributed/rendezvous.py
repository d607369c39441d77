"""Waits at a store until every rank has come, and settles the addresses that they will use."""

from __future__ import annotations

import os
import socket
import time
import zlib
from dataclasses import dataclass, field
from typing import Any

from commlib.errors import ConfigError, PeerError
from commlib.network import addresses, blocking
from commlib.protocol import Job

from . import interfaces, meeting_places
from .meeting_places import Address, Place, Wait
from .stores import dist

_NOTICE_SECONDS = 0.5  # for the others to read a refusal, before rank 0's store goes


@dataclass
class Meeting:
    store: Any  # private to one communicator
    place: Place  # whose server lives as long as this does
    wait: Wait
    rank: int
    world_size: int
    hosts: list[str] = field(default_factory=lambda: [addresses.LOOPBACK])  # this rank's, for gloo
    _rounds: int = 0

    def gather(self, own: bytes) -> list[bytes]:
        """Gives what every rank passes to it. It never waits inside the store."""
        self._rounds += 1
        keys = [f"round/{self._rounds}/{rank}" for rank in range(self.world_size)]
        start = time.monotonic()
        try:
            self.store.set(keys[self.rank], own)
            while not self.store.check(keys):
                if self.wait.is_late():
                    missing = _missing(self.store, keys)
                    raise self.wait.timed_out(f"Rank {missing} stopped while the ranks connected.")
                self.wait.check()
                blocking.pause(start)
            return list(self.store.multi_get(keys))
        except dist.DistError as error:
            raise _store_is_gone(self.wait.job) from error


def _store_is_gone(job: Job) -> PeerError:
    text = f"rank {job.rank}: rank 0's store went away in start-up. {job.absent()}"
    return PeerError(text, rank=0)


def _missing(store: Any, keys: list[str]) -> str:
    return ", ".join(str(rank) for rank, key in enumerate(keys) if not store.check([key])) or "0"


def _network() -> str:
    """Clones of a running machine have one namespace, but addresses of their own."""
    return f"{addresses.namespace_id()}/{min(addresses.own(), default='')}"


def _claim(store: Any, rank: int, size: int) -> None:
    """With no launcher, nothing else checks that the ranks make up one world."""
    own, process = f"{size}, as rank {rank} says", f"{os.getpid()} on {socket.gethostname()}"
    first = store.compare_set("size", "", own).decode()
    if int(first.partition(",")[0]) != size:
        store.set("refusal", f"world_size is both {first}, and {own}")
    elif (holder := store.compare_set(f"rank/{rank}", "", process).decode()) != process:
        store.set("refusal", f"rank {rank} is given twice: to process {holder}, and to {process}")


def _roll_call(store: Any, rank: int, size: int, wait: Wait) -> list[bytes]:
    """Gives each rank's entry: a random word, and its network.

    A store outlives a communicator, and torchrun's outlives a restart, so it may hold entries of
    ranks that are gone. Rank 0 posts the entries that it sees, until every rank has signed those.
    """
    own = f"{os.urandom(8).hex()} {_network()}".encode()
    store.set(f"entry/{rank}", own)
    keys = [f"entry/{peer}" for peer in range(size)]
    entries: list[bytes] = []
    signatures: list[str] = []
    start = time.monotonic()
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
        if wait.is_late():
            raise wait.timed_out(f"Rank {_missing(store, signatures or keys)} never joined.")
        wait.check()
        blocking.pause(start)


def _meet_at(place: Place, job: Job, size: int, wait: Wait) -> Meeting:
    store, rank = dist.PrefixStore("commlib", place.store), wait.rank
    if job.launcher == "address":
        _claim(store, rank, size)
    entries = [entry.decode().partition(" ") for entry in _roll_call(store, rank, size, wait)]
    meeting = Meeting(dist.PrefixStore(entries[0][0], store), place, wait, rank, size)
    if len(set(networks := [network for _, _, network in entries])) > 1:
        route = meeting_places.route_to(place)
        try:
            meeting.hosts = interfaces.agree(rank, networks, route, meeting.gather, wait.check)
        except ConfigError:
            time.sleep(0 if rank else _NOTICE_SECONDS)
            raise
    return meeting


def meet(job: Job) -> Meeting:
    wait, size, known = Wait(job), job.world_size, meeting_places.existing(job)
    if job.wrapping:
        group = meeting_places.wrapped(job.group)
        wait.rank, size = group.rank(), group.size()
    shared: Address | None = None
    if known is None and job.address is None:
        shared = meeting_places.address_over_mpi(job)
    elif known is not None and known.sockets is not None:
        wait.sockets = known.sockets

    def keep_trying() -> Meeting:
        start = time.monotonic()
        while True:
            try:
                return _meet_at(known or meeting_places.connect(job, shared, wait), job, size, wait)
            except dist.DistError as error:
                # At an address, that may have been the store of rank 0's last communicator.
                if job.launcher != "address" or wait.is_late():
                    raise _store_is_gone(job) from error
            wait.check()
            blocking.pause(start)

    return blocking.interruptibly(keep_trying, wait.oversee, wait.end)
