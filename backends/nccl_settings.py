"""The variables that NCCL reads once, at its first use. The user's own settings stand."""

from __future__ import annotations

import os
import socket

from commlib.protocol import Job


def configure(job: Job, shared_gpu: bool) -> None:
    """Sets nothing under `wrap`, as the trainer's own groups would read it too."""
    if job.group is not None and job.launcher != "threads":
        return
    one_host = job.one_host and job.launcher != "none"
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shared_gpu:
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{os.getpid()}")
        if one_host:
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
