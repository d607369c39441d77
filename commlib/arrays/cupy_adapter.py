"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

from commlib.arrays.adapter import BROADCAST_VIEW, Adapter, Spec, overlaps_itself
from commlib.arrays.cupy_runtime import RUNTIME
from commlib.arrays.dtypes import NAMES, STANDARD, Array
from commlib.arrays.runtime import Runtime
from commlib.errors import UnsupportedType


class CupyAdapter(Adapter):
    name = "cupy"
    on_host = False

    def describe(self, array: Any) -> Spec:
        if array.dtype not in NAMES:
            raise UnsupportedType(f"a CuPy array of dtype {array.dtype}")
        return ("cupy", NAMES[array.dtype], array.shape, True)

    def identity(self, array: Any) -> Hashable:
        return (array.data.ptr, array.strides)

    def place(self, array: Any) -> tuple[int, tuple[int, ...]]:
        return array.data.ptr, array.strides

    def holds(self, dtype: str) -> str | None:
        return None if dtype in STANDARD or dtype == "bfloat16" else f"CuPy has no dtype {dtype}"

    def read(self, array: Any) -> NoReturn:
        raise AssertionError("CuPy has no host arrays")

    def wrap(self, values: Array) -> NoReturn:
        raise AssertionError("CuPy has no host arrays")

    def concatenate(self, arrays: list[Any], dim: int) -> Any:
        return RUNTIME.xp.concatenate(arrays, dim)

    def unwritable(self, array: Any) -> str | None:
        return BROADCAST_VIEW if overlaps_itself(array.shape, array.strides) else None

    def device_of(self, array: Any) -> int:
        return int(array.device.id)

    def runtime(self, direct: Runtime | None) -> Runtime:
        return RUNTIME


ADAPTER = CupyAdapter()
