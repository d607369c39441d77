"""Opens a joined or shrunk communicator on a thread, so that no caller waits for a member."""

from __future__ import annotations

import threading
from collections.abc import Callable

from commlib.communicator import Communicator
from commlib.errors import PeerError
from commlib.network import blocking
from commlib.protocol import MeetingPlace
from commlib.start import generations
from commlib.start.opening import Opening

_NOTICE_SECONDS = 0.5  # for the other ranks to call their attempts off too
_NAME = "commlib-join"


class Attempt:
    """Once it `is_over`, it has a communicator to `take`, or an `error`, and calls `on_end`.

    Its owner must `take` it or call it off. Rank 0's attempt owns the `place`.
    """

    def __init__(
        self,
        opening: Opening,
        place: MeetingPlace | None,
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        self._opening, self._place, self._on_end = opening, place, on_end
        self._comm: Communicator | None = None
        self.error: Exception | None = None
        self.is_over = self._is_taken = False
        self._settled, self._exiting = threading.Event(), threading.Event()
        try:
            blocking.Helper(_NAME, self._run, self._release).start()
        except BaseException:  # as from a signal handler, which leaves the thread with no owner
            self.call_off("the start was interrupted")
            raise

    def _run(self) -> None:
        try:
            generations.make_room(self._opening.here.world_size)
            self._comm = self._opening.run()
        except Exception as error:
            # Tracebacks would keep the store's connection open until the next garbage collection.
            error.__cause__ = error.__context__ = None
            self.error = error.with_traceback(None)
        self.is_over = True
        self._on_end()
        self._settled.wait()
        if not self._is_taken:
            self._clean_up()
        self._place = None

    def _clean_up(self) -> None:
        comm, self._comm, error = self._comm, None, self._opening.called_off
        if comm is not None:
            comm.__exit__(PeerError, error, None)
        if self._place is not None:
            self._exiting.wait(_NOTICE_SECONDS)  # torch is noisy when a store in use goes away
            self._place.close()

    def take(self) -> Communicator:
        comm, self._comm, self._is_taken = self._comm, None, True
        self._settled.set()
        assert comm is not None
        return comm

    def call_off(self, why: str) -> None:
        """It never waits, and does nothing once the communicator is taken."""
        if not self._settled.is_set():
            self._opening.call_off(PeerError(why))
            self._settled.set()

    def _release(self) -> None:
        self._exiting.set()
        self.call_off("the process is exiting")


def call_off_all() -> None:
    """Ends every attempt, and waits for its thread to leave the transport."""
    blocking.stop(blocking.running(_NAME))
