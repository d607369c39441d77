"""torch's own trainers on the backend, each against one process that sees the whole batch."""

import os
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from worlds import WAYS, on_ranks, world

soak = pytest.mark.skipif(not os.environ.get("SOAK"), reason="slow; set SOAK=1")


def network(width=12):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(7, width), nn.Tanh(), nn.Linear(width, 7)) for _ in range(2)]
    return nn.Sequential(*blocks)


def batch(step):
    return torch.randn(8, 7, generator=torch.Generator().manual_seed(step))


def train(model, part=0, parts=1, steps=range(3), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in steps:
        optimizer.zero_grad()
        model(batch(step).chunk(parts)[part]).square().mean().backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def through(block, x):
    return block[2](block[1](block[0](x)))


def sharded(model, mesh, **options):
    from torch.distributed.fsdp import fully_shard

    for module in [*model, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import parallel

    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)
    return model


def mesh_of(**axes):
    return dist.init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_ddp_and_fsdp2(comm, way):
    want = train(network(8000))
    with world(comm, way):
        for options in [{}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}]:
            model = DistributedDataParallel(network(8000), bucket_cap_mb=0.1, **options)
            assert_close(train(model, comm.rank, 2), want, rtol=1e-3, atol=1e-3)
        model = sharded(network(8000), mesh_of(dp=2))
        assert_close(train(model, comm.rank, 2), want, rtol=1e-3, atol=1e-3)


@on_ranks(2)
def test_ddp_reduces_a_bucket_while_backward_goes_on(comm):
    """The first layer's backward waits, outside commlib, for the last layer's bucket."""
    reduced, seen = threading.Event(), []

    def hook(_, bucket):
        future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        return future.then(lambda done: reduced.set() or done.value()[0])

    with world(comm):
        model = DistributedDataParallel(network(300), bucket_cap_mb=0.001)
        model.register_comm_hook(None, hook)
        train(model, comm.rank, 2, range(2))  # after which DDP has cut its buckets
        reduced.clear()
        model.module[0][0].weight.register_hook(lambda _: seen.append(reduced.wait(30)))
        train(model, comm.rank, 2, range(1))
        assert seen == [True]


@on_ranks(2)
def test_ddp_with_sparse_gradients_buffers_hooks_and_uneven_inputs(comm):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    def embedded(group, hook):
        torch.manual_seed(comm.rank)
        layers = nn.Embedding(9, 16, sparse=hook is None), nn.BatchNorm1d(16), nn.Linear(16, 16)
        model = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
        if hook is powerSGD_hook.powerSGD_hook:
            model.register_comm_hook(powerSGD_hook.PowerSGDState(group, 1, 2), hook)
        elif hook is not None:
            model.register_comm_hook(group, hook)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with model.join():
            for step in range(4 + (comm.rank if hook is default_hooks.fp16_compress_hook else 0)):
                optimizer.zero_grad()
                model(torch.tensor([step, comm.rank, 8])).square().mean().backward()
                optimizer.step()
        return model.state_dict()

    with world(comm):
        gloo = dist.new_group(backend="gloo")
        for hook in (None, default_hooks.fp16_compress_hook, powerSGD_hook.powerSGD_hook):
            assert_close(embedded(dist.group.WORLD, hook), embedded(gloo, hook))


