"""Starts a collective from a public call, inside the guard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from commlib._kernel import PlainReduction, current_call
from commlib.collectives.agreement import Refused, host_only, refuse
from commlib.collectives.task import Collective, Steps, Task
from commlib.errors import UsageError
from commlib.interrupts import reraise_interrupt
from commlib.runtime.requests import Request
from commlib.runtime.view import GroupView

Prepare = Callable[[], Collective | PlainReduction]


class _MustBlock:
    """Stands in for a non-blocking collective that was given GPU arrays, and cannot take them."""

    def exchange(self, task: Task) -> Steps[None]:
        return refuse(task, host_only(task))

    def finish(self, waiter: bool) -> None:
        return None


def _prepared(
    view: GroupView, name: str, prepare: Prepare, timeout: Any, check: bool, label: Any
) -> tuple[Collective | PlainReduction, float]:
    """A rank that refuses its argument still takes part, unless the ranks are not checked."""
    view.check()
    # The peers cannot tell whether an interrupted call will be made again, or skipped.
    call, seconds = current_call(), view.engine.timeout
    call.engine, call.what, call.is_critical = view.engine, name, True
    try:
        seconds = view.seconds(timeout)
        if label is not None and not isinstance(label, str):
            raise UsageError(f"name must be a str, not {label!r}")
        return prepare(), seconds
    except Exception as error:
        reraise_interrupt(error)
        if not check:
            call.in_step = error
            raise
        return Refused(error), seconds


def _label(label: Any) -> str | None:
    return label if isinstance(label, str) else None


def run(view: GroupView, name: str, prepare: Prepare, timeout: Any, check: bool, label: Any) -> Any:
    collective, seconds = _prepared(view, name, prepare, timeout, check, label)
    return Task(view, name, collective, True, _label(label)).run(seconds)


def start(
    view: GroupView, name: str, prepare: Prepare, fills_out: bool, check: bool, label: Any
) -> Request:
    collective, _ = _prepared(view, name, prepare, None, check, label)
    if getattr(collective, "must_block", False):
        collective = _MustBlock()
    task = Task(view, name, collective, False, _label(label))
    task.on_gpu, task.fills_out = getattr(collective, "on_gpu", False), fills_out
    view.engine.deferred[task] = None
    task.advance(True)
    request: Request = task.detach()
    return request
