"""A stand-in for the part of JAX on a GPU that commlib and its tests use, over CuPy's stand-in.

It keeps XLA's rules about memory:

- Kernels run on a stream of XLA's own, and hold none of their inputs.
- A dropped buffer of XLA's is reused at once, by that stream. A dropped buffer that came through
  DLPack goes back to its owner at once.
- A buffer cannot be donated while another framework has a view of it.
"""

import weakref
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import cupy
import numpy as np
from cupy import _array, _memory


@cache
def _stream(device):
    with cupy.cuda.Device(device):
        return cupy.cuda.Stream(non_blocking=True)


@cache
def _device(number):
    return type("Device", (), {"platform": "gpu", "local_hardware_id": number})()


@contextmanager
def _computing(device):
    with cupy.cuda.Device(device), _stream(device):
        yield


def _run(function, *arrays):
    with _computing(arrays[0].device.local_hardware_id):
        for array in arrays:
            cupy.cuda.get_current_stream().wait_event(array._ready)
        return Array(function(*(array._buffer for array in arrays)))


def _copied(buffer, dtype):
    """Moves bits, so it takes the dtypes that CuPy lacks too."""
    result = _empty(buffer.shape, dtype)
    target, source = result._values, buffer._values.view(dtype)
    _memory.launch(lambda: np.copyto(target, source), _array._blocks(result, buffer))
    return result


def _empty(shape, dtype):
    raw = cupy.empty(int(np.prod(shape)) * np.dtype(dtype).itemsize, np.uint8)
    return raw._viewed(raw._values.view(dtype).reshape(shape))


class _Reference:
    def __init__(self, buffer):
        self.buffer = buffer


class Array:
    def __init__(self, buffer):
        self._buffer, self._ready = buffer, cupy.cuda.get_current_stream().record()
        self._references = weakref.WeakSet()
        self.shape, self.dtype, self.nbytes = buffer.shape, buffer.dtype, buffer.nbytes
        self.device, self.committed = _device(buffer.device.id), False
        self.sharding = SimpleNamespace(device_set={self.device})

    def devices(self):
        if self.is_deleted():
            raise RuntimeError("Array has been deleted")
        return {self.device}

    def is_deleted(self):
        return self._buffer is None

    def view(self, dtype):
        return self if self.dtype == dtype else _run(lambda a: _copied(a, dtype), self)

    def block_until_ready(self):
        self._ready.synchronize()
        cupy.standin.check()
        return self

    def __array__(self, dtype=None, copy=None):
        return self.block_until_ready()._buffer._values.copy()

    def __dlpack__(self, stream):
        cupy.cuda.ExternalStream(stream).wait_event(self._ready)
        self._references.add(reference := _Reference(self._buffer))
        memory = cupy.cuda.UnownedMemory(self._buffer.data.ptr, self.nbytes, reference)
        return cupy.ndarray(self.shape, self.dtype, cupy.cuda.MemoryPointer(memory, 0))


def _from_dlpack(external):
    device = external.device.id
    if device != cupy.cuda.runtime.getDevice():
        raise BufferError("Can't export tensors on a different CUDA device index")
    arrivals = cupy.cuda.Stream(non_blocking=True)
    buffer = external.__dlpack__(stream=arrivals.ptr)
    with arrivals:
        return Array(buffer)


def _copy(array):
    return _run(lambda a: _copied(a, a.dtype), array)


def jit(function, donate_argnums=None):
    def call(*arrays):
        if donate_argnums is not None and arrays[donate_argnums]._references:
            raise RuntimeError("Donation requested for buffer with external reference")
        result = _run(function, *arrays)
        if donate_argnums is not None:
            arrays[donate_argnums]._buffer = None
        return result

    return call


def device_put(values, device):
    with _computing(device.local_hardware_id):
        buffer, source = _empty(values.shape, values.dtype), values.copy()
        target = buffer._values
        _memory.launch(lambda: np.copyto(target, source), _array._blocks(buffer))
        return Array(buffer)


def default_backend():
    return "gpu"


def local_devices(backend="gpu"):
    return [_device(number) for number in range(local_device_count())]


def local_device_count():
    return cupy.cuda.runtime.getDeviceCount()


def busy(device):
    """Queues a long kernel on XLA's stream. The real JAX has no such function."""
    with _computing(device.local_hardware_id):
        cupy.standin.busy(0.05)


core = SimpleNamespace(Tracer=type("Tracer", (), {}))
dlpack = SimpleNamespace(from_dlpack=_from_dlpack)
dtypes = SimpleNamespace(canonicalize_dtype=lambda dtype: dtype)
numpy = SimpleNamespace(
    copy=_copy,
    concatenate=lambda arrays, axis: _run(lambda *parts: cupy.concatenate(parts, axis), *arrays),
)
