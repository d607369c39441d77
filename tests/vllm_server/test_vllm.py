"""Updates of a vLLM server: the fake in CI, and the real one under scripts/vllm-check.

Each server starts on the weights `NEW`, and its first answers are kept. A test then gives it `OLD`,
so that an update to `NEW` can be compared with a fresh server on those weights, bit for bit.
"""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import jobs
import pytest
import torch
from vllm_checkpoints import CONFIGS, save, tensors
from vllm_servers import ENVIRONMENT, FLAG, HERE, IS_REAL, PROMPTS, SECRET, Server, kill, until

import commlib
from commlib import weights

pytestmark = pytest.mark.job
real_only = pytest.mark.skipif(not IS_REAL, reason="scripts/vllm-check runs it, on vLLM itself")
NEW, OLD = 0, 1  # seeds
PLANNED = ["dense-1", "dense-2", "moe-1", "moe-2"]
LAYERWISE = {"env": {"VLLM_RELOAD_MODE": "layerwise"}}
WAYS = {  # to start a server. With LoRA, which the fake lacks, vLLM has no plan.
    "whole": {"flags": [*FLAG, "--enable-lora"]} if IS_REAL else LAYERWISE,
    "layerwise": LAYERWISE,
}


class Served(Server):
    """A server of a model. Its name is "KIND-WORKERS" or "KIND-WORKERS-WAY"."""

    def __init__(self, folder, name, **options):
        kind, workers, *way = name.split("-")
        self.config = CONFIGS[kind]
        self.new, self.old = tensors(self.config, NEW), tensors(self.config, OLD)
        self.checkpoint = save(folder / name, self.config, self.new)
        super().__init__(self.checkpoint, int(workers), **(WAYS[way[0]] if way else options))
        self.fresh = self.answers()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("vllm"), {}
    with ExitStack() as stack:

        def find(name):
            if name not in started:
                started[name] = Served(folder, name)
                stack.callback(started[name].kill)
            return started[name]

        yield find


@pytest.fixture
def server(request, servers):
    found = servers(getattr(request, "param", "dense-2"))
    start = len(found.log.read_text())
    yield found
    print(found.log.read_text()[start:][-8000:])
    found.probe("heal")
    found.post("shutdown_weight_transfer_engine")


def on(*names):
    return pytest.mark.parametrize("server", names, indirect=True)


@contextmanager
def trainer(address="127.0.0.1:0", secret=SECRET, **options):
    with (
        commlib.init("local", timeout=120, device="cpu") as comm,
        weights.Publisher(comm, address, secret=secret, **options) as publisher,
    ):
        yield publisher


def give(publisher, model):
    version = publisher.publish(model)
    publisher.wait()
    return version


@pytest.fixture
def publisher(server):
    """Is attached, and has given the server the old weights."""
    with trainer() as publisher:
        weights.attach_vllm(publisher, server.url)
        give(publisher, server.old)
        server.stale = server.answers()  # which also fills the prefix cache
        assert server.stale != server.fresh
        yield publisher


def close_to(answer, other):
    """A prefix that comes from the cache changes the last bits of vLLM's log-probabilities."""
    return answer[0] == other[0] and answer[1] == pytest.approx(other[1], abs=1e-3)


def is_stale(server):
    return all(map(close_to, server.answers(), server.stale)) and not server.is_paused()


@on(
    "dense-1",
    "dense-2",
    "moe-2",
    "dense-2-whole",
    *[pytest.param(n, marks=real_only) for n in ["moe-1", "moe-1-layerwise"]],
)
def test_an_updated_server_answers_as_a_fresh_one(server, publisher):
    [first] = publisher.subscribers()
    nbytes = sum(each.nbytes for each in server.new.values())
    assert (first.name, first.version) == (server.url, 0)
    assert nbytes < first.bytes_sent < 1.15 * nbytes  # so no worker took more than its share

    nearly = {name: each.clone() for name, each in server.new.items()}
    for each in nearly.values():
        each.view(-1)[::200] += 0.5
    give(publisher, nearly)
    assert server.answers() != server.fresh
    sent = publisher.subscribers()[0].bytes_sent
    version = give(publisher, server.new)
    assert server.answers() == server.fresh
    assert publisher.subscribers()[0].bytes_sent - sent < nbytes / 20
    assert server.get("weight_info")["weight_version"] == str(version)


