"""What commlib needs from each array framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from commlib.arrays.dtypes import Array, readable
from commlib.arrays.runtime import Runtime

# (framework, dtype name, shape, whether it is on a GPU)
Spec = tuple[str, str, tuple[int, ...], bool]
Plain = tuple[str, tuple[int, ...], memoryview]  # dtype name, shape, bytes


@dataclass(frozen=True, slots=True)
class ArraySpec:
    """Describes an array without its values, as in the result of `Communicator.probe`.

    `shape` is a tuple of ints, and `dtype` is a name such as "float32". `framework` is "numpy",
    "torch", "cupy" or "jax". `device` is "cpu" or "cuda".
    """

    shape: tuple[int, ...]
    dtype: str
    framework: str
    device: str  # "cpu" or "cuda"


def show(spec: Spec) -> str:
    return f"{readable(spec[1])}[{', '.join(map(str, spec[2]))}]"


class Adapter(ABC):
    """Host arrays become NumPy views. GPU arrays become arrays of a `Runtime`.

    Errors are phrased to follow "the value is ...", since the caller knows the path.
    """

    name: str
    on_host = True
    on_gpu = True
    immutable = False
    lowers_to_copy = False  # whether `lower` gives memory that the program cannot reach

    @abstractmethod
    def describe(self, array: Any) -> Spec:
        """Raises UnsupportedType for an array that cannot travel."""

    @abstractmethod
    def identity(self, array: Any) -> Hashable:
        """Equal for two arrays that show the same memory in the same way."""

    @abstractmethod
    def place(self, array: Any) -> tuple[int, tuple[int, ...]]:
        """The address of the first element, and the strides in bytes."""

    @abstractmethod
    def holds(self, dtype: str) -> str | None:
        """None if the framework holds this dtype exactly, and otherwise why not."""

    @abstractmethod
    def read(self, array: Any) -> Array:
        """The visible values of a host array, with no copy where there need be none."""

    @abstractmethod
    def wrap(self, values: Array) -> Any:
        """A host array that takes over `values`."""

    @abstractmethod
    def concatenate(self, arrays: list[Any], dim: int) -> Any: ...

    def settled(self, array: Any) -> Any:
        """The array itself, or the one that it stands for once its framework has computed it."""
        return array

    def beside(self, array: Any, model: Any) -> Any:
        """Moves a new array to `model`'s device, in a framework with several of one kind."""
        return array

    def plain(self, array: Any) -> Plain | None:
        """The array's own bytes, if it is a contiguous host array with nothing odd about it.

        They are valid while the array lives, and read-only if it is.
        """
        return None

    def unwritable(self, array: Any) -> str | None:
        """None if the array can be filled in place, and otherwise why not."""
        return None

    def target(self, array: Any) -> Array:
        """A view through which a host array is filled."""
        return self.read(array)

    def changed(self, array: Any) -> None:  # noqa: B027 - most frameworks do not care
        """Tells the framework that the array was filled behind its back."""

    def device_of(self, array: Any) -> int:
        """Which GPU holds a GPU array."""
        raise NotImplementedError

    def runtime(self, direct: Runtime | None) -> Runtime | None:
        """Who handles this framework's GPU arrays, given who handles the transport's."""
        return None

    def lower(self, array: Any, runtime: Runtime) -> Any:
        """A GPU array as the runtime's own type. Keep that alive while a stream reads it."""
        return array

    def lift(self, flat: Any, spec: Spec, runtime: Runtime) -> Any:
        """A GPU array that takes over the runtime's bytes, or copies them in stream order."""
        return runtime.typed(flat, spec[1], spec[2])

    def upload(self, values: Array, device: int) -> Any:
        """A GPU copy of `values`, for a framework that has no runtime."""
        raise NotImplementedError


def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return 0 in strides and 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides))


BROADCAST_VIEW = "a broadcast view, whose elements share memory"
