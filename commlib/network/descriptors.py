"""This process's file descriptors: how many are left, and which a forked child must not keep."""

from __future__ import annotations

import errno
import os
import resource
import sys
from contextlib import suppress
from typing import Protocol, TypeVar

from commlib.errors import CommError
from commlib.interrupts import WeakBag, reraise_interrupt


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)
_PARENTS_OWN: WeakBag[_Closable] = WeakBag()
_FOLDER = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"  # a container may lack /dev/fd
_CURE = "Close the communicators that are no longer in use, or raise `ulimit -n`"


class Shortage(CommError):
    """This process has too few descriptors left. Users, and other ranks, see a `CommError`."""


Shortage.__name__ = Shortage.__qualname__ = "CommError"


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def listed() -> list[int]:
    return [int(name) for name in os.listdir(_FOLDER)]


def spare() -> int:
    """Counts the descriptors that this process can still open."""
    try:
        return _limit() - len(listed())
    except OSError as error:
        reraise_interrupt(error)
        return 0 if error.errno in (errno.EMFILE, errno.ENFILE) else _limit()


def require(count: int) -> None:
    """Raises unless that many are spare. gloo would end the process if it ran out of them."""
    if (left := spare()) < count:
        raise Shortage(
            f"this process has run out of file descriptors (too many open files): it needs "
            f"{count} more, and {max(left, 0)} of {_limit()} are left. {_CURE}"
        )


def name_shortage(error: OSError) -> None:
    """Raises if the error is for want of descriptors, which is no fault of an address or a peer."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise Shortage(
            f"this process has run out of file descriptors (too many open files), of which it "
            f"may have {_limit()}. {_CURE}"
        ) from None


def closed_on_fork(thing: _C) -> _C:
    """Has a forked child close its copy, which leaves the parent's working."""
    _PARENTS_OWN.add(thing)
    return thing


def _after_fork() -> None:
    for thing in _PARENTS_OWN.take_all():
        with suppress(OSError):
            thing.close()


os.register_at_fork(after_in_child=_after_fork)
