"""torch and JAX on a GPU, and each framework's arrays arriving as every other's."""

from itertools import product

import numpy as np
import pytest
from devices import (
    ANY,
    DIRECT,
    LARGE,
    busy,
    cp,
    own_gpu,
    real_only,
    same,
    stream_held,
    swap,
    values,
)

import commlib

pytestmark = pytest.mark.gpu
REUSES_COMM = True


def cuda_torch(comm):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    torch.cuda.set_device(comm.device)
    return torch


def gpu_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    return jax


def made_on_gpu(comm, framework, array):
    if framework == "torch":
        return cuda_torch(comm).from_numpy(array).cuda()
    if framework == "jax":
        return gpu_jax().device_put(array, gpu_jax().local_devices()[own_gpu(comm).id])
    return cp.asarray(array)


def read_from_gpu(framework, array):
    if framework == "torch":
        assert array.is_cuda
        return array.cpu().numpy()
    if framework == "jax":
        assert array.device.platform == "gpu"
        return np.asarray(array)
    return array.get()


@pytest.mark.ranks(2, backends=ANY, deadline=240)
def test_cupy_to_and_from_host_frameworks(comm):
    jnp, torch = pytest.importorskip("jax.numpy"), pytest.importorskip("torch")
    with own_gpu(comm):
        for framework, make in ("torch", torch.from_numpy), ("jax", jnp.asarray):
            mine, expected = (
                [values(r, n) for n in (3, LARGE)] for r in (comm.rank, 1 - comm.rank)
            )
            got = swap(comm, list(map(cp.asarray, mine)), framework=framework, device="cpu")
            back = swap(comm, got, framework="cupy")
            for i in range(2):
                assert type(got[i]) is type(make(mine[i]))
                np.testing.assert_array_equal(np.asarray(got[i]), expected[i], strict=True)
                same(back[i], mine[i])
        comm.send(torch.zeros(2).to(torch.float8_e5m2), 1 - comm.rank)
        with pytest.raises(commlib.UnsupportedType, match="CuPy has no dtype"):
            comm.recv(1 - comm.rank, framework="cupy")
        assert comm.recv(1 - comm.rank).dtype == torch.float8_e5m2


@real_only
@pytest.mark.parametrize("pair", list(product(("cupy", "torch", "jax"), repeat=2)), ids="-".join)
@pytest.mark.ranks(2, backends=ANY, deadline=240)
def test_any_gpu_framework_to_any(comm, pair):
    (sent, wanted), peer = pair, 1 - comm.rank
    shapes = [(), (0, 2), (3,), (5, 2), (LARGE,)]
    with own_gpu(comm):
        made_on_gpu(comm, wanted, values(0, 1))  # skips if it has no GPU
        for dtype in ("f4", "f2", "i2", "u1", "?", "c8"):
            mine = [made_on_gpu(comm, sent, np.array(values(comm.rank, s, dtype))) for s in shapes]
            got, totals = swap(comm, mine, framework=wanted), comm.all_reduce(mine)
            for array, total, shape in zip(got, totals, shapes, strict=True):
                own, other = values(comm.rank, shape, dtype), values(peer, shape, dtype)
                np.testing.assert_array_equal(read_from_gpu(wanted, array), other, strict=True)
                np.testing.assert_array_equal(read_from_gpu(sent, total), own + other, strict=True)
        parts = [values(rank, (2, 1 + rank)) for rank in (0, 1)]
        joined = comm.all_gather(made_on_gpu(comm, sent, parts[comm.rank]), dim=1)
        np.testing.assert_array_equal(read_from_gpu(sent, joined), np.concatenate(parts, 1))


@real_only
@pytest.mark.ranks(2, backends=ANY, deadline=240)
def test_torchs_dtypes_and_layouts(comm):
    torch = cuda_torch(comm)

    def tensors(rank):
        x = torch.from_numpy(values(rank, (2, 3, 100, 50))).cuda()
        z = torch.complex(x, x + 1)
        narrow = [x.to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.uint16)]
        last = x.contiguous(memory_format=torch.channels_last)
        views = [z.conj(), z.conj().imag, last, x[0, 0, :, 3], x[0, 0, :1, 0], x[:1].expand_as(x)]
        return [*narrow, *views, torch.nn.Parameter(x * 2)]

    def check(got):
        for array, expected in zip(got, tensors(1 - comm.rank), strict=True):
            assert (array.dtype, str(array.device)) == (expected.dtype, comm.device)
            wide = torch.complex64 if array.is_complex() else torch.float32
            assert torch.equal(array.to(wide), expected.to(wide))

    check(got := swap(comm, tensors(comm.rank)))
    assert not any(array.requires_grad for array in got)
    with torch.inference_mode():
        out = [torch.empty(each.shape, dtype=each.dtype, device="cuda") for each in got]
    out[-1] = torch.nn.Parameter(torch.zeros_like(got[-1]))
    check(swap(comm, tensors(comm.rank), out=out))


@real_only
@pytest.mark.ranks(2, backends=DIRECT, deadline=240)
def test_torch_calls_follow_its_stream_and_only_enqueue(comm):
    torch, peer = cuda_torch(comm), 1 - comm.rank
    source, stream = torch.from_numpy(values(comm.rank)).cuda(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())

    def calls():
        mine = source.clone()
        comm.send([mine, mine[:3], mine[:5]], peer)
        total = comm.all_reduce(mine)
        mine.zero_()
        return comm.recv(peer), total

    with torch.cuda.stream(stream):
        calls()[1].cpu()
        with own_gpu(comm), cp.cuda.Stream.from_external(stream), stream_held():
            got, total = calls()
        np.testing.assert_array_equal(got[0].cpu(), values(peer))
        np.testing.assert_array_equal(got[2].cpu(), values(peer)[:5])
        np.testing.assert_array_equal(total.cpu(), values(0) + values(1))


@real_only
@pytest.mark.ranks(2, backends=DIRECT, deadline=240)
def test_a_torch_graph_replays_channels_and_all_reduce(comm):
    torch = cuda_torch(comm)
    message = [torch.zeros(n, device="cuda") for n in (3, 5, LARGE)]
    channel = comm.recv_channel(0) if comm.rank else comm.send_channel(1, like=message)

    def step():
        (channel.recv if comm.rank else channel.send)(message)
        return comm.all_reduce([x * (comm.rank + 1) for x in message], check=False)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for refused in (
            lambda: comm.send(message, 1 - comm.rank),
            lambda: comm.all_reduce(message),
        ):
            with pytest.raises(commlib.UsageError, match="send_channel"):
                refused()
        totals = step()
    for seed in (10, 20):
        for x in message:
            x.copy_(torch.from_numpy(values(seed + comm.rank, len(x))))
        graph.replay()
        for total in totals:
            np.testing.assert_array_equal(total.cpu(), 3 * values(seed, len(total)))
    graph.reset()


@real_only
@pytest.mark.ranks(2, backends=DIRECT, deadline=240)
def test_a_jax_array_is_sent_when_ready_and_kept_until_copied(comm):
    jax = gpu_jax()
    with own_gpu(comm):
        for dtype in (jax.numpy.float32, jax.numpy.bfloat16, jax.numpy.float8_e4m3fn):
            mine = made_on_gpu(comm, "jax", values(comm.rank)).astype(dtype)
            busy()
            comm.send(mine, 1 - comm.rank)
            del mine
            made_on_gpu(comm, "jax", values(9)).astype(dtype).block_until_ready()
            got = comm.recv(1 - comm.rank)
            assert got.dtype == dtype
            np.testing.assert_array_equal(np.asarray(got).astype("f4"), values(1 - comm.rank))
