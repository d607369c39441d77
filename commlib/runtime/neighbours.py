"""Moves the traffic with a peer on this host from the backend to shared memory.

Every connection starts on the backend. A hello says where its sender's memory is. A rank that can
map it answers `Attached`. Once both have, each sends `Switch` as its last frame on the backend, so
the two ends never disagree, and a peer that is elsewhere costs one failed `open`.
"""

from __future__ import annotations

import errno
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from commlib import compiled
from commlib.core.actions import Actions
from commlib.core.state import Peer
from commlib.errors import ProtocolError
from commlib.protocol import P2PBackend
from commlib.runtime.routes import Route, SharedRoute
from commlib.wire.frames import Attached, Switch

if TYPE_CHECKING:
    from commlib.shm.link import Link
    from commlib.shm.segment import Segment


class Neighbours:
    def __init__(self, backend: P2PBackend, actions: Actions, wanted: bool) -> None:
        self.segment: Segment | None = None
        self.nudge: Callable[[], object] | None = None  # keeps an unused backend moving
        self.links: dict[Peer, Link] = {}
        self._actions = actions
        self._attached: set[Peer] = set()  # the peers that have mapped this rank's memory
        self._obstacles: dict[Peer, str] = {}
        self._why_none = self._open(backend) if wanted else "shared_memory is false"

    def _open(self, backend: P2PBackend) -> str:
        share_host = getattr(backend, "share_host", None)
        if share_host is None or backend.world_size == 1:
            return "there is one rank" if share_host else "this backend does not use it"
        if compiled.IN_USE != compiled.COMPILED or sys.platform != "linux":
            return "it needs Linux and the compiled engine"
        from commlib.shm.segment import Segment

        try:
            self.segment = Segment(backend.rank)
        except OSError as error:
            return f"none could be made ({error.strerror})"
        self.nudge = share_host(self.segment.notify)
        return ""

    def address(self) -> bytes:
        return b"" if self.segment is None else self.segment.address

    def meet(self, peer: Peer, address: bytes) -> None:
        if self.segment is None or not address:
            self._obstacles[peer] = "the peer has none"
            return
        try:
            self.links[peer] = self.segment.attach(peer.rank, address)
        except OSError as error:
            elsewhere = error.errno in (None, errno.ENOENT, errno.EACCES)
            self._obstacles[peer] = (
                "the peer has another host, container or user"
                if elsewhere
                else f"it could not be mapped ({error.strerror})"
            )
            return
        self._actions.tell(peer, Attached())
        self._switch_if_both_can(peer)

    def hear(self, peer: Peer, control: Attached | Switch) -> None:
        if isinstance(control, Attached):
            self._attached.add(peer)
            self._switch_if_both_can(peer)
        elif peer in self.links:
            peer.connection.receive_through(self.route(peer), control.serial)
        else:
            raise ProtocolError("it has moved to shared memory that this rank has not mapped")

    def _switch_if_both_can(self, peer: Peer) -> None:
        if peer in self.links and peer in self._attached:
            self._actions.tell(peer, Switch(peer.serial))

    def route(self, peer: Peer) -> Route:
        return SharedRoute(self.links[peer])

    def give_up(self) -> None:
        if self.segment is not None:
            self.segment.give_up()

    def forget(self, peer: Peer) -> None:
        if self.segment is not None and peer in self.links:
            self.segment.detach(self.links[peer])

    def is_shared_with(self, rank: int) -> bool:
        return any(peer.rank == rank for peer in self.links.keys() & self._attached)

    def describe(self) -> str:
        """Says, for a person, what carries the traffic with the peers met so far, and why."""
        if self.segment is None:
            return f"not in use, as {self._why_none}"
        ways = Counter(f"not in use with {{}}, as {why}" for why in self._obstacles.values())
        for peer, link in self.links.items():
            how = "in use with {}; large arrays are copied once"
            if peer not in self._attached:
                how = "not in use with {}, as the peer could not map it"
            elif refusal := link.neighbour.refusal:
                why = f"process_vm_readv says: {os.strerror(refusal)}"
                how = f"in use with {{}}; large arrays are copied twice, as {why}"
            ways[how] += 1
        return "; ".join(how.format(f"{n} peer{'s' * (n > 1)}") for how, n in ways.items())

    def close(self) -> None:
        if self.segment is not None:
            self.segment.close()
        self.links.clear()
