"""Finds the sockets that torch has opened for commlib, by their two ends.

torch does not say which descriptors it uses. Yet a forked child must drop its copies, or a killed
rank's peers would see its connections stay open. A blocked call can also be ended through them.
"""

from __future__ import annotations

import ctypes
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from commlib.interrupts import WeakBag, ignoring
from commlib.network import addresses, descriptors
from commlib.network.addresses import Endpoint

# These calls never block. Keeping the GIL saves waiting for it again, once for each descriptor.
_libc = ctypes.PyDLL(None)
_SO_PEERNAME = 28  # which, unlike getpeername, also knows whom a socket is still dialling
_PLACES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
_TRACKED: WeakBag[Sockets] = WeakBag()


class Found(NamedTuple):
    descriptor: int
    local: Endpoint
    remote: Endpoint | None  # None if it listens
    is_connected: bool


def _endpoint(raw: bytes) -> Endpoint | None:
    if (family := ctypes.c_ushort.from_buffer_copy(raw).value) not in _PLACES:
        return None
    text = socket.inet_ntop(family, raw[_PLACES[socket.AddressFamily(family)]])
    return addresses.unmapped(text), int.from_bytes(raw[2:4])


def normal(host: str, port: int) -> Endpoint:
    return str(ip_address(addresses.unmapped(host.partition("%")[0]))), port


def scan() -> Iterator[Found]:
    """Yields this process's internet sockets."""
    raw, length = ctypes.create_string_buffer(128), ctypes.c_uint()
    size = ctypes.byref(length)
    for number in descriptors.listed():
        length.value = len(raw)
        if _libc.getsockname(number, raw, size) or (local := _endpoint(raw.raw)) is None:
            continue
        is_connected = not _libc.getpeername(number, raw, size)
        is_known = is_connected or not _libc.getsockopt(
            number, socket.SOL_SOCKET, _SO_PEERNAME, raw, size
        )
        yield Found(number, local, _endpoint(raw.raw) if is_known else None, is_connected)


class Sockets:
    """The sockets at the `ports` that this process listens at, and those to others' `peers`."""

    def __init__(self) -> None:
        self.ports: set[Endpoint] = set()
        self.peers: set[Endpoint] = set()
        self._pairs: set[tuple[Endpoint, Endpoint | None]] = set()
        self._foreign: set[Endpoint] = set()
        _TRACKED.add(self)

    def expect(self, peer: Endpoint) -> None:
        """Adds a peer, but not the connections to it that the program has already."""
        self._foreign = {each.local for each in scan() if each.remote == peer}
        self.peers.add(peer)

    def has(self, found: Found) -> bool:
        if (found.local, found.remote) in self._pairs:
            return True
        if found.remote in self.peers:
            return found.local not in self._foreign
        host, port = found.local
        return any(port == p and (host == h or addresses.is_wildcard(h)) for h, p in [*self.ports])

    def settle(self) -> None:
        """Notes the connections, once all are made, as a peer's port may pass to another program.

        It also keeps them from the programs that this process starts.
        """
        for found in filter(self.has, scan()):
            self._pairs.add((found.local, found.remote))
            with suppress(OSError):
                os.set_inheritable(found.descriptor, False)
        self.peers = set()

    def cut(self, connected: bool) -> bool:
        """Ends the connections that are still being made, and perhaps the rest. True if any."""
        ended = []
        with ignoring(OSError):
            for found in filter(self.has, scan()):
                if found.remote is not None and (connected or not found.is_connected):
                    ended.append(_libc.shutdown(found.descriptor, socket.SHUT_RDWR))
        return bool(ended)


def _after_fork() -> None:
    """Each descriptor stays taken, in case torch's copy of it is ever used or closed."""
    if tracked := _TRACKED.take_all():
        with suppress(OSError), open(os.devnull, "rb") as nothing:
            for found in scan():
                if any(sockets.has(found) for sockets in tracked):
                    os.dup2(nothing.fileno(), found.descriptor, inheritable=False)


os.register_at_fork(after_in_child=_after_fork)
