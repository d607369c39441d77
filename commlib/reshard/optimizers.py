"""A `torch.optim.Optimizer` stands for its state, named by the parameters of the modules beside it.

A source has the form of torch's `get_optimizer_state_dict`. A target makes no claims until it has
heard what the sources *offer* for each of its parameters: the group's settings, and an outline of
the state. So a fresh one gets its moments without a step, and groups need not match.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from commlib.errors import MismatchError, UnsupportedType
from commlib.reshard import casts
from commlib.reshard.claims import BLOCKED, SCALAR, Claim
from commlib.reshard.modules import ModuleState, is_a

# These say which parameters a group has and how to compute on their device, so a target keeps them.
_OWN_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_UNSET = object()

Names = dict[int, list[str]]  # by the parameter's id


class Tensor(msgspec.Struct, array_like=True, tag=0):
    shape: tuple[int, ...]
    dtype: str
    is_like_parameter: bool  # in its dtype, so that a target's follows the target's parameter


class Branch(msgspec.Struct, array_like=True, tag=1):
    keys: list[str | int] | None  # None for a list
    items: list[Tensor | Branch | None]  # None for a scalar


class Offer(msgspec.Struct, array_like=True):
    name: str  # under which the state is, as a tied parameter has several
    settings: dict[str, Any]
    state: Tensor | Branch | None


def names_in(modules: Mapping[str, ModuleState], optimizer: Any) -> Names:
    """Names an optimizer's parameters. `modules` has the modules beside it, by their paths."""
    own = {id(each): each for group in optimizer.param_groups for each in group["params"]}
    found = [
        (path, name, id(parameter))
        for path, module in modules.items()
        for name, parameter in module.named_parameters()
        if id(parameter) in own
    ]
    is_ambiguous = len({(name, key) for _, name, key in found}) > len({n for _, n, _ in found})
    names: Names = defaultdict(list)
    for path, name, key in found:
        names[key].append(f"{path}.{name}" if is_ambiguous else name)
    if nameless := [parameter for key, parameter in own.items() if key not in names]:
        raise UnsupportedType(
            f"an optimizer with a parameter of shape {list(nameless[0].shape)} that no module "
            'beside it has. Pass both, as in {"model": model, "optimizer": optimizer}'
        )
    return names


class NamedState(dict[str, Any]):
    """An optimizer's state dict, with names in place of the numbers of its parameters."""

    def __init__(self, optimizer: Any, names: Names) -> None:
        saved, by_number = optimizer.state_dict(), {}
        self.parameters: dict[str, tuple[list[str], str]] = {}  # all its names, and its dtype
        for group, numbered in zip(optimizer.param_groups, saved["param_groups"]):
            for parameter, number in zip(group["params"], numbered["params"]):
                own = names[id(parameter)]
                by_number[number] = own[0]
                self.parameters[own[0]] = own, str(parameter.dtype).removeprefix("torch.")
        self["state"] = {by_number.get(key, key): own for key, own in saved["state"].items()}
        self["param_groups"] = [
            group | {"params": [by_number[number] for number in group["params"]]}
            for group in saved["param_groups"]
        ]


def is_state(mapping: Mapping[Any, Any]) -> bool:
    """True for what looks like an optimizer's state dict."""
    groups = mapping.get("param_groups") if isinstance(mapping, dict) else None
    if not (isinstance(groups, list) and isinstance(mapping.get("state"), Mapping)):
        return False
    return all(isinstance(group, dict) and "params" in group for group in groups)


def _plain(value: Any) -> Any:
    """Gives a setting as numbers, strings and lists, or `_UNSET` if it is something else."""
    if isinstance(value, tuple | list):
        items = list(map(_plain, value))
        return _UNSET if any(item is _UNSET for item in items) else items
    if hasattr(value, "item") and all(length == 1 for length in value.shape):
        value = value.item()
    return value if type(value) in (type(None), bool, int, float, str) else _UNSET


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: _plain(value) for key, value in group.items() if key not in _OWN_SETTINGS}
    return {key: value for key, value in plain.items() if value is not _UNSET}


def offers_in(
    saved: Mapping[str, Any], claim_at: Callable[[tuple[Any, ...]], Claim | None]
) -> Iterator[tuple[str, Offer]]:
    """Gives a source's offer under each name. `claim_at` takes the keys that lead to a leaf."""

    def outline(value: Any, keys: tuple[Any, ...], dtype: str | None) -> Tensor | Branch | None:
        if (claim := claim_at(keys)) is not None and claim.dtype not in (SCALAR, BLOCKED):
            is_like = casts.is_float(claim.dtype) and dtype in (claim.dtype, None)
            return Tensor(claim.shape, claim.dtype, is_like and keys[-1] != "step")
        if claim is not None or not isinstance(value, Mapping | list | tuple):
            return None
        items = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
        outlines = [outline(item, (*keys, key), dtype) for key, item in items.items()]
        return Branch(list(items) if isinstance(value, Mapping) else None, outlines)

    parameters = saved.parameters if isinstance(saved, NamedState) else {}
    for group in saved["param_groups"]:
        settings = _settings(group)
        for name in group["params"]:
            if isinstance(name, str):
                names, dtype = parameters.get(name, ([name], None))
                state = outline(saved["state"].get(name, {}), ("state", name), dtype)
                yield from [(each, Offer(name, settings, state)) for each in names]


