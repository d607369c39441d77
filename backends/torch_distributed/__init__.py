"""torch.distributed: gloo for host memory, and its NCCL for GPU arrays."""

from __future__ import annotations

from commlib.errors import BackendUnavailable
from commlib.protocol import Job, MeetingPlace, P2PBackend


def _check_torch() -> None:
    try:
        import torch.distributed as dist
    except ImportError as error:
        raise BackendUnavailable(
            f"backend 'torch' needs PyTorch ({error}); install commlib's torch extra"
        ) from error
    if not (dist.is_available() and dist.is_gloo_available()):
        raise BackendUnavailable("this build of PyTorch has no torch.distributed with gloo")


def start(job: Job) -> P2PBackend:
    _check_torch()
    from .gloo import GlooBackend
    from .rendezvous import meet

    return GlooBackend(meet(job), job)


def _meeting_place(host: str) -> MeetingPlace:
    _check_torch()
    from .stores import Server

    return Server(host)


start.meeting_place = _meeting_place  # type: ignore[attr-defined]
