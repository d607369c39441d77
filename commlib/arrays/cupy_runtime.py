"""GPU operations through CuPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import cupy
import numpy as np

from commlib.arrays.dtypes import BY_NAME, Array
from commlib.arrays.runtime import Runtime
from commlib.protocol import Span

_cuda = cupy.cuda


@cache
def _count() -> int:
    try:
        return int(_cuda.runtime.getDeviceCount())
    except _cuda.runtime.CUDARuntimeError:  # no driver, or no card
        return 0


@dataclass
class _Handle:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return (0, self.handle)


def _stream(handle: int) -> Any:
    current = _cuda.get_current_stream()
    if current.ptr == handle:
        return current
    return _cuda.Stream.from_external(_Handle(handle)) if handle else _cuda.Stream.null


class _Event:
    def __init__(self, device: int, stream: int) -> None:
        self._device = device
        with _cuda.Device(device):
            self._event = _cuda.Event(disable_timing=True)
            self._event.record(_stream(stream))

    def done(self) -> bool:
        return bool(self._event.done)

    def hold(self, stream: int) -> None:
        with _cuda.Device(self._device):
            _stream(stream).wait_event(self._event)


class CupyRuntime(Runtime):
    xp = cupy

    def count(self) -> int:
        return _count()

    def bind(self, device: int) -> None:
        _cuda.Device(device).use()

    def gpu_id(self, device: int) -> str:
        return str(_cuda.Device(device).pci_bus_id)

    def current_stream(self, device: int) -> int:
        return int(_cuda.get_current_stream(device).ptr)

    def new_stream(self, device: int) -> tuple[int, object]:
        with _cuda.Device(device):
            stream = _cuda.Stream(non_blocking=True)
        return stream.ptr, stream

    @contextmanager
    def using(self, device: int, stream: int) -> Iterator[None]:
        with _cuda.Device(device), _stream(stream):
            yield

    def capturing(self, device: int, stream: int) -> bool:
        # The null stream is never captured, and asking it during another's capture is an error.
        return stream != 0 and bool(_cuda.runtime.streamIsCapturing(stream))

    def record(self, device: int, stream: int) -> _Event:
        return _Event(device, stream)

    def empty(self, nbytes: int) -> Any:
        return cupy.empty(nbytes, np.uint8)

    def is_flat(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

    def flat(self, array: Any) -> Any:
        dense = cupy.ascontiguousarray(array)
        return cupy.ndarray((dense.nbytes,), np.uint8, dense.data)

    def typed(self, flat: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        return cupy.ndarray(shape, BY_NAME[dtype], flat.data)

    def span(self, flat: Any) -> Span:
        return Span(flat.data.ptr, flat.size, flat)

    def alias(self, span: Span) -> Any:
        memory = _cuda.UnownedMemory(span.pointer, span.nbytes, span, _cuda.runtime.getDevice())
        return cupy.ndarray((span.nbytes,), np.uint8, _cuda.MemoryPointer(memory, 0))

    def copy(self, array: Any) -> Any:
        return array.copy()

    def assign(self, target: Any, values: Any) -> None:
        cupy.copyto(target, values)

    def astype(self, array: Any, dtype: str) -> Any:
        return array.astype(BY_NAME[dtype], copy=False)

    def pinned(self, nbytes: int) -> Array:
        return np.frombuffer(_cuda.alloc_pinned_memory(max(nbytes, 1)), np.uint8, nbytes)

    def download(self, flat: Any, pinned: Array) -> None:
        flat.data.copy_to_host_async(pinned.ctypes.data, flat.size, _cuda.get_current_stream())

    def upload(self, pinned: Array, flat: Any) -> None:
        flat.data.copy_from_host_async(pinned.ctypes.data, flat.size, _cuda.get_current_stream())


RUNTIME = CupyRuntime()
