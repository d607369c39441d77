"""Opens and tries out a rank's links on a thread, since NCCL may wait for a peer without limit."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import sleep
from typing import cast

from commlib.arrays import runtime_named
from commlib.arrays.capture import set_capture_mode
from commlib.gpu import teardown
from commlib.interrupts import never_free
from commlib.protocol import DeviceCollectives, DeviceLink, DeviceTransport, Span

_ALL_PAIRS = 8  # in a larger world only neighbours connect, as each connection takes GPU memory
_WARM_BYTES = 1 << 20  # enough to bring up the connections that large transfers use


class Trial(threading.Thread):
    """Opens a link for each token: the first for messages, and the second for collectives.

    The first `warmed` of them then make their cold calls, each of which blocks the host until the
    peer calls too. The communicator has no part in this, so a failure here does it no harm.
    """

    def __init__(
        self,
        transport: DeviceTransport,
        device: int,
        stream: int | None,
        seat: tuple[int, int],
        tokens: Sequence[bytes],
        warmed: int,
    ) -> None:
        super().__init__(name="commlib-gpu-open", daemon=True)
        self._transport, self._runtime = transport, runtime_named(transport.runtime)
        self._device, (self._rank, self._size) = device, seat
        self._tokens, self._warmed = tokens, warmed
        self._memory: list[Span] = []
        self._lock = threading.Lock()
        self._given_up = False
        self.stream = stream
        self.links: list[DeviceLink] = []
        self.outcome: bool | Exception = False  # True once the links work

    def run(self) -> None:
        set_capture_mode()
        try:
            self._runtime.bind(self._device)
            if self.stream is None:
                self.stream = self._runtime.new_stream(self._device)
            for token in self._tokens:
                self._add(self._transport.open_link(tuple(range(self._size)), token))
            for number, link in enumerate(self.links[: self._warmed]):
                self._warm(link, self.stream, number > 0)
        except Exception as error:
            self.outcome = error
        else:
            self.outcome = True

    def _add(self, link: DeviceLink) -> None:
        with self._lock:
            self.links.append(link)
            is_late = self._given_up
        if is_late:
            link.abort()
        self._check()

    def _check(self) -> None:
        if self._given_up:
            raise RuntimeError("the links were given up")

    def _warm(self, link: DeviceLink, stream: int, collectives: bool) -> None:
        runtime, rank, size = self._runtime, self._rank, self._size
        with runtime.using(self._device, stream):
            self._memory += [runtime.span(runtime.empty(_WARM_BYTES)) for _ in range(2)]
            for nbytes in (16, _WARM_BYTES):
                sent, received = (span.part(0, nbytes) for span in self._memory[-2:])
                for step in range(1, size) if size <= _ALL_PAIRS else (1, size - 1):
                    self._check()
                    ahead, behind = (rank + step) % size, (rank - step) % size
                    link.exchange([(ahead, sent)], [(behind, received)], stream)
                if collectives:
                    ordered = cast(DeviceCollectives, link)
                    self._check()
                    ordered.reduce(sent, received, "float32", "sum", None, stream)
                    self._check()
                    ordered.broadcast(received, 0, stream)  # a ring, where a sum may be a tree
        event, is_done = runtime.record(self._device, stream), False
        while not is_done:
            sleep(0.001)
            is_done = event.done()
            self._check()
            link.check()  # after the event, as a failed transfer may end early

    def give_up(self) -> None:
        """Aborts the links, now or as they open, once a call that can leave them has done so."""
        with self._lock:
            self._given_up = True
            aborting = teardown.abort(self.links, teardown.GOODBYE_SECONDS)
        never_free((self._memory, self.stream))  # a kernel may outlast a stuck abort
        if self.is_alive():
            teardown.await_at_exit(self)  # a peer's exit is what most likely wakes it
        teardown.join(aborting)
