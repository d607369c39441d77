"""A rank's GPU: its links, the thread that launches transfers, and the watch on queued work."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING

from commlib.arrays import gpu_count, imported_runtimes, runtime_named
from commlib.arrays.dtypes import Array
from commlib.arrays.runtime import Event, Runtime
from commlib.errors import CommError, CommTimeout, PeerError, UsageError
from commlib.messaging.gpu_order import OPEN_ENDED, Order, Slot
from commlib.messaging.site import Site
from commlib.protocol import DeviceLink, DeviceTransport, Span

if TYPE_CHECKING:
    from commlib.messaging.engine import Engine

_CLOSE_SECONDS = 3.0  # NCCL's destroy may wait for ranks that are still at work
_CHECK_SECONDS = 0.05
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

_Kept = tuple[Sequence[Event], object]
_OUTLIVING: deque[_Kept] = deque()  # memory that streams still used when its communicator closed
_OUTLIVING_LOCK = threading.Lock()


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:  # not NVIDIA's
        return None


def _set_capture_mode(mode: int) -> int:
    """Gives the thread's old mode. Unless it is relaxed, polling an event spoils any capture."""
    exchanged = ctypes.c_int(mode)
    if (driver := _driver()) is not None:
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(exchanged))
    return exchanged.value


def _free_finished(kept: deque[_Kept]) -> None:
    while kept and all(event.done() for event in kept[0][0]):
        kept.popleft()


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
    open_ended: bool = False


