"""Lets `init_process_group` find its rank and a store under mpirun and srun.

torch's default init_method, "env://", needs the variables that torchrun sets. This module steps in
only where torch has no rank from those variables or from its caller, and so would raise.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch.distributed

import commlib
from commlib.network import addresses, dialling
from commlib.start import launch

dist: Any = torch.distributed
_HANDLERS = import_module("torch.distributed.rendezvous")._rendezvous_handlers
_TORCHS_OWN = _HANDLERS["env"]


def extend_env_method() -> None:
    _HANDLERS["env"] = _from_any_launcher


def _from_any_launcher(
    url: str, timeout: timedelta = dist.default_pg_timeout, **options: Any
) -> Iterator[tuple[Any, int, int]]:
    here = None if "rank=" in url or os.environ.get("RANK") else launch.detect()
    if here is None or here.launcher not in ("mpirun", "srun"):
        try:
            yield from _TORCHS_OWN(url, timeout=timeout, **options)
        except ValueError as error:
            if here is not None:
                error.add_note(
                    "No launcher started this. For two ranks, run: commlib run -n 2 SCRIPT.py"
                )
            raise
    elif here.address is not None and here.world_size:
        url = f"tcp://{addresses.joined(*here.address)}"
        yield from dist.rendezvous(url, here.rank, here.world_size, timeout=timeout)
    else:
        yield _store_over_mpi(here.one_host, timeout)


def _store_over_mpi(one_host: bool, timeout: timedelta) -> tuple[Any, int, int]:
    """Has rank 0 serve a store at a free port, and tell the others over MPI."""
    options: Any = {"timeout": timeout.total_seconds(), "device": "cpu", "trace": False}
    with commlib.init("mpi", shared_memory=False, **options) as comm:
        if comm.rank == 0:
            bound = addresses.LOOPBACK if one_host else addresses.everywhere()
            listener = addresses.listen(bound, 0)
            hosts, port = addresses.dialable(bound), listener.getsockname()[1]
            serving = {"is_master": True, "master_listen_fd": listener.detach()}
            store = dist.TCPStore(hosts[0], port, timeout=timeout, **serving)
            comm.broadcast((hosts, port))
        else:
            hosts, port = comm.broadcast()
            text = f"rank {comm.rank} cannot reach rank 0 at {{}}. Set MASTER_ADDR and MASTER_PORT"
            host = dialling.way_to(hosts, port, lambda: None, text)
            store = dist.TCPStore(host, port, timeout=timeout)
        comm.barrier()
        return store, comm.rank, comm.world_size
