"""Byte transfers over MPI. Lanes are tags."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Callable, Sequence
from itertools import count

from mpi4py import MPI

from commlib.errors import CommTimeout, UsageError
from commlib.protocol import ANY_SOURCE, LANES, BareCalls, Bytes, Job, restartable

from . import cuda_aware
from .collectives import MpiCollectives, Request

_BYTE = MPI.BYTE  # named, which spares mpi4py a look at the buffer's format
_PRUNE_AT = 32
_ABANDONED: list[object] = []  # buffers that MPI may still touch


def _duplicate(parent: MPI.Intracomm, job: Job) -> MPI.Intracomm:
    comm, request = parent.Idup()
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited > job.timeout:
            _ABANDONED.append((comm, request))
            raise CommTimeout(
                f"rank {parent.rank}: start-up timed out after {job.timeout:g} s. {job.absent()}"
            )
        time.sleep(min(waited / 8, 0.01))
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm


class MpiBackend:
    def __init__(self, parent: object, job: Job) -> None:
        if not isinstance(parent, MPI.Intracomm) or parent == MPI.COMM_NULL:
            raise UsageError(f"backend 'mpi' can wrap only an mpi4py intracommunicator: {parent!r}")
        self._comm = _duplicate(parent, job)
        # Open MPI makes sub-groups with ordinary tagged messages, which lanes would catch.
        self._origin = _duplicate(self._comm, job)
        self.rank, self.world_size = self._comm.Get_rank(), self._comm.Get_size()
        self.thread_safe = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._isend, self._irecv = self._comm.Isend, self._comm.Irecv
        self._receives: dict[int, Request] = {}  # which closing must cancel
        self._numbers = count()
        self._prune_at = _PRUNE_AT
        self._adopted: list[MPI.Prequest] = []
        makers, kind = (self._comm.Send_init, self._comm.Recv_init), MPI.Prequest
        self.bare_calls = BareCalls(*makers, kind.Start, kind.Test, kind.Free, self._adopted.append)
        self.gpu = cuda_aware.transport(self._origin) if job.use_gpu and self.thread_safe else None
        self._is_funneled = MPI.Query_thread() < MPI.THREAD_SERIALIZED
        # MPI_Finalize starts by deleting COMM_SELF's attributes, and allows no call once it ends.
        self._close: Callable[[], None] | None = job.close
        self._key = MPI.Comm.Create_keyval(delete_fn=self._finalizing)
        MPI.COMM_SELF.Set_attr(self._key, None)

    def _finalizing(self, *_: object) -> None:
        close, self._close = self._close, None
        if close is not None:
            close()

    def _forget_finalize(self) -> None:
        if self._close is not None:
            self._close = None
            MPI.COMM_SELF.Delete_attr(self._key)
            MPI.Comm.Free_keyval(self._key)

    def check_thread(self) -> None:
        if self._is_funneled and not MPI.Is_thread_main():
            raise UsageError(
                "this MPI may be called only from the thread that started it. Call commlib there, "
                'or leave mpi4py.rc.thread_level at "multiple"'
            )

    @restartable
    def isend(self, data: Bytes, dst: int, lane: int) -> Request:
        return [*map(Request, map(self._isend, ((data, _BYTE),), (dst,), (lane,)))][0]

    @restartable
    def irecv(self, into: memoryview, src: int, lane: int) -> Request:
        if len(self._receives) > self._prune_at:
            self._receives = {number: each for number, each in self._receives.items() if each}
            self._prune_at = _PRUNE_AT + 2 * len(self._receives)
        source = MPI.ANY_SOURCE if src == ANY_SOURCE else src
        start = map(Request, map(self._irecv, ((into, _BYTE),), (source,), (lane,)))
        return [*map(self._receives.setdefault, self._numbers, start)][0]

    def idle(self, seconds: float) -> None:
        if seconds:
            time.sleep(seconds)
        else:
            os.sched_yield()

    def share_host(self, wake: Callable[[], None]) -> Callable[[], object]:
        """MPI wakes nobody. The program's own transfers move only while somebody polls it."""
        return self._origin.Iprobe

    def open_collectives(self, members: Sequence[int], name: str) -> MpiCollectives | None:
        if not self.thread_safe:  # the call below blocks, and so would stop every other thread's
            return None
        whole = self._origin.Get_group()
        group = whole.Incl(list(members))
        comm = self._origin.Create_group(group, 1 + zlib.crc32(name.encode()) % (LANES - 1))
        group.Free()
        whole.Free()
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        return MpiCollectives(comm)

    def _cancel_receives(self) -> list[MPI.Request]:
        pending: list[MPI.Request] = list(filter(None, self._receives.values()))
        pending += [request for request in self._adopted if not request.Test()]
        self._receives = {}
        for request in pending:
            request.Cancel()
        return pending

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._forget_finalize()
            MPI.Request.Waitall(self._cancel_receives())
            while self._adopted:
                self._adopted.pop().Free()
            self._comm.Free()
            self._origin.Free()

    def abort(self, reason: str) -> None:
        # The communicators are never freed: a later one would inherit their stray messages.
        if not MPI.Is_finalized():
            self._forget_finalize()
            _ABANDONED.extend(request for request in self._cancel_receives() if not request.Test())
            _ABANDONED.extend(self._adopted)