def run_trainer(kind, ranks, server):
    command = [jobs.WARM, HERE / "vllm_trainer.py", kind, ranks, server.url, server.checkpoint]
    return jobs.start(command, ENVIRONMENT)


@pytest.mark.parametrize(
    ("kind", "ranks", "server"),
    [("rows", 2, "dense-2"), pytest.param("fsdp", 2, "dense-2-whole", marks=real_only)]
    + [
        pytest.param(kind, ranks, name, marks=real_only)
        for kind, ranks in [("fsdp", 2), ("jax", 1)]
        for name in PLANNED
    ],
    indirect=["server"],
)
def test_sharded_trainers(kind, ranks, server, publisher):
    publisher.close()
    result = jobs.finish(run_trainer(kind, ranks, server), 300)
    assert result.code == 0, result.output
    assert server.answers() == server.fresh


@real_only
@on(*PLANNED)
def test_the_old_weights_answer_as_transformers_does(server, publisher, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(save(tmp_path, server.config, server.old))
    for prompt, (tokens, logprobs) in zip(PROMPTS, server.stale):
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        best = logits.log_softmax(-1).max(-1)
        assert close_to((tokens, logprobs), (best.indices.tolist(), best.values.tolist()))


@real_only
def test_the_trainer_in_the_docs(server, tmp_path):
    [code] = re.findall(r"(?ms)^```py\n(.*?)^```", (jobs.ROOT / "docs/vllm.md").read_text())
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(server.checkpoint))
    script = jobs.script(tmp_path, code.replace("http://127.0.0.1:8000", server.url))
    result = jobs.run([jobs.WARM, script], ENVIRONMENT, deadline=300)
    assert result.code == 0, result.output
    assert server.get("weight_info") == {"weight_version": "2"}


def test_weights_of_another_dtype_are_cast_as_vllm_does(server, publisher):
    rounded = {name: each.bfloat16() for name, each in server.new.items()}
    give(publisher, {name: each.float() for name, each in rounded.items()})
    expected = server.answers()
    give(publisher, server.old)
    give(publisher, rounded | {"step": 3})
    assert server.answers() == expected


@on("dense-2", "dense-2-whole")
def test_no_answer_comes_from_a_mixture_of_versions(server, publisher):
    answers, stop = [], threading.Event()

    def ask():
        while not stop.is_set():
            answers.append(server.complete(PROMPTS[0], 1))

    wholes = [(tokens[:1], logprobs[:1]) for (tokens, logprobs), _ in (server.fresh, server.stale)]
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            for model in [server.new, server.old] * 3:
                give(publisher, model)
                assert close_to(server.complete(PROMPTS[0], 1), wholes[model is server.old])
        finally:
            stop.set()
    assert [client.result() for client in clients] and answers
    assert all(any(close_to(answer, whole) for whole in wholes) for answer in answers)


def test_a_request_in_flight_goes_on_with_the_new_weights(server, publisher):
    prompt, length = PROMPTS[0], 150
    before = list(zip(*server.complete(prompt, length)))
    server.probe("pace", 0.2)
    with ThreadPoolExecutor() as pool:
        request = pool.submit(server.complete, prompt, length)
        until(lambda: server.probe("pace", 0.2)[0]["steps"])
        give(publisher, server.new)
        server.probe("pace", 0)
    tokens, logprobs = request.result()
    is_old = [(t, pytest.approx(p, abs=1e-3)) == b for t, p, b in zip(tokens, logprobs, before)]
    split = is_old.index(False)
    assert 0 < split < len(tokens) == length
    rest = server.complete(prompt + tokens[:split], length - split)
    assert close_to((tokens[split:], logprobs[split:]), rest)


@pytest.mark.parametrize(
    ("server", "step"),
    [("dense-2", "finish"), ("moe-2", "finish"), ("dense-2", "start"), ("dense-2-whole", "load")],
    indirect=["server"],
)
def test_an_update_that_fails_once_is_reported_and_repeated(server, step, publisher, caplog):
    server.probe("fail", step, 1)
    give(publisher, server.new)
    assert server.answers() == server.fresh
    assert "failed to apply version 1: on worker 1, RuntimeError: the test broke it" in caplog.text


