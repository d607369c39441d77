"""A rank's NCCL-like links: the thread that launches transfers, and the watch on queued work."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from queue import SimpleQueue
from time import monotonic

from commlib.arrays import runtime_named
from commlib.arrays.capture import relaxed_capture
from commlib.arrays.runtime import Event
from commlib.errors import CommError, CommTimeout, PeerError
from commlib.gpu import teardown
from commlib.gpu.card import Card
from commlib.gpu.standby import stand_by
from commlib.gpu.streams import CallStreams
from commlib.interrupts import is_interrupt, never_free, reraise_interrupt
from commlib.peers.gpu_order import OPEN_ENDED, Slot
from commlib.protocol import DeviceLink, DeviceTransport, Span

_OVERDUE_SECONDS = 0.5  # many times the longest pause between two polls


class GpuTransfer(Slot):
    """One message's GPU payloads, which may move once the `ready` events are done."""

    def __init__(self, sending: bool, spans: Sequence[Span], ready: list[Event]) -> None:
        super().__init__(sending, sum(span.nbytes for span in spans))
        self.spans, self.ready = spans, ready
        self.event: Event | None = None  # follows the transfer, once it is launched
        self.streams: CallStreams | None = None  # the sender's
        self.watch: Watch | None = None


@dataclass(eq=False)
class Watch:
    """Work on a link, from the call that queues it until the GPU has finished it."""

    what: str
    peers: Collection[int]
    link: DeviceLink
    deadline: float
    memory: object
    handed_over: bool = False  # whether the program has been given its data, in stream order
    event: Event | None = None
    open_ended: bool = False


