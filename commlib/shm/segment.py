"""A rank's shared memory: its bell, and a ring from each neighbour that it talks to.

The segment is a file with no name, so none is ever left behind, and /dev/shm plays no part. A
neighbour opens it through /proc, which only the same user can. That also proves the shared host.
The rank holds a lock on the file, which its death releases and a forked child does not inherit.
"""

from __future__ import annotations

import os
import threading
from io import FileIO
from struct import Struct

from commlib.shm import native
from commlib.shm.copying import Process
from commlib.shm.link import Link
from commlib.shm.ring import BELL_BYTES, RING_BYTES, Bell

_ADDRESS = Struct("<IIQQ")  # process, descriptor, where the process keeps its proof, the proof
_PAGE = 64 << 10  # the largest in use
_STRIDE = -(-RING_BYTES // _PAGE) * _PAGE


def _name(proof: int) -> str:
    return f"commlib-{proof:016x}"


def _mapped(descriptor: int, offset: int, size: int) -> native.Region:
    os.posix_fallocate(descriptor, offset, size)  # or a shortage would be a bus error later
    return native.Region(descriptor, offset, size)


class Segment:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._proof = memoryview(bytearray(os.urandom(8))).cast("Q")
        descriptor = native.new_file(_name(self._proof[0]).encode())
        self._file = FileIO(descriptor, "r+")
        self._files = [self._file]
        os.fchmod(descriptor, 0o600)
        self._bell = Bell(_mapped(descriptor, 0, BELL_BYTES))
        os.lockf(descriptor, os.F_TLOCK, 1)
        proof_at = native.address_of(self._proof)
        self.address = _ADDRESS.pack(os.getpid(), descriptor, proof_at, self._proof[0])
        self.links: list[Link] = []
        self._notices = 0
        self._seen = threading.local()

    def attach(self, rank: int, address: bytes) -> Link:
        """Maps the rings to and from a rank, or raises OSError.

        It runs under the engine's lock. So it calls no Python source, such as os.path, and formats
        only C's integers: either would let a signal handler run.
        """
        pid, number, proof_at, proof = _ADDRESS.unpack_from(address)
        # On another host this may be any process's file, which is not to be opened.
        handle = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH)
        try:
            path = f"/proc/self/fd/{handle}"
            if os.readlink(path) != f"/memfd:{_name(proof)} (deleted)" or pid == os.getpid():
                raise FileNotFoundError
            if os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"):
                raise FileNotFoundError  # whoever gave it a network of its own made it a host
            theirs = FileIO(path, "r+")
        finally:
            os.close(handle)
        self._files.append(theirs)
        bell = Bell(_mapped(theirs.fileno(), 0, BELL_BYTES))
        going = _mapped(theirs.fileno(), _STRIDE * (self._rank + 1), RING_BYTES)
        coming = _mapped(self._file.fileno(), _STRIDE * (rank + 1), RING_BYTES)
        link = Link(Process(pid, proof_at, proof, theirs), going, coming, bell, self._bell)
        self.links = [*self.links, link]
        return link

    def detach(self, link: Link) -> None:
        link.give_up()
        self.links = [each for each in self.links if each is not link]

    def notify(self) -> None:
        """Ends `idle`, as a transfer of the backend's has ended."""
        self._notices += 1
        self._bell.ring()

    def idle(self, seconds: float) -> None:
        if seconds <= 0:
            os.sched_yield()
            return
        ticket = self._bell.arm()
        # What has moved since this thread last woke may have been missed by its poll.
        moved = self._events() != getattr(self._seen, "events", 0)
        self._bell.sleep(ticket, 0 if moved or any([e.has_work() for e in self.links]) else seconds)
        self._seen.events = self._events()

    def _events(self) -> int:
        events = self._notices
        for link in self.links:
            events += link.events
        return events

    def has_unsent(self) -> bool:
        return any([link.has_unsent() for link in self.links])

    def give_up(self) -> None:
        for link in self.links:
            link.give_up()

    def close(self) -> None:
        self.give_up()
        self.links = []
        while self._files:
            self._files.pop().close()
