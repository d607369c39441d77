"""The one place where an interrupt is caught, and where compiled code lets one in.

This module is never compiled. Compiled code runs no signal handler, so a signal that comes during
it is handled just after it returns, which must still be inside the guard.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from commlib.runtime.operation import Call

_Arguments = TypeVar("_Arguments")
_Result = TypeVar("_Result")


def guarded(function: Callable[[Call, _Arguments], _Result], arguments: _Arguments) -> _Result:
    """Runs a public call. Return its result at once, or an interrupt could still lose that."""
    call: Any = Call()
    try:
        return call.run(function, arguments)  # type: ignore[no-any-return]
    except BaseException as error:
        call.unwind(error)
        raise


def checkpoint() -> None:
    """Lets signal handlers and other threads run, as entering any Python function does."""
