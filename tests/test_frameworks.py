"""NumPy, torch and JAX arrays on the host, any to any."""

import numpy as np
import pytest
import torch

import commlib
from commlib.testing.conformance.samples import DTYPES, assert_same, noise

FRAMEWORKS = ["numpy", "torch", "jax"]


def holds(framework, dtype):
    if framework == "jax":
        return dtype.name not in ("int64", "uint64", "float64", "complex128")
    return framework == "numpy" or hasattr(torch, dtype.name)


def make(framework, array):
    if framework == "torch":
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        if array.size:
            raw = torch.from_numpy(array.flatten().view(np.uint8))
            tensor.view(-1).view(torch.uint8).copy_(raw)
        return tensor
    if framework == "jax":
        import jax

        return jax.device_put(array.copy())
    return array.copy()


def check(got, framework, array):
    assert type(got) is type(make(framework, array))
    if framework == "torch":
        assert got.dtype == getattr(torch, array.dtype.name) and not got.requires_grad
        raw = got.reshape(-1).clone().view(torch.uint8).numpy() if array.size else b""
        got = np.frombuffer(raw, array.dtype).reshape(got.shape)
    assert_same(np.asarray(got), array)


def exchange(comm, obj, **options):
    comm.send(obj, 1 - comm.rank)
    return comm.recv(1 - comm.rank, **options)


@pytest.mark.ranks(2)
def test_every_dtype_from_any_framework_to_any(comm):
    for dtype in DTYPES:
        arrays = [noise(0, shape, dtype) for shape in [(), (1, 0, 2), (2, 3), (66_000,)]]
        able = [framework for framework in FRAMEWORKS if holds(framework, dtype)]
        for source in able:
            sent = [make(source, array) for array in arrays]
            check(exchange(comm, sent[2]), source, arrays[2])
            mixed = exchange(comm, [sent[0], arrays[2], sent[2]])
            for got, framework, index in zip(mixed, (source, "numpy", source), (0, 2, 2)):
                check(got, framework, arrays[index])
            for target in able:
                for got, array in zip(exchange(comm, sent, framework=target), arrays, strict=True):
                    check(got, target, array)
                if target != "jax":
                    out = [make(target, np.zeros_like(array)) for array in arrays]
                    exchange(comm, sent[0], out=out[0])
                    check(out[0], target, arrays[0])
                    for got, array in zip(exchange(comm, sent, out=out), arrays, strict=True):
                        check(got, target, array)


@pytest.mark.ranks(2)
def test_torch_layouts(comm):
    for side in (3, 100):
        base = torch.tensor(np.random.default_rng(0).normal(size=(2, 4, side, side)))
        wave = torch.complex(base, base + 1)
        views = [base.mT, base[:, ::2, 1], base[0, 0, 0].expand(side * 9, side), base[1, 1, 1, 1:2]]
        views += [base.contiguous(memory_format=torch.channels_last), base.view(-1)[::7][:1]]
        views += [wave.conj(), wave.conj().imag, torch._neg_view(base), wave.conj().mT]
        for view in views:
            for got in (exchange(comm, view), exchange(comm, [view])[0]):
                assert got.tolist() == view.tolist() and got.is_contiguous()
        table = torch.zeros(side * side * 8, 3, dtype=torch.float64)
        exchange(comm, base.view(-1), out=table[:, 1])
        assert torch.equal(table[:, 1], base.view(-1)) and not table[:, ::2].any()
        assert base.untyped_storage().resizable()


@pytest.mark.ranks(2)
def test_parameters_travel_without_history_and_can_be_filled(comm):
    for size in (4, 50_000):
        weight = torch.nn.Parameter(torch.zeros(size))
        got = exchange(comm, weight + 1)
        assert type(got) is torch.Tensor and got.grad_fn is None and not got.requires_grad
        loss = (weight * weight).sum()
        assert exchange(comm, got, out=weight) is weight and weight.requires_grad
        assert (weight == 1).all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            frozen = torch.zeros(size)
        assert (exchange(comm, got, out=frozen) == 1).all()


@pytest.mark.ranks(2)
def test_channels_in_every_framework(comm):
    for framework in FRAMEWORKS:
        for size in (3, 50_000):
            arrays = [noise(i, size, np.int32) for i in range(4)]
            if comm.rank == 0:
                tx = comm.send_channel(1, like=make(framework, arrays[0]))
                for array in arrays:
                    tx.send(make(framework, array))
                continue
            rx, out = comm.recv_channel(0), torch.zeros(size, dtype=torch.int32)
            for first, second in (arrays[:2], arrays[2:]):
                check(rx.recv(), framework, first)
                version = out._version
                check(rx.recv(out=out), "torch", second)
                assert out._version > version


