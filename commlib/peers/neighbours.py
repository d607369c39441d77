"""Moves the traffic with a peer on this host from the backend to shared memory.

Every connection starts on the backend. A hello says where its sender's memory is. A rank that can
map it says so. Once both have, each sends a last frame on the backend, so the two ends never
disagree, and a peer that is elsewhere costs one failed `open`.
"""

from __future__ import annotations

import errno
import os
import sys
from collections import Counter

from commlib._kernel import Engine, Peer, Region
from commlib.interrupts import reraise_interrupt
from commlib.peers.segment import Segment


class Neighbours:
    def __init__(self, engine: Engine, wanted: bool) -> None:
        self._engine = engine
        self._segment: Segment | None = None
        self._obstacles: dict[Peer, str] = {}
        self._why_none = self._open() if wanted else "shared_memory is false"
        # The kernel waits best on a bell, for which it needs Linux.
        may_ring = engine.wakes and hasattr(engine.backend, "share_host")
        if engine.bell is None and may_ring and sys.platform == "linux":
            self._hang(Region(-1, 0, 4096))

    def _hang(self, bell: Region) -> None:
        engine = self._engine
        engine.bell = bell
        engine.nudge = engine.backend.share_host(engine.notify)

    def _open(self) -> str:
        engine = self._engine
        share_host = getattr(engine.backend, "share_host", None)
        if share_host is None or engine.size == 1:
            return "there is one rank" if share_host else "this backend does not use it"
        try:
            self._segment = Segment(engine.rank)
        except OSError as error:
            return f"none could be made ({error.strerror})"
        self._hang(self._segment.bell)
        return ""

    def address(self) -> bytes:
        return b"" if self._segment is None else self._segment.address

    def meet(self, peer: Peer, address: bytes) -> None:
        if self._segment is None or not address:
            self._obstacles[peer] = "the peer has none"
            return
        try:
            self._engine.attach(peer, self._segment.ring_with(peer.rank, address))
        except OSError as error:
            reraise_interrupt(error)
            elsewhere = error.errno in (None, errno.ENOENT, errno.EACCES)
            self._obstacles[peer] = (
                "the peer has another host, container or user"
                if elsewhere
                else f"it could not be mapped ({error.strerror})"
            )

    def is_shared_with(self, rank: int) -> bool:
        peer = self._engine.peers.get(rank)
        return peer is not None and peer.ring is not None and peer.attached

    def describe(self) -> str:
        """Says, for a person, what carries the traffic with the peers met so far, and why."""
        if self._segment is None:
            return f"not in use, as {self._why_none}"
        ways = Counter(f"not in use with {{}}, as {why}" for why in self._obstacles.values())
        for peer in list(self._engine.peers.values()):
            if peer.ring is None or peer.ring.neighbour is None:
                continue
            how = "in use with {}; large arrays are copied once"
            if not peer.attached:
                how = "not in use with {}, as the peer could not map it"
            elif refusal := peer.ring.neighbour.refusal:
                why = f"process_vm_readv says: {os.strerror(refusal)}"
                how = f"in use with {{}}; large arrays are copied twice, as {why}"
            ways[how] += 1
        return "; ".join(how.format(f"{n} peer{'s' * (n > 1)}") for how, n in ways.items())

    def close(self) -> None:
        if self._segment is not None:
            self._segment.close()
