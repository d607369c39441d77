"""What tests can do to the stand-in, and ask of it. The real CuPy has no such module."""

import time
from contextlib import contextmanager

from cupy import _ledger, _memory, _streams
from cupy._ledger import Violation, check, contexts, counts  # noqa: F401


def busy(seconds):
    """Queues a long kernel on the current stream."""
    _streams.current_queue().launch(lambda: time.sleep(seconds))


def busy_until(released, most_seconds):
    """Queues a kernel that runs until this threading.Event is set."""
    _streams.current_queue().launch(lambda: released.wait(most_seconds))


@contextmanager
def forbid(*kinds):
    """Fails if any thread does one of "synchronize", "to_host" and "from_host" in the block."""
    before = _ledger.counts.copy()
    yield
    done = {kind: n for kind, n in (_ledger.counts - before).items() if kind in kinds}
    if done:
        raise Violation(f"forbidden here: {done}")


def allocated_bytes():
    return sum(nbytes for nbytes, _ in _memory.on_device.entries.copy().values())


@contextmanager
def readable_pointers():
    """The host can read memory that is allocated in the block, as a CUDA-aware MPI seems to."""
    before, _memory.pointer_offset = _memory.pointer_offset, 0
    try:
        yield
    finally:
        _memory.pointer_offset = before


def break_nccl(ends_early=False):
    """Gives this process's communicators an error. Their operations hang, or end with garbage."""
    from cupy.cuda import nccl

    for communicator in nccl._open.copy():
        communicator._break(ends_early)


def open_communicators():
    from cupy.cuda import nccl

    return len(nccl._open)
