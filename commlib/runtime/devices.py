"""What the runtime asks of `gpu/`. It asks nothing while a program touches no GPU."""

from __future__ import annotations

import threading
from collections.abc import Container, Sequence
from typing import Any, Protocol

from commlib.errors import CommError
from commlib.peers.gpu_order import Slot
from commlib.protocol import DeviceLink, Span
from commlib.trees.flat import Flat
from commlib.trees.layout import Layout
from commlib.trees.out_tree import OutTree
from commlib.trees.packing import PackedMessage
from commlib.trees.unpacking import Destination


class Room:
    """Where one message's GPU payloads land. `owner` keeps the arrays of `out` alive."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self.spans: Sequence[Span] = ()
        self.slot: Slot | None = None


class StreamChoice(threading.local):
    """What `Communicator.using` has set for this thread."""

    stream: int | None = None
    direct = True


class Devices(Protocol):
    def pack(
        self, flat: Flat, choice: StreamChoice, name: str, snapshot: bool
    ) -> tuple[PackedMessage, Slot | None]:
        """Packs a message that has GPU arrays."""

    def finish_send(self, slot: Any, choice: StreamChoice | None) -> None:
        """Makes the sender's streams, and the waiter's if given, wait for the transfer."""

    def receive_streams(self, choice: StreamChoice, name: str, early_out: bool) -> Any:
        """Notes the caller's streams for a receive, or refuses during graph capture."""

    def destination(
        self,
        layout: Layout,
        out: OutTree | None,
        framework: str | None,
        device: int | None,
        streams: Any,
        may_import: bool,
    ) -> Destination: ...

    def make_room(self, room: Room, sizes: Sequence[int], destination: Any, early: bool) -> None:
        """Adds memory for the GPU payloads. With no destination, they are being parked."""

    def before_delivery(self, destination: Any, slot: Any, choice: StreamChoice | None) -> None:
        """Makes the receiver's streams, or the waiter's if given, wait for the transfer."""

    def prepare_thread(self) -> None: ...

    def check_delivered(self) -> None:
        """Raises if a failure cut off GPU data that was handed over, and nothing has said so."""

    def close(self, links: Sequence[DeviceLink]) -> None: ...

    def shut_down(self) -> None: ...

    # The engine calls the rest under its lock.

    def launch(self, slot: Any) -> None: ...

    def is_busy(self) -> bool: ...

    def poll(self) -> None: ...

    def peers_in_use(self) -> Container[int]: ...

    def is_quiet(self, link: DeviceLink | None) -> bool:
        """True if the GPU has finished all work on this link, or on every link if None."""

    def abort(self, error: CommError) -> None: ...
