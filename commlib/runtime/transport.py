"""Polling a transport's transfers, and the one place where its errors are told apart."""

from __future__ import annotations

import re
from collections.abc import Callable

from commlib.errors import CommError, PeerError
from commlib.interrupts import reraise_interrupt
from commlib.protocol import MAX_TRANSFER, Transfer

_MAX_TRANSFER = MAX_TRANSFER  # typed in C
_RAN_OUT = re.compile(
    r"too many|out of (memory|resources?)|(cannot|unable to) allocate|can't start new thread|"
    r"no (buffer )?space|ERR_NO_MEM|ERR_OUT_OF_RESOURCE",
    re.IGNORECASE,
)


class TransportError(Exception):
    """A backend's own call raised. Unless it is `local`, the peer is to blame."""

    def __init__(self, error: Exception) -> None:
        reraise_interrupt(error)
        self.detail = f"{type(error).__name__}: {error}"
        self.local = bool(
            isinstance(error, MemoryError)
            or (isinstance(error, CommError) and not isinstance(error, PeerError))
            or _RAN_OUT.search(self.detail)
        )

    def shortage(self, rank: int) -> CommError:
        return CommError(f"rank {rank}: its transport has run out: {self.detail}")


def is_done(transfer: Transfer) -> bool:
    return spin(transfer.done, 1)


def spin(done: Callable[[], bool], polls: int) -> bool:
    try:
        for _ in range(polls):
            if done():
                return True
    except Exception as error:
        raise TransportError(error) from error
    return False


def pieces(data: memoryview) -> list[memoryview]:
    if 0 < len(data) <= _MAX_TRANSFER:
        return [data]
    return [data[start : start + MAX_TRANSFER] for start in range(0, len(data), MAX_TRANSFER)]
