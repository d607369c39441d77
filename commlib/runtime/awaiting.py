"""Waits for a request in asyncio. The background thread drives the engine, and wakes the task."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Generator
from time import monotonic
from typing import Any

from commlib._kernel import Operation, Receive, State
from commlib.errors import UsageError
from commlib.interrupts import reraise_interrupt
from commlib.runtime import deadlines, polling, undoing
from commlib.runtime.guard import guarded

_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.01  # between polls, where no background thread may run
_SUSPENDED: dict[object, Generator[Any, None, Any]] = {}  # by the task that runs a request


def _watch(operation: Operation, observer: Callable[[Operation], None]) -> None:
    engine = operation.group.engine
    engine.locked(operation.observe, observer)
    engine.awaited[observer] = operation
    engine.wake()


def _take_back(receive: Receive) -> None:
    """Cancels a receive whose result its task will never see. Its message waits for the next."""
    if polling.cancel(receive):
        return
    if not undoing.can_put_back(receive):
        deadlines.let_land(receive, 0)
    if undoing.can_put_back(receive):
        receive.put_back(polling.Cancelled.of(receive))
    elif receive.state in (State.TRANSFERRING, State.DONE) and receive.message is not None:
        text = f"{receive}: {receive.name} was cancelled in mid-transfer"
        receive.group.engine.give_up(
            receive, UsageError(f"{text}. {deadlines.consequence(receive)}")
        )


def resume(request: Awaitable[Any], operation: Operation, error: BaseException | None) -> Any:
    """Takes one step of the current task, whose coroutine is the request itself."""
    task = asyncio.current_task()
    steps = _SUSPENDED.pop(task, None)
    if steps is None and error is not None and isinstance(operation, Receive):
        guarded(_take_back, operation)
    steps = steps or request.__await__()
    awaited = steps.send(None) if error is None else steps.throw(error)
    _SUSPENDED[task] = steps
    return awaited


async def until_done(operation: Operation) -> None:
    engine, loop, ended = operation.group.engine, asyncio.get_running_loop(), asyncio.Event()

    def notify(_: Operation) -> None:
        try:
            loop.call_soon_threadsafe(ended.set)
        except RuntimeError as error:  # the loop has closed
            reraise_interrupt(error)

    start = monotonic()
    try:
        guarded(_watch, operation, notify)
        while not guarded(polling.is_done, operation):
            waited = monotonic() - start
            nap = engine.timeout - waited
            if nap <= 0:
                raise guarded(operation.group.still_pending, operation, engine.timeout)
            if not engine.threaded:
                nap = min(nap, max(waited / 16, _SHORTEST_NAP), _LONGEST_NAP)
            timer = loop.call_later(min(nap, 3600), ended.set)
            try:
                await ended.wait()
            finally:
                timer.cancel()
            ended.clear()
    except asyncio.CancelledError:
        if isinstance(operation, Receive):
            guarded(_take_back, operation)
        raise
    finally:
        engine.awaited.pop(notify, None)  # a stale observer does no harm
