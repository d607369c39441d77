"""The device and streams on which one call does its GPU work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from threading import get_ident
from typing import TYPE_CHECKING

from commlib.arrays import imported_runtimes
from commlib.arrays.runtime import Event, Runtime
from commlib.errors import UsageError

if TYPE_CHECKING:
    from commlib.messaging.gpu import Gpu

_Place = tuple[Runtime, int]  # torch and CuPy each have a current stream on each device


class Site:
    """Remembers the caller's streams, so that another thread can finish the call on them."""

    __slots__ = ("_after", "_chosen", "_streams", "_used", "direct", "gpu", "thread")

    def __init__(self, gpu: Gpu, stream: int | None, direct: bool) -> None:
        self.gpu = gpu
        self.direct = gpu.runtime if direct else None  # None: GPU arrays go through the host
        self.thread = get_ident()
        self._chosen = stream
        self._after: Sequence[Event] = ()
        self._streams: dict[_Place, int] = {}
        self._used: dict[_Place, int] = {}

    def _stream(self, runtime: Runtime, device: int) -> int:
        stream = self._streams.get((runtime, device))
        if stream is None:
            stream = runtime.current_stream(device) if self._chosen is None else self._chosen
            self._streams[runtime, device] = stream
            self.gpu.in_use = True
        return stream

    def use(self, runtime: Runtime, device: int) -> int:
        stream = self._used.get((runtime, device))
        if stream is None:
            stream = self._used[runtime, device] = self._stream(runtime, device)
            for event in self._after:
                event.hold(stream)
        return stream

    def start_after(self, events: Sequence[Event]) -> None:
        """Makes each stream that this site comes to use wait for the events first."""
        self._after = events

    def on(self, runtime: Runtime, device: int) -> AbstractContextManager[object]:
        return runtime.using(device, self.use(runtime, device), self.gpu.captured)

    def follow(self, other: Site) -> None:
        """Uses this caller's streams of the frameworks that another site used."""
        for runtime, device in other._used:
            self.use(runtime, device)

    def pin(self) -> None:
        """Notes the current streams of every framework that the program uses on a GPU."""
        for runtime in imported_runtimes():
            device = self.gpu.device() if runtime.started() else None
            if device is not None and device < runtime.count():
                self._stream(runtime, device)

    def record_pinned(self) -> list[Event]:
        return [run.record(device, stream) for (run, device), stream in self._streams.items()]

    def record(self) -> list[Event]:
        """Events that follow all the work that this call has queued."""
        return [run.record(device, stream) for (run, device), stream in self._used.items()]

    def hold(self, event: Event) -> None:
        for stream in set(self._used.values()):
            event.hold(stream)

    def keep(self, *memory: object) -> None:
        """Keeps memory alive until the work that this call has queued is over."""
        if not self._used:
            return
        if self.capturing():
            self.gpu.captured.append(memory)  # each replay uses it again
        else:
            self.gpu.keep(self.record(), memory)

    def capturing(self) -> bool:
        return any(run.capturing(device, stream) for (run, device), stream in self._streams.items())

    def refuse_capture(self, call: str) -> None:
        if self._streams and self.capturing():
            raise UsageError(
                f"{call} needs a header or the host, so a CUDA graph cannot capture it. Agree the "
                "shapes beforehand with send_channel and recv_channel, and capture the channel's "
                "send and recv, or all_reduce with check=False, on a backend that has NCCL"
            )

    def beside(self, stream: int, after: list[Event]) -> Site:
        """A site for this call's work on another stream, which first waits for the events."""
        other = Site(self.gpu, stream, True)
        other.thread = self.thread
        other.follow(self)
        for event in after:
            event.hold(stream)
        return other

    def tie(self) -> None:
        """Makes each used stream wait for what is queued on the others."""
        if len({stream for _, stream in self._own_streams()}) > 1:
            with self.joined():
                pass

    def _own_streams(self) -> list[tuple[Runtime, int]]:
        """Arrays on other GPUs go through the host, so their streams take no part in a link."""
        own = self.gpu.device()
        return [(run, stream) for (run, device), stream in self._used.items() if device == own]

    @contextmanager
    def joined(self) -> Iterator[int]:
        """One of the used streams, with the others tied to it before and after."""
        device = self.gpu.own_device()
        (runtime, first), *rest = self._own_streams()
        others = [(other, stream) for other, stream in rest if stream != first]
        for other, stream in others:
            other.record(device, stream).hold(first)
        with runtime.using(device, first):
            yield first
        for _, stream in others:
            runtime.record(device, first).hold(stream)
