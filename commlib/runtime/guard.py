"""The one place where an interrupt is caught.

Compiled code runs no signal handler, so a signal that comes during it is handled just after it
returns. That must still be inside the guard, which is therefore Python.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from commlib._kernel import Call

_Result = TypeVar("_Result")


def guarded(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Runs a public call. Return its result at once, or an interrupt could still lose that."""
    call = Call()
    try:
        return call.run(function, arguments)
    except BaseException as error:
        call.unwind(error)
        raise
