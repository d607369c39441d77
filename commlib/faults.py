"""Words the failures that are no peer's own words: a transport's, and this rank's."""

from __future__ import annotations

import re

from commlib.errors import CommError, PeerError, UsageError
from commlib.interrupts import is_interrupt, reraise_interrupt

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
            isinstance(error, MemoryError | BufferError)
            or (isinstance(error, CommError) and not isinstance(error, PeerError))
            or _RAN_OUT.search(self.detail)
        )

    def shortage(self, rank: int) -> CommError:
        return CommError(f"rank {rank}: its transport has run out: {self.detail}")


def local_failure(rank: int, what: str, error: BaseException) -> CommError:
    """Gives the communicator's failure after an exception that was none of the peers' doing."""
    if is_interrupt(error):
        return UsageError(f"rank {rank}: {what} was interrupted in mid-transfer by {error!r}")
    return CommError(f"rank {rank}: {what} broke off in mid-transfer with {error!r}")