def test_a_server_whose_plan_fails_takes_whole_arrays(server, caplog):
    server.probe("fail", "plan", 2)
    with trainer() as publisher:
        weights.attach_vllm(publisher, server.url)
        give(publisher, server.old)
        assert "the test broke it" in caplog.text and server.answers() != server.fresh
        give(publisher, server.new)
    assert server.answers() == server.fresh


def test_whole_arrays_and_split_dimensions_beside_a_plan(server):
    server.probe("complicate")
    with trainer() as publisher:
        weights.attach_vllm(publisher, server.url)
        give(publisher, server.old)
        assert server.answers() != server.fresh
        give(publisher, server.new)
    assert server.answers() == server.fresh


@on("dense-1")
def test_a_weight_that_is_missing_beside_a_whole_array_is_found(server):
    server.probe("complicate")
    with trainer() as publisher:
        weights.attach_vllm(publisher, server.url)
        with pytest.raises(
            commlib.MismatchError, match="fill 32,768 of the 65,536 .*0.mlp.gate_up"
        ):
            give(publisher, without("0.mlp.up_proj")(server))
        give(publisher, server.new)
    assert server.answers() == server.fresh


def test_a_server_that_cannot_check_the_tree_says_so(server, caplog):
    server.probe("forbid_traces")
    with trainer() as publisher:
        weights.attach_vllm(publisher, server.url)
        give(publisher, server.old)
        assert "may go unnoticed" in caplog.text and server.answers() != server.fresh
        give(publisher, server.new)
    assert server.answers() == server.fresh


def test_a_half_updated_server_answers_only_once_it_is_whole(server, publisher):
    server.probe("fail", "finish", -1)
    publisher.publish(server.old)
    with pytest.raises(commlib.PeerError, match="the test broke it. It stays paused"):
        publisher.wait()
    publisher.close()
    with ThreadPoolExecutor() as pool, trainer() as successor:
        request = pool.submit(server.answers)
        weights.attach_vllm(successor, server.url)
        server.probe("heal")
        assert server.is_paused() and not request.done()
        give(successor, server.new)
    assert request.result() == server.fresh


@pytest.mark.parametrize(
    ("server", "step", "cause"),
    [("dense-2", "start", "broke it. It serves on"), ("dense-2-whole", "disk", "No space.*TMPDIR")],
    indirect=["server"],
)
def test_a_server_that_cannot_start_an_update_serves_on(server, step, cause, publisher):
    server.probe("fail", step, -1, "all")
    with pytest.raises(commlib.CommError, match=cause):
        give(publisher, server.new)
    assert is_stale(server)
    server.probe("heal")
    give(publisher, server.new)
    assert server.answers() == server.fresh


@on("dense-2-whole")
def test_workers_whose_communicator_has_failed_are_attached_again(server, publisher, caplog):
    server.probe("fail", "read", 1)
    version = publisher.publish(server.new)
    until(lambda: [each.version for each in publisher.subscribers()] == [version])
    assert server.answers() == server.fresh and "the test broke it" in caplog.text


@pytest.mark.skipif(IS_REAL, reason="vLLM has no sleep mode on a CPU")
def test_a_server_that_may_be_asleep_takes_no_version_until_it_is_resumed(tmp_path, caplog):
    with ExitStack() as stack:
        server = Served(tmp_path, "dense-1", flags=[*FLAG, "--enable-sleep-mode"])
        stack.callback(server.kill)
        weights.attach_vllm(publisher := stack.enter_context(trainer()), server.url)
        server.post("pause?mode=keep")
        publisher.publish(server.old)
        until(lambda: "may be asleep" in caplog.text)
        assert server.get("weight_info")["weight_version"] == "default"
        server.post("resume")
        publisher.wait()
        assert server.answers() != server.fresh


def test_a_server_that_its_owner_has_paused_stays_paused(server, publisher):
    server.post("pause?mode=keep")
    give(publisher, server.new)
    assert server.is_paused()
    server.post("resume")
    assert server.answers() == server.fresh


def test_a_server_that_its_owner_resumes_in_mid_update_keeps_no_old_prefix(
    server, publisher, tmp_path
):
    server.probe("hold_call", "start_weight_update", str(held := tmp_path / "held"))
    server.post("pause?mode=keep")
    publisher.publish(server.new)
    until(held.exists)
    server.post("resume")
    server.answers()  # which fills the prefix cache from the old weights
    held.unlink()
    publisher.wait()
    assert not server.is_paused() and server.answers() == server.fresh


