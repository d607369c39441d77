"""Keeps FSDP2's gathered copies of its parameters in step with the shards that are filled.

FSDP2 computes with gathered copies, and may keep them from one forward pass to the next. A tensor
does not lead to the module that owns it, so this looks through all of the process's FSDP modules.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from commlib.errors import MismatchError
from commlib.reshard.leaves import Local
from commlib.reshard.modules import is_a, memory_of


def _parameters() -> Iterator[tuple[Any, Any]]:
    """Gives FSDP2's record of each parameter, with the module that it was sharded under."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for module in list(registry._module_state_mapping) if registry else ():
        if is_a(module, "torch.distributed.fsdp", "FSDPModule"):
            state = module._get_fsdp_state()
            has_several = hasattr(state, "_fsdp_param_groups")
            groups = state._fsdp_param_groups if has_several else [state._fsdp_param_group]
            for group in filter(None, groups):
                yield from [(module, parameter) for parameter in group.fsdp_params]


class GatheredCopies:
    """The copies of the shards in `out`. Raises MismatchError if `out` has such a copy itself.

    `parameters` are those of the modules in `out`, whose state dicts need not show them.
    """

    def __init__(self, targets: Sequence[Local], parameters: Iterable[Any]) -> None:
        self._modules: dict[int, Any] = {}
        self._copies: list[Any] = []
        records = [each for each in _parameters() if hasattr(each[1], "_unsharded_param")]
        if not records:
            return
        tensors = [part for part in targets if is_a(part.value, "torch", "Tensor")]
        paths = {memory_of(part.value): part.claim.path for part in tensors}
        filled = paths.keys() | map(memory_of, parameters)
        for module, record in records:
            if memory_of(record.sharded_param) in filled:
                self._modules[id(module)] = module
                self._copies.append(record._unsharded_param)
                continue
            # With an int as `reshard_after_forward`, a copy is cut over fewer ranks.
            partly_gathered = getattr(record, "_sharded_post_forward_param", None)
            for copy in (record._unsharded_param, partly_gathered):
                if copy is not None and (path := paths.get(memory_of(copy))) is not None:
                    raise MismatchError(
                        f"out{path} is FSDP2's gathered copy of a parameter, which it will throw "
                        "away. Pass the module itself, or its state_dict()"
                    )

    def drop(self) -> None:
        """Has the next forward pass gather again, and a pending backward pass raise."""
        for module in self._modules.values():
            module.reshard()
        if self._copies:  # which FSDP2 refills for a backward pass without telling autograd
            sys.modules["torch"].autograd.graph.increment_version(self._copies)
