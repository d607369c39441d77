"""Small random models as checkpoints: a dense one with a tied head, and one with experts."""

import json

import torch
from safetensors.torch import save_file

_COMMON = {
    "vocab_size": 1000,  # which vLLM pads
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "eos_token_id": None,
}
CONFIGS = {
    "dense": _COMMON
    | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_key_value_heads": 1,  # so that two workers both hold it
        "tie_word_embeddings": True,
    },
    "moe": _COMMON
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
}


def _shapes(config):
    width, head, experts = config["hidden_size"], config["head_dim"], config.get("num_experts", 0)
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    inner = config["moe_intermediate_size" if experts else "intermediate_size"]
    layer = {"self_attn.q_proj": (queries, width), "self_attn.k_proj": (keys, width)}
    layer |= {"self_attn.v_proj": (keys, width), "self_attn.o_proj": (width, queries)}
    for mlp in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        layer |= {f"{mlp}.gate_proj": (inner, width), f"{mlp}.up_proj": (inner, width)}
        layer[f"{mlp}.down_proj"] = width, inner
    if experts:
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
        layer["mlp.gate"] = experts, width
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    yield "model.embed_tokens", (config["vocab_size"], width)
    for number in range(config["num_hidden_layers"]):
        yield from [(f"model.layers.{number}.{name}", shape) for name, shape in layer.items()]
    yield "model.norm", (width,)
    if not config["tie_word_embeddings"]:
        yield "lm_head", (config["vocab_size"], width)


def tensors(config, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{name}.weight": 0.1 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        for name, shape in _shapes(config)
    }


def save(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
