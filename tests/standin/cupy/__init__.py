"""A strict stand-in for the part of CuPy 14 that commlib and its tests use. It needs no GPU.

It proves logic only: order, lifetime and NCCL's rules. `cupy.standin` holds what CuPy lacks.
"""

import numpy as _np

from cupy import _array, cuda, standin  # noqa: F401
from cupy._array import (  # noqa: F401
    array,
    asarray,
    ascontiguousarray,
    asnumpy,
    concatenate,
    copyto,
    empty,
    from_dlpack,
    full,
    ndarray,
    zeros,
)
from cupy._memory import get_default_memory_pool  # noqa: F401

__version__ = "14.0.0+standin"

_DTYPES = (
    "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 float32 float64 complex64 complex128 dtype nan inf"
)
_KERNELS = "add subtract multiply divide negative maximum minimum isnan tanh exp sqrt matmul where"

globals().update({name: getattr(_np, name) for name in _DTYPES.split()})
globals().update({name: _array.kernel(getattr(_np, name)) for name in _KERNELS.split()})


def ones(shape, dtype=float):
    return full(shape, 1, dtype)


def empty_like(a):
    return empty(a.shape, a.dtype)


def zeros_like(a):
    return zeros(a.shape, a.dtype)


def ones_like(a):
    return ones(a.shape, a.dtype)


def arange(*args, dtype=None):
    return asarray(_np.arange(*args, dtype=dtype))


def moveaxis(a, source, destination):
    return a._viewed(_np.moveaxis(a._values, source, destination))


def broadcast_to(a, shape):
    return a._viewed(_np.broadcast_to(a._values, shape))


def array_equal(a, b):
    return asarray(a.shape == b.shape and _np.array_equal(asnumpy(a), asnumpy(b)))
