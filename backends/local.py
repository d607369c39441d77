"""Ranks as threads of one process, for unit tests and notebooks."""

from __future__ import annotations

from commlib.errors import ConfigError
from commlib.inprocess import Mailbox, ThreadBackend
from commlib.protocol import Job


def start(job: Job) -> ThreadBackend:
    if job.launcher == "threads":
        # The threads' n-th calls of init belong together.
        starts = job.group.setdefault(("starts", job.rank), [])
        fresh = [Mailbox() for _ in range(job.world_size)]
        starts.append(None)
        return ThreadBackend(job.rank, job.group.setdefault(("mailboxes", len(starts)), fresh))
    if job.group is not None:
        raise ConfigError("backend 'local' cannot wrap another library's group")
    if job.world_size > 1:
        raise ConfigError(
            f"backend 'local' runs ranks as threads, but {job.launcher} started {job.world_size} "
            "processes; choose another backend, or use commlib.testing.run_ranks"
        )
    return ThreadBackend(0, [Mailbox()])


start.ranks_are_threads = True  # type: ignore[attr-defined]