class Gpu:
    def __init__(self, engine: Engine, device: int | None, off: bool, budget: int) -> None:
        self._engine = engine
        self._device = device
        self._local_rank: int | None = None
        self.off = off  # device="cpu"
        self.budget = budget
        self.in_use = False
        self.spoilt = False  # whether a failure cut off data that had been handed over
        self.runtime: Runtime | None = None  # set once GPU arrays can travel directly
        self.transport: DeviceTransport | None = None
        self.order = Order(engine.rank, self._enqueue, self._open_ended)
        self.links: list[DeviceLink] = []  # the first carries messages
        self.watches: list[Watch] = []
        self.captured: list[object] = []  # memory that graphs use
        self._graphs: list[Watch] = []  # captured calls, which may be replaying at any time
        self._side_streams: dict[DeviceLink, int] = {}
        self._kept: deque[_Kept] = deque()
        self._launches: SimpleQueue[tuple[Slot, Watch] | None] = SimpleQueue()
        self._calling: dict[DeviceLink, threading.Lock] = {}  # NCCL allows one thread at a time
        self._next_check = 0.0
        self._aborting: list[threading.Thread] = []

    @property
    def local_rank(self) -> int:
        return self._local_rank or 0

    @local_rank.setter
    def local_rank(self, value: int) -> None:
        self._local_rank = value

    def device(self) -> int | None:
        # The first exchange comes before the local rank is known, and must not settle the device.
        unsettled = self._device is None and self._local_rank is not None
        if unsettled and not self.off and (count := gpu_count()):
            self._device = self.local_rank % count
        return self._device

    def own_device(self) -> int:
        device = self.device()
        if device is None:
            raise UsageError(
                'this rank has no GPU; receive with framework="numpy", or with device="cpu"'
            )
        return device

    def check(self) -> None:
        self._engine.check()

    def prepare_thread(self) -> None:
        """For commlib's own threads, which would otherwise open a context on GPU 0."""
        if (device := self.device()) is not None:
            for runtime in imported_runtimes():
                if runtime.started() and device < runtime.count():
                    runtime.bind(device)
        _set_capture_mode(_RELAXED)

    def attach(self, transport: DeviceTransport, link: DeviceLink, stream: int | None) -> None:
        runtime = runtime_named(transport.runtime)
        self.stream = runtime.new_stream(self.own_device()) if stream is None else stream
        self.links.append(link)
        self.transport, self.runtime, self.in_use = transport, runtime, True
        threading.Thread(target=self._launch_all, name="commlib-gpu", daemon=True).start()

    def stream_beside(self, link: DeviceLink) -> int:
        """Each link has its own, as ranks may start two groups' collectives in either order."""
        if link not in self._side_streams:
            assert self.runtime is not None
            self._side_streams[link] = self.runtime.new_stream(self.own_device())
        return self._side_streams[link]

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

    def _open_ended(self) -> bool:
        return bool(self._graphs or (self.watches and any(w.open_ended for w in self.watches)))

    def _launch_all(self) -> None:
        """A cold call blocks until the peer calls, so the engine cannot make it."""
        runtime, device, link = self.runtime, self.own_device(), self.links[0]
        assert runtime is not None
        self.prepare_thread()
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
        self,
        link: DeviceLink,
        what: str,
        peers: Collection[int],
        site: Site,
        memory: object,
        horizon: int = OPEN_ENDED,
    ) -> Iterator[int]:
        """Gives the stream for a call that the caller's own thread makes on a link.

        `horizon` comes from the collective's agreement, if it had one.
        """
        engine, capturing = self._engine, site.capturing()
        with engine.lock:
            engine.check()
            if capturing:
                watch = Watch(f"{what}, in a CUDA graph,", peers, link, 0, memory)
                self._graphs.append(watch)
                self.captured.append(memory)
            else:
                watch = self._watch(what, peers, link, memory)
                watch.open_ended = horizon == OPEN_ENDED
                if not watch.open_ended:
                    self.order.advance_to(horizon)
        engine.kick()
        try:
            with self._calling.setdefault(link, threading.Lock()), site.joined() as stream:
                yield stream
                if not capturing:
                    assert self.runtime is not None
                    watch.event = self.runtime.record(self.own_device(), stream)
        except Exception as error:
            engine.fail_now(PeerError(f"rank {engine.rank}: {what} failed on the GPU: {error}"))
        except BaseException:
            engine.fail_now(UsageError(f"rank {engine.rank}: {what} was interrupted"))
            raise
        with engine.lock:
            engine.check()
            watch.readers.add(site.thread)

    def busy(self) -> bool:
        return bool(self.watches or self._kept or self._graphs or self.order.waiting)

    def _drop_finished(self, now: float) -> None:
        """Raises if a link has failed, and then drops nothing."""
        unfinished: list[Watch] = []
        occupied: set[DeviceLink] = set()  # a link's work ends in order
        for watch in self.watches:
            if watch.link in occupied or watch.event is None or not watch.event.done():
                occupied.add(watch.link)
                unfinished.append(watch)
        # A failed transfer may end early, so it must be checked when it ends, too.
        if now >= self._next_check or len(unfinished) < len(self.watches):
            self._next_check = now + _CHECK_SECONDS
            for link in {watch.link for watch in self.watches + self._graphs}:
                link.check()
        self.watches = unfinished

    def poll(self) -> CommError | None:
        """Frees what the GPU has finished with. Gives the error if anything failed or is stuck."""
        now, rank = monotonic(), self._engine.rank
        mode = _set_capture_mode(_RELAXED)  # a call that is refused during capture polls too
        try:
            _free_finished(self._kept)
            self._drop_finished(now)
            if self.order.waiting and self._engine.failure is None:
                self.order.open_gates()
        except Exception as error:
            what = next((watch.what for watch in self.watches + self._graphs), "a copy")
            return PeerError(f"rank {rank}: {what} failed on the GPU: {error}")
        finally:
            _set_capture_mode(mode)
        if self.watches and now > self.watches[0].deadline:
            return CommTimeout(
                f"rank {rank}: {self.watches[0].what} was still unfinished on the GPU "
                f"after {self._engine.timeout:g} s"
            )
        return None

    def abort(self, error: CommError, will_raise: Collection[int]) -> None:
        """Frees stuck streams. Threads that hold their unfinished data get the error first."""
        self._launches.put(None)
        self.order.waiting = []
        if not self.links:
            return
        if self.watches:
            self.poll()  # what has arrived is good
        readers = {thread for watch in self.watches + self._graphs for thread in watch.readers}
        self.spoilt = bool(readers)
        for thread in readers.difference(will_raise):
            _raise_in(thread, error)
        for watch in self.watches:
            self.keep([watch.event] if watch.event else [], watch.memory)
        self.captured.append([watch for watch in self.watches if watch.event is None])
        self.watches, self._graphs = [], []
        links, self.links = self.links, []
        # All at once, since one link's abort waits for the kernels that are stuck in another.
        self._aborting = [t for link in links for t in _in_background([link.abort])]

    def close(self, links: Sequence[DeviceLink]) -> None:
        with self._engine.lock:
            links = [link for link in links if link in self.links]
            self.links = [link for link in self.links if link not in links]
            self._graphs = [watch for watch in self._graphs if watch.link not in links]
        for link in links:
            self._side_streams.pop(link, None)
            self._calling.pop(link, None)
        if links:
            _join(_in_background([link.close for link in links]))

    def shut_down(self) -> None:
        self._launches.put(None)
        self.close(self.links)
        _join(self._aborting)
        # The caller's streams may not have come to the last deliveries yet.
        with _OUTLIVING_LOCK:
            _OUTLIVING.extend(self._kept)
            _OUTLIVING.extend(([w.event], w.memory) for w in self.watches if w.event)
            self._kept.clear()
            with suppress(Exception):  # a GPU that has failed will touch nothing more
                _free_finished(_OUTLIVING)


def _raise_in(thread: int, error: CommError) -> None:
    """Raises in a thread as Ctrl-C would, before it can look at what an abort leaves behind."""
    text = f"{error}. GPU data that this thread has received since is undefined."

    def explain(self: CommError) -> None:
        CommError.__init__(self, text)

    base = type(error)
    kind = type(base.__name__, (base,), {"__init__": explain, "__module__": base.__module__})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def _in_background(calls: Sequence[Callable[[], None]]) -> list[threading.Thread]:
    def run() -> None:
        for call in calls:
            with suppress(Exception):  # the link is being given up either way
                call()

    thread = threading.Thread(target=run, name="commlib-gpu-close", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # some Python versions start no threads at exit, which frees the link too
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(calls))  # its destructor could block
        return []
    return [thread]


def _join(threads: Sequence[threading.Thread]) -> None:
    end = monotonic() + _CLOSE_SECONDS
    for thread in threads:
        thread.join(max(end - monotonic(), 0))
