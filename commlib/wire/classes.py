"""The dataclasses and named tuples that may travel. A name on the wire is only looked up here."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeVar

from commlib.errors import UnsupportedType

T = TypeVar("T", bound=type)


class Registered(NamedTuple):
    cls: Any
    name: str
    fields: list[str]

    def build(self, values: list[Any]) -> Any:
        if issubclass(self.cls, tuple):
            return tuple.__new__(self.cls, values)
        # __init__ and __post_init__ ran on the sender; running them again could change values.
        instance = object.__new__(self.cls)
        for field, value in zip(self.fields, values):
            object.__setattr__(instance, field, value)
        return instance


BY_CLASS: dict[type, Registered] = {}
_BY_NAME: dict[str, Registered] = {}


def fields_of(cls: type) -> list[str] | None:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    names = getattr(cls, "_fields", None)
    return list(names) if issubclass(cls, tuple) and names is not None else None


def register(cls: T) -> T:
    """Lets a dataclass or named tuple travel. Call it on both sides; it works as a decorator."""
    fields = fields_of(cls) if isinstance(cls, type) else None
    if fields is None:
        raise UnsupportedType(f"register takes a dataclass or a named tuple class, not {cls!r}")
    entry = Registered(cls, f"{cls.__module__}.{cls.__qualname__}", fields)
    BY_CLASS[cls] = _BY_NAME[entry.name] = entry
    return cls


def look_up(name: str, fields: list[str]) -> Registered:
    entry = _BY_NAME.get(name)
    if entry is None:
        raise UnsupportedType(
            f"the message holds a {name}, which this rank has not passed to commlib.register"
        )
    if entry.fields != fields:
        raise UnsupportedType(
            f"the sender's {name} has the fields {fields} but this rank's has {entry.fields}"
        )
    return entry
