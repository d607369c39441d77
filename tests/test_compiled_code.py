"""commlib's calls inside torch.compile and beside jax.jit give what they give uncompiled."""

import sys
from functools import partial

import jobs
import numpy as np
import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import commlib
from commlib import autograd, sequence
from commlib.pipeline import Runner, Stage

on_processes = pytest.mark.ranks(2, backends=["mpi", "torch"], deadline=240)


def plain_calls(comm):
    peer, first = 1 - comm.rank, comm.rank == 0

    def blocking(x):
        comm.send({"x": x}, peer)
        comm.send(x * 2, peer)
        rows = comm.probe(peer)["x"].shape[0]
        return comm.recv(peer)["x"] * rows + comm.recv_any(out=torch.empty_like(x))[1]

    def requests(x):
        coming, other = comm.irecv(peer), comm.irecv_any(tag=1)
        commlib.wait_all([comm.isend(x, peer), comm.isend(x, peer, tag=1)])
        done, _ = commlib.wait_any([coming])
        return done[0].wait() * coming.done() + other.wait()[1] * comm.irecv(0, tag=2).cancel()

    def channel(x):
        if first:
            return comm.send_channel(1, like=x).send(x) or x
        return comm.recv_channel(0).recv(out=torch.empty_like(x))

    def in_place(x):
        comm.all_reduce([x], out=[x])
        return x

    def groups(x):
        with comm.split(0) as group, comm.mesh(dp=2) as mesh, comm.using(direct=False):
            comm.barrier()
            return group.all_reduce(x) + mesh["dp"].all_reduce(x) * (comm.stats() is not None)

    def stages(x):
        stage = Stage(comm)
        stage.send_forward(x)
        came = stage.recv_forward()
        return stage.recv_backward() if first else stage.send_backward(came * 2) or came

    return [
        blocking,
        requests,
        channel,
        in_place,
        groups,
        stages,
        lambda x: comm.sendrecv(x, peer, peer, out=x),
        lambda x: comm.broadcast(out=x),
        lambda x: comm.iall_reduce(x).wait(),
        lambda x: comm.reduce(x) if first else comm.reduce(x) or x,
        lambda x: comm.reduce_scatter(x),
        lambda x: comm.all_gather(x, dim=0),
        lambda x: comm.gather(x)[1] if first else comm.gather(x) or x,
        lambda x: comm.scatter([x, -x] if first else None),
        lambda x: sum(comm.all_to_all([x, x * x])),
    ]


def differentiable_calls(comm):
    peer, attend = 1 - comm.rank, sequence.wrap_attention(scaled_dot_product_attention)

    def blocking(x):
        autograd.send(comm, x, peer)
        return autograd.recv(comm, peer)

    def requests(x):
        coming = autograd.irecv(comm, peer)
        autograd.isend(comm, {"x": x}, peer).wait()
        return coming.wait()["x"]

    def attention(x):
        layout, q = sequence.Layout(comm, 8), x.view(1, 3, 4, 2)
        return attend(layout, q, q * 2, q + layout.positions(like=x)[:, None], is_causal=True)

    def tokens(x):
        layout = sequence.Layout(comm, 8)
        whole = layout.gather(x, dim=0)
        return sequence.token_mean(layout, layout.shard(whole.flip(0), dim=0), dim=0)

    def images(x):
        layout = sequence.Layout(comm, 8)
        exchange = sequence.ImageExchange(layout, torch.arange(8)[None] > 3, [1, 3])
        return exchange.merge(x[None], x[: 1 + 2 * comm.rank] * 3)

    return [
        blocking,
        requests,
        attention,
        tokens,
        images,
        lambda x: autograd.sendrecv(comm, x, peer, peer),
        lambda x: autograd.all_reduce(comm, x),
        lambda x: autograd.all_gather(comm, x, dim=1),
        lambda x: autograd.reduce_scatter(comm, x),
        lambda x: sum(autograd.all_to_all(comm, [x, x * x])),
    ]


def values_and_gradients(comm, compile, calls):
    found = []
    for call in calls:

        def block(x, call=call):
            return call(x.sin()).cos().sum()

        def step(x, block=block):
            with autograd.Tape() as tape:
                loss = block(x)
                tape.backward(loss if loss.requires_grad else x.sum())
            return loss

        torch.compiler.reset()
        for run in partial(step, block=compile(block)), compile(step):
            for seed in range(2):  # the second call must communicate again
                generator = torch.Generator().manual_seed(2 * seed + comm.rank)
                x = torch.randn(4, 6, generator=generator, dtype=torch.float64)
                x.requires_grad_()
                found.append([run(x).detach(), x.grad])
    return found


