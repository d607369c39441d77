"""GPU operations through torch.cuda."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from commlib.arrays.capture import relaxed_capture
from commlib.arrays.dtypes import NUMERIC, Array
from commlib.arrays.runtime import Runtime, StreamHandle
from commlib.protocol import Span

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in NUMERIC if hasattr(torch, name)
}
_cuda: Any = torch.cuda  # its streams and events have no annotations
_count = cache(torch.cuda.device_count)


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """torch's own is only a RuntimeError."""


def _stream(device: int, handle: int) -> Any:
    # torch's allocator and graphs know a stream by its id, so prefer the object that it has.
    if isinstance(owner := getattr(handle, "owner", None), _cuda.Stream):
        return owner
    current = _cuda.current_stream(device)
    if current.cuda_stream == handle:
        return current
    return _cuda.ExternalStream(int(handle), device) if handle else _cuda.default_stream(device)


@contextmanager
def _switched(device: int, stream: int) -> Iterator[None]:
    with _cuda.device(device), _cuda.stream(_stream(device, stream)):
        yield


class _Event:
    def __init__(self, device: int, stream: int) -> None:
        self._device = device
        self._event = _cuda.Event()
        self._event.record(_stream(device, stream))

    def done(self) -> bool:
        with relaxed_capture():
            return bool(self._event.query())

    def hold(self, stream: int) -> None:
        self._event.wait(_stream(self._device, stream))


class TorchRuntime(Runtime):
    xp = torch

    def count(self) -> int:
        return _count()

    def may_have_gpu(self) -> bool:
        # Counting would fix the count before the program has set CUDA_VISIBLE_DEVICES.
        return bool(torch.version.cuda or torch.version.hip)

    def started(self) -> bool:
        return bool(_cuda.is_initialized())

    def current_device(self) -> int | None:
        return int(_cuda.current_device()) if self.started() else None

    def bind(self, device: int) -> None:
        _cuda.set_device(device)

    def gpu_id(self, device: int) -> str:
        return str(_cuda.get_device_properties(device).uuid)

    def current_stream(self, device: int) -> int:
        stream = _cuda.current_stream(device)
        return StreamHandle(stream.cuda_stream, stream)

    def new_stream(self, device: int) -> int:
        # torch hands out streams from shared pools; users seldom draw on the high-priority one.
        stream = _cuda.Stream(device, priority=-1)
        return StreamHandle(stream.cuda_stream, stream)

    def using(
        self, device: int, stream: int, captured: list[object] | None = None
    ) -> AbstractContextManager[object]:
        """A torch graph keeps what is allocated during its capture."""
        if _cuda.current_device() == device and _cuda.current_stream(device).cuda_stream == stream:
            return nullcontext()
        return _switched(device, stream)

    def capturing(self, device: int, stream: int) -> bool:
        if not stream:  # it is never captured, and asking it during another's capture is an error
            return False
        with self.using(device, stream):
            return bool(_cuda.is_current_stream_capturing())

    def destroy_graphs(self) -> None:
        for each in gc.get_objects():
            if issubclass(type(each), _cuda.CUDAGraph):
                each.reset()

    def record(self, device: int, stream: int) -> _Event:
        return _Event(device, stream)

    def empty(self, nbytes: int) -> torch.Tensor:
        try:
            with relaxed_capture():
                return torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(*error.args) from None

    def is_flat(self, array: torch.Tensor) -> bool:
        return array.is_contiguous() and not (array.is_conj() or array.is_neg())

    def flat(self, array: torch.Tensor) -> torch.Tensor:
        dense = array.resolve_conj().resolve_neg().contiguous()
        # A byte view needs a unit stride, which one-element tensors may lack.
        return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)

    def typed(self, flat: torch.Tensor, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        if not flat.numel():
            return flat.new_empty(shape, dtype=DTYPES[dtype])
        return flat.view(DTYPES[dtype]).view(shape)

    def span(self, flat: torch.Tensor) -> Span:
        return Span(flat.data_ptr(), flat.numel(), flat)

    def alias(self, span: Span) -> torch.Tensor:
        return torch.as_tensor(span, device="cuda") if span.nbytes else self.empty(0)

    def assign(self, target: torch.Tensor, values: torch.Tensor) -> None:
        with torch.inference_mode(target.is_inference()):
            target.copy_(values)

    def astype(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.to(DTYPES[dtype])

    def pinned(self, nbytes: int) -> Array:
        with relaxed_capture():
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def download(self, flat: torch.Tensor, pinned: Array) -> None:
        torch.from_numpy(pinned).copy_(flat, non_blocking=True)

    def upload(self, pinned: Array, flat: torch.Tensor) -> None:
        with torch.inference_mode(flat.is_inference()):
            flat.copy_(torch.from_numpy(pinned), non_blocking=True)


RUNTIME = TorchRuntime()