class Links:
    def __init__(self, card: Card, exit_on_failure: bool) -> None:
        self._card, self._engine = card, card.engine
        self._exit_on_failure = exit_on_failure
        self._order = card.engine.gpu_order
        self._order.open_ended = self._open_ended
        self.transport: DeviceTransport | None = None
        self.open: list[DeviceLink] = []  # the first carries messages
        self.watches: list[Watch] = []
        self.spoilt = False  # whether a failure cut off data that had been handed over
        self._graphs: list[Watch] = []  # captured calls, which may be replaying at any time
        self._side_streams: dict[DeviceLink, int] = {}
        self._launches: SimpleQueue[GpuTransfer | None] = SimpleQueue()
        self._launching: list[GpuTransfer] = []  # in order
        self._calling: dict[DeviceLink, threading.Lock] = {}  # NCCL allows one thread at a time
        self._captured: set[DeviceLink] = set()
        self._stopped = threading.Event()
        self._aborting: list[teardown.Ending] = []
        self._aborted: set[DeviceLink] = set()
        self._expired: CommTimeout | None = None  # a deadline that no poll came to

    def attach(self, transport: DeviceTransport, links: Sequence[DeviceLink], stream: int) -> None:
        card, runtime = self._card, runtime_named(transport.runtime)
        card.stream = stream
        self.open += links
        self.transport, card.runtime, self._engine.gpu_in_use = transport, runtime, True
        threading.Thread(target=self._launch_all, name="commlib-gpu", daemon=True).start()
        if self._engine.threaded:
            standby = partial(stand_by, card, self._stopped)
            threading.Thread(target=standby, name="commlib-gpu-standby", daemon=True).start()
            threading.Thread(target=self._oversee, name="commlib-gpu-deadline", daemon=True).start()

    def stream_beside(self, link: DeviceLink) -> int:
        """Each link has its own, as ranks may start two groups' collectives in either order."""
        if link not in self._side_streams:
            card, stream = self._card, self._card.stream
            assert card.runtime is not None
            while stream == card.stream:  # torch's pool comes round to it again
                stream = card.runtime.new_stream(card.own_device())
            self._side_streams[link] = stream
        return self._side_streams[link]

    def _watch(self, what: str, peers: Collection[int], link: DeviceLink, memory: object) -> Watch:
        watch = Watch(what, peers, link, monotonic() + self._engine.timeout, memory)
        self.watches.append(watch)
        return watch

    def launch(self, slot: GpuTransfer) -> None:
        what = f"a GPU transfer {'to' if slot.sending else 'from'} rank {slot.peer.rank}"
        slot.watch = self._watch(what, (slot.peer.rank,), self.open[0], slot.spans)
        self._launching.append(slot)
        self._launches.put(slot)

    def _open_ended(self) -> bool:
        return bool(self._graphs or (self.watches and any(w.open_ended for w in self.watches)))

    def _launch_all(self) -> None:
        """Runs on a thread of its own, as a cold call blocks until the peer calls."""
        self._card.prepare_thread()
        engine, batch = self._engine, []
        while (slot := self._launches.get()) is not None and engine.gpu_failure() is None:
            batch.append(slot)
            # A send to this rank itself waits for its receive, which is next in the order.
            if not (slot.sending and slot.peer.rank == engine.rank):
                try:
                    self._enqueue(batch)
                except Exception as error:
                    assert slot.watch is not None
                    engine.fail_gpu(PeerError(f"{slot.watch.what} failed: {error}"))
                    return
                batch.clear()
            del slot

    def _enqueue(self, batch: list[GpuTransfer]) -> None:
        card, last = self._card, batch[-1]
        runtime, device, stream = card.runtime, card.own_device(), card.stream
        assert runtime is not None
        for slot in batch:
            for event in slot.ready:
                event.hold(stream)
        with runtime.using(device, stream):
            if len(batch) > 1:
                for source, target in zip(batch[0].spans, last.spans):
                    runtime.assign(runtime.alias(target), runtime.alias(source))
            else:
                spans = [(last.peer.rank, span) for span in last.spans]
                sends, receives = (spans, []) if last.sending else ([], spans)
                self.open[0].exchange(sends, receives, stream)  # a failure empties the list
        event = runtime.record(device, stream)
        for slot in batch:
            assert slot.watch is not None
            slot.spans = []
            slot.event = slot.watch.event = event

    @contextmanager
    def calling(
        self,
        link: DeviceLink,
        what: str,
        peers: Collection[int],
        streams: CallStreams,
        memory: object,
        horizon: int = OPEN_ENDED,
    ) -> Iterator[int]:
        """Gives the stream for a call that the caller's own thread makes on a link.

        `horizon` comes from the collective's agreement, if it had one.
        """
        engine, card, capturing = self._engine, self._card, streams.capturing()

        def begin() -> Watch:
            if capturing:
                self._graphs.append(Watch(f"{what}, in a CUDA graph,", peers, link, 0, memory))
                self._captured.add(link)
                card.captured.append(memory)
                return self._graphs[-1]
            watch = self._watch(what, peers, link, memory)
            watch.open_ended = horizon == OPEN_ENDED
            if not watch.open_ended:
                self._order.advance_to(horizon)
            return watch

        def hand_over() -> None:
            watch.handed_over = engine.gpu_failure() is None

        engine.check_gpu()
        watch = engine.change(begin)
        engine.wake()
        try:
            with self._calling.setdefault(link, threading.Lock()), streams.joined() as stream:
                engine.check_gpu()
                yield stream
                if not capturing:
                    assert card.runtime is not None
                    watch.event = card.runtime.record(card.own_device(), stream)
        except BaseException as error:
            if is_interrupt(error) or isinstance(error, MemoryError):
                engine.break_off(what, error)
                raise
            engine.fail_gpu(PeerError(f"rank {engine.rank}: {what} failed on the GPU: {error}"))
        engine.locked(hand_over)
        engine.check_gpu()

    def is_busy(self) -> bool:
        waiting = self._launching or self._order.gated
        return bool(self.watches or self._card.kept or self._graphs or waiting)

    def _drop_finished(self) -> None:
        """Raises if a link has failed, and then drops nothing."""
        unfinished: list[Watch] = []
        occupied: set[DeviceLink] = set()  # a link's work ends in order
        for watch in self.watches:
            if watch.link in occupied or watch.event is None or not watch.event.done():
                occupied.add(watch.link)
                unfinished.append(watch)
        # A failed transfer may end early, so its link is checked after its event.
        with relaxed_capture():
            for link in {watch.link for watch in self.watches + self._graphs}:
                link.check()
        if self._expired is not None:  # an aborted transfer reads as done
            raise self._expired
        self.watches = unfinished

    def poll(self) -> None:
        """Reports what has been launched or is ready, and frees what the GPU has finished with."""
        engine, now = self._engine, monotonic()
        try:
            self._card.free_finished()
            self._drop_finished()
            ready = [slot for slot in self._order.gated if _is_ready(slot)]
        except Exception as error:
            reraise_interrupt(error)
            what = next((watch.what for watch in self.watches + self._graphs), "a copy")
            failure = PeerError(f"rank {engine.rank}: {what} failed on the GPU: {error}")
            engine.fail_gpu(self._expired or failure)
            return
        if engine.gpu_failure() is not None:
            return
        if ready or (self._launching and self._launching[0].event is not None):
            engine.change(self._report, ready)
        if self.watches and now > self.watches[0].deadline:
            engine.fail_gpu(self._timeout(self.watches[0]))

    def _timeout(self, watch: Watch) -> CommTimeout:
        text = f"{watch.what} was still unfinished on the GPU after {self._engine.timeout:g} s"
        return CommTimeout(f"rank {self._engine.rank}: {text}")

    def _oversee(self) -> None:
        """Keeps the deadline when CUDA blocks the polls, so it calls no CUDA and takes no lock."""
        late: list[Watch] = []
        while not self._stopped.wait(_OVERDUE_SECONDS):
            before, late = late, [each for each in self.watches if monotonic() > each.deadline][:1]
            if late and late == before:
                self._expired = self._timeout(late[0])
                if self._exit_on_failure:
                    _log(self._expired)
                    os._exit(1)
                self._abort(self.open, 0)
                return

    def verify(self) -> None:
        """Raises if any GPU work so far has failed, even if no poll has come upon that yet."""
        if self.watches or self._graphs:
            self._engine.locked(self.poll)
            self._engine.check_gpu()

    def _report(self, ready: list[Slot]) -> None:
        for slot in ready:
            self._order.open_gate(slot)
        launched = list(takewhile(lambda slot: slot.event is not None, self._launching))
        del self._launching[: len(launched)]
        for slot in launched:
            if slot.owner is not None:
                self._engine.end_gpu_part(slot.owner)

    def abort(self, error: CommError) -> None:
        """Frees stuck streams, which leaves the data that they were waiting for undefined."""
        self._launches.put(None)
        self._order.gated.clear()
        self._launching = []
        if not self.open:
            return
        try:
            self._drop_finished()  # what has arrived is good
        except Exception as fault:
            reraise_interrupt(fault)
        self.spoilt = any(watch.handed_over for watch in self.watches + self._graphs)
        for watch in self.watches:
            self._card.keep([watch.event] if watch.event else [], watch.memory)
        self._card.captured.append([watch for watch in self.watches if watch.event is None])
        in_use = bool(self.watches or self._graphs)
        self.watches, self._graphs = [], []
        links, self.open = self.open, []
        if self.spoilt:
            error.args = (f"{error}\nGPU data that this rank has received since is undefined.",)
            _log(error)
            if self._exit_on_failure:
                never_free(links)  # so the streams stay stuck, and nothing reads that data
                threading.Timer(teardown.GOODBYE_SECONDS, os._exit, [1]).start()
                return
        self._abort(links, teardown.GOODBYE_SECONDS * in_use)

    def _abort(self, links: Sequence[DeviceLink], pause: float) -> None:
        """Aborts links after a pause, which work in flight needs for two reasons.

        An aborted kernel may pass undefined data on, so the peers must hear of the failure first.
        And abort frees the link, so a call must leave it. One that stays is waiting for a peer,
        and only abort ends it. No call enters after a failure.
        """
        links = [link for link in links if link not in self._aborted]
        self._aborted.update(links)
        self._aborting += teardown.abort(links, pause)

    def close(self, links: Sequence[DeviceLink]) -> None:
        def forget() -> list[DeviceLink]:
            still_open = [link for link in links if link in self.open]
            self.open = [link for link in self.open if link not in still_open]
            self._graphs = [watch for watch in self._graphs if watch.link not in still_open]
            return still_open

        closing = self._engine.locked(forget)
        for link in closing:
            self._side_streams.pop(link, None)
            self._calling.pop(link, None)
            if link in self._captured:
                never_free(link)  # NCCL would wait until the program drops its graphs
        teardown.close([link for link in closing if link not in self._captured])

    def shut_down(self) -> None:
        self._launches.put(None)
        self._stopped.set()
        self.close(self.open)
        teardown.join(self._aborting)
        for watch in self.watches:
            if watch.event is not None:
                self._card.keep([watch.event], watch.memory)


def _log(error: CommError) -> None:
    logging.getLogger("commlib").error("commlib: %s: %s", type(error).__name__, error)


def _is_ready(slot: Slot) -> bool:
    assert isinstance(slot, GpuTransfer)
    return all(event.done() for event in slot.ready)
