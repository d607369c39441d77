"""NCCL through CuPy for GPU arrays, on top of a host backend for everything else.

Headers stay on the host, since reading a shape from the GPU would wait for every queued kernel.
"""

from __future__ import annotations

from typing import Any

from commlib.errors import BackendUnavailable, ConfigError
from commlib.protocol import Job


def start(job: Job) -> Any:
    if not job.use_gpu:
        raise ConfigError("backend 'nccl' needs a GPU, but device is \"cpu\"")
    if job.launcher == "threads" and job.world_size > 1:
        raise ConfigError("backend 'nccl' needs a process for each rank")
    try:
        from .link import CupyNccl
    except ImportError as error:
        raise BackendUnavailable(
            f"backend 'nccl' needs CuPy and NCCL ({error}); "
            "install commlib's cuda12 or cuda13 extra"
        ) from error
    transport = CupyNccl(job)
    backend: Any = job.start_host()
    transport.rank = backend.rank
    backend.gpu = transport
    return backend
