"""The classes that may travel. A name on the wire is only ever looked up here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from types import FunctionType
from typing import Any, TypeVar

from numpy import ndarray

from commlib.arrays import is_jax_key
from commlib.eager import eager
from commlib.errors import UnsupportedType, UsageError
from commlib.objects.recipes import (
    Converted,
    JaxKey,
    JaxNode,
    Recipe,
    Record,
    TensorDicts,
    TorchNode,
)

T = TypeVar("T", bound=type)

_BASIC = (dict, list, tuple, ndarray, type(None), bool, int, float, str, bytes)
_JAX_KEY = JaxKey()

BY_CLASS: dict[type, Recipe] = {}
_BY_NAME: dict[str, Recipe] = {_JAX_KEY.name: _JAX_KEY}
ENUM_NAMES: dict[type, str] = {}
ENUMS: dict[str, Any] = {}


@eager
def register(
    cls: T,
    *,
    to_tree: Callable[[Any], Any] | None = None,
    from_tree: Callable[[Any], Any] | None = None,
    name: str | None = None,
) -> T:
    """Lets instances of the class `cls` travel in messages, and returns `cls`.

    Both sender and receiver call it, and it works as a decorator. An instance travels as the
    message `to_tree(obj)`, and arrives as `from_tree(message)`. A dataclass, a named tuple, an Enum
    and a pytree of torch's or JAX's need neither function. `name` is the class's name on the wire,
    for jobs that import the class differently.

    Raises `UnsupportedType` if any other class comes without the two functions.
    """
    if not isinstance(cls, type) or cls in _BASIC:
        raise UnsupportedType(
            f"register takes a class that cannot travel yet, such as a dataclass or a named tuple, "
            f"not {cls!r}"
        )
    if name is not None and not (type(name) is str and name and name.isprintable()):
        raise UsageError(f"name must be a line of text, not {name!r}")
    recipe: Recipe | None
    if to_tree is not None or from_tree is not None:
        if not (callable(to_tree) and callable(from_tree)):
            raise UsageError("register needs both to_tree and from_tree as functions, or neither")
        recipe = Converted(cls, name, to_tree, from_tree)
    elif issubclass(cls, Enum):
        recipe = None
    elif (recipe := _inferred(cls, name)) is None:
        raise UnsupportedType(
            f"{cls.__qualname__} is not a dataclass or a named tuple, an Enum, or a pytree of "
            f"torch's or JAX's. Write {_with_functions(cls)}"
        )
    if recipe is None:
        BY_CLASS.pop(cls, None)
        ENUM_NAMES[cls] = name = name or full_name(cls)
        ENUMS[name] = cls
    else:
        ENUM_NAMES.pop(cls, None)
        BY_CLASS[cls] = _BY_NAME[recipe.name] = recipe
    return cls


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _pytree(cls: type, name: str | None) -> Recipe | None:
    if TensorDicts.suits(cls):
        return TensorDicts(cls, name)
    if cls in JaxNode.registry():
        return JaxNode(cls, name)
    return TorchNode(cls, name) if cls in TorchNode.registry() else None


def _inferred(cls: type, name: str | None) -> Recipe | None:
    return Record(cls, name) if Record.suits(cls) else _pytree(cls, name)


def registered(cls: type) -> Recipe | None:
    recipe = BY_CLASS.get(cls)
    if recipe is None and is_jax_key(cls):
        recipe = BY_CLASS[cls] = _JAX_KEY
    return recipe


def named(name: str) -> Recipe | None:
    return _BY_NAME.get(name)


def any_recipe(cls: type) -> Recipe | None:
    """Gives the recipe that a class has, or would have if it were registered."""
    return None if cls in _BASIC else registered(cls) or _inferred(cls, None)


def own_recipe(cls: type) -> Recipe | None:
    """Gives the recipe for a class that stays with its rank. It tells static fields from data."""
    recipe = any_recipe(cls)
    return _pytree(cls, recipe.name) or recipe if isinstance(recipe, Record) else recipe


def look_up(name: str, fields: list[str]) -> Recipe:
    recipe = _BY_NAME.get(name)
    if recipe is None:
        raise not_registered(name)
    if recipe.fields is None:
        if fields[-1:] != [recipe.static]:
            raise UnsupportedType(f"the sender has registered {name} in another way than this rank")
    elif recipe.fields != fields:
        raise UnsupportedType(
            f"the sender's {name} has {_fields(fields)} "
            f"but this rank's has {_fields(recipe.fields)}"
        )
    return recipe


def _fields(fields: list[str]) -> str:
    return "a to_tree" if fields == [""] else f"the fields {fields}"


def not_registered(name: str) -> UnsupportedType:
    return UnsupportedType(
        f"the message holds a {name}, which this rank has not passed to commlib.register"
    )


def _with_functions(cls: type) -> str:
    return f"commlib.register({cls.__name__}, to_tree=..., from_tree=...)"


def refusal(cls: type) -> str:
    """Says what a value of this class is, and what to write so that it travels."""
    name = full_name(cls).removeprefix("builtins.")
    if issubclass(cls, Enum) or _inferred(cls, None) is not None:
        return f"a {name}; call commlib.register({cls.__name__}) on both sides"
    is_view = cls.__module__ == "builtins" and issubclass(cls, Iterable)
    if issubclass(cls, Iterator) or (is_view and not issubclass(cls, Mapping)):
        return f"a {name}, which cannot travel; send list(...) of it"
    if issubclass(cls, type | FunctionType):
        return f"a {cls.__name__}, which cannot travel, as code never does; send its name"
    if hasattr(cls, "state_dict"):
        return f"a {name}, which cannot travel; send its state_dict()"
    return f"a {name}, which cannot travel; call {_with_functions(cls)} on both sides"
