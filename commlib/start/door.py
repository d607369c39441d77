"""The plain socket at which two jobs' first ranks meet. It carries no message, only an address.

The listener opens with a greeting. The caller answers with its own, its size and its proof of the
secret, and gets a verdict with the listener's proof. It then waits for an invitation, and
acknowledges that. Last, each side sends one byte if its job has joined, or else hangs up.
"""

from __future__ import annotations

import hmac
import ipaddress
import os
import select
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from struct import Struct
from time import monotonic, sleep

from commlib.errors import CommTimeout, ConfigError, ProtocolError
from commlib.wire import frames

_MAGIC = b"CMLJ"
_GREETING = Struct("<4sH16s")  # magic, wire version, challenge
_REQUEST = Struct("<I32s")  # the caller's size, its proof
_VERDICT = Struct("<?32s")  # whether it is admitted, the listener's proof
_INVITATION = Struct("<IH")  # the listener's size, the port at which all ranks meet
_YES = b"Y"
_ANSWER_SECONDS = 2.0  # for a caller to answer, which it does at once
_MOST_STRANGERS, _MOST_WAITING = 64, 512
_SLICE = 0.02

Check = Callable[[], None]  # raises if this rank's own job has failed


def _proof(secret: bytes, role: bytes, *said: bytes) -> bytes:
    return hmac.digest(secret, role + b"".join(said), "sha256")


def _greeting() -> bytes:
    return _GREETING.pack(_MAGIC, frames.VERSION, os.urandom(16))


class Line:
    """A connection to the other job's rank 0, which has proved the secret."""

    def __init__(self, connection: socket.socket, size: int) -> None:
        self._connection, self.size = connection, size
        self._has_joined = False
        self.own_host: str = connection.getsockname()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def invite(self, size: int, port: int) -> bool:
        """False if the caller has gone, or does not answer."""
        with suppress(OSError):
            self._connection.settimeout(_ANSWER_SECONDS)
            self._connection.sendall(_INVITATION.pack(size, port))
            return self._connection.recv(1) == _YES
        return False

    def has_given_up(self) -> bool:
        if not self._has_joined and _is_readable(self._connection, 0):
            with suppress(OSError):
                self._has_joined = self._connection.recv(1) == _YES
            return not self._has_joined
        return False

    def close(self, has_joined: bool = False) -> None:
        with self._connection, suppress(OSError):
            self._connection.sendall(_YES * has_joined)


