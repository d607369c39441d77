"""The life of one `init` or `wrap`: its engine, its groups, and how they end."""

from __future__ import annotations

import _thread
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from commlib._kernel import current_call
from commlib.arrays import memory
from commlib.errors import CommError, CommTimeout, PeerError
from commlib.gpu.hooks import Gpu
from commlib.interrupts import is_interrupt, release_if_held, reraise_interrupt
from commlib.peers import queues
from commlib.runtime import closing
from commlib.runtime.background import Background
from commlib.runtime.closing import Deadline
from commlib.runtime.engine import ABANDONED, Engine
from commlib.runtime.guard import guarded
from commlib.runtime.trace import Trace
from commlib.runtime.view import GroupView

OPEN: list[Session] = []
Close = Callable[[BaseException | None, Deadline | None], None]


def _raised(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"raised {text}\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()


def reporting(when: str, close: Callable[[], None]) -> bool:
    """Runs a close whose error has no caller to go to. True if it had one."""
    try:
        close()
    except CommError as error:
        reraise_interrupt(error)
        print(f"commlib: {when}: {type(error).__name__}: {error}", file=sys.stderr)
        return True
    return False


def _after_this_call(function: Callable[[], object]) -> None:
    """Puts off what a signal handler asks for until the call that it interrupted has ended."""
    interrupted = current_call()
    interrupted.afterwards = [*(interrupted.afterwards or ()), function]


class Session:
    def __init__(self, backend: str, engine: Engine, gpu: Gpu) -> None:
        self.backend = backend
        self.engine = engine
        self.gpu = engine.gpu = gpu
        self.local_rank = 0
        self.trace: Trace | None = None
        self.whole = GroupView(engine, 0, tuple(range(engine.size)))
        self.on_release: Callable[[bool], object] = lambda failed: None
        self.opening: object = None  # how it was started, which `start/` knows
        # What closes with each group: listeners, and joined or shrunk communicators.
        self.dependants: dict[GroupView, dict[object, Close]] = {}
        self.siblings: dict[object, Close] = {}  # the dependants among which this one is
        # What a joined or shrunk one came from, each with its numbers for this one's ranks.
        self.ancestors: WeakKeyDictionary[Session, dict[int, int]] = WeakKeyDictionary()
        self.dropped: list[GroupView] = []  # sub-groups that the program can no longer reach
        self.subgroups: Counter[tuple[int, tuple[int, ...]]] = Counter()  # by parent and members
        self._groups: dict[int, GroupView] = {}
        self._locks: dict[int, threading.RLock] = {}  # by group, held while it closes
        self._forked = False
        self._background = Background(engine)
        OPEN.append(self)

    def start_trace(self, trace: Trace) -> None:
        self.trace = self.whole.trace = self._background.trace = trace

    def add_group(self, parent: GroupView, number: int, members: tuple[int, ...]) -> GroupView:
        view = self._groups[number] = GroupView(self.engine, number, members)
        view.ancestors = parent.ancestors | {parent.id}
        return view

    def give_up(self, rank: int, why: str) -> None:
        """Gives up a silent rank, in the ancestors too, whose close would wait for it."""
        for session, numbers in [(self, {rank: rank}), *self.ancestors.items()]:
            engine = session.engine
            if rank in numbers and engine.isolates and engine.failure is None:
                engine.locked(
                    engine.membership.cut_off, engine.locked(engine.peer, numbers[rank]), why
                )

    def is_unused(self) -> bool:
        """True if no request of any of its groups can still end well."""
        engine = self.engine
        if engine.failure is not None:
            return True
        is_quiet = all(map(closing.is_quiet, [self.whole, *self._groups.values()]))
        return is_quiet and not engine.locked(queues.posted, engine)

    def close_dropped(self) -> None:
        """A finalizer may run inside any call, so it only lists the group for this."""
        for view in self.dropped[:] if current_call() is None else ():
            if view.closed or (closing.is_unused(view) and not self.dependants.get(view)):
                with suppress(ValueError):  # another thread has taken it
                    self.dropped.remove(view)
                    self.close(view, "dropped this sub-group")

    def close(
        self,
        view: GroupView,
        how: str | None = None,
        error: BaseException | None = None,
        deadline: Deadline | None = None,
    ) -> None:
        """Closes a group. With `error`, it does not drain, and tells the peers what was raised."""
        if not view.closed:
            self.engine.check_thread()
        if current_call() is None:
            if view.aborted is not None:
                deadline = Deadline(0)
            self._close_dependants(view, error, deadline)
            guarded(self._close_once, view, how, error, deadline or Deadline(self.engine.timeout))
        else:
            close = partial(self.close, view, how, error, deadline)
            _after_this_call(partial(reporting, "in a deferred close", close))

    def abort(self, view: GroupView, reason: str) -> None:
        """Fails a group, and those that were split from it."""
        if current_call() is None:
            self.engine.check_thread()
            guarded(self._abort, view, f"aborted: {reason}" if reason else "aborted")
        elif self.engine.threaded:
            # A signal handler may have interrupted a change, which another thread would wait for.
            _thread.start_new_thread(self.abort, (view, reason))
        else:
            _after_this_call(partial(self.abort, view, reason))

    def _abort(self, view: GroupView, how: str) -> None:
        call, engine = current_call(), self.engine
        if view.closed or self._forked:
            return
        call.engine, call.what, call.is_critical = engine, "abort", True
        if view is self.whole:
            view.aborted = PeerError(f"rank {engine.rank} {how}", rank=engine.rank)
            engine.fail(view.aborted)
            engine.wake()
        else:
            for each in list(self._groups.values()):
                if not each.closed and (each is view or view.id in each.ancestors):
                    closing.abort(each, how)
        engine.has_raised = True  # whoever aborts knows that GPU transfers have failed

    def _close_dependants(
        self, view: GroupView, error: BaseException | None, deadline: Deadline | None
    ) -> None:
        for owner in [each for each in list(self.dependants) if view in (each, self.whole)]:
            closes = self.dependants.pop(owner, {})
            # The newest goes first. One that was dropped may add its successors meanwhile.
            while not self._forked and (newest := list(closes)[-1:]):
                if (close := closes.pop(newest[0], None)) is not None:
                    reporting("as its parent closes", partial(close, error, deadline))

    def _close_once(
        self, view: GroupView, how: str | None, error: BaseException | None, deadline: Deadline
    ) -> None:
        current_call().what = "close"
        groups = [view.id, *sorted(self._groups)] if view is self.whole else [view.id]
        locks = [self._locks.setdefault(group, threading.RLock()) for group in groups]
        try:
            for lock in locks:
                if not self._take_turn(lock, view, error, deadline):
                    return
            if not self._forked:
                self._close(view, how, error, deadline)
            for lock in locks:
                lock.release()
        except BaseException as failure:
            if is_interrupt(failure) or not isinstance(failure, CommError):
                self._fail(failure)
            try:
                self._release(view, deadline)
            finally:
                for lock in locks:
                    release_if_held(lock)
            raise

    def _take_turn(
        self,
        lock: threading.RLock,
        view: GroupView,
        error: BaseException | None,
        deadline: Deadline,
    ) -> bool:
        """Waits for another thread's close of the same group. False leaves the freeing to it."""
        patience = deadline if error is None else Deadline(0)
        if lock.acquire(timeout=min(patience.for_next_step(), threading.TIMEOUT_MAX)):
            return True
        if view.closed and view is not self.whole:
            return False
        # The other thread waits for a peer. A failure ends that wait.
        is_timeout = error is None and self.engine.failure is None
        text = f"rank {view.rank}: close timed out after {deadline.seconds:g} s"
        if error is None:
            self.engine.fail(CommTimeout(text))
        else:
            self._fail(error)
        lock.acquire()
        if is_timeout:
            raise CommTimeout(text)
        return True

    def _close(
        self, view: GroupView, how: str | None, error: BaseException | None, deadline: Deadline
    ) -> None:
        is_whole = view is self.whole
        if view.closed:
            pass
        # With nothing in flight, a sub-group can go alone, and the program may recover.
        elif error is not None and (is_whole or not closing.is_quiet(view)):
            self._fail(error)
        elif not is_whole:
            closing.leave(view, how if error is None else _raised(error), deadline)
        else:
            children = [each for each in self._groups.values() if not each.closed]
            closing.say_goodbye(view, children, how, deadline)
        self._release(view, deadline)

    def _fail(self, error: BaseException) -> None:
        rank = self.engine.rank
        self.engine.fail(PeerError(f"rank {rank} {_raised(error)}", rank=rank))

    def _release(self, view: GroupView, deadline: Deadline) -> None:
        """Frees a group. It may be cut short by an interrupt, and then runs again."""
        engine, host = self.engine, view.host
        if view.aborted is not None and view.gpu_link is not None and view is not self.whole:
            self.gpu.close([view.gpu_link])
        view.closed, view.host, view.aborted = True, None, None
        view.watch = None
        view.plans.clear()
        view.reshard_plans.clear()
        if view.tasks and not getattr(engine.backend, "keeps_memory", False):
            ABANDONED.append(list(view.tasks))
        if host is not None:
            engine.locked(lambda: host.close() if engine.failure is None else None)
        if view is not self.whole:
            self._groups.pop(view.id, None)
            self._locks.pop(view.id, None)
            engine.membership.groups.pop(view.id, None)
        elif self in OPEN:
            for child in list(self._groups.values()):
                self._release(child, deadline)
            self._background.stop()
            failed = engine.failure is not None
            if failed:
                closing.tell_failure(view, deadline)
            self.gpu.shut_down()
            engine.shut_down()
            memory.release()
            if self.trace is not None:
                self.trace.close()
            OPEN.remove(self)
            self.siblings.pop(self, None)
            self.on_release(failed)

    def disown(self) -> None:
        """Runs in a forked child, whose threads are gone and whose sockets are the parent's."""
        self.engine.disown()
        self._locks = {}
        self._forked = True


def _after_fork() -> None:
    while OPEN:
        OPEN.pop().disown()


os.register_at_fork(after_in_child=_after_fork)
