"""The listener's port. It admits callers that prove the secret, and keeps them in a queue."""

from __future__ import annotations

import hmac
import logging
import os
import selectors
import socket
import threading
from collections import deque
from contextlib import suppress
from time import monotonic, sleep

from commlib.errors import CommError, ConfigError
from commlib.interrupts import ignoring, reraise_interrupt
from commlib.network import addresses, descriptors
from commlib.network.addresses import joined
from commlib.network.blocking import SLICE
from commlib.start import line as lines
from commlib.start import port_check
from commlib.start.line import GREETING, REQUEST, VERDICT, Line

_ANSWER_SECONDS = 2.0  # for a caller to answer, which it does at once
_MOST_STRANGERS, _MOST_WAITING, _MOST_CHECKS = 64, 512, 8
_ROUND_SECONDS = 0.1


def _address_for(host: str, port: int, secret: bytes) -> str:
    bound = addresses.to_bind(host, port)
    if secret or addresses.is_loopback(bound):
        return bound
    cure = "Give both jobs one, as secret= or COMMLIB_SECRET"
    with ignoring(socket.gaierror):
        if addresses.is_loopback(found := addresses.resolve(host)[0]):
            text = f"{host} is {found} on this host, and with no secret it listens on loopback only"
            logging.getLogger("commlib").warning("commlib: %s. %s", text, cure)
            return found
    raise ConfigError(f"listening at {host} needs a secret, as it is not loopback. {cure}")


class Door:
    """Has a thread of its own, so that callers are judged at once, and none waits for another.

    It sets `news` when a caller has come.
    """

    def __init__(self, host: str, port: int, secret: bytes, news: threading.Event) -> None:
        try:
            self.bound = _address_for(host, port, secret)
            self.hosts = addresses.dialable(self.bound)
            self._socket = addresses.listen(self.bound, port)
        except OSError as error:
            reraise_interrupt(error)
            descriptors.name_shortage(error)
            raise ConfigError(f"rank 0 cannot listen at {joined(host, port)}: {error}") from None
        shown = host if addresses.means_loopback(host) else self.hosts[0]
        self.address = joined(shown, self._socket.getsockname()[1])
        self._socket.setblocking(False)
        self._secret, self._news, self._is_open, self._pid = secret, news, True, os.getpid()
        self._waiting: deque[Line] = deque()
        self._lock = threading.Lock()  # for `_waiting`
        self._failure: OSError | None = None  # of the last `accept`
        self._checks: list[threading.Thread] = []
        self._strangers: dict[socket.socket, tuple[bytes, bytearray, float]] = {}  # oldest first
        self._selector = selectors.PollSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="commlib-door", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        swept = monotonic()
        while self._is_open:
            for key, _ in self._selector.select(_ROUND_SECONDS):
                if key.fileobj is self._socket:
                    self._greet()
                elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._strangers:
                    self._listen_to(key.fileobj)
            for stranger, (_, _, end) in list(self._strangers.items()):
                if monotonic() > end or len(self._strangers) > _MOST_STRANGERS:
                    self._forget(stranger).close()
            if monotonic() - swept > _ROUND_SECONDS:
                swept = monotonic()
                self._drop_the_departed()

    def _drop_the_departed(self) -> None:
        with self._lock:
            for line in [line for line in self._waiting if line.read() is not None]:
                self._waiting.remove(line)
                line.close()

    def _greet(self) -> None:
        try:
            stranger = descriptors.closed_on_fork(self._socket.accept()[0])
        except OSError as error:  # it has hung up, or this process has no descriptor to spare
            self._failure = error
            if self._is_open:
                sleep(SLICE)
            return
        stranger.setblocking(False)
        self._failure, own = None, lines.greeting()
        self._strangers[stranger] = own, bytearray(), monotonic() + _ANSWER_SECONDS
        self._selector.register(stranger, selectors.EVENT_READ)
        with suppress(OSError):
            stranger.send(own)

    def _forget(self, stranger: socket.socket) -> socket.socket:
        self._selector.unregister(stranger)
        del self._strangers[stranger]
        return stranger

    def _listen_to(self, stranger: socket.socket) -> None:
        own, said, _ = self._strangers[stranger]
        start, length = own[:6], GREETING.size + REQUEST.size
        with suppress(OSError):
            said += (more := stranger.recv(length - len(said)))
            if more and start.startswith(said[:6]) and len(said) < length:
                return
            if said.startswith(start) and len(said) == length and self._admit(stranger, own, said):
                self._forget(stranger)
                return
        self._forget(stranger).close()

    def _admit(self, stranger: socket.socket, own: bytes, said: bytearray) -> bool:
        size, proof = REQUEST.unpack_from(said, GREETING.size)
        signed = own, bytes(said[: -len(proof)])
        if not hmac.compare_digest(proof, lines.proof(self._secret, b"caller", *signed)):
            stranger.send(VERDICT.pack(False, b""))
            return False
        self._checks = [thread for thread in self._checks if thread.is_alive()]
        if len(self._waiting) >= _MOST_WAITING if size else len(self._checks) >= _MOST_CHECKS:
            return False
        stranger.send(VERDICT.pack(True, lines.proof(self._secret, b"listener", *signed)))
        line = Line(stranger, size)
        if size:
            with self._lock:
                self._waiting.append(line)
            self._news.set()
        else:
            self._checks.append(threading.Thread(target=self._serve, args=[line], daemon=True))
            self._checks[-1].start()
        return True

    def _serve(self, line: Line) -> None:
        """Answers `commlib doctor`, which calls as a job of no ranks."""
        with suppress(OSError, CommError):
            port_check.answer(line, self.bound)
        line.close()

    def next_caller(self) -> Line | None:
        """Gives the caller that has waited longest. It never waits."""
        with self._lock:
            while self._waiting:
                if (line := self._waiting.popleft()).read() is None:
                    return line
                line.close()
        failure, self._failure = self._failure, None
        if failure is not None:
            descriptors.name_shortage(failure)
        return None

    def close(self) -> None:
        if self._pid != os.getpid():  # a forked child has closed its copies already
            return
        self._is_open = False
        with ignoring(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which wakes the thread
        self._thread.join()
        for each in [self._selector, self._socket, *self._strangers, *self._waiting]:
            each.close()  # type: ignore[attr-defined]
