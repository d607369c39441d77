"""Who closes a joined or shrunk communicator: its parent, or a thread once it is dropped."""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic

from commlib.communicator import Communicator
from commlib.network import blocking, descriptors
from commlib.runtime.report import error_in
from commlib.session import OPEN, Session, reporting

_NAME = "commlib-free"
_FEWEST_TO_COLLECT = 8
_FREEING_SECONDS = 2.0
_collect_at = _FEWEST_TO_COLLECT  # open children
_WATCHES: dict[object, weakref.ref[object]] = {}  # a callback runs only while its reference lives


def when_dropped(thing: object, free: Callable[[threading.Event], None]) -> Callable[[], object]:
    """Calls `free` on a thread once the program drops the thing, and gives a way to cancel that.

    `free` is given an event that is set if the process is exiting.
    """

    key = object()

    def start() -> None:
        _WATCHES.pop(key, None)
        exiting = threading.Event()
        with suppress(RuntimeError):  # the exit is under way, and frees everything
            blocking.Helper(_NAME, partial(free, exiting), exiting.set).start()

    # The callback may run under any lock, so it takes none. It runs no Python either, as a signal
    # handler's exception would be lost there.
    _WATCHES[key] = weakref.ref(thing, partial(next, map(_thread.start_new_thread, [start], [()])))
    return partial(_WATCHES.pop, key, None)


def adopt(parent: Communicator, child: Communicator, ranks: Mapping[int, int]) -> Communicator:
    """`ranks` gives the number in the parent of each of the child's ranks that has one."""
    session, above = child._session, parent._session
    numbers = {new: parent._view.members[old] for new, old in ranks.items()}
    session.ancestors[above] = numbers
    for ancestor, theirs in list(above.ancestors.items()):
        if ancestor in OPEN:
            session.ancestors[ancestor] = {n: theirs[o] for n, o in numbers.items() if o in theirs}
    session.siblings = parent._dependants()
    session.siblings[session] = partial(session.close, session.whole, None)
    forget = when_dropped(child, partial(_free, session))
    session.on_release = lambda failed: forget()
    return child


def _free(session: Session, exiting: threading.Event) -> None:
    """Closes a dropped communicator once its requests have ended. Its successors stay open."""
    start = monotonic()
    while session in OPEN and not session.is_unused():
        if exiting.wait(min(0.01 + (monotonic() - start) / 8, 1)):
            return
    if session not in OPEN:
        return
    for dependants in list(session.dependants.values()):
        for heir, close in list(dependants.items()):
            if isinstance(heir, Session):
                heir.siblings = session.siblings
                session.siblings[heir] = close
                dependants.pop(heir, None)
                if heir not in OPEN:  # it has closed meanwhile
                    session.siblings.pop(heir, None)
    if session.engine.gpu_in_use:
        session.gpu.prepare_thread()
    close_dropped = partial(session.close, session.whole, "dropped this communicator")
    reporting("as a dropped communicator closes", close_dropped)


def _children() -> list[Session]:
    return [session for session in list(OPEN) if session.ancestors]


def make_room(size: int) -> None:
    """Frees the dropped communicators that only garbage refers to, before one of this size opens.

    An exception's traceback is such garbage. A collection is slow, so it is rare.
    """
    global _collect_at
    children, wanted = _children(), 3 * size + 64
    for session in children:
        failure = session.engine.failure
        if failure is not None and failure.__traceback__ is not None:
            session.engine.failure = error_in(session.whole, failure)
    _collect_at = min(_collect_at, max(2 * len(children), _FEWEST_TO_COLLECT))
    if children and (len(children) >= _collect_at or descriptors.spare() < wanted):
        _collect_at = max(2 * len(children), _FEWEST_TO_COLLECT)
        gc.collect()
        start = monotonic()
        while descriptors.spare() < wanted and monotonic() - start < _FREEING_SECONDS:
            blocking.pause(start)


atexit.register(_WATCHES.clear)
os.register_at_fork(after_in_child=_WATCHES.clear)
