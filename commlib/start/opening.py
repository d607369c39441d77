"""Starts a backend, builds a communicator on it, and makes the first exchange."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from commlib.arrays import HOST, OWN_GPU, dtypes, parse_device
from commlib.communicator import Communicator, Stats
from commlib.config import Config, amended
from commlib.errors import CommError, CommTimeout, ConfigError, PeerError
from commlib.faults import TransportError
from commlib.gpu.hooks import Gpu
from commlib.interrupts import ignoring, reraise_interrupt
from commlib.network.addresses import namespace_id
from commlib.protocol import Job, P2PBackend
from commlib.runtime.engine import Engine
from commlib.runtime.trace import Trace
from commlib.session import Session, reporting
from commlib.start import gpu_links, registry, watchdog
from commlib.start.launch import Launch
from commlib.wire.frames import VAST

_starts = count()
MOST_CHILD_LINK_SECONDS = 60.0
_LEAST_EXCHANGE_SECONDS = 2.0


class Opening:
    """`group` is what `wrap` was given, or what the threads of one process share.

    A child is joined or shrunk. Its start may fail, or be called off, with no harm to the process.
    Its ranks have `child_seconds` to connect. `join_by` is the time at which a join is called off.
    """

    def __init__(
        self,
        name: str,
        host: str,
        settings: Config,
        here: Launch,
        group: object,
        child_seconds: float | None = None,
        join_by: float | None = None,
    ) -> None:
        registry.check_name(name, "backend")
        registry.check_name(host, "host_backend")
        self.name, self.host, self.settings, self.here = name, host, settings, here
        self._device = None if settings.device is None else parse_device(settings.device)
        self._folder = ""
        if group is None and here.one_host and here.world_size > 1:
            env = os.environ
            job_name = env.get("COMMLIB_JOB") or env.get("PMIX_NAMESPACE") or os.getppid()
            self._folder = f"{env.get('TMPDIR', '/tmp')}/commlib-{job_name}-{next(_starts)}"
        self.hosts: tuple[str, ...] = ()  # each rank's
        self.networks: tuple[str, ...] = ()  # equal for the ranks that share a loopback interface
        self.called_off: CommError | None = None
        self._is_child, self._join_by = child_seconds is not None, join_by
        self._session: Session | None = None
        self._began = time.monotonic()
        self._job = Job(
            rank=here.rank,
            world_size=here.world_size,
            launcher=here.launcher,
            one_host=here.one_host,
            address=here.address,
            other_hosts=here.other_hosts,
            timeout=settings.timeout if child_seconds is None else child_seconds,
            use_gpu=self._device != HOST,
            group=group,
            start_host=self._start_host,
            all_gather=self._all_gather,
            watchdog=self._watchdog,
            absent=partial(watchdog.absent, self._folder, here.world_size),
            close=self._close,
            check=self._check,
            is_child=self._is_child,
        )

    def _start_host(self) -> P2PBackend:
        if self.host == self.name:
            raise ConfigError(
                f"host_backend cannot be {self.name!r}, which needs a host backend itself"
            )
        return registry.start(self.host, self._job)

    def _all_gather(self, address: bytes) -> list[bytes]:
        plain = Config(timeout=self.settings.timeout, shared_memory=False)
        with _open(self.host, self._start_host(), plain, None, False) as comm:
            return list(comm.all_gather(address))

    def _watchdog(self, what: str) -> AbstractContextManager[None]:
        if self._is_child:
            return nullcontext()
        here = self.here
        return watchdog.watching(
            what, here.rank, here.world_size, self.settings.timeout, self._folder
        )

    def _close(self) -> None:
        if (session := self._session) is not None:
            reporting("as its transport ends", partial(session.close, session.whole, "exited"))

    def call_off(self, error: CommError) -> None:
        self.called_off = error
        if self._session is not None:
            self._session.engine.fail(error)

    def _check(self) -> None:
        if self.called_off is not None:
            raise PeerError(*self.called_off.args)

    def run(self) -> Communicator:
        with watchdog.roll_call(self._folder, self.here.rank), _naming_shortages(self.here.rank):
            backend = registry.start(self.name, self._job)
            if self.settings.on_peer_loss == "isolate" and "meeting_host" not in dir(backend):
                backend.close()
                carrier = self.host if self.name == "nccl" else self.name
                raise ConfigError(
                    f'on_peer_loss="isolate" needs a backend that can outlive a rank, which '
                    f"{carrier!r} cannot. Use 'torch', as the backend or as nccl's host_backend"
                )
            comm = _open(self.name, backend, self.settings, self._device, self._is_child)
        self._session, comm._session.opening = comm._session, self
        try:
            self._check()
            self._introduce(comm)
        except BaseException as error:
            comm.__exit__(type(error), error, error.__traceback__)
            raise
        return comm

    def _introduce(self, comm: Communicator) -> None:
        """The first exchange, which also shows that the ranks speak one wire version."""
        session, settings, local_rank = comm._session, self.settings, self.here.local_rank
        engine = session.engine
        transport = getattr(engine.backend, "gpu", None)
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        may_choose = self._device in (None, OWN_GPU) and not self._is_child
        current = gpu_links.current_device() if may_choose else None
        facts = (_this_host(), settings.max_message_bytes, transport is not None, stamp, current)
        more = engine.isolates, dtypes.may_need_extended(), namespace_id()
        everyone = self._first_exchange(comm, (*facts, *more))
        hosts, limits, have_gpus, stamps, currents, isolating, needs, self.networks = zip(*everyone)
        if any(needs) and comm.world_size > 1:
            dtypes.load_extended()
        self.hosts, engine.may_use_natives = hosts, not any(isolating)
        on_this_host = hosts[: comm.rank].count(hosts[comm.rank])
        session.local_rank = on_this_host if local_rank is None else local_rank
        near = [each for host, each in zip(hosts, currents) if host == hosts[comm.rank]]
        if (chosen := gpu_links.programs_choice(current, near, self._job)) is not None:
            self.settings = amended(settings, {"device": chosen})  # which children inherit
        session.gpu.card.choose(chosen, session.local_rank)
        # A join is mostly for messages, so its collectives take no GPU memory until they are used.
        terms = self._job, self._link_seconds(), self._join_by is None
        gpu_links.Linking(comm, session.gpu, transport, *terms).run(hosts, have_gpus)
        if (warm_up := getattr(engine.backend, "warm_up", None)) is not None:
            warm_up()
        engine.limit = min(*limits, VAST)  # so that it is always the sender who refuses
        if settings.trace is not None:
            session.start_trace(Trace(settings.trace, comm.rank, stamps[0]))
        for name in Stats.__slots__:
            setattr(session.whole, name, 0)

    def _first_exchange(self, comm: Communicator, facts: object) -> list[Any]:
        """Has what is left of the start's timeout, and reports that one."""
        seconds = self._job.timeout
        left = max(self._began + seconds - time.monotonic(), min(seconds, _LEAST_EXCHANGE_SECONDS))
        try:
            return list(comm.all_gather(facts, timeout=left))
        except CommTimeout as error:
            reraise_interrupt(error)
            _, _, details = str(error).partition(" s. ")
            text = f"rank {comm.rank}: start-up timed out after {seconds:g} s. {details}"
            raise CommTimeout(text) from None

    def _link_seconds(self) -> float:
        """Half of the time that is left, so that the start can still succeed without GPU links."""
        seconds = self.settings.timeout / 2
        if self._join_by is not None:
            seconds = min(seconds, (self._join_by - time.monotonic()) / 2)
        return min(seconds, MOST_CHILD_LINK_SECONDS) if self._is_child else seconds


def _this_host() -> str:
    """Names this host as NCCL does: clones may share a name, but never their kernel's boot id."""
    with ignoring(OSError):
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text()}"
    return socket.gethostname()


def opening_of(comm: Communicator) -> Opening:
    assert isinstance(comm._session.opening, Opening)
    return comm._session.opening


def _open(
    name: str, backend: P2PBackend, settings: Config, device: int | None, watches: bool
) -> Communicator:
    limit, budget = Config().max_message_bytes, settings.max_buffered_bytes
    isolates = settings.on_peer_loss == "isolate"
    engine = Engine(
        backend, settings.timeout, limit, budget, settings.shared_memory, isolates, watches
    )
    index = None if device in (HOST, OWN_GPU) else device
    gpu = Gpu(engine, index, device == HOST, settings.on_gpu_failure == "exit")
    session = Session(name, engine, gpu)
    return Communicator(session, session.whole)


@contextmanager
def _naming_shortages(rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fault = TransportError(error)
        if fault.local and (isinstance(error, PeerError) or not isinstance(error, CommError)):
            raise fault.shortage(rank) from error
        raise
