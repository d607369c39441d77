"""torch's handles on calls that are in progress, and the futures that they give."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from commlib import CommError, CommTimeout, Request
from commlib.eager import eager
from commlib.torch_backend.errors import for_torch

_EXIT_SECONDS = 5.0  # for a future's callbacks that are running as the program ends


@eager
class Watcher:
    """Completes futures with nobody calling `wait`. Their calls must end in the given order.

    One thread waits for the oldest call. It hands the next call to a new thread before it runs the
    future's callbacks, because a callback may itself wait for a later future.
    """

    _completing: set[threading.Thread] = set()  # noqa: RUF012, of all watchers
    _is_exiting = False

    def __init__(self) -> None:
        self._queue: deque[tuple[Work, Future[None]]] = deque()
        self._lock = threading.Lock()

    def add(self, work: Work, ended: Future[None]) -> None:
        with self._lock:
            self._queue.append((work, ended))
            if len(self._queue) == 1:
                self._start()

    def _start(self) -> None:
        threading.Thread(target=self._run, name="commlib-future", daemon=True).start()

    def _run(self) -> None:
        work, ended = self._queue[0]
        with suppress(Exception):  # the work keeps its error for the future
            work.wait()
        with self._lock:
            self._queue.popleft()
            if self._queue and not Watcher._is_exiting:
                self._start()
        self._completing.add(threading.current_thread())
        try:
            if not Watcher._is_exiting:
                ended.set_result(None)
        finally:
            self._completing.discard(threading.current_thread())

    @staticmethod
    def leave_torch() -> None:
        """A thread that is still inside torch when Python ends would abort the process."""
        Watcher._is_exiting = True
        for thread in list(Watcher._completing):
            thread.join(_EXIT_SECONDS)


atexit.register(Watcher.leave_torch)


@eager
class Work(dist.Work):
    """Stands for commlib's `requests`, which fill `tensors`.

    `conclude`, if given, is called once with the requests' results. `context` ends each error.
    `source` is the rank that a receive names.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        tensors: list[torch.Tensor],
        seconds: float,
        context: str,
        watcher: Watcher | None = None,
        conclude: Callable[..., object] | None = None,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._requests, self._tensors = requests, tensors
        self._seconds, self._context = seconds, context
        self._watcher, self._conclude = watcher, conclude
        self._error: Exception | None = None
        self._future: Future[list[torch.Tensor]] | None = None
        self._lock = threading.Lock()
        self._source = source

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The caller's own `timeout` leaves the call pending. The group's timeout ends the call."""
        if self._error is not None:
            raise self._error
        try:
            if timeout:
                results = [request.wait(timeout.total_seconds()) for request in self._requests]
            else:
                results = [request.finish(self._seconds) for request in self._requests]
            with self._lock:
                if self._conclude is not None:
                    self._conclude(*results)
                    self._conclude = None
        except CommError as error:
            converted = for_torch(error, self._context)
            if not (timeout and isinstance(error, CommTimeout)):
                self._error = converted
            raise converted from None
        return True

    def is_completed(self) -> bool:
        with suppress(CommError):
            if not all(request.done() for request in self._requests):
                return False
        with suppress(CommError):
            self.wait()
        return True

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
        self.wait()
        return self._requests[0].wait()[0] if self._source is None else self._source

    source_rank = _source_rank

    def get_future(self) -> Future[list[torch.Tensor]]:
        if self._future is not None:
            return self._future
        ended: Any = Future()
        # Only an exception in a callback makes a future fail for torch's C++ code, such as DDP's.
        future: Future[list[torch.Tensor]] = ended.then(lambda _: self.result())
        self._future = future
        if self._requests:
            (self._watcher or Watcher()).add(self, ended)
        else:
            ended.set_result(None)
        return future


class _Finished(Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


FINISHED = _Finished((), [], 0, "")  # what every blocking call returns
