"""Whole jobs on the backend. The other files here run under mpirun."""

import json
import os
import re
import sys

import jobs
import pytest
import torch
import torch.distributed as dist
from worlds import on_ranks, world

import commlib

PAGE = (jobs.ROOT / "docs" / "torch-backend.md").read_text()
SCRIPTS = dict(re.findall(r"(?ms)^```python\n# (\w+)\.py\n(.*?)^```", PAGE))
IMPORT = "import commlib.torch_backend"
soak = pytest.mark.skipif(not os.environ.get("SOAK"), reason="slow; set SOAK=1")


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
@on_ranks(2)
def test_the_pages_scripts_give_gloos_losses(comm, name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ours, gloos = [], []
    exec(SCRIPTS[name], {"print": ours.append})
    # torch may deadlock if DDP is the last to let go of gloo's group, as DDP keeps the GIL.
    held, destroy = [], dist.destroy_process_group
    monkeypatch.setattr(
        dist, "destroy_process_group", lambda: held.append(dist.group.WORLD) or destroy()
    )
    exec(SCRIPTS[name].replace(IMPORT, "").replace('"commlib"', '"gloo"'), {"print": gloos.append})
    monkeypatch.undo()
    held.clear()
    assert ours == gloos and len(set(ours)) == 5


@on_ranks(2)
def test_the_pages_error_is_the_real_one(comm):
    printed = []
    exec(SCRIPTS["mismatch"], {"print": printed.append})
    assert comm.rank or f"```text\n{printed[0]}\n```" in PAGE


@on_ranks(2)
def test_options_come_from_the_environment(comm, monkeypatch):
    monkeypatch.setenv("COMMLIB_MAX_MESSAGE_BYTES", "2000")
    with world(comm), pytest.raises(commlib.UsageError, match="max_message_bytes"):
        dist.all_reduce(torch.ones(501))
    monkeypatch.setenv("COMMLIB_MAX_MESSAGE_BYTES", "many")
    with pytest.raises(commlib.ConfigError, match="COMMLIB_MAX_MESSAGE_BYTES"):
        dist.init_process_group("commlib", store=dist.HashStore(), rank=0, world_size=1)
    dist.distributed_c10d._world.group_count = 0  # which a failed start leaves at 1


@on_ranks(2)
def test_ranks_that_are_not_mpiruns_go_over_gloo(comm, tmp_path):
    store = comm.broadcast(None if comm.rank else f"file://{tmp_path}/store")
    dist.init_process_group("commlib", store, rank=1 - comm.rank, world_size=2)
    try:
        dist.broadcast(x := torch.tensor(comm.rank), 0)
        assert (x, dist.group.WORLD.comm.backend) == (1, "torch")
    finally:
        dist.destroy_process_group()


@pytest.mark.job
def test_a_script_with_no_launcher_is_told_how_to_start(tmp_path):
    result = jobs.run([jobs.WARM, jobs.script(tmp_path, SCRIPTS["ddp"])])
    assert result.code and "commlib run -n 2" in result.output, result.output


@pytest.mark.job
def test_torchrun_with_a_trace_and_no_destroy(tmp_path, full_exit):
    source = f"""
        import torch, torch.distributed as dist
        if torch.__version__ < (2, 14):
            {IMPORT}

        dist.init_process_group("commlib")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(torch.full((2,), 1.0 + dist.get_rank())).sum().backward()
        assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
        dist.reduce_scatter(torch.ones(1), [torch.ones(1)] * 2)
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: None)
    """
    command = jobs.under_torchrun(2, jobs.script(tmp_path, source), python=jobs.WARM)
    result = jobs.run(command, {"COMMLIB_TRACE": str(tmp_path / "trace")})
    assert result.code == 0 and "Error" not in result.output, result.output
    merged = tmp_path / "merged.json"
    result = jobs.run([sys.executable, "-m", "commlib", "trace", tmp_path / "trace", "-o", merged])
    assert "Other calls that did not finish: none" in result.output
    events = json.loads(merged.read_text())["traceEvents"]
    for rank in range(2):
        names = {event["name"] for event in events if event["pid"] == rank}
        assert names >= {"ibroadcast", "iall_gather", "iall_reduce", "reduce_scatter"}


@pytest.mark.job
@pytest.mark.parametrize("shares", ["true", pytest.param("false", marks=soak)])
def test_mp_spawn_names_a_dead_rank_long_before_the_timeout(tmp_path, shares, full_exit):
    source = f"""
        import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
        {IMPORT}

        def main(rank):
            address = "tcp://127.0.0.1:" + sys.argv[1]
            dist.init_process_group("commlib", address, rank=rank, world_size=3)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(600, 600))
            try:
                for step in range(9):
                    loss = model(torch.ones(600)).sum()
                    if (rank, step) == (1, 3):
                        os.kill(os.getpid(), 9)
                    loss.backward()
            except RuntimeError as error:
                sys.stdout.write(f"survivor {{rank}}: {{str(error).splitlines()[0]}}\\n")
            dist.destroy_process_group()

        if __name__ == "__main__":
            ranks = mp.spawn(main, nprocs=3, join=False).processes
            print("codes", [each.join() or each.exitcode for each in ranks])
    """
    command = [jobs.WARM, jobs.script(tmp_path, source), *jobs.free_ports(1)]
    output = jobs.run(command, {"COMMLIB_SHARED_MEMORY": shares}, deadline=240).output
    assert "codes [0, -9, 0]" in output, output
    for rank in (0, 2):
        assert re.search(rf"survivor {rank}: .*rank 1\b.*(died|lost|gone)", output), output
