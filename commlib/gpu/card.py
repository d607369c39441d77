"""This rank's GPU, and the memory that must outlive the work queued on it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence

from commlib.arrays import gpu_count, imported_runtimes
from commlib.arrays.capture import set_capture_mode
from commlib.arrays.runtime import Event, Runtime
from commlib.errors import CommTimeout, UsageError
from commlib.interrupts import release_if_held, reraise_interrupt
from commlib.protocol import Span
from commlib.runtime.engine import Engine
from commlib.runtime.tasks import Condition

_Kept = tuple[Sequence[Event], object]
_OUTLIVING: deque[_Kept] = deque()  # memory that streams still used when its communicator closed
_OUTLIVING_LOCK = threading.RLock()


def _free_finished(kept: deque[_Kept]) -> None:
    while kept and all(event.done() for event in kept[0][0]):
        kept.popleft()


class Card:
    stream: int  # the communicator's own, once GPU arrays can travel directly

    def __init__(self, engine: Engine, device: int | None, off: bool) -> None:
        self.engine = engine
        self._device = device
        self._local_rank: int | None = None
        self.off = off  # device="cpu"
        self.runtime: Runtime | None = None  # set once GPU arrays can travel directly
        self.captured: list[object] = []  # memory that graphs use
        self.kept: deque[_Kept] = deque()

    def choose(self, device: int | None, local_rank: int) -> None:
        """Takes the program's device if it has one, and otherwise one by local rank when needed."""
        if device is not None:
            self._device = device
        self._local_rank = local_rank

    def device(self) -> int | None:
        # The first exchange comes before the local rank is known, and must not settle the device.
        unsettled = self._device is None and not self.off
        if unsettled and self._local_rank is not None and (count := gpu_count()):
            self._device = self._local_rank % count
        return self._device

    def own_device(self) -> int:
        device = self.device()
        if device is None:
            raise UsageError(
                'this rank has no GPU; receive with framework="numpy", or with device="cpu"'
            )
        return device

    def prepare_thread(self) -> None:
        """Binds one of commlib's own threads, which would otherwise open a context on GPU 0."""
        if (device := self.device()) is not None:
            for runtime in imported_runtimes():
                if runtime.started() and device < runtime.count():
                    runtime.bind(device)
        set_capture_mode()

    def allocate(self, nbytes: int) -> Span:
        """Gives memory that is ready on the communicator's own stream."""
        runtime = self.runtime
        assert runtime is not None
        with runtime.using(self.own_device(), self.stream):
            return runtime.span(runtime.empty(nbytes))

    def catch_up(self, events: Sequence[Event]) -> None:
        """Holds the host until the events are done."""
        engine = self.engine
        done = Condition(engine.membership.groups[0], lambda: all(event.done() for event in events))
        if not done.drive(engine.timeout):
            engine.fail(CommTimeout(f"rank {engine.rank}: a copy from the GPU never finished"))
        engine.check_gpu()  # an aborted stream reads as done

    def keep(self, events: Sequence[Event], memory: object) -> None:
        self.kept.append((events, memory))

    def free_finished(self) -> None:
        _free_finished(self.kept)

    def shut_down(self) -> None:
        """Keeps memory past the close, as the caller's streams may not have come to it yet."""
        try:
            with _OUTLIVING_LOCK:
                _OUTLIVING.extend(self.kept)
                self.kept.clear()
                _free_finished(_OUTLIVING)
        except BaseException as error:  # a GPU that has failed will touch nothing more
            release_if_held(_OUTLIVING_LOCK)
            reraise_interrupt(error)
