"""The feed between jobs of several ranks, against the whole model in one process, bit for bit."""

import os

import ml_dtypes
import numpy as np
import pytest
import torch
from feeds import two_jobs, until
from torch import nn

from commlib import MismatchError, Part, PeerError, UsageError, weights
from commlib.weights import plans

SEEDS = range(200 if os.environ.get("SOAK") else 12)
FLOATS = ["bfloat16", "float16", "float32", "float8_e5m2"]
DTYPES = [*FLOATS, "int8", "int32", "bool", "complex64"]


def dtype_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_values(rng, shape, name):
    """Gives any bits at all, so also NaNs with payloads, and plenty of zeros of both signs."""
    dtype = dtype_named(name)
    data = rng.integers(0, 2 if name == "bool" else 256, (*shape, dtype.itemsize), np.uint8)
    if name in FLOATS:
        zeros = rng.random(shape) < 0.2
        data[zeros] = 0
        data[zeros, -1] = rng.choice(np.array([0, 128], np.uint8), zeros.sum())
    return data.view(dtype).reshape(shape)


def in_framework(array, framework):
    array = np.array(array)
    if framework == "torch":
        carrier = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return carrier.view(getattr(torch, array.dtype.name))
    if framework == "jax":
        import jax

        return jax.device_put(array)
    return array


def as_numpy(array):
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    carrier = array.view(getattr(torch, f"int{8 * array.itemsize}")).numpy()
    return carrier.view(dtype_named(str(array.dtype).removeprefix("torch.")))


def cast(array, name, framework):
    if array.dtype.name not in FLOATS or name in (None, array.dtype.name):
        return array
    own = in_framework(array, framework)
    with np.errstate(all="ignore"):
        is_torch = framework == "torch"
        return as_numpy(own.to(getattr(torch, name)) if is_torch else own.astype(dtype_named(name)))


def assert_bits(found, expected, is_cast, where):
    """A cast may give any NaN, as torch's do on different lengths. Nothing else may differ."""
    found, expected = as_numpy(found).copy(), np.array(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), where
    if is_cast and expected.dtype.name in FLOATS:
        with np.errstate(all="ignore"):
            both = np.isnan(found.astype("f4")) & np.isnan(expected.astype("f4"))
        found[both] = expected[both] = 0
    assert found.tobytes() == expected.tobytes(), where


def random_indices(rng, shape, ranks):
    """Gives each rank's index: all of the array, a block, a stride, or scattered rows."""
    kind = rng.integers(4) if shape else 0
    if kind == 0:
        return [(...,)] * ranks
    dim = int(rng.integers(len(shape)))
    if kind == 1:
        ends = [0, *sorted(rng.integers(0, shape[dim] + 1, ranks - 1).tolist()), shape[dim]]
        shares = list(map(slice, ends, ends[1:]))
    elif kind == 2:
        shares = [slice(rank, None, ranks) for rank in range(ranks)]
    else:
        shares = np.array_split(rng.permutation(shape[dim]), ranks)
    return [(*[slice(None)] * dim, share) for share in shares]


