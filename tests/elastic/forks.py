"""Ranks as forks of one process, which so imports torch only once and may kill any of them."""

import gc
import multiprocessing
import socket

import torch.distributed  # noqa: F401

CONTEXT = multiprocessing.get_context("fork")
gc.freeze()


def fork(function, *arguments):
    process = CONTEXT.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