@pytest.mark.ranks(2, backends=jobs.MPI_UNLESS_SOAK, deadline=400)
def test_every_call_is_a_graph_break(comm):
    traced = set()

    def note_sources(graph, inputs):
        traced.update(node.meta.get("stack_trace", "") for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    calls = [lambda x, call=call: call(x.detach().clone()) for call in plain_calls(comm)]
    calls += differentiable_calls(comm)
    found = values_and_gradients(comm, torch.compile(backend=note_sources), calls)
    assert_close(found, values_and_gradients(comm, lambda function: function, calls))
    assert any(".cos()" in trace for trace in traced)
    for package in "runtime", "wire", "collectives", "autograd", "arrays":
        assert not any(f"commlib/{package}/" in trace for trace in traced)


@on_processes
def test_a_full_graph_is_refused_and_nothing_is_sent(comm):
    x = torch.ones(4, 6)
    for call in plain_calls(comm) + differentiable_calls(comm):
        torch.compiler.reset()
        with pytest.raises(torch._dynamo.exc.TorchDynamoException):
            torch.compile(lambda x, call=call: call(x + 1), backend="eager", fullgraph=True)(x)
    assert comm.stats().messages_sent == 0


@pytest.mark.ranks(2, backends=["torch"], deadline=400)
def test_with_inductor(comm):
    """Inductor reuses buffers, and so must see what a call writes in place."""
    plain, differentiable = plain_calls(comm), differentiable_calls(comm)

    def mixed(x):
        y = plain[3](plain[1](x.detach() * 2)) + 1
        return differentiable[2](differentiable[1](x * y))

    # Probing for vector instructions, and a pool of compilers, each start several interpreters.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        found = values_and_gradients(comm, torch.compile, [mixed])
    assert_close(found, values_and_gradients(comm, lambda function: function, [mixed]))


@on_processes
def test_a_compiled_stage_and_a_compiled_training_step(comm):
    def stages():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))

    whole, inputs = stages(), [torch.randn(rows, 4) for rows in (2, 5, 3)]
    expected = sum(whole(x).sum() for x in inputs) / 3
    expected.backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
    compile = partial(torch.compile, backend="aot_eager")

    def train(part):
        runner = Runner(comm, part, loss=torch.sum)
        return runner.step(inputs) * 1, runner.clip_grad_norm(0.1), runner.evaluate(inputs)

    for run in lambda part: train(compile(part)), compile(train):
        part = stages()[comm.rank]
        assert_close(run(part), (expected, norm, expected))
        assert_close(part[0].weight.grad, whole[comm.rank][0].weight.grad)


@pytest.mark.job
@pytest.mark.parametrize("first", ["pass", "import torch._dynamo"])
def test_commlib_imports_no_torch_and_either_may_come_first(first, tmp_path):
    source = f"""
        import sys
        {first}
        had_torch = "torch" in sys.modules
        import commlib
        assert ("torch" in sys.modules) == had_torch
        import torch

        with commlib.init("local") as comm:
            double = torch.compile(lambda x: comm.sendrecv(x * 2, 0, 0) + 1, backend="eager")
            assert [double(torch.tensor(n)).item() for n in (1, 2)] == [3, 5]
        assert torch._dynamo.utils.counters["frames"]["total"] == 2
    """
    python = sys.executable if first == "pass" else jobs.WARM
    result = jobs.run([python, jobs.script(tmp_path, source)])
    assert result.code == 0, result.output


@on_processes
def test_both_ways_to_use_jax_jit(comm):
    import jax
    from jax.experimental import io_callback

    def gradient(weight, x):
        return jax.grad(lambda weight: jax.numpy.tanh(x @ weight).mean())(weight)

    def update(weight, grad):
        return weight - 0.5 * grad

    def split(weight, x):
        return jax.jit(update)(weight, comm.all_reduce(jax.jit(gradient)(weight, x), op="mean"))

    @jax.jit
    def whole(weight, x):
        grad = gradient(weight, x)
        mean = io_callback(partial(comm.all_reduce, op="mean"), grad, grad, ordered=True)
        return update(weight, mean)

    batch = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    for step in split, whole:
        weight = expected = jax.numpy.ones(3)
        for _ in range(3):
            weight = step(weight, batch[comm.rank])
            expected = update(expected, gradient(expected, batch))
        jax.effects_barrier()
        np.testing.assert_allclose(weight, expected, rtol=1e-5)
