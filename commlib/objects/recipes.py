"""One recipe for each kind of class that can travel."""

from __future__ import annotations

import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

Parts = tuple[list[Any], list[Any]]  # keys, and their values


class Recipe(ABC):
    """Takes one class's instances apart. Each part has a key, whose text is its field's name."""

    fields: list[str] | None = None  # if every instance has the same
    static: str | None = None  # the key of the last part, if that describes the others
    reducible = True

    def __init__(self, cls: Any, name: str | None = None) -> None:
        self.cls = cls
        self.name = f"{cls.__module__}.{cls.__qualname__}" if name is None else name

    @abstractmethod
    def split(self, obj: Any) -> Parts: ...

    @abstractmethod
    def build(self, fields: list[str], values: list[Any]) -> Any: ...

    def attributes(self) -> list[str]:
        """Lists the fields that can be set on an instance, which spares building another."""
        is_settable = not issubclass(self.cls, dict) and dataclasses.is_dataclass(self.cls)
        return [field.name for field in dataclasses.fields(self.cls)] if is_settable else []


class Record(Recipe):
    """A dataclass or a named tuple."""

    fields: list[str]

    def __init__(self, cls: Any, name: str | None = None) -> None:
        super().__init__(cls, name)
        self.fields = list(cls._fields) if issubclass(cls, tuple) else self.attributes()

    @staticmethod
    def suits(cls: type) -> bool:
        if issubclass(cls, tuple):
            return hasattr(cls, "_fields")
        # Setting its fields would leave a dict's or a list's own items out.
        return dataclasses.is_dataclass(cls) and not issubclass(cls, dict | list | set)

    def split(self, obj: Any) -> Parts:
        return self.fields, [getattr(obj, field) for field in self.fields]

    def build(self, fields: list[str], values: list[Any]) -> Any:
        if issubclass(self.cls, tuple):
            return tuple.__new__(self.cls, values)
        # __init__ and __post_init__ ran on the sender; running them again could change values.
        instance = object.__new__(self.cls)
        for field, value in zip(fields, values):
            object.__setattr__(instance, field, value)
        return instance


class Converted(Recipe):
    """A class that travels as one message, through two functions of the user's."""

    def __init__(
        self,
        cls: Any,
        name: str | None,
        to_tree: Callable[[Any], Any],
        from_tree: Callable[[Any], Any],
    ) -> None:
        super().__init__(cls, name)
        self.fields = [""]
        self._to_tree, self._from_tree = to_tree, from_tree

    def split(self, obj: Any) -> Parts:
        return [""], [self._to_tree(obj)]

    def build(self, fields: list[str], values: list[Any]) -> Any:
        return self._from_tree(values[0])

    def attributes(self) -> list[str]:
        return []


def _keys(entries: Any, count: int) -> list[Any]:
    """Unwraps a pytree's path entries, which both frameworks spell alike."""
    if entries is None:
        return list(range(count))
    return [
        next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), at)
        for at, (entry, _) in enumerate(entries)
    ]


class TorchNode(Recipe):
    """A class in torch's pytree registry."""

    static = "<torch context>"

    @staticmethod
    def registry() -> Any:
        return getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", ())

    def split(self, obj: Any) -> Parts:
        node = self.registry()[self.cls]
        children, context = node.flatten_fn(obj)
        entries = node.flatten_with_keys_fn and node.flatten_with_keys_fn(obj)[0]
        return [*_keys(entries, len(children)), self.static], [*children, context]

    def build(self, fields: list[str], values: list[Any]) -> Any:
        return self.registry()[self.cls].unflatten_fn(values[:-1], values[-1])


class JaxNode(Recipe):
    """A class in JAX's pytree registry."""

    static = "<JAX context>"

    @staticmethod
    def registry() -> Any:
        return getattr(sys.modules.get("jax._src.tree_util"), "_registry", ())

    def split(self, obj: Any) -> Parts:
        children, context = self.registry()[self.cls].to_iter(obj)
        children = list(children)
        entries, _ = sys.modules["jax"].tree_util.default_registry.flatten_one_level_with_keys(obj)
        return [*_keys(entries, len(children)), self.static], [*children, context]

    def build(self, fields: list[str], values: list[Any]) -> Any:
        return self.registry()[self.cls].from_iter(values[-1], tuple(values[:-1]))


class JaxKey(Recipe):
    """An array of JAX's random keys."""

    NAME = "jax.random.key"
    reducible = False

    def __init__(self) -> None:
        super().__init__(object, self.NAME)
        self.fields = ["data", "impl"]

    def split(self, obj: Any) -> Parts:
        random = sys.modules["jax"].random
        return ["data", "impl"], [random.key_data(obj), str(random.key_impl(obj))]

    def build(self, fields: list[str], values: list[Any]) -> Any:
        """Gives the bare data if the receiver has asked for another framework."""
        data, impl = values
        jax = sys.modules.get("jax")
        is_jax = jax is not None and isinstance(data, jax.Array)
        return sys.modules["jax"].random.wrap_key_data(data, impl=impl) if is_jax else data


class TensorDicts(Recipe):
    """A `TensorDict`. Its pytree context holds functions, which cannot travel."""

    static = "<batch>"

    @staticmethod
    def suits(cls: type) -> bool:
        return cls is getattr(sys.modules.get("tensordict"), "TensorDict", None)

    def split(self, obj: Any) -> Parts:
        items = dict(obj.items())
        wrapped = [key for key in items if sys.modules["tensordict"].is_non_tensor(items[key])]
        stacked = [key for key in wrapped if hasattr(items[key], "tensordicts")]
        for key in wrapped:
            items[key] = items[key].tolist() if key in stacked else items[key].data
        # The sizes are left to a tensor, where there is one, so that batches can be joined.
        model = next((key for key in items if key not in wrapped), None)
        batch = {
            "size": tuple(obj.batch_size) if model is None else (model, obj.batch_dims),
            "names": obj.names if any(obj.names) else None,
            "on one device": obj.device is not None,
            "not tensors": {key: key in stacked for key in wrapped},
        }
        return [*items, self.static], [*items.values(), batch]

    def build(self, fields: list[str], values: list[Any]) -> Any:
        items, batch = dict(zip(fields[:-1], values)), values[-1]
        size, others = batch["size"], batch["not tensors"]
        tensors = {key: value for key, value in items.items() if key not in others}
        device = "cpu"
        if tensors:
            device, size = items[size[0]].device, items[size[0]].shape[: size[1]]
        made = self.cls({}, size, device if batch["on one device"] else None, batch["names"])
        for key, value in items.items():
            if key in tensors:
                made.set(key, value)
            elif others[key]:
                made.set(key, self._stack(value, size))
            else:
                made.set_non_tensor(key, value)
        return made

    def _stack(self, value: Any, size: tuple[int, ...]) -> Any:
        tensordict = sys.modules["tensordict"]
        if not size:
            return tensordict.NonTensorData(value, batch_size=())
        return tensordict.NonTensorStack(*[self._stack(item, size[1:]) for item in value])
