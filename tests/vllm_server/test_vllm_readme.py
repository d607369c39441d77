"""The README's trainer updates a server that has the README's variable and flag."""

import shlex

import jobs
import pytest
from test_docs import FOR_VLLM, blocks, files_of
from vllm_checkpoints import CONFIGS, save, tensors
from vllm_servers import Server

README = jobs.ROOT / "README.md"


@pytest.mark.job
def test_the_readmes_trainer_updates_the_readmes_server(tmp_path):
    (command,) = [block for block in blocks(README, "sh") if "vllm serve" in block]
    variable, _, _, model, *flags = shlex.split(command.replace("\\\n", ""))
    name, value = variable.split("=")
    env = {"VLLM_SERVER_DEV_MODE": "", "COMMLIB_SECRET": ""} | {name: value}
    checkpoint = save(tmp_path / "model", CONFIGS["dense"], tensors(CONFIGS["dense"], 0))
    server = Server(checkpoint, flags=flags, env=env)
    try:
        code = files_of(README)[FOR_VLLM].replace(model, str(checkpoint))
        script = jobs.script(tmp_path, code.replace("http://127.0.0.1:8000", server.url))
        result = jobs.run([jobs.WARM, script], {"HF_HUB_OFFLINE": "1", "COMMLIB_DEVICE": "cpu"})
        assert result.code == 0, result.output
        assert server.get("weight_info")["weight_version"] == "1"
    finally:
        server.kill()
