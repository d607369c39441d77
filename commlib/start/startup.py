"""`init` and `wrap`."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from commlib.arrays import HOST, OWN_GPU, parse_device
from commlib.communicator import Communicator
from commlib.config import Config, ConfigSource, resolve
from commlib.eager import eager
from commlib.errors import CommError, ConfigError, PeerError
from commlib.gpu.hooks import Gpu
from commlib.protocol import Job, P2PBackend
from commlib.runtime.engine import Engine
from commlib.runtime.operation import Counts
from commlib.runtime.trace import Trace
from commlib.runtime.transport import TransportError
from commlib.session import Session
from commlib.start import gpu_links, launch, registry, watchdog
from commlib.start.exit_hooks import HOOKS
from commlib.start.launch import Launch

_starts = count()


@eager
def init(
    backend: str | None = None, *, config: ConfigSource | None = None, **options: Any
) -> Communicator:
    """Joins the job's ranks. Every rank calls it.

    `config` is a `Config`, a mapping, or the path of a TOML, JSON or YAML file. Arguments beat
    COMMLIB_* variables, which beat `config`. While the communicator is open, an uncaught
    exception or a non-zero `sys.exit` ends the job.
    """
    here = launch.detect()
    hooked = here.world_size > 1 and here.shared is None
    if hooked:
        HOOKS.add()
    settings = resolve(config, {"backend": backend, **options})
    default = registry.default_for(here.launcher)
    host = default if settings.host_backend == "auto" else settings.host_backend
    name = default if settings.backend == "auto" else settings.backend
    comm = _start(name, host, settings, here, here.shared)
    if hooked:
        comm._session.on_release = HOOKS.release
    return comm


@eager
def wrap(group: object, **options: Any) -> Communicator:
    """Embeds commlib in an mpi4py communicator or a torch process group. All its members call it.

    commlib uses a private copy, and closing it leaves `group` working.
    """
    owner = registry.owner_of(group)
    settings = resolve(options.pop("config", None), options)
    # The group decides the transport, so a backend that the environment chose does not apply.
    name = (
        owner if options.get("backend") is None or settings.backend == "auto" else settings.backend
    )
    return _start(name, owner, settings, launch.detect(), group)


def _start(name: str, host: str, settings: Config, here: Launch, group: object) -> Communicator:
    registry.check_name(name, "backend")
    registry.check_name(host, "host_backend")
    device = None if settings.device is None else parse_device(settings.device)
    folder = ""
    if group is None and here.one_host and here.world_size > 1:
        job_name = os.environ.get("COMMLIB_JOB") or os.environ.get("PMIX_NAMESPACE") or os.getppid()
        folder = os.path.join(os.getenv("TMPDIR", "/tmp"), f"commlib-{job_name}-{next(_starts)}")

    def start_host() -> P2PBackend:
        if host == name:
            raise ConfigError(f"host_backend cannot be {name!r}, which needs a host backend itself")
        return registry.start(host, job)

    def all_gather(address: bytes) -> list[bytes]:
        plain = Config(timeout=settings.timeout, shared_memory=False)
        with _open(host, start_host(), plain, None) as comm:
            return list(comm.all_gather(address))

    job = Job(
        rank=here.rank,
        world_size=here.world_size,
        launcher=here.launcher,
        one_host=here.one_host,
        address=here.address,
        timeout=settings.timeout,
        use_gpu=device != HOST,
        group=group,
        start_host=start_host,
        all_gather=all_gather,
        watchdog=lambda what: watchdog.watching(
            what, here.rank, here.world_size, settings.timeout, folder
        ),
        absent=partial(watchdog.absent, folder, here.world_size),
    )
    with watchdog.roll_call(folder, here.rank), _naming_shortages(here.rank):
        comm = _open(name, registry.start(name, job), settings, device)
    with _aborting(comm):
        _introduce(comm, settings, here, job)
    return comm


def _open(name: str, backend: P2PBackend, settings: Config, device: int | None) -> Communicator:
    limit, budget = Config().max_message_bytes, settings.max_buffered_bytes
    engine = Engine(backend, settings.timeout, limit, budget, settings.shared_memory)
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


@contextmanager
def _aborting(comm: Communicator) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        comm.__exit__(type(error), error, error.__traceback__)
        raise


def _introduce(comm: Communicator, settings: Config, here: Launch, job: Job) -> None:
    """The first exchange, which also shows that the ranks speak one wire version."""
    session = comm._session
    engine = session.engine
    transport = getattr(engine.backend, "gpu", None)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    facts = (socket.gethostname(), settings.max_message_bytes, transport is not None, stamp)
    hosts, limits, have_gpus, stamps = zip(*comm.all_gather(facts))
    on_this_host = hosts[: comm.rank].count(hosts[comm.rank])
    session.local_rank = on_this_host if here.local_rank is None else here.local_rank
    session.gpu.card.choose_by(session.local_rank)
    if all(have_gpus):
        gpu_links.connect(comm, session, transport, hosts, job)
    if (warm_up := getattr(engine.backend, "warm_up", None)) is not None:
        warm_up()
    engine.set_limit(min(limits))  # so that it is always the sender who refuses
    if settings.trace is not None:
        session.start_trace(Trace(settings.trace, comm.rank, stamps[0]))
    session.whole.view.counts = Counts()
