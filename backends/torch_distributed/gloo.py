"""Byte transfers and collectives over gloo. Lanes are tags."""

from __future__ import annotations

import os
import weakref
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from commlib.errors import PeerError
from commlib.interrupts import ignoring, never_free, reraise_interrupt
from commlib.protocol import ANY_SOURCE, LANES, Bytes, Job, restartable

from . import nccl
from .groups import Building, Group, over_messages
from .rendezvous import Meeting
from .stores import dist
from .waiters import FOREVER, Waiters, Waiting

_JOIN_SECONDS = 1.0
_DTYPES = ("int8", "uint8", "int32", "int64", "float32", "float64")
_BACKENDS: weakref.WeakSet[GlooBackend] = weakref.WeakSet()


class _Writable:
    """torch warns about read-only memory, though a send only reads it."""

    def __init__(self, data: memoryview) -> None:
        self._array = np.asarray(data)
        interface = self._array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def _tensor(data: Bytes, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    buffer: Any = data
    if isinstance(data, bytes):
        buffer = bytearray(data)
    elif isinstance(data, memoryview) and data.readonly:
        buffer = np.asarray(_Writable(data))
    return torch.frombuffer(buffer, dtype=dtype)


def _connect(meeting: Meeting) -> Group:
    wait = meeting.wait
    wait.obstacle = "Some rank stopped while the ranks connected."
    seat = meeting.rank, meeting.world_size
    return Building(meeting.hosts, *seat, meeting.gather, wait.end).run(wait.timeout, wait.oversee)


def _disconnect(group: Any) -> None:
    """Lets a receive expire. That closes every connection: the one way to free blocked waits."""
    for peer in range(group.size()):
        if peer != group.rank():
            try:
                work = group.recv([torch.empty(1, device="cpu")], peer, LANES)
            except RuntimeError as error:  # that peer has gone already
                reraise_interrupt(error)
                continue
            with ignoring(RuntimeError):
                work.wait(timedelta(milliseconds=1))


class GlooBackend:
    idle_wakes = keeps_memory = True
    # If the receive is posted first, the sending thread starts the write. Otherwise gloo's own
    # does, tends to share a core with the receiver's, and takes half as long again.
    pull_from = 8 << 20
    take_landed = staticmethod(Waiting.take_landed)

    def __init__(self, meeting: Meeting, job: Job) -> None:
        self.rank, self.world_size = meeting.rank, meeting.world_size
        self._meeting = meeting
        self.meeting_host = meeting.hosts[0]  # at which the other ranks reach this one
        self._whole = _connect(meeting)
        self._group = self._whole.gloo
        self._collectives: set[GlooCollectives] = set()
        self._waiters = Waiters()
        self.idle = self._waiters.wakeup.idle
        self.gpu = nccl.transport(meeting, job) if job.use_gpu else None
        _BACKENDS.add(self)

    @restartable
    def isend(self, data: Bytes, dst: int, lane: int) -> Waiting:
        key, tensors = (dst, lane, "send"), [_tensor(data)]
        return [*self._waiters.starting(key, self._group.send, tensors, dst, lane)][0]

    @restartable
    def irecv(self, into: memoryview, src: int, lane: int) -> Waiting:
        key, tensors = (src, lane), [torch.frombuffer(into, dtype=torch.uint8)]
        if src == ANY_SOURCE:
            return [*self._waiters.starting(key, self._group.recv_anysource, tensors, lane)][0]
        return [*self._waiters.starting(key, self._group.recv, tensors, src, lane)][0]

    def share_host(self, wake: Callable[[], None]) -> None:
        self._waiters.wake = wake

    def open_collectives(self, members: Sequence[int], name: str) -> GlooCollectives:
        others = [member for member in members if member != self.rank]
        gather = over_messages(self._group, others, LANES + 1 + (zlib.crc32(name.encode()) >> 2))
        seat = members.index(self.rank), len(members)
        # Closing the backend disconnects it, which ends a gather too.
        building = Building(self._meeting.hosts, *seat, gather, lambda: None)
        group = building.run(self._meeting.wait.timeout, self._check_open)
        return GlooCollectives(group, self._waiters, self._collectives)

    def _check_open(self) -> None:
        if self not in _BACKENDS:
            raise PeerError("the communicator has closed")

    def _groups(self) -> list[Any]:
        return [self._group, *(each.group for each in self._collectives)]

    def disconnect(self) -> None:
        for group in self._groups():
            _disconnect(group)

    def close(self) -> None:
        if self not in _BACKENDS:
            return
        self.disconnect()
        if not self._waiters.stop(_JOIN_SECONDS):
            never_free([self._whole, *self._collectives])
        self._collectives.clear()
        _BACKENDS.discard(self)
        del self._group, self._whole, self._meeting
        self.gpu = None

    def abort(self, reason: str) -> None:
        self.close()


class _All(list[Waiting]):
    def done(self) -> bool:
        return all(waiting.done() for waiting in self)


class GlooCollectives:
    dtypes = frozenset(_DTYPES)
    in_place = True

    def __init__(self, group: Group, waiters: Waiters, registry: set[GlooCollectives]) -> None:
        self.group, self._waiters, self._registry = group.gloo, waiters, registry
        self._whole = group
        registry.add(self)

    def _start(self, call: Any, *arguments: Any) -> Waiting:
        return next(self._waiters.starting(id(self), call, *arguments))

    def reduce(
        self, data: memoryview, into: memoryview, dtype: str, op: str, root: int | None
    ) -> Waiting:
        tensors = [_tensor(into, getattr(torch, dtype))]
        options = nccl.reduce_options(op, root)
        call = self.group.allreduce if root is None else self.group.reduce
        return self._start(call, tensors, options)

    def reduce_scatter(
        self, data: memoryview, into: memoryview, sizes: Sequence[int], dtype: str, op: str
    ) -> None:
        """gloo's is an all_reduce in disguise, and moves twice the bytes of a ring."""

    def broadcast(self, data: memoryview, root: int) -> Waiting:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, FOREVER
        return self._start(self.group.broadcast, [_tensor(data)], options)

    def all_gather(self, blocks: memoryview, sizes: Sequence[int]) -> _All:
        """gloo's own needs equal sizes, and copies. A broadcast from each rank does neither."""
        places = enumerate(zip(sizes, accumulate(sizes)))
        return _All([self.broadcast(blocks[end - n : end], rank) for rank, (n, end) in places if n])

    def all_to_all(
        self, data: memoryview, sizes: Sequence[int], into: memoryview, into_sizes: Sequence[int]
    ) -> Waiting:
        options = dist.AllToAllOptions()
        options.timeout = FOREVER
        tensors = _tensor(into), _tensor(data)
        return self._start(self.group.alltoall_base, *tensors, into_sizes, sizes, options)

    def close(self) -> None:
        self._registry.discard(self)
        del self.group, self._whole


def _after_fork() -> None:
    """A child that freed its copy of a group would close the parent's connections."""
    for backend in _BACKENDS:
        never_free(backend)


os.register_at_fork(after_in_child=_after_fork)
