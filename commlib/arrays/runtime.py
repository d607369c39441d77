"""The few GPU operations that commlib needs, which torch and CuPy each provide.

Streams are raw handles, so they pass between frameworks. Nothing here waits for the GPU.
Array operations run on the stream that `using` has made current.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from commlib.arrays.dtypes import Array
from commlib.protocol import Span


class StreamHandle(int):
    """A raw handle that keeps its stream alive, since a request may outlive the caller's stream."""

    owner: Any

    def __new__(cls, handle: int, owner: object) -> StreamHandle:
        self = super().__new__(cls, handle)
        self.owner = owner
        return self


class Event(Protocol):
    def done(self) -> bool:
        """Raises if the GPU has failed. It spoils no graph capture."""

    def hold(self, stream: int) -> None:
        """Makes the stream's later work wait for this event."""


class Runtime(ABC):
    xp: Any  # the framework's module, for the few functions that torch and CuPy share

    @abstractmethod
    def count(self) -> int:
        """How many GPUs are visible."""

    def may_have_gpu(self) -> bool:
        """False if this framework will never see a GPU in this process."""
        return self.count() > 0

    def started(self) -> bool:
        """False if the program cannot have touched a GPU through this framework yet."""
        return self.count() > 0

    @abstractmethod
    def current_device(self) -> int | None:
        """This thread's GPU, or None if CUDA has not started. It never starts it."""

    @abstractmethod
    def bind(self, device: int) -> None:
        """Makes `device` this thread's current GPU."""

    @abstractmethod
    def gpu_id(self, device: int) -> str:
        """The same for two processes of one host exactly if they mean the same card."""

    @abstractmethod
    def current_stream(self, device: int) -> int: ...

    @abstractmethod
    def new_stream(self, device: int) -> int:
        """A stream that does not wait for the null stream."""

    @abstractmethod
    def using(
        self, device: int, stream: int, captured: list[object] | None = None
    ) -> AbstractContextManager[object]:
        """If a graph is capturing, memory that it would not keep by itself goes into `captured`."""

    @abstractmethod
    def capturing(self, device: int, stream: int) -> bool: ...

    def destroy_graphs(self) -> None:  # noqa: B027 - most need not
        """Runs at exit, where this framework cannot leave graphs to the interpreter's end."""

    @abstractmethod
    def record(self, device: int, stream: int) -> Event: ...

    @abstractmethod
    def empty(self, nbytes: int) -> Any:
        """Raises a MemoryError if the GPU has no room."""

    @abstractmethod
    def is_flat(self, array: Any) -> bool:
        """Whether `flat` gives a view."""

    @abstractmethod
    def flat(self, array: Any) -> Any:
        """The visible values as bytes in C order."""

    @abstractmethod
    def typed(self, flat: Any, dtype: str, shape: tuple[int, ...]) -> Any: ...

    @abstractmethod
    def span(self, flat: Any) -> Span: ...

    @abstractmethod
    def alias(self, span: Span) -> Any: ...

    def joined(self, flats: Sequence[Any]) -> Any:
        """Copies bytes back to back into new memory.

        It uses no kernel, whose first launch would wait for NCCL's, and a graph can capture it.
        """
        whole, start = self.empty(sum(map(len, flats))), 0
        for flat in flats:
            self.assign(whole[start : start + len(flat)], flat)
            start += len(flat)
        return whole

    @abstractmethod
    def assign(self, target: Any, values: Any) -> None:
        """Is a memcpy between contiguous arrays of one dtype, and otherwise a kernel."""

    @abstractmethod
    def astype(self, array: Any, dtype: str) -> Any: ...

    @abstractmethod
    def pinned(self, nbytes: int) -> Array: ...

    @abstractmethod
    def download(self, flat: Any, pinned: Array) -> None: ...

    @abstractmethod
    def upload(self, pinned: Array, flat: Any) -> None: ...
