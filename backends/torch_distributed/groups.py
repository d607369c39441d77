"""Builds a gloo group, in a way that can be called off.

gloo's constructor heeds no signal. It waits for a member that has died or stopped for five times
its timeout, so it runs on a thread, and this module knows how to end each of its waits.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
import torch

from commlib.errors import PeerError
from commlib.interrupts import ignoring
from commlib.network import descriptors
from commlib.network.addresses import Endpoint, family_of
from commlib.network.blocking import Check, interruptibly

from .sockets import Sockets, normal, scan
from .stores import dist
from .waiters import FOREVER

Gather = Callable[[bytes], list[bytes]]  # gives what every member has passed to it
_DEVICE_DESCRIPTORS = 8
_creating = threading.Lock()
_decode = msgspec.msgpack.Decoder(tuple[str, bytes, list[Endpoint]]).decode


@dataclass
class Group:
    gloo: Any
    sockets: Sockets
    store: Any  # whose Python half the group does not keep alive


def over_messages(group: Any, others: Sequence[int], tag: int) -> Gather:
    """Gathers through a group that exists, and so needs no store, whose rank may have left."""

    def receive(peer: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        group.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, tag).wait(FOREVER)
        return data

    def gather(own: bytes) -> list[bytes]:
        body = torch.frombuffer(bytearray(own), dtype=torch.uint8)
        parts = torch.tensor([len(body)], device="cpu"), body
        sends = [group.send([part], peer, tag) for peer in others for part in parts]
        theirs = [receive(peer, int.from_bytes(receive(peer, 8), sys.byteorder)) for peer in others]
        for send in sends:
            send.wait(FOREVER)
        return [own, *map(bytes, theirs)]

    return gather


class _Store(dist.Store):  # type: ignore[misc]
    """Members tell each other their keys and ports. All must set equally many, as gloo's do."""

    def __init__(self, gather: Gather, sockets: Sockets) -> None:
        super().__init__()
        self.gather: Gather | None = gather
        self.error: Exception | None = None  # which gloo would reword
        self.rounds = 0
        self._sockets = sockets
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        assert self.gather is not None
        try:
            gathered = self.gather(msgspec.msgpack.encode((key, value, [*self._sockets.ports])))
        except Exception as error:
            self.error = error
            raise
        for name, theirs, ports in map(_decode, gathered):
            self._values[name] = theirs
            self._sockets.peers.update(ports)
        self.rounds += 1

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Every key has come by the time that this rank has set its own."""


def _ports_at(host: str) -> set[Endpoint]:
    own = normal(host, 0)[0]
    return {found.local for found in scan() if found.remote is None and found.local[0] == own}


def _device(host: str) -> tuple[Any, set[Endpoint]]:
    """Gives a device, and its port. It tries again if another thread has opened one too."""
    with _creating:
        while True:
            before = _ports_at(host)
            device = dist.ProcessGroupGloo.create_device(hostname=host, lazy_init=False)
            if len(new := _ports_at(host) - before) <= 1:
                return device, new


class Building:
    """`hosts` are this rank's addresses. `end_gather` makes a `gather` that is waiting raise."""

    def __init__(
        self, hosts: Sequence[str], rank: int, size: int, gather: Gather, end_gather: Check
    ) -> None:
        self._hosts, self._rank, self._size, self._end_gather = hosts, rank, size, end_gather
        self._sockets = Sockets()
        self._store = _Store(gather, self._sockets)
        self._uncalled: list[Endpoint] = []  # each device's port, until `_release` has dialled it
        self._stand_ins = ExitStack()
        self._is_called_off = False

    def run(self, timeout: timedelta, check: Check) -> Group:
        return interruptibly(lambda: self._build(timeout), check, self._release)

    def _build(self, timeout: timedelta) -> Group:
        descriptors.require(len(self._hosts) * (self._size + _DEVICE_DESCRIPTORS))
        options, store = dist.ProcessGroupGloo._Options(), self._store
        options._timeout, options._threads = timeout, 2 * len(self._hosts)
        try:
            options._devices = [self._add_device(host) for host in self._hosts]
            gloo = dist.ProcessGroupGloo(store, self._rank, self._size, options)
        except RuntimeError as error:
            raise store.error or PeerError(f"gloo cannot connect the ranks ({error})") from None
        finally:
            del options
            store.gather = store.error = None
            self._stand_ins.close()
        if self._is_called_off:
            del gloo  # on this thread, which the exit waits for
            raise PeerError("connecting the ranks was called off")
        self._sockets.settle()
        return Group(gloo, self._sockets, store)

    def _add_device(self, host: str) -> Any:
        device, ports = _device(host)
        self._sockets.ports |= ports
        self._uncalled += ports
        return device

    def _release(self) -> None:
        self._is_called_off = True
        self._end_gather()
        self._sockets.cut(connected=False)
        if self._store.rounds + len(self._uncalled) > len(self._hosts):
            with ignoring(OSError, IndexError):
                self._stand_in_for_the_peers(self._uncalled.pop(0))

    def _stand_in_for_the_peers(self, port: Endpoint) -> None:
        """Dials this rank's own port as each peer would, which says its number and no more."""
        for number in range(self._size if descriptors.spare() > 2 * self._size + 2 else 0):
            connection = self._stand_ins.enter_context(socket.socket(family_of(port[0])))
            connection.settimeout(1)
            connection.connect(port)
            connection.send(number.to_bytes(8, sys.byteorder))


def _after_fork() -> None:
    global _creating
    _creating = threading.Lock()  # the thread that held it is gone


os.register_at_fork(after_in_child=_after_fork)
