"""vLLM's model, and all that commlib knows of how vLLM plans and reloads it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import ParamMeta
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import bake, direct, layerwise, meta, sanitize

from commlib.errors import MismatchError
from commlib.reshard.claims import Claim

Box = tuple[tuple[int, int], ...]  # a start and a stop for each dimension
Arrays = Mapping[str, Claim]  # the published ones, by the names that vLLM's loaders get
Weights = Iterable[tuple[str, torch.Tensor]]


@dataclass
class Trace:
    """What this worker's loaders would do with some arrays. It is empty if vLLM cannot tell."""

    boxes: dict[str, list[Box] | None] = field(default_factory=dict)  # None: needs the whole
    unfilled: list[str] = field(default_factory=list)  # a sentence for each such parameter
    ties: list[list[str]] = field(default_factory=list)  # the names of one parameter


def _metas(arrays: Arrays) -> list[Any]:
    return [ParamMeta(name, getattr(torch, c.dtype), c.shape) for name, c in arrays.items()]


def _target(write: Any) -> str:
    return f"{write.module}.{write.tensor}".lstrip(".")


def _check_cast(name: str, claim: Claim, target: torch.dtype) -> None:
    """vLLM's loaders cast any array, also where that would need a quantizer's scales."""
    source = getattr(torch, claim.dtype)
    is_rounding = source.is_floating_point and target.is_floating_point and target.itemsize > 1
    if name.endswith(("weight", "bias")) and source != target and not is_rounding:
        raise MismatchError(
            f"{name} is {claim.kind}, but the server holds it as "
            f"{str(target).removeprefix('torch.')}, and a cast neither quantizes nor dequantizes"
        )


def _twin(tensor: torch.Tensor, module: torch.nn.Module) -> Any:
    """Gives a tensor with no memory, which has the same loader."""
    twin = meta.to_meta_tensor(tensor)
    twin.data = torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype, device="meta")
    sanitize.restore_layer_refs(twin, module)
    twin.weight_loader, twin._ckpt = layerwise._get_original_loader(twin), None
    return twin


@contextmanager
def _hollowed(model: torch.nn.Module) -> Iterator[None]:
    """Gives the model, for a while, tensors in the checkpoint's layout that have no memory.

    vLLM plans only inside a reload, which cannot be called off. A plan for the hollow model comes
    before any weight has to be there, and whatever the loaders do meanwhile is thrown away.
    """
    saved = [(module, vars(module)) for module in model.modules()]
    twins: dict[int, Any] = {}  # by the live tensor, so that ties stay
    try:
        for module, state in saved:
            recorded = layerwise.get_layerwise_info(module).restore_metadata
            module.__dict__ = state | {"_modules": dict(state["_modules"])}
            for key, originals in zip(("_parameters", "_buffers"), recorded):
                tensors = vars(module)[key] = dict(state[key])
                for name, tensor in (state[key] | originals).items():
                    if tensor is not None and name not in module._non_persistent_buffers_set:
                        live = tensor if state[key].get(name) is None else state[key][name]
                        tensors[name] = twins.setdefault(id(live), _twin(tensor, module))
        vars(model).update(_ckpt_param_names=frozenset(), _direct_reload_begun=True)
        yield
    finally:
        for module, state in saved:
            module.__dict__ = state