def merged(offers: list[Offer]) -> tuple[Offer, list[str]]:
    """Takes the offers for one name, by rising rank. Gives one, and the settings that differ."""
    first = offers[0]
    keys = {key for offer in offers for key in offer.settings}
    differing = [key for key in keys if len({repr(each.settings.get(key)) for each in offers}) > 1]
    stepped = next((each for each in offers if getattr(each.state, "items", True)), first)
    return Offer(stepped.name, first.settings, stepped.state), differing


class Target:
    """An optimizer in `out`. Nothing of it changes until the weights move."""

    def __init__(self, optimizer: Any, names: Names) -> None:
        if is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            raise UnsupportedType(
                "a ZeroRedundancyOptimizer, whose state is spread over its ranks. Fill a plain "
                "optimizer, and pass that one's state_dict() to its load_state_dict()"
            )
        self._optimizer, self._names = optimizer, names
        self._groups: list[dict[str, Any]] = []
        self._states: list[tuple[Any, Callable[[], Any]]] = []

    def names(self) -> list[str]:
        return [name for names in self._names.values() for name in names]

    def adopt(
        self, offers: Mapping[str, Offer], want: Callable[[str, Any], Callable[[], Any]]
    ) -> None:
        """Makes room for what is offered. `want(name, state)` claims that, and gives its result."""
        for group in self._optimizer.param_groups:
            start, settings = len(self._states), {}
            for parameter in group["params"]:
                names = self._names[id(parameter)]
                found = {offers[name].name: offers[name] for name in names if name in offers}
                if not found:
                    want(names[0], None)  # which is refused as any missing path is
                    continue
                offer, old = next(iter(found.values())), self._optimizer.state.get(parameter)
                state, settings[names[0]] = _room(offer.state, old, parameter), offer.settings
                results = [want(name, state) for name in found]
                self._states.append((parameter, results[0]))
            numbers = list(range(start, len(self._states)))
            self._groups.append(group | self._agreed(group, settings) | {"params": numbers})

    def _agreed(self, group: dict[str, Any], offered: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Gives a group's new settings, from those that are offered for each of its parameters."""
        if not offered:
            return {}
        (first, settings), *others = offered.items()
        kind, agreed = type(self._optimizer).__name__, dict(settings)
        for key in _settings(self._optimizer.defaults).keys() - settings.keys():
            raise MismatchError(
                f"the source's optimizer for {first!r} has no setting {key!r}, so it is no {kind}"
            )
        for name, own in others:
            for key in [key for key in agreed if repr(own.get(key)) != repr(agreed[key])]:
                if key in self._optimizer.defaults or not isinstance(agreed[key], str):
                    raise MismatchError(
                        f"{first!r} and {name!r} are in one group of the target's {kind}, but the "
                        f"source's {key} is {agreed[key]} for one and {own.get(key)} for the "
                        "other. Give them separate groups"
                    )
                del agreed[key]  # a label of the source's groups
        return {key: _like(group.get(key), value) for key, value in agreed.items()}

    def load(self) -> None:
        states = [result() for _, result in self._states]
        numbered = {number: state for number, state in enumerate(states) if state}
        self._optimizer.load_state_dict({"state": numbered, "param_groups": self._groups})
        # That has cast each tensor to its parameter's dtype, also one that is kept more exactly.
        for (parameter, _), state in zip(self._states, states):
            loaded = self._optimizer.state.get(parameter, {})
            for key, value in loaded.items():
                if is_a(value, "torch", "Tensor") and is_a(state.get(key), "torch", "Tensor"):
                    loaded[key] = value if value.dtype == state[key].dtype else state[key]


def _like(old: Any, new: Any) -> Any:
    """Gives a setting in the form that the target has it in, such as a tensor for `lr`."""
    if isinstance(new, list):
        olds = old if isinstance(old, tuple | list) and len(old) == len(new) else [None] * len(new)
        return (list if isinstance(old, list) else tuple)(map(_like, olds, new))
    is_tensor = is_a(old, "torch", "Tensor") and isinstance(new, int | float)
    return sys.modules["torch"].full_like(old, new) if is_tensor else new


def _room(outline: Tensor | Branch | None, old: Any, parameter: Any) -> Any:
    """Builds a state of this outline in new containers, with the old tensors where they fit."""
    if outline is None:
        return None
    if isinstance(outline, Branch):
        if outline.keys is None:
            return [_room(item, None, parameter) for item in outline.items]
        olds = old if isinstance(old, Mapping) else {}
        items = zip(outline.keys, outline.items)
        return {key: _room(item, olds.get(key), parameter) for key, item in items}
    torch = sys.modules["torch"]
    if isinstance(old, torch.Tensor) and old.shape == outline.shape:
        return old
    dtype, is_moment = getattr(torch, outline.dtype), outline.shape == parameter.shape
    if not outline.shape and not (is_moment and outline.is_like_parameter):
        return torch.zeros((), dtype=dtype, device="cpu")  # loading moves it where it belongs
    if outline.is_like_parameter:
        dtype = parameter.dtype
    if is_moment:
        return torch.zeros_like(parameter, dtype=dtype)
    return parameter.detach().new_zeros(outline.shape, dtype=dtype)
