"""The variables that NCCL reads once, at its first use. The user's own settings stand."""

from __future__ import annotations

import os
import socket


def configure(one_host: bool, shared_gpu: bool) -> None:
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shared_gpu:
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{os.getpid()}")
        if one_host:
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
