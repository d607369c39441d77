"""PyTorch tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from commlib.arrays.adapter import BROADCAST_VIEW, Adapter, Plain, Spec, overlaps_itself
from commlib.arrays.dtypes import BY_NAME, NAMES, Array
from commlib.arrays.runtime import Runtime
from commlib.arrays.torch_runtime import DTYPES, RUNTIME
from commlib.errors import UnsupportedType
from commlib.interrupts import reraise_interrupt

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The process's memory from address 1 on. Slicing it is ten times faster than any call through
# ctypes or torch, and only ever happens at a live tensor's own address.
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(1)).cast("B")
_USER_DEFINED = 2  # NumPy's mark on the dtypes of ml_dtypes
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Memory:
    """Shows a tensor to NumPy. `Tensor.numpy` would forbid resizing its storage for good."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        self.tensor = tensor
        self.__array_interface__ = {
            "shape": tensor.shape,
            "typestr": f"|V{size}",
            "data": (tensor.data_ptr(), False),
            "strides": None if tensor.is_contiguous() else tuple(s * size for s in tensor.stride()),
            "version": 3,
        }


def _refusal(tensor: torch.Tensor) -> str | None:
    if type(tensor) not in _PLAIN and (
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        advice = "; pass its .to_local() or its .full_tensor()" * hasattr(tensor, "to_local")
        return f"a {type(tensor).__name__}, whose values are not in its own memory{advice}"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "a tensor inside a torch.func transform; communicate outside grad, jvp and vmap"
    unpack: Callable[..., Any] = forward_ad.unpack_dual
    if forward_ad._current_level >= 0 and unpack(tensor).tangent is not None:
        return "a dual tensor, whose tangent would be lost; pass the parts from unpack_dual"
    if tensor.is_nested or tensor.layout is not torch.strided:
        return "a sparse or nested tensor; send its parts, or a dense copy"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"a tensor on the {tensor.device.type} device"
    if tensor.dtype not in _NAMES:
        return f"a tensor of dtype {tensor.dtype}"
    try:
        freed = tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
    except RuntimeError as error:
        reraise_interrupt(error)
        freed = True
    return "a tensor that has no storage" if freed else None


class TorchAdapter(Adapter):
    name = "torch"

    def describe(self, array: torch.Tensor) -> Spec:
        if (plain := self.plain(array)) is not None:
            return ("torch", plain[0], tuple(plain[1]), False)
        refusal = _refusal(array)
        if refusal is not None:
            raise UnsupportedType(refusal)
        return ("torch", _NAMES[array.dtype], tuple(array.shape), array.is_cuda)

    def plain(self, array: torch.Tensor) -> Plain | None:
        try:
            if type(array) not in _PLAIN or not (array.is_cpu and array.is_contiguous()):
                return None
            if forward_ad._current_level >= 0:
                return None
            start = array.data_ptr() - 1
            # A view of freed storage has its offset for a pointer, and offsets are small.
            if array.is_conj() or array.is_neg() or (start < 1 << 40 and _refusal(array)):
                return None
            data = _MEMORY[start : start + array.nbytes]
            return (_NAMES[array.dtype], array.shape, data) if start > 0 else None
        except (RuntimeError, KeyError) as error:  # sparse, nested, or of an odd dtype
            reraise_interrupt(error)
            return None

    def identity(self, array: torch.Tensor) -> Hashable:
        return (array.data_ptr(), array.stride(), array.is_conj(), array.is_neg())

    def place(self, array: torch.Tensor) -> tuple[int, tuple[int, ...]]:
        return array.data_ptr(), tuple([stride * array.itemsize for stride in array.stride()])

    def settled(self, array: Any) -> Any:
        if type(array) not in _PLAIN and type(array).__name__ == "AsyncCollectiveTensor":
            return array.trigger_wait()
        return array

    def holds(self, dtype: str) -> str | None:
        return None if dtype in DTYPES else f"torch has no dtype {dtype}"

    def read(self, array: torch.Tensor) -> Array:
        if array.is_conj() or array.is_neg():
            array = array.detach().resolve_conj().resolve_neg()
        dtype = BY_NAME[_NAMES[array.dtype]]
        if not array.numel():
            return np.empty(array.shape, dtype)
        return np.asarray(_Memory(array)).view(dtype)

    def wrap(self, values: Array) -> torch.Tensor:
        if values.dtype.isbuiltin != _USER_DEFINED:
            return torch.from_numpy(values)
        # torch.from_numpy knows none of these, so they cross as integers of their width.
        integers = values.view(f"u{values.itemsize}")
        return torch.from_numpy(integers).view(DTYPES[NAMES[values.dtype]])

    def concatenate(self, arrays: list[torch.Tensor], dim: int) -> torch.Tensor:
        return torch.cat(arrays, dim)

    def unwritable(self, array: torch.Tensor) -> str | None:
        if array.is_conj() or array.is_neg():
            return "a lazily conjugated or negated view"
        return BROADCAST_VIEW if overlaps_itself(array.shape, array.stride()) else None

    def changed(self, array: torch.Tensor | list[torch.Tensor]) -> None:
        # So that a backward pass that saved the old values fails, as after any in-place change.
        torch.autograd.graph.increment_version(array)

    def device_of(self, array: torch.Tensor) -> int:
        return array.get_device()

    def runtime(self, direct: Runtime | None) -> Runtime:
        return RUNTIME

    def lower(self, array: torch.Tensor, runtime: Runtime) -> torch.Tensor:
        return array.detach()


ADAPTER = TorchAdapter()
