"""Ranks as forks of one process, which so imports torch only once and may kill any of them."""

import gc
import multiprocessing
import socket

import torch.distributed  # noqa: F401

CONTEXT = multiprocessing.get_context("fork")
_claims = []
gc.freeze()


def fork(function, *arguments):
    process = CONTEXT.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def free_address():
    """The port stays bound, so the kernel gives it to no other test, yet a server may take it."""
    _claims.append(claim := socket.socket())
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    claim.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{claim.getsockname()[1]}"
