"""The life of one `init` or `wrap`: its engine, its groups, and how they end."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback

from commlib.arrays import memory
from commlib.collectives.task import Group
from commlib.errors import CommError, PeerError, UsageError
from commlib.messaging import closing
from commlib.messaging.background import Background
from commlib.messaging.endpoint import Endpoint
from commlib.messaging.engine import Engine
from commlib.messaging.trace import Trace

OPEN: list[Session] = []


def _raised(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"raised {text}\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()


class Session:
    def __init__(self, backend: str, engine: Engine) -> None:
        self.backend = backend
        self.engine = engine
        self.trace: Trace | None = None
        self.whole = Group(Endpoint(engine, 0, tuple(range(engine.size)), None))
        self._groups: dict[int, Group] = {}
        self._lock = threading.RLock()
        self._forked = False
        engine.partings.on_leave = self._stop_short_path
        engine.entered = self._entered
        engine.on_failure = self._flush_trace
        self._background = Background(engine, self._flush_trace)
        OPEN.append(self)

    def start_trace(self, trace: Trace) -> None:
        endpoint = self.whole.endpoint
        self.trace = endpoint.trace = trace
        endpoint.ready_links.clear()

    def _flush_trace(self) -> None:
        if self.trace is not None:
            self.trace.flush()

    def _stop_short_path(self, group: int) -> None:
        if (known := self._groups.get(group)) is not None:
            known.endpoint.ready_links.clear()

    def _entered(self, group: int) -> int:
        known = self._groups.get(group) if group else self.whole
        return 0 if known is None else known.started

    def add_group(self, number: int, members: tuple[int, ...]) -> Group:
        endpoint = Endpoint(self.engine, number, members, self.trace, self.whole.endpoint)
        self._groups[number] = Group(endpoint)
        return self._groups[number]

    def close_group(self, group: Group, how: str | None = None) -> None:
        with self._lock:
            if group.endpoint.closed or self._forked:
                return
            try:
                if group is not self.whole:
                    closing.leave(group.endpoint, how or "closed this sub-group")
                    return
                try:
                    for child in list(self._groups.values()):
                        self.close_group(child, how)
                finally:
                    closing.say_goodbye(
                        group.endpoint, f"rank {self.engine.rank} {how or 'closed'}"
                    )
            except BaseException as error:
                if not isinstance(error, CommError):
                    self._fail(error)
                raise
            finally:
                self._release(group)

    def abort_group(self, group: Group, error: BaseException) -> None:
        """Closes without draining, and tells the peers what this rank raised."""
        with self._lock:
            endpoint = group.endpoint
            if endpoint.closed or self._forked:
                return
            # With nothing in flight, a sub-group can go alone, and the program may recover.
            if group is not self.whole and closing.is_quiet(endpoint):
                self.close_group(group, _raised(error))
                return
            self._fail(error)
            self._release(group)

    def _fail(self, error: BaseException) -> None:
        with self.engine.lock:
            self.engine.fail(PeerError(f"rank {self.engine.rank} {_raised(error)}"))

    def _release(self, group: Group) -> None:
        endpoint, engine = group.endpoint, self.engine
        endpoint.closed = True
        endpoint.ready_links.clear()
        self._groups.pop(endpoint.group, None)
        group.close()
        if group is self.whole:
            for child in list(self._groups.values()):
                self._release(child)
            OPEN.remove(self)
            try:
                self._background.stop()
                if engine.failure is not None:
                    closing.last_words(engine)
            finally:
                closing.tear_down(engine)
                memory.release()
                if self.trace is not None:
                    self.trace.close()

    def disown(self) -> None:
        """In a forked child, whose threads are gone and whose sockets are the parent's."""
        self.engine.lock = threading.Lock()
        self.engine.failure = UsageError("a forked process cannot use its parent's communicator")
        self.engine.abandon(self)
        self.engine.stop_sweeping()
        for group in (self.whole, *self._groups.values()):
            group.endpoint.ready_links.clear()
        self._lock = threading.RLock()
        self._forked = True


@atexit.register
def _close_at_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for session in OPEN[::-1]:
        try:
            if uncaught is None:
                session.close_group(session.whole, "exited")
            else:
                session.abort_group(session.whole, uncaught)
        except CommError as error:
            print(f"commlib: at exit: {type(error).__name__}: {error}", file=sys.stderr)


def _after_fork() -> None:
    while OPEN:
        OPEN.pop().disown()


os.register_at_fork(after_in_child=_after_fork)
