"""A fake of `vllm serve`: the routes that commlib and the tests use, and a process a worker.

A token depends on the weights, and on the weights from which its prefix was cached.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import fake_vllm
import torch
import torch.distributed as dist
from safetensors.torch import load_file

sys.modules.update(fake_vllm.modules())
from vllm_probe import Probe  # noqa: E402

WORKER_ROUTES = [
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "start_weight_update",
    "update_weights",
]


class Worker(Probe):
    def __init__(self, options, engine):
        weights = load_file(options.checkpoint / "model.safetensors")
        config = json.loads((options.checkpoint / "config.json").read_text())
        self._model = fake_vllm.Model(config, {name: each.shape for name, each in weights.items()})
        self._model.load_cold(weights.items())
        settings = SimpleNamespace(model_config=SimpleNamespace(enable_sleep_mode=options.sleeps))
        cpu, self._is_updating = torch.device("cpu"), False
        self.weight_transfer_engine = engine and engine(None, settings, cpu, self._model)

    def init_weight_transfer_engine(self, init_info):
        if (engine := self.weight_transfer_engine) is None:
            raise RuntimeError("Weight transfer not configured.")
        engine.init_transfer_engine(engine.parse_init_info(init_info))

    def shutdown_weight_transfer_engine(self):
        self.weight_transfer_engine.shutdown()

    def _expect(self, is_updating):
        if self._is_updating != is_updating:
            raise RuntimeError(f"a weight update is {'not' if is_updating else 'already'} active")
        self._is_updating = False

    def start_weight_update(self):
        if not self._is_updating:
            self.weight_transfer_engine.start_weight_update()
        self._expect(False)
        self._is_updating = True

    def update_weights(self, update_info):
        self._expect(True)
        self.weight_transfer_engine.update_weights(update_info)
        self._is_updating = True

    def finish_weight_update(self):
        self._expect(True)
        self.weight_transfer_engine.finish_weight_update()

    def step(self):
        return self._model()


def work(rank, options, engine, pipe, port):
    size = options.tensor_parallel_size
    store = dist.FileStore(str(options.checkpoint.parent / f"store-{port}"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    vars(fake_vllm.WORLD).update(rank=rank, world_size=size, cpu_group=dist.group.WORLD)
    worker = Worker(options, engine)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(worker, method)(*arguments)))
        except Exception as error:
            pipe.send((f"Worker failed with error '{error}'", None))


class Core:
    """Does one thing at a time, as vLLM's engine core does."""

    def __init__(self, options, engine):
        self._options, self._pipes, self._turn = options, [], threading.Condition()
        self._is_paused, self._version, self._cache = False, "default", {}
        context, name = multiprocessing.get_context("fork"), f"{options.port}-{os.getpid()}"
        for rank in range(options.tensor_parallel_size):
            own, theirs = context.Pipe()
            context.Process(target=work, args=(rank, options, engine, theirs, name)).start()
            self._pipes.append(own)
        self._ask("step")

    def _ask(self, method, *arguments):
        for pipe in self._pipes:
            pipe.send((method, arguments))
        errors, results = zip(*[pipe.recv() for pipe in self._pipes])
        for error in filter(None, errors):
            raise RuntimeError(error)
        return results

    def complete(self, prompt, max_tokens, **_):
        tokens, logprobs = [], []
        for _ in range(max_tokens):
            with self._turn:
                self._turn.wait_for(lambda: not self._is_paused)
                weights = self._ask("step")
                cached = self._cache.setdefault(tuple(prompt[:32]), weights)
            number = hash((weights, cached, *prompt, *tokens))
            tokens.append(number % 1000)
            logprobs.append(-(number % 9973) / 1000)
            time.sleep(0.001)  # for the other threads to take their turn
        return {"choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}]}

    def answer(self, route, query, body):
        """Gives None for a route that the server does not have."""
        if route in ("health", "version"):
            return {"version": "0.36.0"}
        if route == "v1/completions":
            return self.complete(**body)
        if os.environ.get("VLLM_SERVER_DEV_MODE") != "1":
            return None
        if route == "get_world_size":
            return {"world_size": len(self._pipes)}
        with self._turn:
            if route in ("pause", "resume"):
                self._is_paused = route == "pause"
                if self._is_paused and query.get("clear_cache") != "false":
                    self._cache.clear()
                self._turn.notify_all()
            elif route in WORKER_ROUTES:
                self._ask(route, *body.values())
            elif route == "finish_weight_update":
                self._ask(route)
                self._version = body.get("weight_version", self._version)
            elif route == "collective_rpc":
                return {"results": self._ask(body["method"], *body["args"])}
            elif route not in ("is_paused", "weight_info"):
                return None
            return {"is_paused": self._is_paused, "weight_version": self._version}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        url, data = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            request = url.path[1:], dict(parse_qsl(url.query)), json.loads(data or "{}")
            answer = self.server.core.answer(*request)
            status, answer = (404, {"detail": "Not Found"}) if answer is None else (200, answer)
        except RuntimeError as error:
            status, answer = 500, {"error": {"message": str(error)}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int)
    parser.add_argument("--tensor-parallel-size", type=int)
    parser.add_argument("--weight-transfer-config", type=json.loads)
    parser.add_argument("--enable-sleep-mode", action="store_true", dest="sleeps")
    options, engine = parser.parse_known_args(sys.argv[2:])[0], None
    for entry in entry_points(group="vllm.general_plugins", name="commlib"):
        entry.load()()
    if options.weight_transfer_config:
        module, name = fake_vllm.ENGINES[options.weight_transfer_config["backend"]]
        engine = getattr(importlib.import_module(module), name)
    core = Core(options, engine)
    server = ThreadingHTTPServer(("127.0.0.1", options.port), Handler)
    server.core = core
    server.serve_forever()


if __name__ == "__main__":
    main()
