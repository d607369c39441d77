"""NumPy arrays."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from commlib.arrays.adapter import BROADCAST_VIEW, Adapter, Plain, Spec, overlaps_itself
from commlib.arrays.dtypes import BYTE, NAMES, Array, name_of
from commlib.errors import UnsupportedType


class NumpyAdapter(Adapter):
    name = "numpy"
    on_gpu = False

    def describe(self, array: Array) -> Spec:
        if type(array) is not np.ndarray and not isinstance(array, np.memmap):
            raise UnsupportedType(
                f"a {type(array).__name__}, which means more than its elements; "
                "send numpy.asarray of it if they are all you need"
            )
        return ("numpy", NAMES.get(array.dtype) or name_of(array.dtype), array.shape, False)

    def plain(self, array: Array) -> Plain | None:
        name = NAMES.get(array.dtype)
        if name is None or type(array) is not np.ndarray or not array.flags.c_contiguous:
            return None
        return name, array.shape, np.ndarray(array.nbytes, BYTE, array).data

    def identity(self, array: Array) -> Hashable:
        return (array.__array_interface__["data"][0], array.strides, array.dtype)

    def place(self, array: Array) -> tuple[int, tuple[int, ...]]:
        return array.__array_interface__["data"][0], array.strides

    def holds(self, dtype: str) -> str | None:
        return None

    def read(self, array: Array) -> Array:
        dtype = array.dtype
        if dtype.isnative and dtype.names is None:  # `isnative` overlooks fields that are arrays
            return array
        return array.astype(dtype.newbyteorder("="), copy=False)

    def wrap(self, values: Array) -> Array:
        return values

    def concatenate(self, arrays: list[Array], dim: int) -> Array:
        return np.concatenate(arrays, dim)

    def unwritable(self, array: Array) -> str | None:
        if overlaps_itself(array.shape, array.strides):
            return BROADCAST_VIEW
        return None if array.flags.writeable else "read-only"

    def target(self, array: Array) -> Array:
        return array


ADAPTER = NumpyAdapter()
