"""Starts a collective from a public call, inside the guard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from commlib.collectives.agreement import Refused
from commlib.collectives.task import Collective, Shared, Task
from commlib.errors import UsageError
from commlib.interrupts import reraise_interrupt
from commlib.runtime.messages import detach
from commlib.runtime.operation import Call
from commlib.runtime.requests import Request

Prepare = Callable[[], Collective]


def _prepared(
    call: Call, shared: Shared, name: str, prepare: Prepare, check: bool, label: Any
) -> Collective:
    """A rank that refuses its argument still takes part, unless the ranks are not checked."""
    view = shared.view
    view.check()
    # The peers cannot tell whether an interrupted call will be made again, or skipped.
    call.critical, call.what = view.engine, name
    try:
        if label is not None and not isinstance(label, str):
            raise UsageError(f"name must be a str, not {label!r}")
        return prepare()
    except Exception as error:
        reraise_interrupt(error)
        if view.engine.holds_lock():
            raise
        if check:
            return Refused(error)
        call.in_step = error
        raise


def run(call: Call, arguments: tuple[Shared, str, Prepare, Any, bool, Any]) -> Any:
    shared, name, prepare, timeout, check, label = arguments
    seconds = shared.view.engine.timeout

    def with_timeout() -> Collective:
        nonlocal seconds
        seconds = shared.view.seconds(timeout)
        return prepare()

    collective = _prepared(call, shared, name, with_timeout, check, label)
    return Task(shared, name, collective, True, label).run(call, seconds)


def start(call: Call, arguments: tuple[Shared, str, Prepare, bool, bool, Any]) -> Request:
    shared, name, prepare, fills_out, check, label = arguments
    collective = _prepared(call, shared, name, prepare, check, label)
    task = Task(shared, name, collective, False, label)
    task.on_gpu = getattr(collective, "on_gpu", False)
    if fills_out:
        task.fills_out = task.observed = True
    shared.view.engine.defer(task)
    task.advance(call, True)
    return detach(shared.view, task)
