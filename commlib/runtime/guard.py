"""Runs Python code as a public call, which any exception undoes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from commlib._kernel import Guarded

_Result = TypeVar("_Result")


def guarded(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Return this function's result at once, or an interrupt could still lose it."""
    return Guarded(function)[arguments]