@pytest.mark.ranks(2)
def test_tied_weights_travel_once_and_arrive_shared(comm):
    weight = torch.arange(100_000.0)
    state = {"embed": weight.detach(), "head": weight.detach()}
    got = exchange(comm, state)
    assert comm.stats().bytes_sent == weight.nbytes
    assert got["embed"].data_ptr() == got["head"].data_ptr() and torch.equal(got["head"], weight)
    apart = exchange(comm, state, out={key: torch.zeros(100_000) for key in state})
    assert torch.equal(apart["embed"], weight) and torch.equal(apart["head"], weight)
    with pytest.raises(commlib.MismatchError, match=r'"embed"\] shares memory with out\["head'):
        exchange(comm, {"embed": weight, "head": weight + 1}, out=got)
    assert comm.recv(1 - comm.rank)["head"][0] == 1
    assert torch.equal(got["head"], weight)
    assert exchange(comm, {"embed": weight + 2, "head": weight + 2}, out=got)["head"][0] == 2


@pytest.mark.ranks(2)
def test_inexact_conversions_and_odd_arrays_are_refused(comm):
    import jax

    peer = 1 - comm.rank
    comm.send({"ids": np.array([2**40])}, peer)
    for options, error, text in [
        ({"framework": "jax"}, commlib.UnsupportedType, r'\["ids"\].*narrow int64'),
        ({"framework": "tensorflow"}, commlib.UsageError, "framework must be"),
        ({"device": "gpu!"}, commlib.UsageError, "device must be"),
        ({"device": "cuda"}, commlib.UsageError, "numpy has no arrays on a GPU"),
        ({"out": {"ids": torch.zeros(1, dtype=torch.int32)}}, commlib.MismatchError, "int32"),
    ]:
        with pytest.raises(error, match=text):
            comm.recv(peer, **options)
    assert comm.recv(peer, framework="torch")["ids"].item() == 2**40

    comm.send(np.ones(2, np.complex64), peer)
    for out, text in [
        (jax.numpy.zeros(2, np.complex64), "cannot change"),
        (torch.zeros(1, dtype=torch.complex64).expand(2), "broadcast view"),
        (torch.zeros(2, dtype=torch.complex64).conj(), "conjugated"),
    ]:
        with pytest.raises(commlib.UsageError, match=text):
            comm.recv(peer, out=out)
    assert comm.recv(peer).sum() == 2

    freed, donated = torch.ones(4), jax.numpy.ones(2)
    freed.untyped_storage().resize_(0)
    donated.delete()
    for array, text in [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "meta"),
        (torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged), "NestedTensor"),
        (freed, "no storage"),
        (donated, "deleted"),
    ]:
        for message in (array, [array]):
            with pytest.raises(commlib.UnsupportedType, match=f"obj.* is .*{text}"):
                comm.send(message, peer)
    with pytest.raises(commlib.UnsupportedType, match="tracer"):
        jax.jit(lambda x: comm.send(x, peer))(1.0)
    assert exchange(comm, "nothing came before") == "nothing came before"


@pytest.mark.ranks(2)
def test_collectives_in_every_framework(comm):
    rank = comm.rank
    for framework in FRAMEWORKS:
        for dtype in [d for d in DTYPES if d.name in ("bfloat16", "float32", "int16", "bool")]:
            for rows in (3, 300_000):
                both = [(noise(r, (rows, 2)) % 2).astype(dtype) for r in (0, 1)]
                mine, total = make(framework, both[rank]), both[0] + both[1]
                check(comm.all_reduce(mine), framework, total)
                check(comm.iall_reduce([mine]).wait()[0], framework, total)
                check(comm.reduce_scatter(mine, dim=1), framework, total[:, rank : rank + 1])
                check(comm.all_gather(mine, dim=-1), framework, np.concatenate(both, -1))
                check(comm.all_to_all([mine, mine])[1], framework, both[1])
                check(comm.broadcast(None if rank else mine), framework, both[0])
                check(comm.scatter(None if rank else [mine, mine]), framework, both[0])
    own = FRAMEWORKS[rank]
    mixed = make(own, np.ones(2, np.float32))
    check(comm.all_reduce(mixed), own, np.full(2, 2, np.float32))
    check(comm.all_gather(mixed, dim=0), own, np.ones(4, np.float32))
    layer = torch.nn.Linear(600, 600)
    grads = {name: torch.full_like(p, rank + 1.0) for name, p in layer.named_parameters()}
    grads["weight"] = grads["weight"].T
    assert comm.all_reduce(grads, op="mean", out=grads) is grads
    assert all((grad == 1.5).all() for grad in grads.values())
    comm.broadcast(out=layer.state_dict())
    assert torch.equal(*comm.all_gather(layer.weight))