@on("dense-2", "dense-2-whole")
def test_a_trainer_that_is_killed_during_the_pause_leaves_the_server_serving(
    server, publisher, tmp_path
):
    publisher.close()
    server.probe("hold", str(held := tmp_path / "held"))
    process = run_trainer("rows", 1, server)
    try:
        until(held.exists)
    finally:
        kill(process)
        process.stdout.close()
        held.unlink(missing_ok=True)
    assert server.answers() == server.fresh
    assert server.get("weight_info")["weight_version"] == "7"


@on("dense-1")
def test_a_server_that_is_killed_during_an_update_is_attached_again(server, publisher, tmp_path):
    server.probe("hold", str(held := tmp_path / "held"))
    publisher.publish(server.new)
    until(held.exists)
    server.kill()
    until(lambda: not publisher.subscribers())
    version = publisher.publish(server.new)
    server.start(save(tmp_path / "old", server.config, server.old))
    publisher.wait()
    assert [(each.name, each.version) for each in publisher.subscribers()] == [
        (server.url, version)
    ]
    assert server.answers() == server.fresh

    server.kill()  # now with the newest version applied, which the restart loses
    until(lambda: not publisher.subscribers())
    with pytest.raises(commlib.CommTimeout, match="0 of 1"):
        publisher.wait(timeout=0)
    server.start(tmp_path / "old")
    publisher.wait()
    assert server.answers() == server.fresh


def test_the_last_trainer_to_attach_has_the_server(server, publisher, caplog):
    with trainer() as other:
        for _ in range(2):
            weights.attach_vllm(other, f"{server.url}/v1")
            give(other, server.new)
        with pytest.raises(commlib.CommTimeout, match="1 of 2"):
            other.wait(2, timeout=0)
        until(lambda: f"now follows the trainer at {other.address}" in caplog.text)
        assert not publisher.subscribers() and server.answers() == server.fresh
        with pytest.raises(commlib.CommTimeout, match="0 of 1 .* now follows the trainer at"):
            publisher.wait(timeout=0)


def test_a_server_with_two_urls_counts_once(server, publisher, caplog):
    weights.attach_vllm(publisher, f"{server.url}/")
    publisher.wait()
    until(lambda: "counts once" in caplog.text)
    with pytest.raises(commlib.CommTimeout, match=f"1 of 2 .* the same server as {server.url}/"):
        publisher.wait(2, timeout=0)


def test_a_trainer_that_starts_again_at_its_address_counts_a_server_once(server, publisher):
    publisher.close()
    with trainer(publisher.address) as successor:
        give(successor, server.new)  # as the server follows the address
        weights.attach_vllm(successor, server.url)
        successor.wait()
        with pytest.raises(commlib.CommTimeout, match="1 of 2"):
            successor.wait(2, timeout=0)
    assert server.answers() == server.fresh


def resized(**changes):
    return lambda server: tensors(server.config | changes, NEW)


def without(word):
    return lambda server: {name: each for name, each in server.new.items() if word not in name}


MISFITS = [
    (
        resized(hidden_size=64),
        r"refuses model.layers.0.self_attn.q_proj.weight as float32",
    ),
    (
        lambda server: server.new | {"model.embed_tokens.weight": torch.ones(1000, 64)},
        r"refuses model.embed_tokens.weight as float32\[1000, 64\]",
    ),
    (
        resized(intermediate_size=512),
        r"gate_proj.weight is float32\[512, 128\], but .* only 32,768",
    ),
    (resized(intermediate_size=128), r"refuses model.layers.0.mlp.gate_proj.weight as"),
    (resized(num_hidden_layers=3), "refuses model.layers.2.self_attn.q_proj.weight"),
    (resized(num_hidden_layers=1), "fill 0 of .* of the server's model.layers.1."),
    (without("1.self_attn.k_proj"), "fill 12,288 of the 16,384 .*layers.1.self_attn.qkv_proj"),
    (lambda server: {"policy": server.new}, "refuses policy.model.embed_tokens.weight"),
    (lambda server: {"step": 1}, "no arrays"),
    (
        lambda server: server.new | {"model.norm.weight": torch.ones(128, dtype=torch.int8)},
        r"model.norm.weight is int8\[128\], but the server holds it as float32",
    ),
    (lambda server: server.new | {"lm_head.weight": torch.ones(1000, 128)}, "lm_head.weight"),
]


