"""GPU operations through CuPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import cupy
import numpy as np

from commlib.arrays.capture import query_event, relaxed_capture
from commlib.arrays.dtypes import BY_NAME, Array
from commlib.arrays.runtime import Runtime, StreamHandle
from commlib.protocol import Span

_cuda = cupy.cuda
_NOT_READY = 600  # cudaErrorNotReady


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
        return (0, int(self.handle))


def _stream(handle: int) -> Any:
    current = _cuda.get_current_stream()
    if current.ptr == handle:
        return current
    if isinstance(owner := getattr(handle, "owner", None), _cuda.Stream):
        return owner
    return _cuda.Stream.from_external(_Handle(handle)) if handle else _cuda.Stream.null


def _on_device(device: int) -> AbstractContextManager[object]:
    return nullcontext() if _cuda.runtime.getDevice() == device else _cuda.Device(device)


@contextmanager
def _switched(device: int, stream: int, captured: list[object] | None) -> Iterator[None]:
    with _on_device(device), ExitStack() as stack:
        # Leaving `with stream:` would forget a stream that the program chose with `use`.
        stack.callback(_cuda.get_current_stream().use)
        _stream(stream).use()
        if captured is not None:
            # CuPy's pool would hand a temporary to someone else, and each replay would write to it.
            allocate = _cuda.get_allocator()

            def allocate_for_good(nbytes: int) -> Any:
                captured.append(memory := allocate(nbytes))
                return memory

            stack.enter_context(_cuda.using_allocator(allocate_for_good))
        yield


class _Event:
    def __init__(self, device: int, stream: int) -> None:
        self._device = device
        with _on_device(device):
            self._event = _cuda.Event(disable_timing=True)
            self._event.record(_stream(stream))

    def done(self) -> bool:
        with relaxed_capture():
            # CuPy's query holds the GIL, so if CUDA blocked it, no thread could keep a deadline.
            if (status := query_event(self._event.ptr)) not in (0, _NOT_READY):
                status = _cuda.runtime.eventQuery(self._event.ptr)  # `Event.done` hides errors
        if status not in (0, _NOT_READY):
            raise _cuda.runtime.CUDARuntimeError(status)
        return not status

    def hold(self, stream: int) -> None:
        with _on_device(self._device):
            _stream(stream).wait_event(self._event)


class CupyRuntime(Runtime):
    xp = cupy

    def count(self) -> int:
        return _count()

    def current_device(self) -> int | None:
        has_context = self.count() and _cuda.driver.ctxGetCurrent()
        return int(_cuda.runtime.getDevice()) if has_context else None

    def bind(self, device: int) -> None:
        _cuda.Device(device).use()

    def gpu_id(self, device: int) -> str:
        return str(_cuda.Device(device).pci_bus_id)

    def current_stream(self, device: int) -> int:
        stream = _cuda.get_current_stream(device)
        return StreamHandle(stream.ptr, stream) if stream.ptr else 0

    def new_stream(self, device: int) -> int:
        with _on_device(device):
            stream = _cuda.Stream(non_blocking=True)
        return StreamHandle(stream.ptr, stream)

    def using(
        self, device: int, stream: int, captured: list[object] | None = None
    ) -> AbstractContextManager[object]:
        if captured is not None and self.capturing(device, stream):
            return _switched(device, stream, captured)
        if _cuda.runtime.getDevice() == device and _cuda.get_current_stream().ptr == stream:
            return nullcontext()
        return _switched(device, stream, None)

    def capturing(self, device: int, stream: int) -> bool:
        # The null stream is never captured, and asking it during another's capture is an error.
        return stream != 0 and bool(_cuda.runtime.streamIsCapturing(stream))

    def record(self, device: int, stream: int) -> _Event:
        return _Event(device, stream)

    def empty(self, nbytes: int) -> Any:
        with relaxed_capture():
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

    def assign(self, target: Any, values: Any) -> None:
        cupy.copyto(target, values)

    def astype(self, array: Any, dtype: str) -> Any:
        return array.astype(BY_NAME[dtype], copy=False)

    def pinned(self, nbytes: int) -> Array:
        with relaxed_capture():
            return np.frombuffer(_cuda.alloc_pinned_memory(max(nbytes, 1)), np.uint8, nbytes)

    def download(self, flat: Any, pinned: Array) -> None:
        flat.data.copy_to_host_async(pinned.ctypes.data, flat.size, _cuda.get_current_stream())

    def upload(self, pinned: Array, flat: Any) -> None:
        flat.data.copy_from_host_async(pinned.ctypes.data, flat.size, _cuda.get_current_stream())


RUNTIME = CupyRuntime()
