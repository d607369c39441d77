"""What tests can do to the stand-in, and ask of it. The real CuPy has no such module."""

import time
from contextlib import contextmanager

from cupy import _driver, _ledger, _memory, _streams
from cupy._ledger import Violation, check, contexts, counts  # noqa: F401


def busy(seconds):
    """Queues a long kernel on the current stream."""
    _streams.current_queue().launch(lambda: time.sleep(seconds))


def busy_until(released, most_seconds):
    """Queues a kernel that runs until this threading.Event is set."""
    _streams.current_queue().launch(lambda: released.wait(most_seconds))


@contextmanager
def forbid(*kinds):
    """Fails if any thread does one of these, such as "synchronize", "to_host" or "kernel"."""
    before = _ledger.counts.copy()
    yield
    done = {kind: n for kind, n in (_ledger.counts - before).items() if kind in kinds}
    if done:
        raise Violation(f"forbidden here: {done}")


def allocated_bytes():
    return _memory.get_default_memory_pool().used_bytes()


def unload_kernels():
    """Makes each kernel's next use its first, as in a new process."""
    _driver.loaded.clear()


@contextmanager
def short_of_memory():
    """Each allocation in the block first frees cached memory, which waits for NCCL's kernels."""
    pool = _memory.get_default_memory_pool()
    pool.short = True
    try:
        yield
    finally:
        pool.short = False


@contextmanager
def crashed_kernel():
    """Every query of an event in the block gives an error."""
    _streams.sticky_error = _streams.ILLEGAL_ADDRESS
    try:
        yield
    finally:
        _streams.sticky_error = 0


@contextmanager
def blocked_queries():
    """A query of an event waits for NCCL's kernels, as if another thread held a lock of CUDA's."""
    _streams.queries_wait_for_nccl = True
    try:
        yield
    finally:
        _streams.queries_wait_for_nccl = False


def cuEventQuery(event):
    return _streams.query(event.value)


def cuThreadExchangeStreamCaptureMode(reference):
    """Lets this module stand for the driver's library. It takes what `ctypes.byref` gives."""
    mode, here = reference._obj, _streams.here
    mode.value, here.capture_mode = here.capture_mode, mode.value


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


def restart_nccl():
    """Makes NCCL read its variables again, as in a new process."""
    from cupy.cuda import nccl

    nccl.variables.clear()


def open_communicators():
    from cupy.cuda import nccl

    return len(nccl._open)
