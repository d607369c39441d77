"""Starts `vllm serve` on loopback: the real one under scripts/vllm-check, and else the fake."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import jobs

HERE = Path(__file__).parent
IS_REAL = os.environ.get("REAL_VLLM") == "1"
SECRET = "the tests' secret"
FLAG = ["--weight-transfer-config", '{"backend": "commlib"}']
PROMPTS = [list(range(3, 83)), [5, 9, 200, 17]]  # the first fills two blocks of the prefix cache
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM finds its address by a route to the internet
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "COMMLIB_SECRET": SECRET,
    "PYTHONPATH": str(HERE),
}
_OPTIONS = """--served-model-name m --host 127.0.0.1 --dtype float32 --enforce-eager
    --skip-tokenizer-init --max-model-len 512 --max-num-seqs 4 --block-size 32
    --kv-cache-memory-bytes 33554432 --worker-extension-cls vllm_probe.Probe"""


def until(condition, seconds=120):
    for _ in range(50 * seconds):
        if condition():
            return
        time.sleep(1 / 50)
    raise AssertionError(f"the condition did not hold for {seconds} s")


def kill(process):
    """Ends a process that leads its own group, and all that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Server:
    def __init__(self, checkpoint, workers=1, flags=FLAG, env=None):
        self.workers, self._flags, self._env = workers, flags, env or {}
        [self.port] = jobs.free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = checkpoint.parent / f"server-{self.port}.log"
        self.start(checkpoint)

    def start(self, checkpoint):
        real, fake = Path(sys.executable).with_name("vllm"), HERE / "fake_vllm_server.py"
        command = [real] if IS_REAL else [jobs.WARM, fake]
        command += ["serve", checkpoint, "--port", self.port, *_OPTIONS.split(), *self._flags]
        roots = dict.fromkeys(["VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"], str(self.log.parent))
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                list(map(str, [*command, "--tensor-parallel-size", self.workers])),
                env=os.environ | ENVIRONMENT | roots | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # If this process is killed, the pipe closes, and the guard ends the server.
        guard = ["bash", "-c", f"read; kill -KILL -- -{self._process.pid}"]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)
        try:
            until(self._is_up, seconds=600)
        except BaseException:
            self.kill()
            raise

    def _is_up(self):
        assert self._process.poll() is None, self.log.read_text()[-5000:]
        with suppress(OSError):
            return self.call("GET", "health", seconds=5)[0] == 200

    def kill(self):
        with self._guard:
            self._guard.kill()
        kill(self._process)
        until(lambda: not self._listens())

    def _listens(self):
        with suppress(ConnectionError):
            return self.call("GET", "version")

    def call(self, method, route, body=None, seconds=120):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=seconds)
        try:
            data = None if body is None else json.dumps(body)
            connection.request(method, f"/{route}", data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")
        finally:
            connection.close()

    def _ok(self, *request):
        status, answer = self.call(*request)
        assert status == 200, answer
        return answer

    def get(self, route):
        return self._ok("GET", route)

    def post(self, route, **body):
        return self._ok("POST", route, body)

    def probe(self, method, *arguments):
        """Calls a method of `vllm_probe.Probe` on every worker."""
        return self.post("collective_rpc", method=method, args=arguments)["results"]

    def is_paused(self):
        return self.get("is_paused")["is_paused"]

    def complete(self, prompt, length):
        """Gives the greedy tokens, and their log-probabilities."""
        shown = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        [choice] = self.post(
            "v1/completions", model="m", prompt=prompt, max_tokens=length, temperature=0, **shown
        )["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def answers(self):
        return [self.complete(prompt, 4) for prompt in PROMPTS]
