"""A rank's GPU: its links, the thread that launches transfers, and the watch on queued work."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING

from commlib.arrays import gpu_count, runtime_named
from commlib.arrays.dtypes import Array
from commlib.arrays.runtime import Event, Runtime
from commlib.errors import CommError, CommTimeout, PeerError, UsageError
from commlib.messaging.gpu_order import Order, Slot
from commlib.messaging.site import Site
from commlib.protocol import DeviceLink, DeviceTransport, Span

if TYPE_CHECKING:
    from commlib.messaging.engine import Engine

_CLOSE_SECONDS = 3.0  # NCCL's destroy may wait for ranks that are still at work


def allow_calls_during_capture() -> None:
    """Without this, polling an event from this thread would spoil another's graph capture."""
    with suppress(OSError):  # not NVIDIA's driver
        relaxed = ctypes.c_int(2)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))


@dataclass(eq=False)
class Watch:
    """Work on a link, from the call that queues it until the GPU has finished it."""

    what: str
    peers: Collection[int]
    link: DeviceLink
    deadline: float
    memory: object
    readers: set[int] = field(default_factory=set)
    event: Event | None = None


class Gpu:
    def __init__(self, engine: Engine, device: int | None, off: bool, budget: int) -> None:
        self._engine = engine
        self._device = device
        self.local_rank = 0
        self.off = off  # device="cpu"
        self.budget = budget
        self.runtime: Runtime | None = None  # set once GPU arrays can travel directly
        self.transport: DeviceTransport | None = None
        self.order = Order(engine.rank, self._enqueue)
        self.links: list[DeviceLink] = []  # the first carries messages
        self.watches: list[Watch] = []
        self.captured: list[object] = []
        self._kept: deque[tuple[Sequence[Event], object]] = deque()
        self._launches: SimpleQueue[tuple[Slot, Watch] | None] = SimpleQueue()
        self._calling = threading.Lock()  # NCCL allows one thread at a time
        self._next_check = 0.0
        self._aborting: threading.Thread | None = None

    def device(self) -> int | None:
        if self._device is None and not self.off and (count := gpu_count()):
            self._device = self.local_rank % count
        return self._device

    def own_device(self) -> int:
        device = self.device()
        if device is None:
            raise UsageError(
                'this rank has no GPU; receive with framework="numpy", or with device="cpu"'
            )
        return device

    def attach(self, transport: DeviceTransport, link: DeviceLink, stream: int | None) -> None:
        runtime = runtime_named(transport.runtime)
        owner: object = None
        if stream is None:
            stream, owner = runtime.new_stream(self.own_device())
        self.stream = stream
        self.side_stream, side_owner = runtime.new_stream(self.own_device())  # for iall_reduce
        self.captured += [owner, side_owner]
        self.links.append(link)
        self.transport, self.runtime = transport, runtime
        threading.Thread(target=self._launch_all, name="commlib-gpu", daemon=True).start()

    def allocate(self, nbytes: int, site: Site | None = None) -> Span:
        """Memory that is ready on the site's stream, or else on the communicator's own."""
        runtime, device = self.runtime, self.own_device()
        assert runtime is not None
        with runtime.using(device, self.stream) if site is None else site.on(runtime, device):
            return runtime.span(runtime.empty(nbytes))

    def fetch(self, span: Span, site: Site) -> Array:
        """Copies GPU memory to the host, and waits for it."""
        runtime = self.runtime
        assert runtime is not None
        with site.on(runtime, self.own_device()):
            pinned = runtime.pinned(span.nbytes)
            runtime.download(runtime.alias(span), pinned)
        site.keep(span, pinned)
        self.catch_up(site.record())
        return pinned

    def catch_up(self, events: Sequence[Event]) -> None:
        engine = self._engine
        if not engine.wait(lambda: all(e.done() for e in events), monotonic() + engine.timeout):
            engine.fail_now(CommTimeout(f"rank {engine.rank}: a copy from the GPU never finished"))
        engine.check()  # an aborted stream reads as done

    def keep(self, events: Sequence[Event], memory: object) -> None:
        self._kept.append((events, memory))

    def _watch(self, what: str, peers: Collection[int], link: DeviceLink, memory: object) -> Watch:
        watch = Watch(what, peers, link, monotonic() + self._engine.timeout, memory)
        self.watches.append(watch)
        return watch

    def _enqueue(self, slot: Slot) -> None:
        what = f"a GPU transfer {'to' if slot.sending else 'from'} rank {slot.link.rank}"
        watch = self._watch(what, (slot.link.rank,), self.links[0], slot.spans)
        watch.readers = slot.readers
        self._launches.put((slot, watch))

    def _launch_all(self) -> None:
        """A cold call blocks until the peer calls, so the engine cannot make it."""
        runtime, device, link = self.runtime, self.own_device(), self.links[0]
        assert runtime is not None
        runtime.bind(device)
        allow_calls_during_capture()
        batch: list[tuple[Slot, Watch]] = []
        while (item := self._launches.get()) is not None and self._engine.failure is None:
            batch.append(item)
            slot, watch = item
            del item
            peer, to_self = slot.link.rank, slot.link.rank == self._engine.rank
            try:
                for event in slot.ready:
                    event.hold(self.stream)
                if to_self and slot.sending:
                    continue  # its receive is next in the order
                with runtime.using(device, self.stream):
                    if to_self:
                        for source, target in zip(batch[0][0].spans, slot.spans):
                            runtime.assign(runtime.alias(target), runtime.alias(source))
                    else:
                        spans = [(peer, span) for span in slot.spans]
                        sends, receives = (spans, []) if slot.sending else ([], spans)
                        link.exchange(sends, receives, self.stream)
                        del spans, sends, receives
                event = runtime.record(device, self.stream)
            except Exception as error:
                self._engine.fail_now(PeerError(f"{watch.what} failed: {error}"))
                return
            for slot, watch in batch:
                slot.spans = []
                slot.event = watch.event = event
            batch.clear()
            del slot, watch

    @contextmanager
    def calling(
        self, link: DeviceLink, what: str, peers: Collection[int], site: Site, memory: object
    ) -> Iterator[int]:
        """Gives the stream for a call that the caller's own thread makes on a link."""
        engine, capturing = self._engine, site.capturing()
        if capturing:
            self.captured.append(memory)
        else:
            with engine.lock:
                engine.check()
                watch = self._watch(what, peers, link, memory)
            engine.kick()
        try:
            with self._calling, site.joined() as stream:
                yield stream
                if not capturing:
                    assert self.runtime is not None
                    watch.event = self.runtime.record(self.own_device(), stream)
        except Exception as error:
            engine.fail_now(PeerError(f"rank {engine.rank}: {what} failed on the GPU: {error}"))
        engine.check()
        if not capturing:
            watch.readers.add(site.thread)

    def busy(self) -> bool:
        return bool(self.watches or self._kept)

    def _prune(self) -> None:
        self.watches = [w for w in self.watches if w.event is None or not w.event.done()]

    def poll(self) -> CommError | None:
        """Frees what the GPU has finished with. Gives the error if anything failed or is stuck."""
        now, watched = monotonic(), self.watches
        try:
            while self._kept and all(event.done() for event in self._kept[0][0]):
                self._kept.popleft()
            self._prune()
            # A failed transfer may end early, so it must be checked when it ends, too.
            if watched and (now >= self._next_check or len(watched) != len(self.watches)):
                self._next_check = now + 0.05
                for link in {watch.link for watch in watched}:
                    link.check()
        except Exception as error:
            self.watches = watched
            what = watched[0].what if watched else "a copy"
            return PeerError(f"rank {self._engine.rank}: {what} failed on the GPU: {error}")
        if self.watches and now > self.watches[0].deadline:
            return CommTimeout(
                f"rank {self._engine.rank}: {self.watches[0].what} was still unfinished on the GPU "
                f"after {self._engine.timeout:g} s"
            )
        return None

    def abort(self, error: CommError, will_raise: Collection[int]) -> None:
        """Frees stuck streams. Threads that hold their unfinished data get the error first."""
        self._launches.put(None)
        if not self.links:
            return
        readers = {thread for watch in self.watches for thread in watch.readers}
        for thread in readers.difference(will_raise):
            _raise_in(thread, error)
        self.captured += [self.watches, self._kept]
        self.watches, self._kept = [], deque()
        self._aborting = _in_background([link.abort for link in self.links])
        self.links = []

    def close(self, links: Sequence[DeviceLink]) -> None:
        with self._engine.lock:
            links = [link for link in links if link in self.links]
            self.links = [link for link in self.links if link not in links]
        if links:
            _in_background([link.close for link in links]).join(_CLOSE_SECONDS)

    def shut_down(self) -> None:
        self._launches.put(None)
        self.close(self.links)
        if self._aborting is not None:
            self._aborting.join(_CLOSE_SECONDS)


def _raise_in(thread: int, error: CommError) -> None:
    """Raises in a thread as Ctrl-C would, before it can look at what an abort leaves behind."""
    text = f"{error}. GPU data that this thread has received since is undefined."

    def explain(self: CommError) -> None:
        CommError.__init__(self, text)

    kind = type(type(error).__name__, (type(error),), {"__init__": explain})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def _in_background(calls: Sequence[Callable[[], None]]) -> threading.Thread:
    def run() -> None:
        for call in calls:
            with suppress(Exception):  # the link is being given up either way
                call()

    thread = threading.Thread(target=run, name="commlib-gpu-close", daemon=True)
    thread.start()
    return thread
