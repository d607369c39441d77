"""Opens a communicator on a thread, as gloo cannot be interrupted if a member dies meanwhile."""

from __future__ import annotations

import threading
import time

from commlib.communicator import Communicator
from commlib.config import Config
from commlib.errors import PeerError
from commlib.protocol import MeetingPlace
from commlib.session import Session
from commlib.start.launch import Launch
from commlib.start.opening import Opening

_NOTICE_SECONDS = 0.5  # for the other ranks to call their attempts off too


class Attempt:
    """Once it `is_over`, it has a `comm` or an `error`. Rank 0's owns the `place`."""

    def __init__(
        self,
        parent: Session,
        backends: tuple[str, str],
        settings: Config,
        seat: tuple[int, int],
        address: tuple[str, int],
        place: MeetingPlace | None,
        join_by: float | None = None,
    ) -> None:
        here = Launch("address", *seat, parent.local_rank, False, address)
        self._opening = Opening(*backends, settings, here, None, is_child=True, join_by=join_by)
        self._place = place
        self._lock = threading.Lock()
        self.comm: Communicator | None = None
        self.error: Exception | None = None
        threading.Thread(target=self._run, name="commlib-join", daemon=True).start()

    @property
    def is_over(self) -> bool:
        return self.comm is not None or self.error is not None

    def _run(self) -> None:
        try:
            comm = self._opening.run()
        except Exception as error:
            self.error = error
            return
        with self._lock:
            if self._opening.called_off is None:
                self.comm = comm
                return
        _abort(comm, self._opening.called_off)

    def call_off(self, why: str) -> None:
        with self._lock:
            self._opening.call_off(error := PeerError(why))
        threading.Thread(target=self._clean_up, args=[error, self.comm], daemon=True).start()

    def _clean_up(self, error: PeerError, comm: Communicator | None) -> None:
        if comm is not None:
            _abort(comm, error)
        time.sleep(_NOTICE_SECONDS)
        if self._place is not None:
            self._place.close()  # which frees the ranks that wait inside gloo, though noisily


def _abort(comm: Communicator, error: Exception) -> None:
    comm.__exit__(type(error), error, None)
