"""Ends a wait that closing gloo's connections does not end.

That is a transfer caught halfway, or a receive from any source. Its thread, its buffer and its
group's descriptors would stay for good. torch can abort such a `Work`, but only from C++.
"""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch

_WORD = ctypes.sizeof(ctypes.c_void_p)
_CLASSES = ("N4c10d16ProcessGroupGloo8SendWork", "N4c10d16ProcessGroupGloo8RecvWork")


@cache
def _methods() -> dict[int, Any]:
    """Gives each class's `abort` by its virtual table, or nothing if this torch lacks the names."""
    try:
        library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        tables = [ctypes.addressof(ctypes.c_char.in_dll(library, f"_ZTV{c}E")) for c in _CLASSES]
        methods = [library[f"_Z{name}5abortEv"] for name in _CLASSES]
    except (OSError, ValueError, AttributeError):
        return {}
    return {table + 2 * _WORD: method for table, method in zip(tables, methods)}


def abort(work: Any) -> None:
    """Makes a send's or a receive's `wait` return. It leaves any other work alone."""
    if type(work) is torch.distributed.Work and _methods():
        # pybind11 keeps the object's address after Python's header. Its first word names its class.
        address = ctypes.c_void_p.from_address(id(work) + object.__basicsize__)
        if method := _methods().get(ctypes.c_void_p.from_address(address.value or 0).value or 0):
            method(address)
