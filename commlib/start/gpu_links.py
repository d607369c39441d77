"""Binding each rank to its GPU, and opening and warming the GPU links."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, cast

from commlib.arrays import imported_runtimes, runtime_named
from commlib.communicator import Communicator
from commlib.errors import BackendUnavailable, CommError, ConfigError
from commlib.gpu.hooks import Gpu
from commlib.gpu.streams import CallStreams
from commlib.protocol import DeviceCollectives, DeviceLink, DeviceTransport, Job
from commlib.runtime.guard import guarded
from commlib.session import Session

_WARM_ALL_PAIRS = 8  # in a larger world only neighbours, as each connection takes GPU memory
_WARM_BYTES = 1 << 20  # enough to bring up the connections that large transfers use


def connect(
    comm: Communicator, session: Session, transport: Any, hosts: Sequence[str], job: Job
) -> None:
    device, runtime = session.gpu.card.device(), runtime_named(transport.runtime)
    if device is None or device >= runtime.count():
        raise ConfigError(
            f"rank {comm.rank}: device is {device}, but it sees {runtime.count()} GPUs"
        )
    for each in imported_runtimes():
        if device < each.count():
            each.bind(device)
    cards = list(zip(hosts, comm.all_gather(runtime.gpu_id(device))))
    shared = len(set(cards)) < len(cards)
    if shared and comm.rank == 0:
        logging.getLogger("commlib").warning(
            "commlib: some ranks share a GPU, so GPU transfers take a slow path"
        )
    try:
        _open_links(comm, session, transport, transport.bind(device, shared), job)
    except CommError:
        raise
    except Exception as error:
        advice = ". Ranks that share a GPU each need their own NCCL_HOSTID" * shared
        raise BackendUnavailable(
            f"rank {comm.rank}: the GPU link did not start: {error}{advice}"
        ) from error


def _open_links(
    comm: Communicator, session: Session, transport: DeviceTransport, stream: int | None, job: Job
) -> None:
    gpu, view = session.gpu, session.whole.view
    count = 1 + transport.has_collectives
    tokens = comm.broadcast(None if comm.rank else [transport.new_token() for _ in range(count)])
    with job.watchdog("starting the GPU link"):
        links = [transport.open_link(view.members, token) for token in tokens]
        gpu.links.attach(transport, links[0], stream)
        gpu.links.open += links[1:]
        if transport.has_collectives:
            view.gpu_link = cast(DeviceCollectives, links[1])
        for link in links:
            guarded(lambda _, each: _warm(gpu, each, comm, each is view.gpu_link), link)
    comm.barrier()  # a rank that the warm-up did not involve may still be opening its links


def _warm(gpu: Gpu, link: DeviceLink, comm: Communicator, collectives: bool) -> None:
    """Makes the cold calls, each of which would block the host until the peer calls too."""
    rank, size, streams = comm.rank, comm.world_size, CallStreams(gpu.card, gpu.card.stream, True)
    out, back = streams.allocate(_WARM_BYTES), streams.allocate(_WARM_BYTES)
    distances = range(1, size) if size <= _WARM_ALL_PAIRS else (1, size - 1)
    with gpu.links.calling(link, "warm-up", range(size), streams, (out, back), 0) as stream:
        for nbytes in (16, _WARM_BYTES):
            sent, received = out.part(0, nbytes), back.part(0, nbytes)
            for step in distances:
                link.exchange(
                    [((rank + step) % size, sent)], [((rank - step) % size, received)], stream
                )
            if collectives:
                ordered = cast(DeviceCollectives, link)
                ordered.reduce(sent, received, "float32", "sum", None, stream)
                ordered.broadcast(received, 0, stream)  # a ring, where the reduction may be a tree
    gpu.card.catch_up(streams.record())
