"""What the CUDA driver does behind a program's back: it loads kernels, and waits for NCCL's."""

import threading

from cupy import _ledger

loaded = set()
_changed = threading.Condition()
_unfinished = set()  # NCCL's kernels in this process


def nccl_queued():
    """Gives the function to call once that kernel has ended."""
    kernel = object()

    def ended():
        with _changed:
            _unfinished.discard(kernel)
            _changed.notify_all()

    with _changed:
        _unfinished.add(kernel)
    return ended


def wait_for_nccl():
    """Holds the host, as `cudaFree` and loading a kernel do."""
    with _changed:
        earlier = _unfinished.copy()
        _changed.wait_for(lambda: _unfinished.isdisjoint(earlier))


def load(*kernel):
    """CuPy compiles a kernel at its first use, which needs CUDA's headers, and then loads it."""
    _ledger.counts["kernel"] += 1
    if kernel not in loaded:
        wait_for_nccl()
        loaded.add(kernel)
