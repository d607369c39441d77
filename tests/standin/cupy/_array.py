"""Arrays. Queued kernels hold no array alive, and the host reads one only through `get`."""

from math import prod

import numpy as np

from cupy import _driver, _ledger
from cupy._memory import MemoryPointer, get_allocator, launch
from cupy._streams import (
    Device,
    ExternalStream,
    current_queue,
    get_current_stream,
    here,
    refuse_capture,
)

_MOST_INLINE_POINTERS = 8


def _blocks(*operands):
    blocks = [each.data.mem._block for each in operands if isinstance(each, ndarray)]
    for block in blocks:
        if block.device != here.device:
            raise ValueError(
                f"The device where the array resides ({block.device}) is different from the "
                f"current device ({here.device})"
            )
    if any(isinstance(each, np.ndarray) for each in operands):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return blocks


def _values(operand):
    return operand._values if isinstance(operand, ndarray) else operand


def _load(name, *operands):
    """Each dtype, and each rank of a strided array, has a kernel of its own."""
    arrays = [each for each in operands if isinstance(each, ndarray)]
    _driver.load(name, *((a.dtype, a.flags.c_contiguous or a.ndim) for a in arrays))


def kernel(function):
    """A NumPy function as a kernel on the current stream."""

    def call(*operands, out=None, **options):
        blocks, inputs = _blocks(*operands), list(map(_values, operands))
        if out is None:
            blanks = [
                np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, np.ndarray) else x
                for x in inputs
            ]
            with np.errstate(all="ignore"):
                like = np.asarray(function(*blanks, **options))
            out = ndarray(like.shape, like.dtype)
        target = out._values
        _load(function, out, *operands)
        launch(lambda: np.copyto(target, function(*inputs, **options)), blocks + _blocks(out))
        return out

    return call


def _gathers(index):
    if not all(i is None or i is ... or isinstance(i, int | slice | np.ndarray) for i in index):
        raise NotImplementedError("the stand-in takes basic indices, and NumPy's arrays")
    return any(isinstance(each, np.ndarray) for each in index)


class ndarray:
    __array_ufunc__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        shape, dtype = (shape,) if np.ndim(shape) == 0 else tuple(shape), np.dtype(dtype)
        if dtype.kind not in "biufc" and dtype.name != "bfloat16":
            raise ValueError(f"Unsupported dtype {dtype}")
        self.data = memptr or get_allocator()(prod(shape) * dtype.itemsize)
        if self.data.ptr % dtype.itemsize:
            raise _ledger.violation(f"a {dtype} array starts at a misaligned address")
        block = self.data.mem._block
        self._values = np.ndarray(shape, dtype, block.bytes, self.data.ptr - block.ptr)

    def _viewed(self, values):
        view, mem = object.__new__(ndarray), self.data.mem
        moved = values.ctypes.data - self._values.ctypes.data if values.size else 0
        view._values, view.data = values, MemoryPointer(mem, self.data.ptr - mem.ptr + moved)
        return view

    @property
    def device(self):
        return Device(self.data.device_id)

    @property
    def T(self):
        return self.transpose()

    def transpose(self, *axes):
        return self._viewed(self._values.transpose(*axes))

    def view(self, dtype):
        return self._viewed(self._values.view(dtype))

    def reshape(self, *shape):
        dense = self if self.flags.c_contiguous else self.copy()
        return dense._viewed(dense._values.reshape(*shape))

    def ravel(self):
        return self.reshape(-1)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        if _gathers(index):
            return kernel(lambda values: values[index])(self)
        return self._viewed(self._values[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        if isinstance(index, tuple) and _gathers(index):
            target, source = self._values, _values(value)
            _load("scatter", self, value)
            launch(lambda: target.__setitem__(index, source), _blocks(self, value))
        else:
            copyto(self[index], value, "unsafe")

    def fill(self, value):
        self[...] = value

    def copy(self):
        return self.astype(self.dtype)

    def astype(self, dtype, copy=True):
        if not copy and self.dtype == dtype:
            return self
        result = ndarray(self.shape, dtype)
        _load("copy", result, self)
        _copy(result, self, "unsafe")
        return result

    def get(self):
        _ledger.counts.update(("to_host", "synchronize"))
        with self.device:
            current_queue().drain()
        _ledger.check()
        return self._values.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.item())

    def __int__(self):
        return int(self.item())

    def __dlpack__(self, stream):
        ExternalStream(stream).wait_event(get_current_stream().record())
        return self[...]

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __repr__(self):
        return f"<stand-in {self.dtype}{list(self.shape)} on GPU {self.data.device_id}>"


def _add_methods():
    for name in ("shape", "dtype", "strides", "ndim", "size", "nbytes", "itemsize", "flags"):
        setattr(ndarray, name, property(lambda self, name=name: getattr(self._values, name)))
    for name in ("sum", "mean", "min", "max", "all", "any"):
        setattr(ndarray, name, kernel(getattr(np, name)))
    for name, function in {"eq": np.equal, "ne": np.not_equal, "neg": np.negative}.items():
        setattr(ndarray, f"__{name}__", kernel(function))
    ndarray.__hash__ = None
    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}
    for name, function in (arithmetic | {"matmul": np.matmul, "pow": np.power}).items():
        run = kernel(function)
        setattr(ndarray, f"__{name}__", run)
        setattr(ndarray, f"__r{name}__", lambda self, other, run=run: run(other, self))
        setattr(ndarray, f"__i{name}__", lambda self, other, run=run: run(self, other, out=self))


_add_methods()


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def zeros(shape, dtype=float):
    result = ndarray(shape, dtype)
    _copy(result, 0, "unsafe")  # a memset, which is no kernel
    return result


def from_dlpack(array):
    return array.__dlpack__(stream=get_current_stream().ptr)


def full(shape, fill_value, dtype=None):
    result = ndarray(shape, np.asarray(fill_value).dtype if dtype is None else dtype)
    result.fill(fill_value)
    return result


def copyto(dst, src, casting="same_kind"):
    alike = isinstance(src, ndarray) and (src.dtype, src.size) == (dst.dtype, dst.size)
    if not (alike and src.flags.c_contiguous and dst.flags.c_contiguous):  # or it is a memcpy
        _load("copy", dst, src)
    _copy(dst, src, casting)


def _copy(dst, src, casting):
    target, source = dst._values, _values(src)
    np.broadcast_to(source, target.shape)
    launch(lambda: np.copyto(target, source, casting), _blocks(dst, src))


def array(obj, dtype=None):
    if isinstance(obj, ndarray):
        return obj.astype(dtype or obj.dtype)
    refuse_capture(current_queue(), "H2D")
    source = np.array(obj, dtype)
    result = ndarray(source.shape, source.dtype)
    target = result._values
    launch(lambda: np.copyto(target, source), _blocks(result))
    return result


def asarray(a, dtype=None):
    return a.astype(dtype or a.dtype, copy=False) if isinstance(a, ndarray) else array(a, dtype)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def ascontiguousarray(a):
    dense = a if a.flags.c_contiguous else a.copy()
    return dense if a.ndim else dense.reshape(1)


def concatenate(tup, axis=0):
    if len(tup) > _MOST_INLINE_POINTERS:  # it uploads a table of them
        refuse_capture(current_queue(), "H2D")
    _load("concatenate", tup[0])
    shape = list(tup[0].shape)
    shape[axis] = sum(part.shape[axis] for part in tup)
    result = ndarray(shape, np.result_type(*(part.dtype for part in tup)))
    parts, target = list(map(_values, tup)), result._values
    launch(lambda: np.concatenate(parts, axis, out=target), _blocks(result, *tup))
    return result
