"""Reads and writes pieces of parts: through NumPy on the host, and as they are on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import numpy as np

from commlib.arrays import imported_runtimes
from commlib.arrays.dtypes import BY_NAME, dtype_named
from commlib.arrays.runtime import Event, Runtime
from commlib.reshard import casts, runs
from commlib.reshard.checksums import GpuFolder
from commlib.reshard.claims import Piece
from commlib.reshard.leaves import Local


def _runtime(part: Local) -> Runtime | None:
    return part.adapter.runtime(None) if part.adapter and part.claim.on_gpu else None


class Arrays:
    """One side's parts. `stream` is the one that the caller has chosen for GPU work, if any."""

    def __init__(self, parts: list[Local], is_out: bool, stream: int | None) -> None:
        self.parts, self._is_out, self._stream = parts, is_out, stream
        self._views: dict[int, Any] = {}
        self._folders: dict[tuple[Runtime, int], GpuFolder] = {}  # by device

    def note_link(self, device: int | None) -> None:
        """Sets `on_link` in the claims. `device` is the rank's GPU, if arrays travel directly."""
        for part in self.parts:
            if part.adapter is not None and part.claim.on_gpu:
                part.claim.on_link = part.adapter.device_of(part.value) == device

    def _view(self, part: Local) -> Any:
        adapter, number = part.adapter, part.claim.number
        assert adapter is not None
        if number not in self._views:
            view = part.value
            if not part.claim.on_gpu:
                view = (adapter.target if self._is_out else adapter.read)(view)
            elif (runtime := _runtime(part)) is not None:
                view = adapter.lower(view, runtime)
            if part.dropped:
                dims = range(len(part.claim.shape))
                view = view[tuple([None if dim in part.dropped else slice(None) for dim in dims])]
            self._views[number] = view
        return self._views[number]

    def _stream_of(self, runtime: Runtime, device: int) -> int:
        return runtime.current_stream(device) if self._stream is None else self._stream

    def _on_stream(self, part: Local) -> AbstractContextManager[object]:
        """Kernels must run on the stream with which the transfers are ordered."""
        if part.adapter is None or (runtime := _runtime(part)) is None:
            return nullcontext()
        device = part.adapter.device_of(part.value)
        return runtime.using(device, self._stream_of(runtime, device))

    def _cast(self, part: Local, values: Any, dtype: str) -> Any:
        if not part.claim.on_gpu:
            return casts.on_host(values, dtype, part.claim.framework_name)
        runtime = _runtime(part)
        return values.astype(BY_NAME[dtype]) if runtime is None else runtime.astype(values, dtype)

    def read(self, piece: Piece) -> tuple[Any, bool]:
        """Gives a source's piece in the wire's dtype, and whether that is a view."""
        part = self.parts[piece.number]
        if part.adapter is None:
            return np.array(part.value, BY_NAME[piece.dtype]), False
        on_host = not part.claim.on_gpu
        with self._on_stream(part):
            values = self._view(part)[runs.subscript(piece.cut, on_host)]
            if piece.dtype == part.claim.dtype:
                return values, runs.is_view(piece.cut, on_host)
            return self._cast(part, values, piece.dtype), False

    def folded(self, piece: Piece) -> tuple[Any, bool]:
        """Gives what the host needs for a GPU piece's checksum, and whether that is folded.

        A JAX array is not, as JAX lacks 64-bit integers by default.
        """
        part, (values, _) = self.parts[piece.number], self.read(piece)
        if part.adapter is None or (runtime := _runtime(part)) is None:
            return values, False
        with self._on_stream(part):
            if (place := (runtime, part.adapter.device_of(part.value))) not in self._folders:
                self._folders[place] = GpuFolder(runtime)
            return self._folders[place].folded(values), True

    def room(self, piece: Piece) -> tuple[Any, bool]:
        """Gives where a target's piece lands, and whether that is a view. If not, `put` follows."""
        part = self.parts[piece.number]
        with self._on_stream(part):
            if piece.dtype == part.claim.dtype and runs.is_view(piece.cut, not part.claim.on_gpu):
                return self._view(part)[runs.subscript(piece.cut, True)], True
            shape, dtype = runs.shape_of(piece.cut), dtype_named(piece.dtype)
            if (runtime := _runtime(part)) is None:
                return np.empty(shape, dtype), False
            flat = runtime.empty(prod(shape) * dtype.itemsize)
            return runtime.typed(flat, piece.dtype, shape), False

    def put(self, piece: Piece, values: Any) -> None:
        part = self.parts[piece.number]
        if part.adapter is None:
            part.value = values[()] if isinstance(part.value, np.generic) else values.item()
            return
        subscript = runs.subscript(piece.cut, not part.claim.on_gpu)
        with self._on_stream(part):
            if piece.dtype != part.claim.dtype:
                values = self._cast(part, values, part.claim.dtype)
            if runs.is_view(piece.cut, False) and (runtime := _runtime(part)) is not None:
                runtime.assign(self._view(part)[subscript], values)
            else:
                self._view(part)[subscript] = values

    def mark_changed(self) -> None:
        """Tells the frameworks, so that a backward pass that saved the old values fails."""
        for part in self.parts:
            if part.adapter is not None:
                for array in (part.value, *part.wrappers):
                    part.adapter.changed(array)

    def events(self, pieces: Sequence[Piece]) -> list[Event]:
        """Gives events that follow the GPU work that has been queued for these pieces."""
        places: set[tuple[Runtime, int]] = set()
        for part in [self.parts[piece.number] for piece in pieces if piece.on_gpu]:
            if part.adapter is not None and part.claim.on_gpu:
                own, device = _runtime(part), part.adapter.device_of(part.value)
                # A JAX array crosses to the streams of torch or CuPy.
                runtimes = [own] if own else [r for r in imported_runtimes() if r.started()]
                places |= {(runtime, device) for runtime in runtimes}
        return [each.record(device, self._stream_of(each, device)) for each, device in places]
