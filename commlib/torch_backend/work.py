"""torch's handles on calls that are in progress, and the futures that they give."""

from __future__ import annotations

import atexit
import threading
import warnings
import weakref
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
        with suppress(Exception):  # which the future's own call of `wait` meets again
            work.settle()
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
class Backlog:
    """A group's asynchronous collectives that have not been settled, oldest first.

    A program need not wait for each call. It may drop the work, and rely on a later barrier.
    """

    def __init__(self) -> None:
        self.works: dict[Work, None] = {}
        self.watcher = Watcher()
        self._lock = threading.Lock()

    def add(self, work: Work) -> None:
        with self._lock:
            self.works[work] = None

    def discard(self, work: Work) -> None:
        with self._lock:
            self.works.pop(work, None)

    def settle_ended(self) -> None:
        """Settles the oldest calls, up to one that is in progress or that the watcher has."""
        while True:
            with self._lock:
                work = next(iter(self.works), None)
            if work is None or work.is_watched or not work.has_ended():
                return
            work.settle()

    def settler(self) -> Callable[..., None]:
        """Gives a function that settles every call that has been started so far."""
        with self._lock:
            works = list(self.works)

        def settle(*_: object) -> None:
            for work in works:
                work.settle()

        return settle


def _warn_of(error: str) -> None:
    text = f"Nothing waited for an asynchronous collective, which failed with {error}"
    warnings.warn(text, RuntimeWarning, stacklevel=1)


@eager
class Work(dist.Work):
    """Stands for commlib's `requests`, which fill `tensors`.

    `conclude`, if given, is called once with the requests' results. `context` ends each error.
    A collective has its group's `backlog`. `source` is the rank that a receive names.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        tensors: list[torch.Tensor],
        seconds: float,
        context: str,
        backlog: Backlog | None = None,
        conclude: Callable[..., object] | None = None,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._requests, self._tensors = requests, tensors
        self._seconds, self._context = seconds, context
        self._backlog, self._conclude = backlog, conclude
        self._error: Exception | None = None
        self._future: Future[list[torch.Tensor]] | None = None
        self._lock = threading.Lock()
        self._source = source
        self._warning: weakref.finalize[[str], Work] | None = None  # until the error is seen
        self.is_watched = False
        if backlog is not None:
            backlog.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The caller's own `timeout` leaves the call pending. The group's timeout ends the call."""
        if timeout and self._error is None:
            try:
                for request in self._requests:
                    request.wait(timeout.total_seconds())
            except CommTimeout as error:
                if not self.has_ended():
                    raise for_torch(error, self._context) from None
            except CommError:
                pass  # `settle` finds the same error
        self.settle()
        if (failure := self._seen_error()) is not None:
            raise failure from None
        return True

    def settle(self) -> None:
        """Waits until the call has ended and its tensors are filled. Keeps an error for later."""
        try:
            if self._error is None:
                results = [request.finish(self._seconds) for request in self._requests]
                with self._lock:
                    if self._conclude is not None:
                        self._conclude(*results)
                        self._conclude = None
        except CommError as error:
            # The request keeps its error, whose frames would keep a dropped work alive.
            self._fail(for_torch(error.with_traceback(None), self._context))
        finally:
            if self._backlog is not None:
                self._backlog.discard(self)

    def _fail(self, error: CommError) -> None:
        with self._lock:
            if self._error is None:
                if self._backlog is not None:
                    text = f"{type(error).__name__}: {error}"
                    self._warning = weakref.finalize(self, _warn_of, text)
                self._error = error

    def _seen_error(self) -> Exception | None:
        if self._warning is not None:
            self._warning.detach()
        return self._error

    def has_ended(self) -> bool:
        """True if the requests have ended, whether or not they have failed."""
        with suppress(CommError, MemoryError):  # which `settle` meets again
            return all(request.done() for request in self._requests)
        return True

    def is_completed(self) -> bool:
        if self._error is not None or self.has_ended():
            self.settle()
            return True
        if self._backlog is not None and not self.is_watched:
            self._watch(Future())  # so that a loop of polls ends at the group's timeout
        return False

    def exception(self) -> Exception | None:
        return self._seen_error() if self.is_completed() else None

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
            self._watch(ended)
        else:
            ended.set_result(None)
        return future

    def _watch(self, ended: Future[None]) -> None:
        self.is_watched = True
        (Watcher() if self._backlog is None else self._backlog.watcher).add(self, ended)


class _Finished(Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


FINISHED = _Finished((), [], 0, "")  # what every blocking call returns