class Model:
    """`is_torn` says that some worker's weights may be a mixture of versions."""

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        self._module, self._config, self._device = module, config, device
        self.can_sleep = bool(config.model_config.enable_sleep_mode)
        self.is_torn = False
        self._unpacked = [  # vLLM packs a CPU's unquantized experts only as it starts
            layer
            for layer in (module.modules() if device.type == "cpu" else ())
            if type(getattr(layer, "quant_method", None)).__name__ == "UnquantizedFusedMoEMethod"
            and next(layer.parameters(recurse=False), None) is not None
        ]

    def is_plannable(self) -> bool:
        try:
            reload.check_plannable(self._module)
        except RuntimeError:
            return False
        return True

    def trace(self, arrays: Arrays) -> Trace:
        """Changes nothing. Raises MismatchError if a loader refuses an array."""
        module, load, names = self._module, self._module.load_weights, [""]

        def noting(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
            for names[0], tensor in weights:
                yield names[0], tensor

        with set_current_vllm_config(self._config), _hollowed(module):
            module.load_weights = lambda weights: load(noting(weights))
            try:
                plan = reload.plan_loads(module, _metas(arrays))
            except RuntimeError as error:
                if (cause := error.__cause__) is None:  # vLLM cannot plan for such a model
                    return Trace()
                why = f"{type(cause).__name__}: {cause}".removesuffix(": ")
                what = f"{names[0]} as {arrays[names[0]].kind}" if names[0] else "the weights"
                raise MismatchError(f"vLLM's loader refuses {what} ({why[:200]})") from cause
            return self._trace_of(plan, arrays)

    def _trace_of(self, plan: Any, arrays: Arrays) -> Trace:
        module, trace, written = self._module, Trace(), Counter[str]()
        for name, claim in arrays.items():
            # The trace takes a copy between two unequal shapes for one that broadcasts.
            is_matrix = sum(length > 1 for length in claim.shape) > 1
            if is_matrix and plan.entries[name].reason == "broadcasting copy_":
                raise MismatchError(f"vLLM's loader refuses {name} as {claim.kind}, for its shape")
            places = plan.get_dest(name)
            trace.boxes[name] = None if places is None else [box for box, _ in places]
            for write, (_, place) in zip(plan.entries[name].writes or (), places or ()):
                _check_cast(name, claim, place.dtype)
                written[_target(write)] += place.numel()
        families = defaultdict(list)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            families[parameter].append(name)
        wholes = [name for name, boxes in trace.boxes.items() if boxes is None]
        fills = self._fills(arrays, wholes) if wholes else {}
        written = sum(fills.values(), written)
        # A layer is not judged if the trace cannot follow one of its arrays into a parameter.
        unknown = {_layer_of(name) for name in wholes if not fills[name]}
        for parameter, family in families.items():
            if len(family) > 1:
                trace.ties.append([name.replace(".base_layer.", ".") for name in family])
            count = sum(written[name] for name in family)
            if _layer_of(family[0]) not in unknown and self._lacks(family, parameter, count):
                trace.unfilled.append(
                    f"the published arrays fill {count:,} of the {parameter.numel():,} elements of "
                    f"the server's {family[0]}"
                )
        return trace

    def _fills(self, arrays: Arrays, wholes: list[str]) -> dict[str, Counter[str]]:
        """Counts the elements that whole arrays put into each parameter, which a plan omits."""
        targets, fills = bake.Targets(self._module), {name: Counter[str]() for name in wholes}
        copies = bake.trace_loads(self._module, dict(zip(arrays, _metas(arrays))), targets).copies
        for name in wholes:
            for copy in copies.get(name, ()):
                if (target := targets.by_storage.get(copy.storage)) is not None:
                    fills[name][_target(target)] += prod(copy.shape)
        return fills

    def _lacks(self, names: list[str], parameter: torch.Tensor, count: int) -> bool:
        """True if a parameter that gets so many elements would keep some of an older version."""
        is_plain = names[0].endswith(("weight", "bias"))  # and no scale that may have a default
        if not count:
            required = getattr(self._module, "_required_params", None)
            return (
                not required.isdisjoint(names) if required else is_plain and parameter.numel() > 0
            )
        owner = self._module.get_submodule(names[0].rpartition(".")[0])
        is_padded = hasattr(owner, "org_vocab_size") or getattr(parameter, "fill_on_reload", False)
        return is_plain and not is_padded and count < parameter.numel()

    def begin(self) -> None:
        """Starts a reload. If that raises, the model is as it was."""
        try:
            reload.start_reload(self._module)
        except Exception:
            self.call_off()
            raise

    def places(self, arrays: Arrays) -> dict[str, tuple[Any, list[str]]]:
        """Gives each array's boxes with their live tensors, and the parameters that it fills."""
        plan = reload.plan_loads(self._module, _metas(arrays))
        return {
            name: (plan.get_dest(name), list(map(_target, plan.entries[name].writes or ())))
            for name in arrays
        }

    def note_written(self, parameters: Iterable[str]) -> None:
        for name in parameters:
            direct.mark_loaded(self._module, name)

    def load(self, weights: Weights) -> None:
        self._module.load_weights(weights)

    def finish(self) -> None:
        reload.finish_reload(self._module, self._config.model_config, self._device)
        for layer in self._unpacked:
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    def call_off(self) -> None:
        """Ends a failed reload. vLLM's next would count this one's arrays, and skip some."""
        if not direct.reloads_directly(self._module):
            for layer in self._module.modules():
                layerwise.get_layerwise_info(layer).load_numel = 0
            layerwise.finalize_layerwise_processing(self._module, self._config.model_config)


def _layer_of(name: str) -> str:
    """Gives the first number in a name, which loaders keep when they rename."""
    return next((step for step in name.split(".") if step.isdecimal()), "")