def _is_readable(connection: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


class Door:
    """Has a thread of its own, so that callers are judged at once, and none waits for another."""

    def __init__(self, host: str, port: int, secret: bytes) -> None:
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            self.is_loopback = ipaddress.ip_address(address[0]).is_loopback
            if not (secret or self.is_loopback):
                raise ConfigError(
                    f"listening at {host} needs a secret, as it is not loopback. Give both jobs "
                    "one, as secret= or COMMLIB_SECRET"
                )
            self._socket = socket.create_server(address, family=family, backlog=_MOST_WAITING)
        except OSError as error:
            raise ConfigError(f"rank 0 cannot listen at {host}:{port}: {error}") from None
        self.port: int = self._socket.getsockname()[1]
        self._socket.setblocking(False)
        self._secret, self._is_open = secret, True
        self._waiting: deque[Line] = deque()
        self._knock = threading.Event()
        self._strangers: dict[socket.socket, tuple[bytes, bytearray, float]] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="commlib-door", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while self._is_open:
            for key, _ in self._selector.select(0.1):
                if key.fileobj is self._socket:
                    self._greet()
                elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._strangers:
                    self._listen_to(key.fileobj)
            for stranger, (_, _, end) in list(self._strangers.items()):
                if monotonic() > end or len(self._strangers) > _MOST_STRANGERS:
                    self._forget(stranger).close()

    def _greet(self) -> None:
        try:
            stranger, _ = self._socket.accept()
        except OSError:  # it has hung up, or this process has no descriptor to spare
            sleep(_SLICE)
            return
        stranger.setblocking(False)
        self._strangers[stranger] = (own := _greeting()), bytearray(), monotonic() + _ANSWER_SECONDS
        self._selector.register(stranger, selectors.EVENT_READ)
        with suppress(OSError):
            stranger.send(own)

    def _forget(self, stranger: socket.socket) -> socket.socket:
        self._selector.unregister(stranger)
        del self._strangers[stranger]
        return stranger

    def _listen_to(self, stranger: socket.socket) -> None:
        own, said, _ = self._strangers[stranger]
        start, length = own[:6], _GREETING.size + _REQUEST.size
        with suppress(OSError):
            said += (more := stranger.recv(length - len(said)))
            if more and start.startswith(said[:6]) and len(said) < length:
                return
            if said.startswith(start) and len(said) == length and self._admit(stranger, own, said):
                return
        self._forget(stranger).close()

    def _admit(self, stranger: socket.socket, own: bytes, said: bytearray) -> bool:
        size, proof = _REQUEST.unpack_from(said, _GREETING.size)
        signed = own, bytes(said[: -len(proof)])
        if not hmac.compare_digest(proof, _proof(self._secret, b"caller", *signed)):
            stranger.send(_VERDICT.pack(False, b""))
            return False
        if not size or len(self._waiting) >= _MOST_WAITING:
            return False
        stranger.send(_VERDICT.pack(True, _proof(self._secret, b"listener", *signed)))
        self._waiting.append(Line(stranger, size))
        self._forget(stranger)
        self._knock.set()
        return True

    def next_caller(self, end: float, check: Check) -> Line | None:
        while not self._waiting and (left := end - monotonic()) > 0:
            self._knock.wait(min(left, _SLICE))
            self._knock.clear()
            check()
        return self._waiting.popleft() if self._waiting else None

    def close(self) -> None:
        self._is_open = False
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also for a forked child's copy
        self._thread.join()
        for each in [self._selector, self._socket, *self._strangers, *self._waiting]:
            each.close()  # type: ignore[attr-defined]


class Caller:
    def __init__(self, host: str, port: int, secret: bytes, size: int, check: Check) -> None:
        self._address, self._secret, self._size, self._check = (host, port), secret, size, check
        self._name = f"{host}:{port}"

    def call(self, end: float) -> tuple[Line, str, int]:
        """Retries until it is invited. Gives the host and the port at which all ranks meet."""
        start = monotonic()
        while True:
            connection = None
            try:
                connection = socket.create_connection(self._address, _ANSWER_SECONDS)
                size, port = self._talk(connection, end)
                return Line(connection, size), connection.getpeername()[0], port
            except BaseException as error:
                if connection is not None:
                    connection.close()
                if not isinstance(error, OSError) or isinstance(error, CommTimeout):
                    raise
                if monotonic() > end:
                    raise CommTimeout(f"nothing listens at {self._name} ({error})") from None
            self._check()
            sleep(min(0.002 + (monotonic() - start) / 16, 0.2))

    def _read(self, connection: socket.socket, form: Struct, end: float) -> bytes:
        data = b""
        while len(data) < form.size:
            if _is_readable(connection, _SLICE):
                data += (more := connection.recv(form.size - len(data)))
                if not more:
                    raise ConnectionError("it hung up")
            elif monotonic() > end:
                what = "has not called accept" if form is _INVITATION else "does not answer"
                raise CommTimeout(f"the listener at {self._name} {what}")
            if form is _GREETING and not _MAGIC.startswith(data[:4]):
                raise ProtocolError(f"what listens at {self._name} is not a commlib listener")
            self._check()
        return data

    def _talk(self, connection: socket.socket, end: float) -> tuple[int, int]:
        theirs = self._read(connection, _GREETING, end)
        if (version := _GREETING.unpack(theirs)[1]) != frames.VERSION:
            raise ProtocolError(
                f"the listener at {self._name} speaks wire version {version} but this job speaks "
                f"{frames.VERSION}; install the same commlib everywhere"
            )
        signed = theirs, _greeting() + self._size.to_bytes(4, "little")
        connection.sendall(signed[1] + _proof(self._secret, b"caller", *signed))
        admitted, proof = _VERDICT.unpack(self._read(connection, _VERDICT, end))
        if not (
            admitted and hmac.compare_digest(proof, _proof(self._secret, b"listener", *signed))
        ):
            raise ConfigError(
                f"the listener at {self._name} has another secret. Give both jobs the same one, "
                "as secret= or COMMLIB_SECRET"
            )
        size, port = _INVITATION.unpack(self._read(connection, _INVITATION, end))
        connection.sendall(_YES)
        return size, port
