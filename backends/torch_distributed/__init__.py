"""torch.distributed: gloo for host memory, and its NCCL for GPU arrays."""

from __future__ import annotations

from commlib.errors import BackendUnavailable
from commlib.protocol import Job, P2PBackend


def start(job: Job) -> P2PBackend:
    try:
        import torch.distributed as dist
    except ImportError as error:
        raise BackendUnavailable(
            f"backend 'torch' needs PyTorch ({error}); install commlib's torch extra"
        ) from error
    if not (dist.is_available() and dist.is_gloo_available()):
        raise BackendUnavailable("this build of PyTorch has no torch.distributed with gloo")
    from .gloo import GlooBackend
    from .rendezvous import meet

    return GlooBackend(meet(job), job)
