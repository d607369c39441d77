"""transformers' own parallel plans, as source and as target, against one process's logits."""

import pytest
import torch
from torch_world import on_torch, process_group

TOKENS = torch.arange(3, 11)[None]
SHAPE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "Llama": {},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


def shrunk(family, seed, tied, vocabulary):
    import transformers

    torch.manual_seed(seed)
    options = {"vocab_size": vocabulary, "tie_word_embeddings": tied, "initializer_range": 0.3}
    config = getattr(transformers, f"{family}Config")(**SHAPE, **FAMILIES[family], **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def check_plans(comm, tmp_path, monkeypatch, family, tied, plans):
    import transformers

    distributed = pytest.importorskip("transformers.distributed")
    transformers.logging.disable_progress_bar()
    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, str(comm.rank))
    monkeypatch.setenv("WORLD_SIZE", str(comm.world_size))
    folders = {
        size: comm.broadcast(None if comm.rank else tmp_path / str(size)) for size in (31, 32)
    }
    for vocabulary, folder in folders.items() if comm.rank == 0 else ():
        shrunk(family, 0, tied, vocabulary).save_pretrained(folder)

    def assert_logits(model, expected, plan):
        got, right = (each(TOKENS).logits for each in (model, expected))
        torch.testing.assert_close(
            got, right, rtol=0, atol=1e-4, msg=lambda text: f"{plan}: {text}"
        )

    with process_group(comm, tmp_path, monkeypatch), torch.no_grad():
        for plan in plans:
            vocabulary = 32 if "tp_size" in plan else 31  # which FSDP pads
            old, new, newer = (shrunk(family, seed, tied, vocabulary) for seed in range(3))
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folders[vocabulary], distributed_config=distributed.DistributedConfig(**plan)
            )
            assert_logits(model, old, plan)
            comm.reshard(model, out=(plain := shrunk(family, 9, tied, vocabulary)), strict=True)
            assert_logits(plain, old, plan)
            for source, expected in [(new, new), (dict(newer.named_parameters()), newer)]:
                comm.reshard(None if comm.rank else source, out=model, strict=True)
                assert_logits(model, expected, plan)
            assert_logits(comm.reshard(model, out=plain, strict=True), newer, plan)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.ranks(2, **on_torch)
def test_each_plan(comm, tmp_path, monkeypatch, family, tied):
    plans = [{"tp_size": 2}, {"fsdp_size": 2}, {"pp_size": 2}]
    if family == "Qwen3Moe":
        plans += [{"tp_size": 2, "ep_size": 2}, {"fsdp_size": 2, "ep_size": 2}]
    check_plans(comm, tmp_path, monkeypatch, family, tied, plans)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.ranks(4, **on_torch)
def test_two_plans_at_once(comm, tmp_path, monkeypatch, tied):
    plans = [
        {"tp_size": 2, "fsdp_size": 2},
        {"fsdp_size": 4, "ep_size": 2},
        {"fsdp_size": 2, "dp_replicate_size": 2},
    ]
    check_plans(comm, tmp_path, monkeypatch, "Qwen3Moe", tied, plans)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.ranks(4, **on_torch)
def test_tensor_parallel_stages(comm, tmp_path, monkeypatch, tied):
    mixin = pytest.importorskip("transformers.distributed.mixin")
    apply = mixin.apply_tensor_parallelism

    def to_own_layers(model, mesh, plan):
        """transformers 5.27 fails on the rules for the layers that another stage has."""
        weights = dict(model.named_parameters(remove_duplicate=False))
        own = {name for name in plan if name in weights or f"{name}.weight" in weights}
        return apply(model, mesh, {name: rule for name, rule in plan.items() if name in own})

    monkeypatch.setattr(mixin, "apply_tensor_parallelism", to_own_layers)
    check_plans(comm, tmp_path, monkeypatch, "Llama", tied, [{"tp_size": 2, "pp_size": 2}])
