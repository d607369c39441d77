"""A `torch.nn.Module` stands for its state dict, without the prefixes that wrappers add."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from commlib.errors import MismatchError

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_a(value: Any, module: str, name: str) -> bool:
    """Tests for a class without importing its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _steps(name: str) -> list[str]:
    return [step for step in name.split(".") if step and step not in _WRAPPED]


def _renamer(module: Any) -> Callable[[str], str]:
    """Gives what takes the wrappers' prefixes out of a name. A user's own `module` stays."""
    parallel = sys.modules["torch"].nn.parallel
    wrapped = {
        (*_steps(name), "module")
        for name, each in module.named_modules(remove_duplicate=False)
        if isinstance(each, parallel.DistributedDataParallel | parallel.DataParallel)
    }

    def renamed(name: str) -> str:
        steps = _steps(name)
        if wrapped:
            steps = [step for at, step in enumerate(steps, 1) if tuple(steps[:at]) not in wrapped]
        return ".".join(steps)

    return renamed


class ModuleState:
    """A module's state dict. Making it has FSDP show its shards in place of gathered copies."""

    def __init__(self, module: Any) -> None:
        self._module, self._renamed = module, _renamer(module)
        torch = sys.modules["torch"]
        with torch.inference_mode(False), torch.no_grad():  # DTensors fail in inference mode
            self._state = module.state_dict()
        self.entries = {self._renamed(key): value for key, value in self._state.items()}

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        """Gives a tied parameter under each of its names."""
        for name, parameter in self._module.named_parameters(remove_duplicate=False):
            yield self._renamed(name), parameter

    def check_loadable(self) -> None:
        """Raises MismatchError if the state dict has copies that the module would not take back."""
        own = [*self._module.parameters(), *self._module.buffers()]
        memories = set(map(memory_of, own))
        copies = {
            key
            for key, value in self._state.items()
            if is_a(value, "torch", "Tensor") and memory_of(value) not in memories
        }
        if copies and (lost := [key for key in self._load() if key in copies]):
            raise MismatchError(
                f"a module whose state_dict() makes {lost[0]!r} as a copy, which its "
                "load_state_dict() does not take back. Pass the tensors that it computes with"
            )

    def load(self, entries: dict[str, Any]) -> None:
        """Has the module take the filled entries, which runs the hooks that renew its copies."""
        for key in self._state:
            self._state[key] = entries[self._renamed(key)]
        self._load()

    def _load(self) -> list[str]:
        """Gives the keys that the module did not know. torch skips a copy onto the same memory."""
        torch = sys.modules["torch"]
        tensors = [*self._module.parameters(), *self._module.buffers()]
        is_inference = any(tensor.is_inference() for tensor in tensors)
        with torch.inference_mode(is_inference):
            outcome = self._module.load_state_dict(self._state, strict=False)
        return list(getattr(outcome, "unexpected_keys", ()))


def memory_of(tensor: Any) -> int:
    """Gives a number that a tensor shares with its views, also through DTensors and wrappers."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    is_dense = tensor.layout is sys.modules["torch"].strided
    return int(tensor.untyped_storage()._cdata) if is_dense else id(tensor)
