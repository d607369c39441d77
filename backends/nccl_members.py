"""Tells when all of an NCCL communicator's members on this host have finished with it.

NCCL's destroy waits for those members, and cannot be called off. They may close long after this
rank can last hear from them, so they say it with locks on one file, which also show a death.
Each holds a shared lock while it uses the communicator, and a lock on its own byte while it lives.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b

from . import nccl_settings

_FOLDER = "/dev/shm"


class LocalMembers:
    """Without the file, it knows of no other member, and waits for none."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._others: list[int] = []

    @contextmanager
    def meeting(self, token: bytes, rank: int, size: int) -> Iterator[None]:
        """Surrounds the start of the communicator, which ends only once every member has come."""
        name = blake2b(token + nccl_settings.host_id().encode(), digest_size=16).hexdigest()
        path = f"{_FOLDER}/commlib-nccl-{name}"
        try:
            with suppress(OSError):
                self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                fcntl.flock(self._file, fcntl.LOCK_SH)
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
            yield
        except BaseException:
            self.forget()
            raise
        finally:
            with suppress(OSError):
                os.unlink(path)
        self._others = [other for other in range(size) if other != rank and self._lives(other)]

    def _lives(self, rank: int) -> bool:
        try:
            if self._file is not None:
                fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except OSError:
            return True
        return False

    def leave(self) -> bool:
        """Waits until the others have left too. False if one of them is gone, or has aborted."""
        if self._file is not None:
            for step in (fcntl.LOCK_UN, fcntl.LOCK_EX, fcntl.LOCK_UN):
                fcntl.flock(self._file, step)
        return all(map(self._lives, self._others))

    def forsake(self) -> None:
        """Tells the others that this member will never destroy, though its process still lives."""
        if (file := self._file) is not None:
            fcntl.lockf(file, fcntl.LOCK_UN)

    def forget(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            fcntl.lockf(file, fcntl.LOCK_UN)
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child would otherwise hold it on
            os.close(file)
