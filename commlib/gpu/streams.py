"""The device and streams on which one call does its GPU work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from commlib.arrays import imported_runtimes
from commlib.arrays.adapter import Adapter
from commlib.arrays.dtypes import Array
from commlib.arrays.runtime import Event, Runtime
from commlib.errors import UsageError
from commlib.gpu.card import Card
from commlib.protocol import Span
from commlib.runtime.view import GroupView

_Place = tuple[Runtime, int]  # torch and CuPy each have a current stream on each device


class CallStreams:
    """Remembers the caller's streams, so that another thread can finish the call on them."""

    def __init__(self, card: Card, stream: int | None, direct: bool) -> None:
        self.card = card
        self.direct = card.runtime if direct else None  # None: GPU arrays go through the host
        self.at_call: list[Event] = []  # what was queued before an irecv with `out`
        self._chosen = stream
        self._after: Sequence[Event] = ()
        self._streams: dict[_Place, int] = {}
        self._used: dict[_Place, int] = {}

    def _stream(self, runtime: Runtime, device: int) -> int:
        stream = self._streams.get((runtime, device))
        if stream is None:
            stream = runtime.current_stream(device) if self._chosen is None else self._chosen
            self._streams[runtime, device] = stream
            self.card.engine.gpu_in_use = True
        return stream

    def use(self, runtime: Runtime, device: int) -> int:
        stream = self._used.get((runtime, device))
        if stream is None:
            stream = self._used[runtime, device] = self._stream(runtime, device)
            for event in self._after:
                event.hold(stream)
        return stream

    def start_after(self, events: Sequence[Event]) -> None:
        """Makes each stream that this call comes to use wait for the events first."""
        self._after = events

    def on(self, runtime: Runtime, device: int) -> AbstractContextManager[object]:
        return runtime.using(device, self.use(runtime, device), self.card.captured)

    def runtime_for(self, adapter: Adapter) -> Runtime:
        runtime = adapter.runtime(self.card.runtime)
        assert runtime is not None, "arrays travel on the GPU only where the link has a runtime"
        return runtime

    def allocate(self, nbytes: int, runtime: Runtime | None = None) -> Span:
        """Gives memory that is ready on this call's stream."""
        runtime = runtime or self.card.runtime
        assert runtime is not None
        with self.on(runtime, self.card.own_device()):
            return runtime.span(runtime.empty(nbytes))

    def fetch(self, span: Span) -> Array:
        """Copies GPU memory to the host, and waits for it."""
        runtime = self.card.runtime
        assert runtime is not None
        with self.on(runtime, self.card.own_device()):
            pinned = runtime.pinned(span.nbytes)
            runtime.download(runtime.alias(span), pinned)
        self.keep(span, pinned)
        self.card.catch_up(self.record())
        return pinned

    def follow(self, other: CallStreams) -> None:
        """Uses this caller's streams of the frameworks that another call used."""
        for runtime, device in other._used:
            self.use(runtime, device)

    def pin(self) -> None:
        """Notes the current streams of every framework that the program uses on a GPU."""
        for runtime in imported_runtimes():
            device = self.card.device() if runtime.started() else None
            if device is not None and device < runtime.count():
                self._stream(runtime, device)

    def record_pinned(self) -> list[Event]:
        return [run.record(device, stream) for (run, device), stream in self._streams.items()]

    def record(self) -> list[Event]:
        """Gives events that follow all the work that this call has queued."""
        return [run.record(device, stream) for (run, device), stream in self._used.items()]

    def hold(self, event: Event) -> None:
        for stream in set(self._used.values()):
            event.hold(stream)

    def keep(self, *memory: object) -> None:
        """Keeps memory alive until the work that this call has queued is over."""
        if not self._used:
            return
        if self.capturing():
            self.card.captured.append(memory)  # each replay uses it again
        else:
            self.card.keep(self.record(), memory)

    def capturing(self) -> bool:
        streams = self._streams.items()
        return any(run.capturing(device, stream) for (run, device), stream in streams)

    def refuse_capture(self, call: str) -> None:
        if self._streams and self.capturing():
            raise UsageError(
                f"{call} needs a header or the host, so a CUDA graph cannot capture it. Agree the "
                "shapes beforehand with send_channel and recv_channel, and capture the channel's "
                "send and recv, or all_reduce with check=False, on a backend that has NCCL"
            )

    def beside(self, stream: int, after: list[Event]) -> CallStreams:
        """Moves this call's work to another stream, which first waits for the events."""
        other = CallStreams(self.card, stream, True)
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
        own = self.card.device()
        return [(run, stream) for (run, device), stream in self._used.items() if device == own]

    @contextmanager
    def joined(self) -> Iterator[int]:
        """Gives one of the used streams, with the others tied to it before and after."""
        device = self.card.own_device()
        (runtime, first), *rest = self._own_streams()
        others = [(other, stream) for other, stream in rest if stream != first]
        for other, stream in others:
            other.record(device, stream).hold(first)
        with runtime.using(device, first):
            yield first
        for _, stream in others:
            runtime.record(device, first).hold(stream)


def ordered_streams(view: GroupView, direct: bool = True) -> CallStreams:
    """Gives the streams for a collective or a channel, whose GPU arrays use their own link."""
    gpu: Any = view.engine.gpu
    direct = direct and view.whole.gpu_link is not None and view.choice.direct
    return CallStreams(gpu.card, view.choice.stream if view.has_chosen else None, direct)
