"""The progress engine: one per rank, shared by a communicator and its sub-groups.

One lock guards all its state, and nothing blocks under it. Whoever waits drives the engine, and a
background thread does so when nobody else does. Ranks here are those of the whole communicator.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Protocol

import numpy as np

from commlib.errors import CommError, PeerError, ProtocolError, UsageError
from commlib.inprocess import Mailbox, ThreadBackend
from commlib.messaging.gpu import Gpu
from commlib.messaging.link import DOOR_LANE, Link, reap
from commlib.messaging.matching import Intake, Matcher, Message
from commlib.messaging.operations import ArrayReceive
from commlib.messaging.partings import Partings
from commlib.protocol import ANY_SOURCE, P2PBackend, Transfer
from commlib.wire import frames
from commlib.wire.frames import Credit, Envelope, Goodbye, Leave, RollCall, Stamp

_FRAMES_PER_SWEEP = 64
_YIELD_SECONDS = 0.002  # a waiter yields for this long, and then sleeps
_SLOWEST_BYTES_PER_SECOND = 5e8  # some transports move data only while both sides poll

_ABANDONED: list[object] = []  # memory that a failed transport may still touch


class Moving(Protocol):
    @property
    def link(self) -> Link | None: ...

    def advance(self) -> bool:
        """True once it needs no more attention."""


class Engine:
    def __init__(
        self,
        backend: P2PBackend,
        *,
        timeout: float,
        limit: int,
        budget: int,
        device: int | None,
        use_gpu: bool,
    ) -> None:
        self.backend = backend
        self.rank, self.size = backend.rank, backend.world_size
        self.timeout, self.limit = timeout, limit
        self.wakes: bool = getattr(backend, "idle_wakes", False)
        self.threaded: bool = getattr(backend, "thread_safe", True)
        self.lock = threading.Lock()
        self.links: dict[int, Link] = {}
        self.matcher = Matcher(self, budget)
        self.gpu = Gpu(self, device, not use_gpu, budget)
        self.moving: list[Moving] = []
        self.partings = Partings(self)
        self.failure: CommError | None = None
        self.entered: Callable[[int], int] = lambda group: 0  # how many collectives
        self.on_failure: Callable[[], None] = lambda: None

        self.waiters: list[int] = []  # threads in `wait`
        self.calls = 0  # tells the background thread that the caller is driving
        self.kicked = False  # and that some call, unlike the short path's, may have left it work
        self.busy_until = 0.0
        self.dozing = False
        self.alarm = threading.Event()
        self.chores: deque[Callable[[], bool]] = deque()  # run outside the lock until True
        self._chore_lock = threading.Lock()

        self._door = np.empty(frames.HELLO_BYTES, np.uint8).data
        self._knock: Transfer | None = None
        self._unheard = self.size - 1
        self._midway = False

    def check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)

    def kick(self) -> None:
        self.calls += 1
        self.kicked = True
        if self.dozing:
            self.dozing = False
            self.alarm.set()

    def wait(
        self,
        ready: Callable[[], bool],
        deadline: float,
        nbytes: int = 0,
        despite_failure: bool = False,
    ) -> bool:
        """Drives the engine until `ready()`. False if the deadline passes first.

        `nbytes` is the size of any transfers that `ready` itself polls.
        """
        me = threading.get_ident()
        self.waiters.append(me)
        try:
            last = 0.0
            while True:
                moved = self.step()
                if ready():
                    return True
                if self.failure is not None and not despite_failure:
                    self.check()
                now = monotonic()
                if now >= deadline:
                    return False
                if moved or not last:
                    last = now
                if not moved:
                    hurry = now - last < nbytes / _SLOWEST_BYTES_PER_SECOND
                    self.pause(now, 0 if hurry else now - last, deadline - now)
        finally:
            self.waiters.remove(me)
            self.kick()

    def pause(self, now: float, quiet: float, most: float) -> None:
        """Idles for longer the longer it has been quiet, so that lateness stays in proportion."""
        if self.wakes:
            # Waking for nothing takes the processor from the transport's own threads.
            timed = self.matcher.held or self.chores or self.rank in self.links or self.gpu.in_use
            self.backend.idle(min(max(quiet / 8, 0.0002 if timed else 0.005), 0.02, most))
        elif quiet < _YIELD_SECONDS or (now < self.busy_until and self.moving):
            self.backend.idle(0)
        else:
            self.backend.idle(min(quiet / 32, 0.004, most))

    def step(self) -> bool:
        """One round of progress. True if anything moved."""
        with self.lock:
            try:
                moved = self._sweep()
            except BaseException:
                if self._midway:
                    self.interrupted()
                raise
        if self.chores and self._chore_lock.acquire(blocking=False):
            try:
                for _ in range(len(self.chores)):
                    if self.chores[0]():
                        self.chores.popleft()
                        moved = True
                    else:
                        self.chores.rotate(-1)
            finally:
                self._chore_lock.release()
        return moved

    def _sweep(self) -> bool:
        moved = False
        if self._unheard:
            try:
                moved = self._answer_door()
            except Exception as error:
                self._unheard = 0
                self.broke(None, error)
        for link in self.links.values():
            if not link.broken:
                try:
                    moved |= self._serve(link)
                except Exception as error:
                    self.broke(link, error)
        if self.moving:
            moved |= self._advance()
        if self.matcher.held and self.failure is None:
            stalled = bool(self.waiters) and not any(
                isinstance(item, Intake | ArrayReceive) for item in self.moving
            )
            for message in self.matcher.due(stalled):
                self.attempt(message.link, self.matcher.admit, message)
                moved = True
        if self.gpu.busy() and (stuck := self.gpu.poll()) is not None:
            self.fail(stuck)
        if self.partings.unanswered:
            self.partings.answer()
        self._midway = False
        return moved

    def _serve(self, link: Link) -> bool:
        moved = False
        for _ in range(_FRAMES_PER_SWEEP):
            if link.goodbye is not None or (frame := link.poll(self.limit)) is None:
                break
            moved = self._midway = True
            if self._read(link, frame):
                return True  # a caller is waiting for it, so the rest can wait
        while link.backlog and link.backlog[0].can_start():
            moved = self._midway = True
            link.backlog.popleft().start()
        # Where asking about a send wakes a thread, it pays to ask about many at once.
        if len(link.sending) > 8 * self.wakes or not (link.open and self.waiters):
            reap(link.sending)
        return moved

    def _advance(self) -> bool:
        unfinished, count = [], len(self.moving)
        for item in self.moving:
            try:
                if not item.advance():
                    unfinished.append(item)
            except Exception as error:
                self.broke(item.link, error)
                return True
        self.moving = unfinished
        return len(unfinished) < count

    def start(self, item: Moving, nbytes: int) -> None:
        begin = max(self.busy_until if self.moving else 0, monotonic())
        self.busy_until = begin + nbytes / _SLOWEST_BYTES_PER_SECOND
        self.moving.append(item)

    def _read(self, link: Link, data: memoryview) -> bool:
        """Acts on one frame. True if it completed a receive."""
        frame, length = frames.read_frame(data, self.limit, self.size)
        if isinstance(frame, Goodbye):
            self.partings.hear_goodbye(link, frame)
        elif self.failure is not None:
            pass
        elif isinstance(frame, Envelope):
            if frame.stamp and self.gpu.runtime is None:
                raise ProtocolError("it sent GPU payloads, but this communicator has no GPU link")
            return self.matcher.arrive(Message(link, frame, length)) and not frame.serial
        elif isinstance(frame, Credit):
            link.credit += frame.nbytes
        elif isinstance(frame, Stamp):
            self.gpu.order.hear(link, frame)
        elif isinstance(frame, RollCall):
            if frame.entered is None:
                link.tell(RollCall(frame.group, self.entered(frame.group)))
            else:
                link.answer = frame
        elif isinstance(frame, Leave):
            self.partings.hear_leave(link, frame)
        return False

    def link_to(self, rank: int, greet: bool = True) -> Link:
        link = self.links.get(rank)
        if link is None:
            transport = self.backend
            if rank == self.rank:
                transport = ThreadBackend(rank, [Mailbox()] * (rank + 1))
            link = Link(rank, transport)
            link.greeted = link.heard = rank == self.rank
            self.links = {**self.links, rank: link}  # a sweep may be going through the old one
            if greet and not link.greeted:
                self.attempt(link, link.greet)
        return link

    def _answer_door(self) -> bool:
        """First contact comes through one any-source receive, however large the world."""
        if self._knock is None:
            self._knock = self.backend.irecv(self._door, ANY_SOURCE, DOOR_LANE)
        if not self._knock.done():
            return False
        self._knock, self._midway = None, True
        rank, version, goodbye = frames.read_hello(self._door)
        if rank >= self.size or self.link_to(rank).heard:
            raise ProtocolError(f"a hello names rank {rank}, which cannot have sent it")
        link = self.links[rank]
        link.heard = True
        self._unheard -= 1
        if version != frames.VERSION:
            link.broken = True
            self.fail(
                ProtocolError(
                    f"rank {rank} speaks wire version {version} but rank {self.rank} speaks "
                    f"{frames.VERSION}; install the same commlib everywhere"
                )
            )
        elif goodbye is not None:
            self._read(link, goodbye)
        return True

    def attempt(self, link: Link | None, call: Callable[..., object], *args: object) -> None:
        """Makes a call that reaches the transport. If it raises, the communicator fails."""
        try:
            call(*args)
        except Exception as error:
            self.broke(link, error)
        except BaseException:
            self.interrupted()
            raise

    def broke(self, link: Link | None, error: Exception) -> None:
        peer = "a peer" if link is None else f"rank {link.rank}"
        if isinstance(error, ProtocolError):
            self.fail(ProtocolError(f"rank {self.rank} <- {peer}: {error}"))
        elif link is None or not (link.said_goodbye or link.goodbye is not None):
            if link is not None:
                link.broken = True
            detail = f"{type(error).__name__}: {error}"
            self.fail(
                PeerError(f"{peer} died or cannot be reached from rank {self.rank} ({detail})")
            )
        if link is not None:
            link.broken, link.open = True, False
            if any(item.link is link for item in self.moving):
                self.fail(PeerError(f"{peer} closed in mid-transfer"))

    def fail(self, error: CommError, tell: bool = True) -> None:
        """Ends the communicator for good. Every wait and later call raises this error."""
        if self.failure is not None:
            return
        self.failure = error
        _ABANDONED.extend(self.moving)
        self.moving = []
        self.gpu.abort(error, [*self.waiters, threading.get_ident()])
        for link in self.links.values():
            link.open = False
            link.backlog.clear()
        if tell:
            self.partings.tell_failure()
        self.on_failure()

    def interrupted(self, memory: object = None) -> None:
        """Ctrl-C came between two steps that belong together."""
        self.abandon(memory)
        self.fail(UsageError(f"rank {self.rank} was interrupted in mid-transfer"))

    def fail_now(self, error: CommError) -> None:
        """`fail`, for a caller that does not hold the lock."""
        with self.lock:
            self.fail(error)

    def stop_sweeping(self) -> None:
        """The transport is gone."""
        for link in self.links.values():
            link.open = False
        self._unheard, self.links, self.moving = 0, {}, []
        self.partings.unanswered.clear()
        self.matcher.held.clear()

    def abandon(self, memory: object) -> None:
        _ABANDONED.append(memory)
