"""The plain connection between two jobs' first ranks. It carries addresses, and never a message.

The listener opens with a greeting. The caller answers with its own, its size and its proof of the
secret, and gets a verdict with the listener's proof. After that, the two trade notes.
"""

from __future__ import annotations

import hmac
import os
import select
import socket
from struct import Struct
from time import monotonic
from typing import Annotated

import msgspec

from commlib import errors
from commlib.errors import CommError, ConfigError, ProtocolError
from commlib.interrupts import ignoring, reraise_interrupt
from commlib.network import addresses
from commlib.network.blocking import SLICE, Check, pause
from commlib.network.dialling import Dialler
from commlib.wire import frames

_MAGIC = b"CMLJ"
GREETING = Struct("<4sH16s")  # magic, wire version, challenge
REQUEST = Struct("<I32s")  # the caller's size, its proof
VERDICT = Struct("<?32s")  # whether it is admitted, the listener's proof
_LENGTH = Struct("<H")  # of a note
MOST_HOSTS = 32
_LONGEST_PAUSE = 0.2


class Invitation(msgspec.Struct, array_like=True, tag=0):
    """A further port to dial, and the addresses of its host, the likeliest first."""

    size: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]  # of the sender's job
    hosts: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MOST_HOSTS)]
    port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]

    def __post_init__(self) -> None:
        if not all(map(addresses.is_number, self.hosts)):
            raise ValueError("a host is not an IP address")


class Success(msgspec.Struct, array_like=True, tag=1):
    """The listener's program has been given the joined communicator, or a port was reached."""


class Failure(msgspec.Struct, array_like=True, tag=2):
    """The sender gives up. `error` names the class to raise, if another try would fail too."""

    reason: str
    error: str | None = None


Note = Invitation | Success | Failure
_decode = msgspec.msgpack.Decoder(Note).decode
GONE = Failure("the other job has gone")


def proof(secret: bytes, role: bytes, *said: bytes) -> bytes:
    return hmac.digest(secret, role + b"".join(said), "sha256")


def greeting() -> bytes:
    return GREETING.pack(_MAGIC, frames.VERSION, os.urandom(16))


def _is_readable(connection: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


class Line:
    """A connection to the other job's rank 0, which has proved the secret. It never blocks."""

    def __init__(self, connection: socket.socket, size: int = 0) -> None:
        self._connection, self.size = connection, size  # the caller's size, on the listener's side
        self._received = b""
        self.own_host = addresses.unmapped(connection.getsockname()[0])
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, note: Note) -> None:
        """A line carries so little that the system's buffer takes all of it."""
        body = msgspec.msgpack.encode(note)
        with ignoring(OSError):
            self._connection.send(_LENGTH.pack(len(body)) + body)

    def read(self, seconds: float = 0) -> Note | None:
        """Gives the next note if one comes in time, and `GONE` if none ever will."""
        while (note := self._next_note()) is None and _is_readable(self._connection, seconds):
            more = b""
            with ignoring(OSError):
                more = self._connection.recv(1 << 16)
            if not more:
                return GONE
            self._received, seconds = self._received + more, 0
        return note

    def _next_note(self) -> Note | None:
        data = self._received
        if len(data) < _LENGTH.size or len(data) < (
            end := _LENGTH.size + _LENGTH.unpack_from(data)[0]
        ):
            return None
        self._received = data[end:]
        with ignoring(msgspec.DecodeError, UnicodeError):
            note: Note = _decode(data[_LENGTH.size : end])
            return note
        return Failure("the other job sent something that is not commlib's")

    def close(self) -> None:
        self._connection.close()


class Caller:
    """Dials a listener. `obstacle` says what it is waiting for, in case `check` ends the wait."""

    def __init__(self, host: str, port: int, secret: bytes, size: int, check: Check) -> None:
        self._secret, self._size, self._check = secret, size, check
        self.dialler = Dialler([host], port)
        self._name = self.dialler.name
        self.obstacle = self.dialler.obstacle

    def call(self) -> tuple[Line, Invitation]:
        """Retries until it is invited."""
        start = monotonic()
        while (answer := self.call_once()) is None:
            self._check()
            pause(start, _LONGEST_PAUSE)
        return answer

    def call_once(self) -> tuple[Line, Invitation] | None:
        if (connection := self.dialler.dial(self._check)) is None:
            self.obstacle = self.dialler.obstacle
            return None
        try:
            return self._talk(connection)
        except BaseException as error:
            connection.close()
            reraise_interrupt(error)
            if not isinstance(error, ConnectionError):
                raise
        self.obstacle = f"what listens at {self._name} hung up"
        return None

    def _read(self, connection: socket.socket, form: Struct) -> bytes:
        data = b""
        while len(data) < form.size:
            if _is_readable(connection, SLICE):
                more = b""
                with ignoring(OSError):
                    more = connection.recv(form.size - len(data))
                if not more:
                    raise ConnectionError
                data += more
            if form is GREETING and not _MAGIC.startswith(data[:4]):
                raise ProtocolError(f"what listens at {self._name} is not a commlib listener")
            self._check()
        return data

    def _talk(self, connection: socket.socket) -> tuple[Line, Invitation]:
        self.obstacle = f"the listener at {self._name} does not answer"
        theirs = self._read(connection, GREETING)
        if (version := GREETING.unpack(theirs)[1]) != frames.VERSION:
            raise ProtocolError(
                f"the listener at {self._name} speaks wire version {version} but this job speaks "
                f"{frames.VERSION}; install the same commlib everywhere"
            )
        signed = theirs, greeting() + self._size.to_bytes(4, "little")
        with ignoring(OSError):
            connection.send(signed[1] + proof(self._secret, b"caller", *signed))
        admitted, given = VERDICT.unpack(self._read(connection, VERDICT))
        if not (admitted and hmac.compare_digest(given, proof(self._secret, b"listener", *signed))):
            raise ConfigError(
                f"the listener at {self._name} has another secret. Give both jobs the same one, "
                "as secret= or COMMLIB_SECRET"
            )
        self.obstacle = f"the listener at {self._name} has not called accept or poll"
        line = Line(connection)
        while (note := line.read(SLICE)) is None:
            self._check()
        if isinstance(note, Failure) and note.error is not None:
            raise error_of(note)
        if not isinstance(note, Invitation):
            raise ConnectionError
        # The address that was dialled comes first. It may be a forwarder's, so the rest follow.
        note.hosts = list(dict.fromkeys([self.dialler.address, *note.hosts]))
        return line, note


def error_of(failure: Failure) -> CommError:
    kind = getattr(errors, failure.error or "", None)
    is_ours = isinstance(kind, type) and issubclass(kind, CommError)
    error: CommError = (kind if kind and is_ours else CommError)(failure.reason)
    return error
