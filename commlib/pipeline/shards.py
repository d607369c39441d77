"""Stages under torch's FSDP2 or tensor parallelism, whose parameters are DTensors.

Every function takes plain tensors too. Nothing here imports DTensor, which is slow to load.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from commlib import UsageError

_DTENSOR = "torch.distributed.tensor"


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(_DTENSOR), "DTensor", ()))


def own_rank() -> int | None:
    """This process's rank in torch's own world, which is what a device mesh lists."""
    world = torch.distributed
    return world.get_rank() if world.is_available() and world.is_initialized() else None


def local(tensor: Any) -> Tensor:
    """This rank's part, on the tensor's own memory."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def layout(tensor: Any) -> str:
    """Is equal for two tensors of one shape only if their local parts hold the same elements."""
    if not is_sharded(tensor):
        return ""
    mesh = tensor.device_mesh
    return f" in {tensor.placements} at {list(mesh.get_coordinate())} of {list(mesh.shape)}"


def like(model: Any, values: Tensor, is_local: bool) -> Tensor:
    """Gives this rank's part, or the whole, as a tensor that is cut as `model` is."""
    values = values.to(model.device)
    if not is_sharded(model):
        return values
    api, mesh, placements = sys.modules[_DTENSOR], model.device_mesh, model.placements
    if not is_local:
        values = api.distribute_tensor(values, mesh, placements, src_data_rank=None).to_local()
    made: Tensor = api.DTensor.from_local(
        values, mesh, placements, shape=model.shape, stride=model.stride()
    )
    return made


def settled_gradient(parameter: Any) -> Any:
    """A replicated parameter's gradient may still be a sum to be taken over its ranks."""
    grad = parameter.grad
    if is_sharded(grad) and grad.placements != parameter.placements:
        return grad.redistribute(placements=parameter.placements)
    return grad


def sum_over_shards(values: Sequence[Tensor], tensors: Sequence[Any]) -> list[Tensor]:
    """Adds up a number that each tensor's parts give, in one reduction for each way of cutting."""
    groups: dict[Any, list[Tensor]] = {}
    for value, tensor in zip(values, tensors):
        cut = None
        if is_sharded(tensor):
            cut = tensor.device_mesh, tuple(each.is_replicate() for each in tensor.placements)
        groups.setdefault(cut, []).append(value)
    sums = []
    for cut, group in groups.items():
        total = torch.stack([value.to(group[0].device) for value in group]).sum()
        if cut is not None:
            api, (mesh, repeats) = sys.modules[_DTENSOR], cut
            placements = [api.Replicate() if repeat else api.Partial() for repeat in repeats]
            total = api.DTensor.from_local(total, mesh, placements).full_tensor()
        sums.append(total)
    return sums


def _fsdp_modules(module: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [each for each in module.modules() if isinstance(each, kind)]


def reshard(module: nn.Module) -> None:
    """After a forward pass with no backward, FSDP shows whole copies in place of its parameters."""
    for each in _fsdp_modules(module):
        each.reshard()


def _data_ranks(parameter: Any) -> set[int]:
    """FSDP's axes come first in a parameter's mesh: one that shards, after one that repeats."""
    mesh = parameter.device_mesh
    axes = 1 + parameter.placements[0].is_replicate()
    return set(mesh.mesh[(..., *mesh.get_coordinate()[axes:])].flatten().tolist())


def summed_by_fsdp(module: nn.Module, replicas: set[int | None]) -> set[str]:
    """Names the parameters that FSDP shards over the replicas, and has it sum their gradients."""
    managers = _fsdp_modules(module)
    managed = {parameter for each in managers for parameter in each.parameters()}
    names = set()
    parameter: Any
    for name, parameter in module.named_parameters():
        ranks = parameter.device_mesh.mesh.flatten().tolist() if is_sharded(parameter) else []
        if len(replicas.intersection(ranks)) > 1:
            if parameter not in managed or _data_ranks(parameter) != replicas:
                raise UsageError(
                    f"{name} is spread over torch's ranks {ranks}, and replicas has "
                    f"{sorted(replicas, key=str)}. Replicas must either be exactly the ranks that "
                    "fully_shard works over, or each have a mesh of its own"
                )
            names.add(name)
    spanning = {parameter for name, parameter in module.named_parameters() if name in names}
    for each in managers:
        if not spanning.isdisjoint(each.parameters()):
            each.set_gradient_divide_factor(1.0)  # the loss has its weights already
            each.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    return names
