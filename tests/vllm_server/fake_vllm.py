"""What commlib's engine imports from vLLM, around a model that only hashes its weights.

The loaders have the habits of vLLM's that matter: they fuse and split arrays, take the first rows
of one that is too large, skip a tied head, and pack experts only as the server starts.
scripts/vllm-check runs the same tests on vLLM itself, and compares `MODULES` with it.
"""

import contextlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import torch
import xxhash
from torch import nn

ENGINES = {}
WORLD = SimpleNamespace(rank=0, world_size=1, cpu_group=None)
_INFOS = defaultdict(lambda: SimpleNamespace(restore_metadata=({}, {}), load_numel=0, total=None))


class WeightTransferEngineFactory:
    @classmethod
    def register_engine(cls, name, module_path_or_cls, class_name=None):
        if name in ENGINES:
            raise ValueError(f"{name} is already registered")
        ENGINES[name] = module_path_or_cls, class_name


class WeightTransferEngine:
    def __init__(self, config, vllm_config, device, model):
        self.vllm_config, self.device, self.model = vllm_config, device, model

    def parse_init_info(self, init_dict):
        return self.init_info_cls(**init_dict)

    def update_weights(self, update_info):
        self.receive_weights(self.update_info_cls(**update_info))


@dataclass
class ParamMeta:
    name: str
    dtype: torch.dtype
    shape: tuple


class UnquantizedFusedMoEMethod:
    def __init__(self):
        self.moe_kernel = SimpleNamespace(fused_experts=self)

    def process_weights_after_loading(self, layer):
        for weight in layer.parameters():
            weight.data.copy_(weight.data.flip(-1))


