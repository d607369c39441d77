"""The environment in which NCCL starts: what commlib sets or warns of, and what NCCL refuses."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import distributions

from commlib.protocol import Job

from .environment import defaults

# With these at 1, the kernels of all communicators run in the order of their launches.
_SERIALIZING = ("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "NCCL_LAUNCH_ORDER_IMPLICIT")
_PACKAGES = ("nvidia-nccl-cu12", "nvidia-nccl-cu13")
_LOOPBACK_ONLY = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_HOST_ID, _OWN_PREFIX = "NCCL_HOSTID", "commlib-"

_network: dict[str, str] = {}  # the part of `_LOOPBACK_ONLY` that this process's NCCL was given


def configure(job: Job, shared_gpu: bool) -> None:
    """Lets ranks that share a GPU use NCCL, by making each seem to be on a host of its own.

    NCCL reads its variables once for the whole process, so the trainer's groups get them too. So
    commlib sets them only at `init`, and only where no group of these ranks could otherwise start.
    """
    if job.rank == 0:
        for hazard in _hazards():
            logging.getLogger("commlib").warning("commlib: %s", hazard)
    own_id = f"{_OWN_PREFIX}{socket.gethostname()}-{os.getpid()}"
    if (found := os.environ.get(_HOST_ID, "")).startswith(_OWN_PREFIX) and found != own_id:
        del os.environ[_HOST_ID]  # it is the parent process's
    if shared_gpu and not (job.wrapping or job.is_child):
        os.environ.setdefault(_HOST_ID, own_id)
        if job.one_host and job.launcher != "none":  # their data must then stay on this host
            _network.update({k: v for k, v in _LOOPBACK_ONLY.items() if k not in os.environ})


def network() -> AbstractContextManager[None]:
    """Shows NCCL the network that `configure` chose, and keeps it from child processes."""
    return defaults(_network)


def host_id() -> str:
    """The name that NCCL has been given for this host, or "" if it uses the real one."""
    return os.environ.get(_HOST_ID, "")


def facts(version: object) -> dict[str, str]:
    """What decides whether NCCL can link this process. All but the host id must match."""
    confined = "NCCL_SOCKET_IFNAME" in _network
    return {
        _HOST_ID: host_id(),
        "NCCL's version": str(version),
        "NCCL_CUMEM_ENABLE": "0" if os.environ.get("NCCL_CUMEM_ENABLE") == "0" else "not 0",
        "NCCL's network": f"loopback of {socket.gethostname()}" if confined else "unconfined",
    }


def obstacle(cards: Sequence[tuple[str, str]], everyone: Sequence[Mapping[str, str]]) -> str | None:
    """Says why NCCL would refuse these ranks, given each one's (host, GPU) and `facts`."""
    seated: dict[tuple[str, str], int] = {}
    for rank, ((host, gpu), own) in enumerate(zip(cards, everyone)):
        if (first := seated.setdefault((own[_HOST_ID] or host, gpu), rank)) != rank:
            return f"ranks {first} and {rank} share a GPU, which NCCL refuses"
    for rank, own in enumerate(everyone):
        for name, value in everyone[0].items():
            if name != _HOST_ID and own[name] != value:
                return f"{name} is {value} on rank 0 but {own[name]} on rank {rank}"
    return None


def _hazards() -> Iterator[str]:
    for name in _SERIALIZING:
        if os.environ.get(name, "").strip() == "1":
            yield (
                f"{name}=1 makes NCCL's communicators wait for each other. Finish GPU messages "
                "before a collective or a channel's call, and keep those in one order on all "
                "ranks, or they may deadlock"
            )
    if all(any(True for _ in distributions(name=name)) for name in _PACKAGES):
        yield (
            f"{' and '.join(_PACKAGES)} are both installed, and one has overwritten the other's "
            "library. Uninstall both, and install the one for your torch's CUDA version"
        )
