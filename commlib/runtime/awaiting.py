"""Waits for a request in asyncio. The background thread drives the engine, and wakes the task."""

from __future__ import annotations

import asyncio
from time import monotonic

from commlib.interrupts import reraise_interrupt
from commlib.runtime import waiting
from commlib.runtime.guard import guarded
from commlib.runtime.operation import IN, Call, Operation
from commlib.runtime.view import GroupView

_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.01  # between polls, where no background thread may run


def _raise_timeout(call: Call, arguments: waiting.Pair) -> None:
    view, operation = arguments
    raise view.timeout_error(operation, view.engine.timeout, waiting.STILL_PENDING)


async def until_done(view: GroupView, operation: Operation) -> None:
    engine, loop, ended = view.engine, asyncio.get_running_loop(), asyncio.Event()

    def notify(_: Operation) -> None:
        try:
            loop.call_soon_threadsafe(ended.set)
        except RuntimeError as error:  # the loop has closed
            reraise_interrupt(error)

    start = monotonic()
    try:
        guarded(lambda *_: engine.watch(operation, notify), None)
        while not guarded(waiting.done, (view, operation)):
            waited = monotonic() - start
            nap = engine.timeout - waited
            if nap <= 0:
                guarded(_raise_timeout, (view, operation))
            if not engine.threaded:
                nap = min(nap, max(waited / 16, _SHORTEST_NAP), _LONGEST_NAP)
            timer = loop.call_later(min(nap, 3600), ended.set)
            try:
                await ended.wait()
            finally:
                timer.cancel()
            ended.clear()
    except asyncio.CancelledError:
        if operation.direction == IN:
            guarded(waiting.cancel, (view, operation))
        raise
    finally:
        engine.unwatch(notify)
