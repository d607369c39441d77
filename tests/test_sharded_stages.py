"""Stages under FSDP2 and tensor parallelism train as the whole model does in one process."""

import copy
import os

import jobs
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import commlib
from commlib.pipeline import Runner

WORDS, WIDTH = 11, 4  # the words do not divide by the ranks
TIED = [("embedding.weight", "head.weight")]


def stages_of(count):
    torch.manual_seed(0)
    stages = [nn.Sequential() for _ in range(count)]
    stages[0].embedding = nn.Embedding(WORDS, WIDTH)
    for stage in stages:
        stage.norm, stage.up, stage.bend = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8), nn.Tanh()
        stage.down = nn.Linear(8, WIDTH)
    stages[-1].head = nn.Linear(WIDTH, WORDS, bias=False)
    stages[-1].head.weight.data.copy_(stages[0].embedding.weight)
    return nn.Sequential(*stages).double()


def cut_tensors(part, mesh, ends):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if "embedding" in ends and hasattr(part, "embedding"):
        plan["embedding"] = RowwiseParallel(input_layouts=Replicate())
    if "head" in ends and hasattr(part, "head"):
        plan["head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(part, mesh, plan)


def cut_fully(part, mesh):
    fully_shard(part.up, mesh=mesh)
    fully_shard(part, mesh=mesh)


def loss(logits, labels):
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


def whole_of(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check(stages, cut, replicas=None):
    whole = stages_of(stages.world_size)
    part = copy.deepcopy(whole[stages.rank])
    whole[-1].head.weight = whole[0].embedding.weight
    cut(part)
    runner = Runner(stages, part, loss=loss, tied=TIED, replicas=replicas)
    optimizers = [torch.optim.SGD(each.parameters(), 0.5, foreach=False) for each in (part, whole)]
    for _ in range(2):
        for _ in range(2):  # gradients add up over calls
            inputs, labels = zip(*(torch.randint(WORDS, (2, 1, n)) for n in (3, 5, 2, 4)))
            labels[1].fill_(-100)
            data = inputs, labels, [(each >= 0).sum() for each in labels]
            expected = loss(whole(torch.cat(inputs, 1)), torch.cat(labels, 1))
            expected.backward()
            own = slice(replicas.rank, None, replicas.world_size) if replicas else slice(None)
            assert_close(runner.evaluate(*(each[own] for each in data)), expected)
            assert_close(runner.step(*(each[own] for each in data)), expected)
        assert_close(runner.clip_grad_norm(0.1), nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
        for name, parameter in part.named_parameters():
            answer = whole[stages.rank].get_parameter(name)
            assert_close(whole_of(parameter.grad), answer.grad, msg=lambda text, n=name: n + text)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return runner, part


def on_four_ranks(comm):
    two = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    axes, alone = comm.mesh(outer=2, inner=2), comm.split(comm.rank)
    for ends in [], ["head"], ["embedding", "head"]:
        check(axes["outer"], lambda part, ends=ends: cut_tensors(part, two["inner"], ends))
    check(alone, lambda part: cut_tensors(part, two["inner"], ["head"]), axes["outer"])
    check(axes["outer"], lambda part: cut_fully(part, two["inner"]))  # both with the same data
    runner, part = check(axes["outer"], lambda part: cut_fully(part, two["inner"]), axes["inner"])
    check(alone, lambda part: cut_fully(part, two), comm)
    check(alone, lambda part: cut_fully(part, two["inner"]), axes["inner"])

    def both(part):
        cut_tensors(part, two["inner"], ["embedding", "head"])
        cut_fully(part, two["outer"])

    check(alone, both, axes["outer"])

    words = [torch.zeros(1, 2, dtype=torch.long)] * (1 + axes["inner"].rank)
    with pytest.raises(commlib.UsageError, match="FSDP needs all of them"):
        runner.step(words, words)
    with pytest.raises(commlib.UnsupportedType, match=r"DTensor.*\.to_local\(\)"):
        comm.send(part.state_dict(), comm.rank)
    cut_tensors(part := stages_of(1)[0], two["inner"], [])
    with pytest.raises(commlib.UsageError, match="each have a mesh of its own"):
        Runner(alone, part, replicas=axes["inner"])

    output = part[:-1](words[0])
    assert type(output).__name__ == "AsyncCollectiveTensor"
    assert_close(comm.sendrecv(output, comm.rank, comm.rank), stages_of(1)[0][:-1](words[0]))


@pytest.mark.job
@pytest.mark.parametrize("backend", ["torch", "mpi"] if jobs.SOAK else ["torch"])
def test_sharded_stages(backend):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_ports(1)[0])}
    env |= {"COMMLIB_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    launch = jobs.under_torchrun if backend == "torch" else jobs.under_mpirun
    result = jobs.run(launch(4, __file__, python=jobs.WARM), env, deadline=300)
    assert result.code == 0, result.output


if __name__ == "__main__":
    with commlib.init(timeout=100) as world:
        os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.world_size))
        torch.distributed.init_process_group("gloo")
        on_four_ranks(world)
        world.barrier()
    torch.distributed.destroy_process_group()
