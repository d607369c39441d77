"""Choosing each rank's GPU, and linking the GPUs, or else saying why arrays go through the host."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from textwrap import shorten
from time import monotonic
from typing import Any, cast

from commlib.arrays import imported_runtimes, runtime_named
from commlib.communicator import Communicator
from commlib.errors import ConfigError
from commlib.gpu.hooks import Gpu
from commlib.gpu.trial import Trial
from commlib.interrupts import reraise_interrupt
from commlib.protocol import DeviceCollectives, Job

_LONGEST_CAUSE = 400  # characters


def current_device() -> int | None:
    """This thread's GPU, if a framework has started CUDA."""
    devices = (runtime.current_device() for runtime in imported_runtimes())
    return next((device for device in devices if device is not None), None)


def programs_choice(own: int | None, on_this_host: Sequence[int | None], job: Job) -> int | None:
    """The GPU that the program has chosen for this rank, given its host's `current_device`s.

    Ranks that are all still on GPU 0 at `init` have chosen nothing: any CUDA call starts there.
    """
    is_default = len(on_this_host) > 1 and not any(on_this_host)
    return None if is_default and not job.wrapping else own


class _NoLink(Exception):
    """All ranks raise this together, with the same reason."""


def _cause(rank: int, error: Exception) -> str:
    text = shorten(f"{type(error).__name__}: {error}", _LONGEST_CAUSE)
    return f"the GPU link did not start on rank {rank} ({text})"


@dataclass
class Linking:
    """All ranks open GPU links together, within `seconds`, or none does."""

    comm: Communicator
    gpu: Gpu
    transport: Any  # a `DeviceTransport`, perhaps with its optional parts, or None
    job: Job
    seconds: float
    warms_collectives: bool

    def run(self, hosts: Sequence[str], have_transports: Sequence[bool]) -> None:
        if not any(have_transports):
            return
        try:
            if not all(have_transports):
                raise _NoLink(f"rank {have_transports.index(False)} has no GPU link")
            if self._link(hosts):
                self._say("some ranks share a GPU, so GPU transfers take a slow path")
        except _NoLink as reason:
            self._say(f"GPU arrays go through the host, as {reason}")

    def _say(self, text: str) -> None:
        if self.comm.rank == 0:
            logging.getLogger("commlib").warning("commlib: %s", text)

    def _together(self, step: Callable[[], Any]) -> list[Any]:
        """Takes a step on every rank, and lists the results. Any rank's error ends the linking."""
        try:
            own: tuple[str | None, Any] = None, step()
        except Exception as error:
            reraise_interrupt(error)
            own = _cause(self.comm.rank, error), None
        causes, results = zip(*self.comm.all_gather(own))
        if cause := next(filter(None, causes), None):
            raise _NoLink(cause)
        return list(results)

    def _link(self, hosts: Sequence[str]) -> bool:
        """True if some of the linked ranks share a GPU."""
        comm, transport = self.comm, self.transport
        device, runtime, stream = self._own_device(), runtime_named(transport.runtime), None
        cards = list(zip(hosts, self._together(lambda: runtime.gpu_id(device))))
        shared = len(set(cards)) < len(cards)

        def bind() -> Any:
            nonlocal stream
            stream = transport.bind(device, shared)
            return getattr(transport, "facts", dict)()

        facts = self._together(bind)
        if hasattr(transport, "obstacle") and (obstacle := transport.obstacle(cards, facts)):
            raise _NoLink(obstacle)
        count = 1 + transport.has_collectives
        tokens = self._together(
            lambda: None if comm.rank else [transport.new_token() for _ in range(count)]
        )[0]
        warmed = 1 + self.warms_collectives if getattr(transport, "starts_cold", True) else 0
        self._adopt(Trial(transport, device, stream, (comm.rank, comm.world_size), tokens, warmed))
        return shared

    def _own_device(self) -> int:
        """Gives this rank's GPU. Under `init`, it also makes that current."""
        device, count = self.gpu.card.device(), runtime_named(self.transport.runtime).count()
        if device is None or device >= count:
            raise ConfigError(
                f"rank {self.comm.rank}: device is {device}, but it sees {count} GPUs"
            )
        for runtime in [] if self.job.wrapping or self.job.is_child else imported_runtimes():
            if device < runtime.count():
                runtime.bind(device)
        return device

    def _adopt(self, trial: Trial) -> None:
        """Runs the trial, and gives its links to the communicator if they work on every rank."""
        start = monotonic()

        def is_over() -> bool:
            trial.join(min(0.002 + (monotonic() - start) / 16, 0.05))
            if isinstance(outcome := trial.outcome, Exception):
                raise outcome
            if not outcome and monotonic() > start + self.seconds:
                raise TimeoutError(f"it was still connecting after {self.seconds:.3g} s")
            return outcome

        try:
            with self.job.watchdog("starting the GPU link"):
                self._together(trial.start)
                while not all(self._together(is_over)):
                    pass
        except BaseException:
            trial.give_up()
            raise
        assert trial.stream is not None
        self.gpu.links.attach(self.transport, trial.links, trial.stream)
        if self.transport.has_collectives:
            self.comm._view.gpu_link = cast(DeviceCollectives, trial.links[1])
        self.comm.barrier()  # so that no GPU message comes to a rank that has no links yet
