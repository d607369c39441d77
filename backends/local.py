"""Ranks as threads of one process, for unit tests and notebooks."""

from __future__ import annotations

from itertools import count
from weakref import WeakValueDictionary

from commlib.errors import ConfigError
from commlib.inprocess import Mailbox, ThreadBackend
from commlib.protocol import Job

_HOST = "this process"
_PORTS = count(1)


class _Place:
    def __init__(self, host: str) -> None:
        self.port = next(_PORTS)
        self.mailboxes: dict[int, Mailbox] = {}
        _PLACES[self.port] = self

    def close(self) -> None:
        _PLACES.pop(self.port, None)


_PLACES: WeakValueDictionary[int, _Place] = WeakValueDictionary()


class _Backend(ThreadBackend):
    meeting_host = _HOST
    keeps_memory = True


def start(job: Job) -> ThreadBackend:
    fresh = [Mailbox() for _ in range(job.world_size)]
    if job.address and job.address[0] == _HOST and (place := _PLACES.get(job.address[1])):
        return _Backend(job.rank, [place.mailboxes.setdefault(*each) for each in enumerate(fresh)])
    if job.launcher == "threads":
        # The threads' n-th calls of init belong together.
        starts = job.group.setdefault(("starts", job.rank), [])
        starts.append(None)
        return _Backend(job.rank, job.group.setdefault(("mailboxes", len(starts)), fresh))
    if job.group is not None:
        raise ConfigError("backend 'local' cannot wrap another library's group")
    if job.world_size > 1:
        raise ConfigError(
            f"backend 'local' runs ranks as threads, but {job.launcher} started {job.world_size} "
            "processes; choose another backend, or use commlib.testing.run_ranks"
        )
    return _Backend(0, fresh)


start.ranks_are_threads = True  # type: ignore[attr-defined]
start.meeting_place = _Place  # type: ignore[attr-defined]