class Case:
    """A model and its two shardings, which every rank makes alike from the seed."""

    def __init__(self, seed, trainers, servers):
        self.rng = rng = np.random.default_rng(seed)
        self.frameworks = [["torch", "jax", "numpy"][each % 3] for each in (seed, seed // 3)]
        self.published = rng.choice([None, None, "bfloat16"])
        self.wanted = rng.choice([None, None, "bfloat16", "float32"])
        self.whole, self.indices = {}, {}
        for number in range(rng.integers(1, 6)):
            shape = [(), (5,), (0, 3), (33, 17), (4, 9, 6), (700, 130)][rng.integers(6)]
            self.whole[name := f"w{number}"] = random_values(rng, shape, rng.choice(DTYPES))
            self.indices[name] = [random_indices(rng, shape, n) for n in (trainers, servers)]
        self.is_tied = rng.random(2) < 0.5  # on each side, whether "twin" and "w0" are one memory
        self.whole["twin"], self.indices["twin"] = self.whole["w0"], self.indices["w0"]

    def change(self):
        share = self.rng.choice([0, 0.001, 0.02, 0.3, 1])
        for array in self.whole.values():
            new = random_values(self.rng, array.shape, array.dtype.name)
            np.copyto(array, new, where=self.rng.random(array.shape) < share)

    def tree(self, side, rank, values):
        tree = {}
        for name, whole in self.whole.items():
            index = self.indices[name][side][rank]
            array = in_framework(values(whole)[index], self.frameworks[side])
            is_twin = name == "twin" and self.is_tied[side]
            tree[name] = tree["w0"] if is_twin else Part(array, whole.shape, index)
        return tree

    def as_published(self, whole):
        return cast(whole, self.published, self.frameworks[0])

    def as_wanted(self, whole):
        return cast(self.as_published(whole), self.wanted, self.frameworks[1])


def run_case(comm, seed, trainers):
    case = Case(seed, trainers, comm.world_size - trainers)
    if case.published and not case.is_tied[0]:  # two casts of a NaN need not agree
        case.is_tied[1] = False
    is_cast = bool(case.published or case.wanted)
    with two_jobs(comm, trainers, dtype=case.published) as (own, publisher, address):
        if publisher is None:
            out = case.tree(1, own.rank, lambda whole: np.ones_like(case.as_wanted(whole)))
            subscriber = weights.Subscriber(own, address, out=out | {"step": 0}, cast=True)
            streamer = weights.Subscriber(own, address) if seed % 2 else None
        for version in range(0, 15, 3):
            case.change()
            is_skipped = version < 12 and case.rng.random() < 0.3
            if publisher is not None:
                tree = case.tree(0, own.rank, lambda whole: whole) | {"step": version}
                publisher.publish(tree, version=version)
                if not is_skipped:
                    publisher.wait(1 + seed % 2)
                    assert [each.version for each in publisher.subscribers()][:1] == [version]
            elif not is_skipped:
                streamed = dict(streamer.stream(at_least=version)) if streamer else {}
                assert subscriber.update(at_least=version) == subscriber.out["step"] == version
                subscriber.verify()
                for name, whole in case.whole.items():
                    part, where = subscriber.out[name], (seed, version, name)
                    assert_bits(part.array, case.as_wanted(whole)[part.index], is_cast, where)
                    if streamer:
                        assert_bits(streamed[name], case.as_published(whole), is_cast, where)
            if not is_skipped:
                comm.barrier()
        if publisher is None:
            subscriber.close(), streamer and streamer.close()


@pytest.mark.ranks(4, backends=["mpi"], deadline=100 + 5 * len(SEEDS), device="cpu")
def test_random_models_shardings_and_changes(comm, monkeypatch):
    for seed in SEEDS:
        monkeypatch.setattr(plans, "CHUNK_BYTES", [100_000, 2 << 20][seed % 4 // 2])
        run_case(comm, seed, trainers=[2, 1, 3, 2, 2][seed % 5])


@pytest.mark.ranks(3, backends=["local", "mpi", "torch"], device="cpu")
def test_on_every_backend(comm):
    run_case(comm, 6, trainers=2)
    run_case(comm, 8, trainers=1)


@pytest.mark.ranks(3, backends=["mpi"], device="cpu")
def test_what_the_trainers_ranks_disagree_on_is_refused_and_publishes_nothing(comm):
    with two_jobs(comm, 2) as (own, publisher, address):
        if publisher is None:
            out = {"w": np.zeros(9), "rate": np.zeros((), np.float32)}
            with weights.Subscriber(own, address, out=out) as subscriber:
                with pytest.warns(UserWarning, match=r'different values for \["rate"\]'):
                    assert subscriber.update(at_least=0) == 0
                assert out["rate"] == 0.5 and (out["w"] == 1).all()
                subscriber.verify()
            for more, text in [(np.zeros(9), "different values"), (out["w"], "in one memory")]:
                strict = more is not out["w"]
                subscriber = weights.Subscriber(own, address, out=out | {"v": more}, strict=strict)
                with subscriber, pytest.raises(MismatchError, match=text):
                    subscriber.update(at_least=0)
            return
        same, differing = {"w": np.ones(9)}, {"w": np.ones(9) + own.rank * (np.arange(9) == 7)}
        for arguments, text in [
            ({"obj": differing}, r'ranks 0 and 1 both have \["w"\], with different values'),
            ({"obj": {"w": np.ones(3 + own.rank)}}, "Wrap a shard in commlib.Part"),
            ({"obj": same, "version": own.rank}, "rank 0 has version=0, but rank 1 has 1"),
        ]:
            with pytest.raises(MismatchError, match=text):
                publisher.publish(**arguments)
        with pytest.raises(UsageError if own.rank else MismatchError, match="version must be"):
            publisher.publish(same, version="0" if own.rank else 0)
        unchecked = {"v": np.full(9, own.rank + 2.0), "rate": 0.5 + own.rank}
        assert publisher.publish(same | unchecked, check=False) == 0
        if own.rank:
            with pytest.raises(UsageError, match="rank 0"):
                publisher.recv()


@pytest.mark.ranks(3, backends=["mpi"], device="cpu")
def test_what_one_of_a_servers_ranks_finds_is_raised_on_all(comm):
    with two_jobs(comm, 1) as (own, publisher, address):
        if publisher is not None:
            publisher.publish({f"w{n}": np.ones(1 << 20) for n in range(8)})
            assert sorted(publisher.recv()[1] for _ in range(2)) == [0, 1]
            return
        out = {"w0": np.zeros((1 << 20) - own.rank)}
        with weights.Subscriber(own, address, out=out, strict=False) as subscriber:
            with pytest.raises(MismatchError, match="w0"):
                subscriber.update(at_least=0)
            assert not out["w0"].any()
        out = {"w0": np.zeros(1 << 20)} if own.rank else None
        with weights.Subscriber(own, address, out=out, strict=False) as subscriber:
            assert subscriber.update(at_least=0) == 0
            if own.rank:
                out["w0"][5] = 2
            with pytest.raises(MismatchError, match=r'on rank 1, out\["w0"\]'):
                subscriber.verify()
        with weights.Subscriber(own, address) as subscriber:
            stream = subscriber.stream(at_least=0)
            if own.rank:
                stream.close()
            with pytest.raises(UsageError if own.rank else PeerError):
                list(stream)
            assert len(list(subscriber.stream(at_least=0))) == 8
            subscriber.send(own.rank)


def network(seed):
    torch.manual_seed(seed)
    layers = nn.Sequential(
        nn.Embedding(11, 6), nn.Linear(6, 10), nn.Linear(10, 6), nn.Linear(6, 11)
    )
    layers[3].weight = layers[0].weight
    return layers


@pytest.mark.ranks(4, backends=["torch"], device="cpu")
def test_from_fsdp2_to_tensor_parallel_and_from_a_trainer_with_another_sharding(
    comm, tmp_path, monkeypatch
):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    def tensor_parallel(module):
        plan = {"1": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        return parallel.parallelize_module(module, mesh, plan)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = comm.broadcast(None if comm.rank else f"file://{tmp_path}/store") + str(comm.rank // 2)
    dist.init_process_group("gloo", store, rank=comm.rank % 2, world_size=2)
    mesh, tokens = init_device_mesh("cpu", (2,)), torch.arange(11)
    try:
        with two_jobs(comm, 2, dtype=torch.bfloat16) as (own, publisher, address):
            if publisher is not None:
                for seed in (5, 6):
                    publisher.publish(fully_shard(network(seed), mesh=mesh), version=seed)
                    publisher.wait()
                publisher.close()
                with weights.Publisher(own, address, dtype="bfloat16") as publisher:
                    publisher.publish(tensor_parallel(network(2)), version=2)
                    publisher.wait()
                return
            served = tensor_parallel(network(0))
            with weights.Subscriber(own, address, out=served, cast=True) as subscriber:
                for seed in (5, 6, 2):
                    until(lambda: subscriber.update(at_least=0) == seed)  # noqa: B023
                    whole = network(seed).bfloat16().float()
                    for name, value in served.state_dict().items():
                        value = value.full_tensor() if hasattr(value, "full_tensor") else value
                        assert torch.equal(value, whole.state_dict()[name]), name
                    torch.testing.assert_close(served(tokens), whole(tokens))
                    subscriber.verify()
    finally:
        dist.destroy_process_group()


@pytest.mark.ranks(2, backends=["mpi"], env={"JAX_NUM_CPU_DEVICES": "2"}, device="cpu")
def test_between_jax_shardings(comm):
    import jax

    mesh, whole = jax.make_mesh((2,), ("x",)), np.arange(48, dtype=np.float32).reshape(6, 8)
    rows, columns = (jax.NamedSharding(mesh, jax.P(*spec)) for spec in (["x"], [None, "x"]))
    with two_jobs(comm, 1) as (own, publisher, address):
        if publisher is not None:
            for version in range(2):
                publisher.publish({"w": jax.device_put(whole + version, rows)})
                publisher.wait()
            return

        def template(specs):
            return {"w": jax.ShapeDtypeStruct(specs["w"].shape, specs["w"].dtype, sharding=columns)}

        with weights.Subscriber(own, address, out=template) as subscriber:
            arrays = []
            for version in range(2):
                subscriber.update(at_least=version)
                subscriber.verify()
                arrays.append(subscriber.out["w"])
        assert all(np.array_equal(each, whole + n) for n, each in enumerate(arrays))
        assert arrays[1].sharding == columns


@pytest.mark.ranks(3, backends=["mpi"], device="cpu")
def test_a_stream_that_one_rank_abandons_comes_again(comm):
    with two_jobs(comm, 1) as (own, publisher, address):
        if publisher is not None:
            publisher.publish({"a": np.ones(3), "b": np.ones(3)})
            comm.barrier()
            return
        with weights.Subscriber(own, address) as subscriber:
            stream = subscriber.stream(at_least=0)
            next(stream)
            if own.rank == 0:
                list(stream)
            own.barrier()
            stream.close()
            assert subscriber.version == [0, None][own.rank]
            assert list(dict(subscriber.stream())) == ["a", "b"]
            assert not list(subscriber.stream()) and subscriber.version == 0
        comm.barrier()
