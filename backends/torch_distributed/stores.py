"""The key-value stores through which gloo's ranks find each other."""

from __future__ import annotations

import socket
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed

from commlib.errors import ConfigError

from .waiters import FOREVER

dist: Any = torch.distributed  # much of what is needed here has no annotations
LOOPBACK = "127.0.0.1"
SERVERS: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()  # by port


def _listening(host: str, port: int) -> socket.socket:
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return socket.create_server(address, family=family)


def is_own(host: str) -> bool:
    try:
        _listening(host, 0).close()
    except OSError:
        return False
    return True


class Server:
    """Serves a store until it is closed or dropped. With no host, it is on every interface.

    A `shared` one also serves a later `init_process_group` on its port.
    """

    def __init__(self, host: str | None, port: int = 0, shared: bool = False) -> None:
        try:
            listener = None if host is None else _listening(host, port)
            self._store = dist.TCPStore(
                LOOPBACK if listener is None else listener.getsockname()[0],
                port if listener is None else listener.getsockname()[1],
                is_master=True,
                wait_for_workers=False,
                multi_tenant=shared,
                master_listen_fd=None if listener is None else listener.detach(),
            )
        except (OSError, RuntimeError) as error:
            fix = "set MASTER_PORT to another" if shared else "choose another address"
            raise ConfigError(
                f"rank 0 cannot listen at {host or ''}:{port} ({error}). If the port is taken, "
                f"{fix}, and check that no other process has rank 0"
            ) from None
        self.port: int = self._store.port
        SERVERS[self.port] = self

    def close(self) -> None:
        """Ends every client's wait too."""
        SERVERS.pop(self.port, None)
        self._store = None


class MessageStore(dist.Store):  # type: ignore[misc]
    """Needs no server, which might have left with its rank: members tell each other their keys.

    They must all set equally many, as gloo's do.
    """

    def __init__(self, group: Any, others: Sequence[int], tag: int) -> None:
        super().__init__()
        self._group, self._others, self._tag = group, others, tag
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        body = torch.frombuffer(bytearray(msgspec.msgpack.encode({key: value})), dtype=torch.uint8)
        parts = torch.tensor([len(body)], device="cpu"), body
        sends = [self._group.send([x], peer, self._tag) for peer in self._others for x in parts]
        for peer in self._others:
            length = int.from_bytes(self._receive(peer, 8), "little")
            self._values |= msgspec.msgpack.decode(self._receive(peer, length))
        for send in sends:
            send.wait(FOREVER)

    def _receive(self, peer: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, self._tag).wait(FOREVER)
        return data

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Every key has come by the time that this rank has set its own."""
