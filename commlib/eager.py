"""Makes a function a graph break under torch.compile, with no wrapper and no import of torch.

`torch.compiler.disable` would do it at the cost of microseconds on each call, and of seconds on
import. Instead, torch is told which code to leave alone at the moment when it loads its compiler.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, TypeVar

_T = TypeVar("_T")
_COMPILER = "torch._dynamo"
_untold: list[CodeType] = []


def eager(target: _T) -> _T:
    """Marks a function, or the functions in a class, to run uncompiled with all that they call."""
    members = vars(target).values() if isinstance(target, type) else [target]
    for function in members:
        if isinstance(function, FunctionType):
            vars(function)["_torchdynamo_disable"] = True
            _untold.append(function.__code__)
    if _COMPILER in sys.modules:
        _tell_torch()
    return target


def _tell_torch() -> None:
    """On a torch that lacks these private names, the mark on each function has to do."""
    with suppress(AttributeError, KeyError, TypeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        while _untold:
            frames.set_code_exec_strategy(_untold.pop(), skip)


class _Watcher:
    """Stands among Python's module finders, and finds nothing."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == _COMPILER:
            _tell_torch()


sys.meta_path.insert(0, _Watcher())