@on("dense-2", "dense-2-whole")
def test_a_model_of_another_shape_is_refused_and_the_server_serves_on(server, publisher):
    for make, cause in MISFITS:
        with pytest.raises(commlib.MismatchError, match=cause):
            give(publisher, make(server))
        assert is_stale(server)
    head = {"lm_head.weight": server.new["model.embed_tokens.weight"].clone()}
    give(publisher, server.new | head)
    assert server.answers() == server.fresh


@on("dense-2", "dense-2-whole")
def test_the_names_that_torchs_wrappers_add_are_dropped(server, publisher):
    layer = "layers.1._orig_mod._checkpoint_wrapped_module"
    wrapped = {name.replace("layers.1", layer): each for name, each in server.new.items()}
    give(publisher, {"_orig_mod": {"module": wrapped}})
    assert server.answers() == server.fresh


def test_attach_refuses_a_model_that_is_published_already(server):
    with trainer() as publisher:
        publisher.publish(tensors(CONFIGS["moe"], NEW))
        with pytest.raises(commlib.MismatchError, match="does not fit .* Publish the architecture"):
            weights.attach_vllm(publisher, server.url)
        until(lambda: not publisher.subscribers())


def test_an_array_that_vllm_skips_is_reported(server, publisher, caplog):
    give(publisher, server.new | {"model.rotary_emb.inv_freq": torch.ones(16)})
    assert "does not load model.rotary_emb.inv_freq" in caplog.text
    assert server.answers() == server.fresh


def test_a_wrong_secret_or_address(server):
    with trainer(secret="another") as publisher:
        with pytest.raises(commlib.ConfigError, match="secret in COMMLIB_SECRET"):
            weights.attach_vllm(publisher, server.url)
        nowhere = f"127.0.0.1:{jobs.free_ports(1)[0]}"
        with pytest.raises(commlib.ConfigError, match=f"listens at {nowhere}.* address="):
            weights.attach_vllm(publisher, server.url, address=nowhere)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"flags": []}, "Add --weight-transfer-config"),
        ({"env": {"VLLM_SERVER_DEV_MODE": "0"}}, "with VLLM_SERVER_DEV_MODE=1"),
        ({"env": {"COMMLIB_VLLM_URL": "here"}}, "cannot call their own server at here"),
    ],
    ids=["no flag", "no routes", "own url"],
)
def test_a_server_that_was_started_wrongly(options, cure, tmp_path):
    server = Served(tmp_path, "dense-1", **options)
    try:
        with trainer() as publisher, pytest.raises(commlib.ConfigError, match=cure):
            weights.attach_vllm(publisher, server.url)
    finally:
        server.kill()


class Stranger(BaseHTTPRequestHandler):
    """Is some web server under /other, and else a guarded vLLM with data parallelism."""

    def do_GET(self):
        is_other = self.path.startswith("/other")
        self.send_response(200 if is_other or self.headers["Authorization"] == "Bearer k" else 401)
        self.end_headers()
        size = b"2" if self.path.endswith("true") else b"1"
        self.wfile.write(b"[]" if is_other else b'{"version": "0", "world_size": %b}' % size)


def test_a_wrong_url():
    with trainer() as publisher, HTTPServer(("127.0.0.1", 0), Stranger) as stranger:
        threading.Thread(target=stranger.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{stranger.server_port}"
        for wrong, key, cause in [
            (f"http://127.0.0.1:{jobs.free_ports(1)[0]}", None, "refused.* Give the URL"),
            (f"{url}/other", None, "is not vLLM. Give the URL"),
            (url, "wrong", "401.* api_key="),
            (url, "k", "--data-parallel-size"),
        ]:
            with pytest.raises(commlib.ConfigError, match=cause):
                weights.attach_vllm(publisher, wrong, api_key=key)
        stranger.shutdown()
        for wrong in ["127.0.0.1:8000", "ftp://127.0.0.1", "http://", "http://127.0.0.1:x", None]:
            with pytest.raises(commlib.UsageError, match="url must be like"):
                weights.attach_vllm(publisher, wrong)
        with pytest.raises(commlib.UsageError, match="api_key"):
            weights.attach_vllm(publisher, url, api_key="a\nb")
        assert publisher.publish({"step": 0}) == 0
