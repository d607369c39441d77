"""Starts a collective from a public call, inside the guard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from commlib.collectives import task as tasks
from commlib.collectives.agreement import Refused
from commlib.collectives.task import Collective, Shared, Task
from commlib.errors import UsageError
from commlib.interrupts import reraise_interrupt
from commlib.runtime.messages import detach
from commlib.runtime.operation import Call
from commlib.runtime.requests import Request

Prepare = Callable[[], Collective]


def _new_task(
    call: Call,
    shared: Shared,
    name: str,
    prepare: Prepare,
    timeout: Any,
    check: bool,
    label: Any,
    blocking: bool,
) -> Task:
    """A rank that refuses its argument still takes part, unless the ranks are not checked."""
    view = shared.view
    view.check()
    # The peers cannot tell whether an interrupted call will be made again, or skipped.
    call.critical, call.what = view.engine, name
    seconds = view.engine.timeout
    try:
        seconds = view.seconds(timeout)
        if label is not None and not isinstance(label, str):
            raise UsageError(f"name must be a str, not {label!r}")
        collective = prepare()
    except Exception as error:
        reraise_interrupt(error)
        if view.engine.holds_lock():
            raise
        if not check:
            call.in_step = error
            raise
        collective = Refused(error)
    task = tasks.new_task(shared, name, collective, blocking, label)
    task.seconds = seconds
    return task


def run(call: Call, arguments: tuple[Shared, str, Prepare, Any, bool, Any]) -> Any:
    shared, name, prepare, timeout, check, label = arguments
    return _new_task(call, shared, name, prepare, timeout, check, label, True).run(call)


def start(call: Call, arguments: tuple[Shared, str, Prepare, bool, bool, Any]) -> Request:
    shared, name, prepare, fills_out, check, label = arguments
    task = _new_task(call, shared, name, prepare, None, check, label, False)
    task.on_gpu = getattr(task.collective, "on_gpu", False)
    if fills_out:
        task.fills_out = task.observed = True
    shared.view.engine.defer(task)
    task.advance(call, True)
    return detach(shared.view, task)