class Model(nn.Module):
    """`_places` says for each array which parameter it fills, where, and along which dimension."""

    def __init__(self, config, shapes):
        super().__init__()
        self._places, heights, size = {}, defaultdict(int), WORLD.world_size
        for name, shape in shapes.items():
            dim = 1 if re.search("o_proj|down_proj", name) else 0
            dim = None if re.search(r"norm|\.gate\.", name) else dim
            if re.search("[kv]_proj", name) and config["num_key_value_heads"] < size:
                dim = None
            own = [n // size if at == dim else n for at, n in enumerate(shape)]
            target = re.sub("[qkv]_proj", "qkv_proj", re.sub("gate_proj|up_proj", "gate_up", name))
            target = re.sub(r"experts\.\d+\.(\w+)\.", r"experts.\1_", target)
            self._places[name] = target, heights[target], own, dim
            heights[target] += own[0]
        for target, _, own, _ in self._places.values():
            is_vocabulary = bool(re.search("embed|lm_head", target))
            rows = torch.zeros(heights[target] + 12 * is_vocabulary, *own[1:])
            layer = self._register(target, nn.Parameter(rows, requires_grad=False))
            if is_vocabulary:
                layer.org_vocab_size = config["vocab_size"]
            if "experts" in target:
                layer.quant_method = UnquantizedFusedMoEMethod()
        if config["tie_word_embeddings"]:
            self._register("lm_head.weight", self.model.embed_tokens.weight)

    def _register(self, name, parameter):
        layer, (*steps, last) = self, name.split(".")
        for step in steps:
            if step not in layer._modules:
                layer.add_module(step, nn.Module())
            layer = layer._modules[step]
        layer.register_parameter(last, parameter)
        _INFOS[layer].restore_metadata[0][last] = to_meta_tensor(parameter)
        return layer

    def load_cold(self, weights):
        self._loaded = set()
        self.load_weights(weights)
        for layer in self.modules():
            if hasattr(layer, "quant_method"):
                layer.quant_method.process_weights_after_loading(layer)
        if os.environ.get("VLLM_RELOAD_MODE") != "layerwise":
            self._ckpt_param_names = self._required_params = self._loaded

    def load_weights(self, weights):
        for name, tensor in weights:
            if name not in self._places:
                if name.endswith(("lm_head.weight", "rotary_emb.inv_freq")):
                    continue
                raise ValueError(f"There is no module or parameter named {name!r}")
            target, row, own, dim = self._places[name]
            box = [(0, n) for n in tensor.shape]
            if dim is not None:
                box[dim] = WORLD.rank * own[dim], (WORLD.rank + 1) * own[dim]
            part = tensor[tuple(slice(*ends) for ends in box)]
            if tensor.is_meta and "embed" in name and list(part.shape) != own:
                tensor.reason = "broadcasting copy_"
                continue
            assert list(part.shape) == own
            module, _, key = target.rpartition(".")
            place = self.get_parameter(target).data[row : row + own[0]]
            if tensor.is_meta:
                tensor.found.append((tuple(box), place))
                tensor.writes.append(SimpleNamespace(module=module, tensor=key))
                continue
            info = _INFOS[self.get_submodule(module)]
            if info.total is None or info.load_numel < info.total:
                place.copy_(part)
            info.load_numel += part.numel()
            self._loaded.add(target)

    def forward(self):
        return xxhash.xxh3_64_intdigest(b"".join(p.numpy().tobytes() for p in self.parameters()))


def get_world_group():
    return WORLD


@contextlib.contextmanager
def set_current_vllm_config(vllm_config):
    yield


def reloads_directly(model):
    return hasattr(model, "_ckpt_param_names")


def check_plannable(model):
    if not reloads_directly(model):
        raise RuntimeError("load plan: requires direct reload")


def plan_loads(model, metadata):
    check_plannable(model)
    if not getattr(model, "_direct_reload_begun", False):
        raise RuntimeError("load plan: call plan_loads between start_reload and finish_reload")
    traces = {each.name: torch.empty(each.shape, device="meta") for each in metadata}
    for trace in traces.values():
        trace.found, trace.writes, trace.reason = [], [], None
    try:
        model.load_weights(traces.items())
    except Exception as error:
        raise RuntimeError("load plan: tracing load_weights failed") from error
    return SimpleNamespace(get_dest=lambda name: traces[name].found, entries=traces)


class Targets:
    def __init__(self, model):
        steps = {name: name.rpartition(".") for name, _ in model.named_parameters()}
        self.by_storage = {n: SimpleNamespace(module=s[0], tensor=s[2]) for n, s in steps.items()}


def trace_loads(model, metas, targets):
    copies = {
        name: [
            SimpleNamespace(storage=f"{write.module}.{write.tensor}", shape=place.shape)
            for write, (_, place) in zip(trace.writes, trace.found)
        ]
        for name, trace in plan_loads(model, metas.values()).entries.items()
    }
    return SimpleNamespace(copies=copies)


def start_reload(model):
    model._loaded, model._direct_reload_begun = set(), True
    for layer in () if reloads_directly(model) else model.modules():
        if (info := _INFOS[layer]).total is None:
            info.load_numel, info.total = 0, sum(p.numel() for p in layer.parameters(False))


def mark_loaded(model, name):
    model._loaded.add(name)


def finish_reload(model, model_config, device):
    model._direct_reload_begun = False
    if missing := getattr(model, "_required_params", set()) - model._loaded:
        raise RuntimeError(f"direct reload: the update did not load {missing}")
    finalize_layerwise_processing(model, model_config)


def finalize_layerwise_processing(model, model_config):
    for layer in model.modules():
        _INFOS[layer].total = None


def get_layerwise_info(layer):
    return _INFOS[layer]


def _get_original_loader(tensor):
    return None


def to_meta_tensor(tensor):
    return nn.Parameter(tensor.data.to("meta"), requires_grad=False)


def restore_layer_refs(tensor, layer):
    return tensor


_RELOAD = "vllm.model_executor.model_loader.reload"
MODULES = {
    "vllm": [],
    "vllm.config": [set_current_vllm_config],
    "vllm.distributed": [get_world_group],
    "vllm.distributed.weight_transfer": [
        ParamMeta,
        WeightTransferEngine,
        WeightTransferEngineFactory,
    ],
    "vllm.model_executor": [],
    "vllm.model_executor.model_loader": [],
    _RELOAD: [check_plannable, finish_reload, plan_loads, start_reload],
    f"{_RELOAD}.bake": [Targets, trace_loads],
    f"{_RELOAD}.direct": [mark_loaded, reloads_directly],
    f"{_RELOAD}.layerwise": [
        _get_original_loader,
        finalize_layerwise_processing,
        get_layerwise_info,
    ],
    f"{_RELOAD}.meta": [to_meta_tensor],
    f"{_RELOAD}.sanitize": [restore_layer_refs],
}


def modules(version="0.36.0"):
    """Gives what to put into `sys.modules`."""
    made = {name: ModuleType(name) for name in MODULES}
    for name, members in MODULES.items():
        vars(made[name]).update({member.__name__: member for member in members})
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(made[parent], last, made[name])
    made["vllm"].__version__ = version
    return made
