"""The examples that use distilgpt2 or a learner, each held to one process."""

import copy
import importlib
import socket
import time

import jobs
import pytest
import torch

from commlib.pipeline import Runner

PROCESSES = ["mpi", "torch"]
EXAMPLES = jobs.ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def load_distilgpt2(comm, example):
    stages = example("gpt2_stages")
    model, tokenizer = stages.load(comm)
    if isinstance(tokenizer, stages.Bytes):
        pytest.skip("distilgpt2 cannot be downloaded")
    return model, tokenizer


def distance(found, expected):
    # In double precision, as a float32 norm of the embedding's 39M elements is itself 1e-4 out.
    return (norm([found - expected]) / norm([expected])).item()


def norm(tensors):
    return torch.stack([torch.linalg.vector_norm(t, dtype=torch.float64) for t in tensors]).norm()


def check_finetuning(comm, example, model, tokenizer, options):
    """One step of the example, against transformers' own forward pass on each passage."""
    finetune, stages = example("pipeline_finetune"), example("gpt2_stages")
    args = finetune.arguments([*options.split(), "--steps", "1"])
    whole = copy.deepcopy(model).to(comm.device)
    [(part, loss, found_norm)] = finetune.train(comm, model, tokenizer, args)

    texts = finetune.PASSAGES[: args.passages]
    rows = [torch.tensor(tokenizer.encode(text)[:257], device=comm.device) for text in texts]
    assert len({len(row) for row in rows}) > 1
    tokens, expected = sum(len(row) - 1 for row in rows), 0
    for row in rows:
        logits = whole(row[None, :-1]).logits[0]
        share = torch.nn.functional.cross_entropy(logits, row[1:], reduction="sum") / tokens
        share.backward()
        expected += share.detach()
    assert distance(loss, expected) < 1e-5
    expected_norm = norm([each.grad for each in whole.parameters()])
    assert distance(found_norm, expected_norm) < 1e-5
    clipped = min(1, 1 / expected_norm.item())
    count = comm.world_size // args.replicas
    reference = stages.Part(whole, comm.rank % count, count)
    for name, parameter in part.named_parameters():
        assert distance(parameter.grad, reference.get_parameter(name).grad * clipped) < 1e-5, name
    return part


@pytest.mark.ranks(2, backends=jobs.MPI_UNLESS_SOAK, deadline=240, device="cpu")
def test_distilgpt2_generates_and_fine_tunes_as_in_one_process(comm, example):
    model, tokenizer = load_distilgpt2(comm, example)
    part = example("gpt2_stages").Part(model, comm.rank, 2)
    prompt = tokenizer.encode("The capital of the United Kingdom is")
    tokens, shapes = example("generate").generate(comm, part, prompt, 3)
    if comm.rank == 0:
        [expected] = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
        assert tokens == expected.tolist()
    else:
        assert shapes == [(1, len(prompt) + more, 768) for more in range(3)]
    check_finetuning(comm, example, model, tokenizer, "--passages 2")


@pytest.mark.ranks(4, backends=PROCESSES, deadline=180, device="cpu")
def test_two_stages_by_two_replicas(comm, example):
    model, tokenizer = example("gpt2_stages").load(comm, tiny=True)
    options = "--replicas 2 --passages 9 --micro-batch-size 2"
    check_finetuning(comm, example, model, tokenizer, options)


@pytest.mark.gpu
@pytest.mark.ranks(2, backends=["mpi", "torch", "nccl"], deadline=240)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fine_tuning_on_gpus(comm, example):
    for schedule in "1f1b", "gpipe":
        model, tokenizer = example("gpt2_stages").load(comm, tiny=True)
        options = f"--schedule {schedule} --passages 12 --micro-batch-size 3"
        part = check_finetuning(comm, example, model, tokenizer, options)
        assert all(each.grad.is_cuda for each in part.parameters())
    outputs = Runner(comm, part).forward([torch.zeros(1, 5, dtype=torch.long, device=comm.device)])
    assert comm.rank == 0 or str(outputs[0].device) == comm.device


