"""A rank's shared memory: its bell, and a ring from each neighbour that it talks to.

The segment is a file with no name, so none is ever left behind, and /dev/shm plays no part. A
neighbour opens it through /proc, which only the same user can. That also proves the shared host.
The rank holds a lock on the file, which its death releases and a forked child does not inherit.
"""

from __future__ import annotations

import os
from io import FileIO
from struct import Struct

import numpy as np

from commlib._kernel import RING_BYTES, Neighbour, Region, Ring, new_file

_ADDRESS = Struct("<IIQQ")  # process, descriptor, where the process keeps its proof, the proof
_BELL_BYTES = 4096
_PAGE = 64 << 10  # the largest in use
_STRIDE = -(-RING_BYTES // _PAGE) * _PAGE


def _name(proof: int) -> str:
    return f"commlib-{proof:016x}"


def _mapped(descriptor: int, offset: int, size: int) -> Region:
    os.posix_fallocate(descriptor, offset, size)  # or a shortage would be a bus error later
    return Region(descriptor, offset, size)


class Segment:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._proof = np.frombuffer(os.urandom(8), np.uint64).copy()
        descriptor = new_file(_name(int(self._proof[0])).encode())
        self._file = FileIO(descriptor, "r+")
        self._files = [self._file]
        os.fchmod(descriptor, 0o600)
        self.bell = _mapped(descriptor, 0, _BELL_BYTES)
        os.lockf(descriptor, os.F_TLOCK, 1)
        proof = self._proof.ctypes.data, int(self._proof[0])
        self.address = _ADDRESS.pack(os.getpid(), descriptor, *proof)

    def ring_with(self, rank: int, address: bytes) -> Ring:
        """Maps the rings to and from a rank, or raises OSError."""
        if len(address) != _ADDRESS.size:
            raise FileNotFoundError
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
        bell = _mapped(theirs.fileno(), 0, _BELL_BYTES)
        going = _mapped(theirs.fileno(), _STRIDE * (self._rank + 1), RING_BYTES)
        coming = _mapped(self._file.fileno(), _STRIDE * (rank + 1), RING_BYTES)
        return Ring(going, coming, bell, Neighbour(pid, proof_at, proof, theirs.fileno()))

    def close(self) -> None:
        while self._files:
            self._files.pop().close()
