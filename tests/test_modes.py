"""The frameworks' scoped modes, and their function transforms."""

import os
import threading

import jobs
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import commlib
from commlib import autograd, sequence

on_two = pytest.mark.ranks(2, backends=["local", "mpi", "torch"], deadline=60)
SIZES = 3, 300_000


def elsewhere(request):
    results = []
    thread = threading.Thread(target=lambda: results.append(request.wait()))
    thread.start()
    thread.join()
    return results[0]


def completing(comm, start, scope, obj):
    """Starts in `scope` and ends outside it, and the other way round. Gives both results."""
    peer = 1 - comm.rank
    for wait in commlib.Request.wait, elsewhere:
        with scope():
            inside = start(peer)
        outside = start(peer)
        comm.barrier()
        for _ in range(2):
            comm.send(obj, peer)
        first = wait(inside)
        with scope():
            yield first, wait(outside)


@on_two
def test_torch_modes_are_those_at_the_start(comm):
    for size in SIZES:
        x = torch.arange(float(size))
        for inside, outside in completing(comm, comm.irecv, torch.inference_mode, [x]):
            assert inside[0].is_inference() and not outside[0].is_inference()
        for inside, outside in completing(comm, comm.irecv, lambda: torch.device("meta"), x):
            assert torch.equal(inside, x) and torch.equal(outside, x)
        with torch.inference_mode():
            inside = comm.iall_reduce([x])
        outside = comm.iall_reduce([x])
        assert inside.wait()[0].is_inference()
        with torch.inference_mode():
            assert not outside.wait()[0].is_inference()


@pytest.mark.ranks(2, backends=["mpi", "torch"], deadline=60)
def test_from_tree_runs_in_the_modes_at_the_start(comm):
    class Probe:
        pass

    def look(_):
        return torch.is_grad_enabled(), torch.empty(0).device.type

    commlib.register(Probe, to_tree=lambda _: np.ones(300_000), from_tree=look)
    for seen in completing(comm, comm.irecv, torch.no_grad, Probe()):
        assert seen == ((False, "cpu"), (True, "cpu"))
    for seen in completing(comm, comm.irecv, lambda: torch.device("meta"), Probe()):
        assert seen == ((True, "meta"), (True, "cpu"))


@on_two
def test_jax_keeps_the_64_bit_mode_of_the_start(comm):
    import jax

    peer = 1 - comm.rank
    for size in SIZES:
        x = np.full(size, 2**40 + 1)
        with jax.enable_x64():
            coming, total = comm.irecv(peer, framework="jax"), comm.iall_reduce(jax.device_put(x))
        refused = comm.irecv(peer, tag=1, framework="jax")
        comm.barrier()
        comm.send(x, peer)
        comm.send(x, peer, tag=1)
        assert np.array_equal(elsewhere(coming), x) and np.array_equal(total.wait(), 2 * x)
        with jax.enable_x64(), pytest.raises(commlib.UnsupportedType, match="narrow int64"):
            refused.wait()
        assert np.array_equal(comm.recv(peer, tag=1), x)


@pytest.mark.job
def test_jax_keeps_the_default_device_of_the_start(tmp_path):
    source = """
        import jax, numpy as np, commlib

        first, second = jax.devices("cpu")
        with commlib.init() as comm:
            peer = 1 - comm.rank
            for size in 3, 300_000:
                with jax.default_device(second):
                    inside = comm.irecv(peer, framework="jax")
                outside = comm.irecv(peer, framework="jax")
                comm.barrier()
                for _ in range(2):
                    comm.send(np.ones(size, np.float32), peer)
                assert inside.wait().device == second
                with jax.default_device(second):
                    assert outside.wait().device == first
                assert comm.all_reduce(inside.wait()).device == second
    """
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
    command = jobs.under_mpirun(2, jobs.script(tmp_path, source))
    result = jobs.run(command, {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"})
    assert result.code == 0, result.output


@pytest.mark.ranks(2, backends=["mpi", "torch"], deadline=60)
def test_transforms_that_would_lose_a_derivative_are_refused(comm):
    import jax

    x, own, layout = torch.ones(2, 2), comm.rank, sequence.Layout(comm, 4)
    calls = [
        lambda x: comm.sendrecv({"x": x}, own, own)["x"],
        comm.all_reduce,
        lambda x: comm.all_gather(x, dim=0),
        lambda x: autograd.sendrecv(comm, x, own, own),
        lambda x: autograd.all_reduce(comm, x),
        lambda x: autograd.all_gather(comm, x, dim=0),
        lambda x: autograd.reduce_scatter(comm, x),
        lambda x: autograd.all_to_all(comm, [x, x])[0],
        lambda x: layout.gather(x, dim=0),
    ]

    def dual(call):
        with forward_ad.dual_level():
            return call(forward_ad.make_dual(x, x))

    for call in calls:
        for transform in (
            dual,
            lambda call: torch.func.jvp(call, (x,), (x,)),
            lambda call: torch.func.grad(lambda x: call(x).sum())(x),
            lambda call: torch.func.vmap(call)(x[None]),
        ):
            with pytest.raises(commlib.CommError, match="dual tensor|torch.func"):
                transform(call)
    for transform in jax.grad, jax.jit, jax.vmap:
        with pytest.raises(commlib.UnsupportedType, match="tracer"):
            transform(lambda x: comm.all_reduce(x).sum())(jax.numpy.ones(2))
    assert comm.all_reduce(1) == 2