@on_ranks(4)
def test_tensor_parallelism_and_meshes_of_two_axes(comm):
    want = train(network())
    with world(comm):
        assert_close(train(tensor_parallel(network(), mesh_of(tp=4))), want)
        mesh = mesh_of(dp=2, tp=2)
        model = sharded(tensor_parallel(network(), mesh["tp"]), mesh["dp"])
        assert_close(train(model, mesh["dp"].get_local_rank(), 2), want)
        assert_close(train(sharded(network(), mesh_of(copies=2, shards=2)), comm.rank, 4), want)


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
@on_ranks(2)
def test_pipelining(comm, schedule):
    from torch.distributed import pipelining

    whole, own, loss = network(), network()[comm.rank], nn.functional.mse_loss
    loss(whole(batch(0)), batch(1)).backward()
    with world(comm):
        stage = pipelining.PipelineStage(own, comm.rank, 2, torch.device("cpu"))
        runner = getattr(pipelining, schedule)(stage, 4, loss)
        for _ in range(2):
            own.zero_grad()
            runner.step(target=batch(1)) if comm.rank else runner.step(batch(0))
    assert_close(*([p.grad for p in each.parameters()] for each in (own, whole[comm.rank])))


@on_ranks(2)
def test_checkpoints_are_saved_while_training_goes_on(comm, tmp_path):
    import torch.distributed.checkpoint as checkpoint

    folder, want = comm.broadcast(None if comm.rank else str(tmp_path)), train(network())
    with world(comm):
        model = sharded(network(), mesh_of(dp=2))
        train(model, comm.rank, 2)
        checkpoint.async_save(model.state_dict(), checkpoint_id=f"{folder}/a").result()
        saving = checkpoint.async_save(
            model.state_dict(), checkpoint_id=f"{folder}/b", process_group=dist.new_group()
        )
        train(model, comm.rank, 2)
        saving.result()
        for name in "ab":
            model = tensor_parallel(network(), mesh_of(tp=2))
            state = {key: value.zero_() for key, value in model.state_dict().items()}
            checkpoint.load(state, checkpoint_id=f"{folder}/{name}")
            assert_close(weights(model), want)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=soak)])
@on_ranks(2, deadline=600)
def test_compiled_models(comm, compiler):
    want = train(network())
    with world(comm, seconds=500):
        model = tensor_parallel(network(), mesh_of(tp=2))
        assert_close(train(torch.compile(model, fullgraph=True, backend=compiler)), want)
        model = network()
        for block in model:
            block.forward = torch.compile(partial(through, block), fullgraph=True, backend=compiler)
        assert_close(train(sharded(model, mesh_of(dp=2)), comm.rank, 2), want)
        model = torch.compile(DistributedDataParallel(network()), backend=compiler)
        assert_close(train(model, comm.rank, 2), want)


@on_ranks(2, deadline=600)
def test_collectives_in_a_graph_of_inductors(comm):
    """The graph has no arithmetic of its own, which would need the C++ compiler."""

    def step(x, whole):
        dist.all_reduce(x)
        dist.all_gather_into_tensor(whole, x)
        dist.reduce_scatter_tensor(x, whole)

    with world(comm, seconds=500):
        options = {"cpp.vec_isa_ok": False, "compile_threads": 1}  # which spare its trial builds
        compiled = torch.compile(step, fullgraph=True, options=options)
        compiled(x := torch.full((3,), comm.rank + 1.0), whole := torch.zeros(6))
        assert (x.tolist(), whole.tolist()) == ([6] * 3, [3] * 6)


def run_trainer(folder, batch_size):
    import accelerate
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (4, 8))]
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no"}
    try:
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, per_device_train_batch_size=batch_size, **options
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return trainer.model_wrapped, [*weights(model), trainer.predict(data).predictions]
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@on_ranks(2, deadline=300)
def test_transformers_trainer(comm, tmp_path):
    others = {name: value for name, value in os.environ.items() if "MPI" not in name}
    others = {name: value for name, value in others.items() if not name.startswith("PMI")}
    with mock.patch.dict(os.environ, others, clear=True):  # so that it sees no launcher
        alone, want = run_trainer(tmp_path, 4)
    with mock.patch.dict(os.environ), world(comm):  # accelerate adds variables
        model, got = run_trainer(tmp_path, 2)
    assert model.process_group.name() == "commlib" and not hasattr(alone, "process_group")
    assert_close(got, want, rtol=1e-4, atol=1e-5)