@pytest.mark.ranks(2, backends=PROCESSES, deadline=120, device="cpu")
def test_generate_reports_and_refuses(comm, example, capsys, monkeypatch):
    generate = example("generate")
    assert generate.main(comm, generate.arguments(["--tiny", "--tokens", "4"])) is None
    assert ("The tokens equal one process's." in capsys.readouterr().out) == (comm.rank == 0)
    for bad in ["--prompt", ""], ["--tokens", "0"], ["--tokens", "1024"]:
        assert "at least 1" in generate.main(comm, generate.arguments(["--tiny", *bad]))
    monkeypatch.setattr(generate, "generate_alone", lambda model, prompt, count: prompt)
    problem = generate.main(comm, generate.arguments(["--tiny", "--tokens", "1"]))
    assert problem is None if comm.rank else "differ" in problem


@pytest.mark.ranks(2, backends=["mpi"], deadline=120)
def test_if_one_rank_cannot_download_all_use_random_weights(comm, example, capsys, monkeypatch):
    stages = example("gpt2_stages")
    hub = stages.hub
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: None if comm.rank else "cached")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        monkeypatch.setattr(hub, "hf_hub_url", lambda *_: url)
        model, tokenizer = stages.load(comm)
    assert ("so using random weights" in capsys.readouterr().out) == (comm.rank == 0)
    assert tokenizer.decode(tokenizer.encode("naïve")) == "naïve"
    assert torch.equal(*comm.all_gather(model.lm_head.weight))


@pytest.mark.ranks(3, backends=PROCESSES, deadline=60, device="cpu")
def test_learner_and_actors_equal_a_replay_in_one_process(comm, example, monkeypatch):
    module = example("learner_actors")
    torch.manual_seed(comm.rank)
    policy = module.new_policy("cpu")
    alone, addresses = copy.deepcopy(policy), [each.data_ptr() for each in policy.parameters()]
    if comm.rank:
        walk, walks = module.walk, []

        def take_turns(*arguments):
            # Actor 1 stalls until actor 2 has made several walks, which the learner must take.
            walks.append(walk(*arguments))
            if (comm.rank, len(walks)) == (1, 1):
                comm.recv(src=2, tag=1)
            if (comm.rank, len(walks)) == (2, 5):
                comm.send(None, dst=1, tag=1)
            time.sleep(0.002)
            return walks[-1]

        monkeypatch.setattr(module, "walk", take_turns)
        module.act(comm, policy)
        assert addresses == [each.data_ptr() for each in policy.parameters()]
        comm.gather(policy.state_dict())
        return

    history = module.learn(comm, policy, 80)
    final = comm.gather(None)
    assert [actor for actor, _, _ in history[:4]] == [2] * 4
    learner = module.Learner(alone)
    held = {actor: copy.deepcopy(alone) for actor in (1, 2)}
    generators = {actor: torch.Generator().manual_seed(actor) for actor in held}
    for actor, length, loss in history:
        rollout = module.walk(held[actor], generators[actor], "cpu")
        assert len(rollout["places"]) == length
        assert torch.equal(learner.update(rollout), loss)
        held[actor] = copy.deepcopy(alone)
    for found, expected in zip(policy.parameters(), alone.parameters()):
        assert torch.equal(found, expected) and torch.equal(found.grad, expected.grad)
    for actor, expected in held.items():
        torch.testing.assert_close(final[actor], dict(expected.state_dict()), rtol=0, atol=0)
    lengths = [length for _, length, _ in history]
    assert sum(lengths[-20:]) < sum(lengths[:20])


@pytest.mark.job
def test_generate_runs_as_a_script_with_a_config_file(tmp_path):
    config = tmp_path / "commlib.toml"
    config.write_text('backend = "torch"\ndevice = "cpu"')
    script = EXAMPLES / "generate.py", "--tiny", "--config", config
    command = jobs.under_mpirun(2, *script, python=jobs.WARM)
    result = jobs.run(command, cwd=tmp_path, deadline=180)
    assert result.code == 0, result.output
    assert "2 ranks on torch" in result.output
    assert "The tokens equal one process's." in result.output
