"""The key-value stores through which gloo's ranks find each other."""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed

from commlib.errors import ConfigError
from commlib.interrupts import WeakBag, never_free, reraise_interrupt
from commlib.network import addresses, descriptors
from commlib.network.addresses import LOOPBACK, joined

from .sockets import Sockets, normal

dist: Any = torch.distributed  # much of what is needed here has no annotations
_SERVERS: WeakBag[Server] = WeakBag()
_SERVER_DESCRIPTORS = 16


class Server:
    """Serves a store until it is closed or dropped. With no host, it is on every interface.

    It takes its port at once, and callers wait there until `serve`, which may be slow. A `shared`
    one also serves a later `init_process_group` on its port.
    """

    def __init__(self, host: str | None, port: int = 0, shared: bool = False) -> None:
        self._name, self._shared, self.port = joined(host or "", port), shared, port
        self._listener: socket.socket | None = None
        self._store: Any = None
        self._sockets = Sockets()
        self.bound = "::" if host is None else addresses.to_bind(host, port)
        self.way_in = LOOPBACK if addresses.is_wildcard(self.bound) else self.bound
        if host is None:  # torch opens the port, unless it is serving there already
            self.serve(0)
        else:
            try:
                self._listener = addresses.listen(self.bound, port)
            except OSError as error:
                raise self._refusal(error) from None
            self.port = self._listener.getsockname()[1]
        self._sockets.ports.add(normal(self.bound, self.port))
        self._sockets.peers.add(normal(self.way_in, self.port))  # a store is its own first client
        self.is_open = True
        _SERVERS.add(self)

    def _refusal(self, error: Exception) -> ConfigError:
        reraise_interrupt(error)
        fix = "set MASTER_PORT to another" if self._shared else "choose another address"
        return ConfigError(
            f"rank 0 cannot listen at {self._name} ({error}). If the port is taken, {fix}, and "
            "check that no other process has rank 0"
        )

    def serve(self, clients: int) -> None:
        if self._store is not None:
            return
        descriptors.require(_SERVER_DESCRIPTORS + clients)
        listener, self._listener = self._listener, None
        try:
            self._store = dist.TCPStore(
                self.way_in,
                self.port,
                is_master=True,
                wait_for_workers=False,
                multi_tenant=self._shared,
                master_listen_fd=None if listener is None else listener.detach(),
            )
        except (OSError, RuntimeError) as error:
            raise self._refusal(error) from None
        self.port = self._store.port

    def close(self) -> None:
        """Ends every client's wait too."""
        self.is_open = False
        if self._listener is not None:
            self._listener.close()
        self._store, self._sockets = None, Sockets()


def server_at(port: int) -> Server | None:
    return next((each for each in _SERVERS.items() if each.port == port and each.is_open), None)


def client(host: str, port: int, patience: float, timeout: timedelta, sockets: Sockets) -> Any:
    """Connects to a store. torch retries for `patience` seconds, and nothing can end that early."""
    descriptors.require(2)
    sockets.expect(normal(host, port))
    store = dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=patience))
    store.set_timeout(timeout)
    sockets.settle()
    return store


def _after_fork() -> None:
    """A child that freed its copy of a store would stop the parent's server."""
    never_free(_SERVERS.take_all())


os.register_at_fork(after_in_child=_after_fork)
