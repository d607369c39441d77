"""A whole commlib backend, over Unix sockets, for the ranks of one host.

It has only the five methods of `P2PBackend`. commlib adds shapes, tags, deadlines, collectives,
groups and the rest. To stay short it copies what arrives; a real one would receive in place.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import tempfile
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from commlib.protocol import ANY_SOURCE, Bytes, Job

PREFIX = struct.Struct("<II")  # lane, length


@dataclass(eq=False)
class Peer:
    connection: socket.socket
    unsent: deque[memoryview] = field(default_factory=deque)
    queued: int = 0  # bytes ever queued
    written: int = 0
    unread: bytearray = field(default_factory=bytearray)
    gone: bool = False


@dataclass(eq=False)
class Send:
    backend: SocketBackend
    peer: Peer
    end: int

    def done(self) -> bool:
        if self.peer.written < self.end:
            self.backend.pump()
        if self.peer.written < self.end and self.peer.gone:
            raise ConnectionError("the peer's socket is closed")
        return self.peer.written >= self.end


@dataclass(eq=False)
class Receive:
    backend: SocketBackend
    peer: Peer | None
    into: memoryview | None  # None once filled

    def done(self) -> bool:
        if self.into is not None:
            self.backend.pump()
        if self.into is not None and self.peer is not None and self.peer.gone:
            raise ConnectionError("the peer's socket is closed")
        return self.into is None

    def fill(self, data: bytearray) -> None:
        assert self.into is not None
        self.into[: len(data)] = data
        self.into = None


class SocketBackend:
    def __init__(self, rank: int, world_size: int, peers: dict[int, Peer]) -> None:
        self.rank, self.world_size = rank, world_size
        self._peers = peers
        self._posted: dict[tuple[int, int], deque[Receive]] = {}  # by (source, lane)
        self._arrived: dict[tuple[int, int], deque[bytearray]] = {}

    def isend(self, data: Bytes, dst: int, lane: int) -> Send:
        peer = self._peers[dst]
        peer.unsent += [memoryview(PREFIX.pack(lane, len(data))), memoryview(data)]
        peer.queued += PREFIX.size + len(data)
        self.pump()
        return Send(self, peer, peer.queued)

    def irecv(self, into: memoryview, src: int, lane: int) -> Receive:
        receive = Receive(self, self._peers.get(src), into)
        for source in self._peers if src == ANY_SOURCE else [src]:
            if waiting := self._arrived.get((source, lane)):
                receive.fill(waiting.popleft())
                return receive
        self._posted.setdefault((src, lane), deque()).append(receive)
        return receive

    def pump(self) -> None:
        """Moves whatever can move without blocking."""
        for rank, peer in self._peers.items():
            with suppress(BlockingIOError, ConnectionError):
                while peer.unsent:
                    count = peer.connection.send(peer.unsent[0])
                    peer.written += count
                    if rest := peer.unsent.popleft()[count:]:
                        peer.unsent.appendleft(rest)
            with suppress(BlockingIOError):
                with suppress(ConnectionError):
                    while more := peer.connection.recv(1 << 18):
                        peer.unread += more
                peer.gone = True
            while len(peer.unread) >= PREFIX.size:
                lane, length = PREFIX.unpack_from(peer.unread)
                if len(peer.unread) < PREFIX.size + length:
                    break
                data = peer.unread[PREFIX.size : PREFIX.size + length]
                del peer.unread[: PREFIX.size + length]
                if posted := self._posted.get((rank, lane)) or self._posted.get((ANY_SOURCE, lane)):
                    posted.popleft().fill(data)
                else:
                    self._arrived.setdefault((rank, lane), deque()).append(data)

    def idle(self, seconds: float) -> None:
        live = [peer for peer in self._peers.values() if not peer.gone]
        writers = [peer.connection for peer in live if peer.unsent]
        select.select([peer.connection for peer in live], writers, [], seconds)
        os.sched_yield()

    def close(self) -> None:
        for peer in self._peers.values():
            peer.gone = True
            peer.connection.close()

    def abort(self, reason: str) -> None:
        self.close()


def start(job: Job) -> SocketBackend:
    """The entry point. Each rank connects to the lower ranks and accepts the higher ones."""
    peers = {}
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(job.world_size)
        listener.settimeout(min(job.timeout, 1e6))
        addresses = job.all_gather(f"{folder}/socket".encode())
        for rank in range(job.rank):
            peers[rank] = Peer(socket.socket(socket.AF_UNIX))
            peers[rank].connection.connect(addresses[rank])
            peers[rank].connection.sendall(job.rank.to_bytes(4))
        for _ in range(job.rank + 1, job.world_size):
            connection, _ = listener.accept()
            peers[int.from_bytes(connection.recv(4, socket.MSG_WAITALL))] = Peer(connection)
    for peer in peers.values():
        peer.connection.setblocking(False)
    return SocketBackend(job.rank, job.world_size, peers)
