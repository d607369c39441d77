"""What a transport's own users would write in place of commlib."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

RAW = "raw"
RAW_MPI, RAW_GLOO = "raw MPI", "raw gloo"  # where these are not the backend's own transport
TENSORDICT = "tensordict"
PREPARED = "raw, prepared buffer"
FRESH = "raw, fresh buffer"
ONE_EACH = "raw, one send each"
AT_ONCE = "raw, all posted at once"
HANDSHAKE = "three-message handshake"
HEADER = "pickled header, one send each"
GATHER_OBJECT = "all_gather_object"


class Way(NamedTuple):
    """One way to talk to the other rank."""

    send: Callable[[Any], object]
    recv: Callable[[], Any]


class Peers:
    """None at all, as for a backend whose transport the benchmark does not know."""

    def native(self, message: Any) -> Any:
        """The message, on the same memory, in a framework that these peers take."""
        return message

    def raw(self, message: Any, out: Any) -> dict[str, Way]:
        """Ways that send this very message, whose shapes the receiver knows."""
        return {}

    def shape_free(self, message: Any) -> dict[str, Way]:
        """Ways that could send any message of this kind."""
        return {}

    def all_reduce(self) -> Callable[[Any], object] | None:
        """The transport's sum, in place."""
        return None

    def all_gathers(self) -> dict[str, Callable[[Any], Any]]:
        """Ways to list every rank's array, whatever its shape."""
        return {}

    def broadcast(self) -> Callable[[Any], object] | None:
        """The transport's broadcast from rank 0, in place."""
        return None
