"""What the GPU tests share. All of it works on a real GPU and on the stand-in."""

import threading
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest

REAL = "standin" not in find_spec("cupy").origin
DIRECT = ["nccl", "torch"] if REAL else ["nccl"]  # torch's NCCL has no stand-in
ANY = [*DIRECT, "mpi"]

real_only = pytest.mark.skipif(not REAL, reason="needs a real GPU")
standin_only = pytest.mark.skipif(REAL, reason="needs the stand-in's fault injection or counts")

DTYPES = [*map(np.dtype, "?bhilBHILefdFD"), np.dtype(ml_dtypes.bfloat16)]
LARGE = 20_000  # float32 elements: past the size up to which arrays are packed
_MOST_SECONDS = 20


class _Lazy:
    """Importing CuPy gives every communicator in the process a GPU, so only these tests do."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module("cupy"), name)


cp = _Lazy()


def own_gpu(comm):
    cp.cuda  # noqa: B018 - the import comes first
    return cp.cuda.Device(int(comm.device.removeprefix("cuda:")))


def values(seed, shape=LARGE, dtype=np.float32):
    """Small whole numbers, so that sums and products are exact in any order."""
    return np.random.default_rng(seed).integers(0, 4, shape).astype(dtype)


def noise(seed, shape, dtype):
    """Any bits, NaN payloads included."""
    top = 2 if dtype == np.bool_ else 256
    data = np.random.default_rng(seed).integers(0, top, (*shape, dtype.itemsize), np.uint8)
    return data.view(dtype).reshape(shape)


def same(array, expected):
    assert isinstance(array, cp.ndarray)
    got = array.get()
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes(), f"{got} is not {expected}"


@cache
def _spin():
    source = r"""
    extern "C" __global__ void spin(unsigned long long flag, unsigned long long nanoseconds) {
        unsigned long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); }
        while (now - start < nanoseconds && !(flag && *(volatile char *)flag));
    }"""
    kernel = cp.RawKernel(source, "spin")
    return lambda flag, seconds: kernel((1,), (1,), (np.uint64(flag), np.uint64(seconds * 1e9)))


def busy(seconds=0.03):
    """Queues a long kernel on the current stream."""
    if REAL:
        _spin()(0, seconds)
    else:
        cp.standin.busy(seconds)


def late(array):
    """A GPU copy whose values are there only after a long kernel."""
    source = cp.asarray(array)
    result = cp.zeros(array.shape, array.dtype)
    busy()
    cp.copyto(result, source)
    return result


@contextmanager
def stream_held():
    """Nothing runs on the current stream during the block, which must not wait for it.

    CUDA may wait for running kernels to load a new one, so run the same calls once beforehand.
    """
    released = threading.Event()
    flag = np.frombuffer(cp.cuda.alloc_pinned_memory(1), np.uint8, 1)
    flag[0] = 0
    if REAL:
        _spin()(flag.ctypes.data, _MOST_SECONDS)
    else:
        cp.standin.busy_until(released, _MOST_SECONDS)
    kernel = cp.cuda.get_current_stream().record()
    try:
        yield
        assert not kernel.done, "the host waited for the stream"
    finally:
        flag[0] = 1
        released.set()
        kernel.synchronize()


def forbid(*kinds):
    return nullcontext() if REAL else cp.standin.forbid(*kinds)


def on_the_gpu_only():
    return forbid("synchronize", "to_host", "from_host")


@contextmanager
def capture(stream, graphs, **options):
    """Appends the graph of the block's calls."""
    with stream:
        stream.begin_capture(**options)
        try:
            yield
        finally:
            graphs.append(stream.end_capture())


def open_channel(comm, like):
    """From rank 0 to rank 1."""
    return comm.recv_channel(0) if comm.rank else comm.send_channel(1, like=like)


def set_timeout(comm, seconds):
    """Shortens the configured timeout, of which `init` itself needs more."""
    comm._session.engine.timeout = seconds


def side_stream():
    return cp.cuda.Stream(non_blocking=True)


def swap(comm, obj, **options):
    return comm.sendrecv(obj, 1 - comm.rank, 1 - comm.rank, **options)


@contextmanager
def joined(comm, **options):
    """Joins the two ranks as if each were a job. `options` are rank 1's."""
    with comm.split(comm.rank) as job:
        listener = None if comm.rank else job.listen("127.0.0.1:0")
        address = comm.broadcast(listener and listener.address)
        with listener.accept() if listener else job.connect(address, **options) as both:
            yield both
