"""A known number of messages to or from one stage, moving while this one computes."""

from __future__ import annotations

from collections import deque
from typing import Any

from commlib import Communicator, Request, wait_all

_AHEAD = 2  # one to work on next, and one on its way


class Inbox:
    def __init__(self, comm: Communicator, src: int, tag: int, count: int) -> None:
        self._receives = (comm.irecv(src, tag=tag) for _ in range(count))
        self._posted = deque(request for _, request in zip(range(_AHEAD), self._receives))

    def take(self) -> Any:
        request = self._posted.popleft()
        if (following := next(self._receives, None)) is not None:
            self._posted.append(following)
        return request.wait()


class Outbox:
    def __init__(self, comm: Communicator, dst: int, tag: int) -> None:
        self._comm, self._dst, self._tag = comm, dst, tag
        self._sending: deque[Request] = deque()

    def put(self, message: Any) -> None:
        """Sends nothing if it refuses the message."""
        self._sending.append(self._comm.isend(message, self._dst, tag=self._tag))

    def trim(self) -> None:
        """Lets go of what has left, and waits if this stage has run far ahead of its peer."""
        while self._sending and (len(self._sending) > _AHEAD or self._sending[0].done()):
            self._sending.popleft().wait()

    def drain(self) -> None:
        wait_all(self._sending)
        self._sending.clear()
