"""The environment in which NCCL starts: the variables that commlib sets, and what it warns of."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterator
from importlib.metadata import distributions

from commlib.protocol import Job

# With these at 1, the kernels of all communicators run in the order of their launches.
_SERIALIZING = ("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "NCCL_LAUNCH_ORDER_IMPLICIT")
_PACKAGES = ("nvidia-nccl-cu12", "nvidia-nccl-cu13")


def configure(job: Job, shared_gpu: bool) -> None:
    """NCCL reads its variables once for the whole process, so the trainer's groups get them too.

    So commlib sets them only if ranks share a GPU, where no group of these ranks could otherwise
    start, and never under `wrap`.
    """
    if job.rank == 0:
        for hazard in _hazards():
            logging.getLogger("commlib").warning("commlib: %s", hazard)
    if shared_gpu and not job.wrapping:
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{os.getpid()}")
        if job.one_host and job.launcher != "none":  # their data must then stay on this host
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")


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
