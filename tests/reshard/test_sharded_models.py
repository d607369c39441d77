"""reshard on real FSDP2, tensor parallelism and JAX, against the model in one process."""

import copy
import re

import jobs
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch_world import on_torch, process_group

import commlib
from commlib import Part


def model(seed, rows=9):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, rows), nn.Linear(rows, 3), nn.LayerNorm(3))


def sharded(whole, dp, tp):
    module = copy.deepcopy(whole)
    mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
    if tp > 1:
        parallelize_module(module, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(module, mesh=mesh["dp"]) if dp > 1 else module


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def check_between(comm, rows, source, target):
    whole = model(0, rows)
    own, expected = sharded(whole, *source).state_dict(), sharded(whole, *target).state_dict()
    plain, other = model(1, rows), sharded(model(1, rows), *target)
    comm.reshard(own, out=plain.state_dict())
    comm.reshard(own, out=other.state_dict())
    for name, value in whole.state_dict().items():
        assert torch.equal(plain.get_parameter(name), value), name
        assert torch.equal(local(other.get_parameter(name)), local(expected[name])), name


@pytest.mark.ranks(4, **on_torch)
def test_between_fsdp_tensor_parallel_and_both(comm, tmp_path, monkeypatch):
    with process_group(comm, tmp_path, monkeypatch):
        for rows, source, target in [(9, (4, 1), (1, 4)), (3, (1, 4), (2, 2)), (7, (2, 2), (4, 1))]:
            check_between(comm, rows, source, target)


@pytest.mark.ranks(8, **on_torch, deadline=300)
def test_uneven_strided_shards_that_torchs_own_helpers_get_wrong(comm, tmp_path, monkeypatch):
    with process_group(comm, tmp_path, monkeypatch):
        check_between(comm, 50_257, (4, 2), (8, 1))
        check_between(comm, 17, (4, 2), (2, 4))


@pytest.mark.ranks(4, **on_torch)
def test_stages_views_and_what_cannot_be_known(comm, tmp_path, monkeypatch):
    with process_group(comm, tmp_path, monkeypatch):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        whole, plain, stage = model(0), model(1), comm.rank // 2
        layer = fully_shard(copy.deepcopy(whole[stage]), mesh=mesh["dp"])
        own = layer.state_dict(prefix=f"{stage}.") | whole[2].state_dict(prefix="2.")
        comm.reshard(own, out=plain.state_dict())
        assert all(map(torch.equal, plain.parameters(), whole.parameters()))

        x = torch.arange(48.0).reshape(2, 4, 6)
        for placements in ([Shard(1), Shard(1)], [Shard(-1), Replicate()], [Shard(2), Shard(0)]):
            assert torch.equal(comm.reshard(distribute_tensor(x, mesh, placements), out=0 * x), x)
        merged = distribute_tensor(x, mesh["dp"], [Shard(1)]).view(8, 6)
        assert torch.equal(comm.reshard(merged, out=torch.zeros(8, 6)), x.view(8, 6))

        uneven = torch.ones(1 + 2 * (comm.rank % 2))
        for tensor, text in [
            (DTensor.from_local(torch.ones(4), mesh["dp"], [Partial()]), "Partial.*Redistribute"),
            (DTensor.from_local(uneven, mesh["dp"], [Shard(0)], shape=(4,), stride=(1,)), "do not"),
        ]:
            out = torch.zeros(4)
            with pytest.raises(commlib.MismatchError, match=rf'\["w"\].*{text}'):
                comm.reshard({"w": tensor}, out={"w": out})
            assert not out.any()


def shards_as_torch_gathers(whole, mesh, placements):
    """Cuts by each rank's place in its process groups, as FSDP2 does. It sends nothing."""
    own = whole
    for axis, placement in enumerate(placements):
        if placement.is_shard():
            chunks = own.chunk(mesh.size(axis), placement.dim)
            place = mesh.get_local_rank(axis)
            own = chunks[place] if place < len(chunks) else own.narrow(placement.dim, 0, 0)
    own = own.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(own, mesh, placements, shape=whole.shape, stride=whole.stride())


@pytest.mark.ranks(4, **on_torch)
def test_random_placements_on_permuted_meshes_against_full_tensor(comm, tmp_path, monkeypatch):
    rng, accepted = np.random.default_rng(0), 0
    orders = [[0, 2, 1, 3], [3, 2, 1, 0], [0, 1, 3, 2], [0, 3, 2, 1], rng.permutation(4).tolist()]
    with process_group(comm, tmp_path, monkeypatch):
        shapes = [(4,), (2, 2)]
        for mesh in [DeviceMesh("cpu", torch.tensor(o).view(s)) for o in orders for s in shapes]:
            for _ in range(4):
                shape = (8, 12) if mesh.ndim == 2 else rng.integers(1, 9, 2).tolist()
                whole = torch.arange(float(np.prod(shape))).view(shape)
                kinds = [Shard(0), Shard(1), Replicate()]
                placements = [kinds[kind] for kind in rng.integers(3, size=mesh.ndim)]
                source = shards_as_torch_gathers(whole, mesh, placements)
                target = shards_as_torch_gathers(0 * whole, mesh, placements)
                if not all(comm.all_gather(torch.equal(source.full_tensor(), whole))):
                    for sides in [(source, 0 * whole), (whole, target)]:
                        with pytest.raises(commlib.MismatchError, match="ranks disagree on the"):
                            comm.reshard(sides[0], out=sides[1])
                    continue
                accepted += 1
                assert torch.equal(comm.reshard(source, out=0 * whole), whole)
                assert torch.equal(comm.reshard(whole, out=target).full_tensor(), whole)
    assert 30 < accepted < 40


@pytest.mark.ranks(3, **on_torch)
def test_fsdp_on_a_permuted_mesh(comm, tmp_path, monkeypatch):
    with process_group(comm, tmp_path, monkeypatch), torch.no_grad():
        x, module = torch.ones(2, 5), fully_shard(model(0, 7), mesh=DeviceMesh("cpu", [0, 2, 1]))
        assert torch.equal(comm.reshard(module, out=model(1, 7))(x), model(0, 7)(x))
        assert torch.equal(comm.reshard(model(2, 7), out=module)(x), model(2, 7)(x))


@pytest.mark.ranks(4, **on_torch)
def test_dtensors_that_should_be_replicas_are_compared(comm, tmp_path, monkeypatch):
    with process_group(comm, tmp_path, monkeypatch):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        own, out = torch.ones(3, 4), {"w": torch.zeros(6, 4)}
        stages = DTensor.from_local(own, mesh["dp"], [Shard(0)])
        hybrid = DTensor.from_local(own, mesh, [Replicate(), Shard(0)])
        for source in (stages, hybrid):
            own.fill_(1)
            assert comm.reshard({"w": source}, out=out)["w"].eq(1).all()
            own[2, 1] += comm.rank == 3
            with pytest.raises(commlib.MismatchError, match=r'ranks 1 and 3 both have \["w"\]'):
                comm.reshard({"w": source}, out=out)
            assert out["w"].eq(1).all()


@pytest.mark.ranks(2, **on_torch)
def test_a_dtensor_as_a_part(comm, tmp_path, monkeypatch):
    with process_group(comm, tmp_path, monkeypatch):
        mesh, stack = init_device_mesh("cpu", (2,)), torch.arange(90.0).view(3, 5, 6)
        experts = [distribute_tensor(each, mesh, [Shard(e % 2)]) for e, each in enumerate(stack)]
        parts = [Part(expert, stack.shape, e) for e, expert in enumerate(experts)]
        assert torch.equal(comm.reshard(parts, out=0 * stack), stack)
        index = np.s_[[2, 0], 1, ::-2]
        target = distribute_tensor(torch.zeros(2, 3), mesh, [Shard(1)])
        comm.reshard(parts, out=Part(target, stack.shape, index))
        assert np.array_equal(target.full_tensor(), stack.numpy()[[2, 0]][:, 1, ::-2])
        addends = DTensor.from_local(torch.ones(4), mesh, [Partial()])
        got = comm.reshard({"w": stack, "grad": addends}, out={"w": 0 * stack}, strict=False)
        assert torch.equal(got["w"], stack)


@pytest.mark.ranks(2, **on_torch)
def test_new_weights_between_forward_and_backward_raise(comm, tmp_path, monkeypatch):
    with process_group(comm, tmp_path, monkeypatch):
        for layout, target in [
            ((1, 2), lambda module: module),
            ((1, 2), lambda module: module.state_dict()),
            ((1, 2), lambda module: dict(module.named_parameters())),
            ((1, 2), lambda m: {n: Part(p, p.shape, ...) for n, p in m.state_dict().items()}),
            ((2, 1), lambda module: module),
            ((2, 1), None),
        ]:
            module = sharded(model(0, 8), *layout)
            layers = module if layout[0] > 1 else module[:2]  # the last one is not sharded
            kept = module.state_dict()
            loss = layers(torch.ones(2, 5)).square().sum()
            comm.reshard(model(1, 8), out=target(module) if target else kept)
            with pytest.raises(RuntimeError, match="inplace"):
                loss.backward()


@pytest.mark.ranks(2, backends=["local"])
def test_it_is_a_graph_break(comm):
    if comm.rank:
        return comm.reshard(torch.ones(3))
    step = torch.compile(lambda x: comm.reshard(out=x + 5) * 2, backend="eager")
    assert np.array_equal(step(torch.zeros(3)), [2, 2, 2])


@pytest.mark.job
def test_jax_on_several_devices_to_and_from_torch(tmp_path):
    source = """
        import commlib, jax, numpy as np, pytest, torch
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 4)
        mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))
        w = np.arange(48, dtype=np.float32).reshape(8, 6)
        specs = [P("a", "b"), P(("a", "b")), P(None, "b"), P()]
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        comm = commlib.init(device="cpu")
        if comm.rank:
            out = comm.reshard(out=[torch.zeros(8, 6) for _ in specs])
            assert all((each.numpy() == w).all() for each in out)
            comm.reshard([2 * out[0]] * 7, cast=True)
        else:
            arrays = [jax.device_put(w, sharding) for sharding in shardings]
            comm.reshard(arrays)
            half = jax.ShapeDtypeStruct(w.shape, "bfloat16", sharding=shardings[0])
            rows = commlib.Part(jax.numpy.zeros((2, 6)), w.shape, [7, 0])
            out = [*arrays, half, jax.ShapeDtypeStruct(w.shape, "float32"), rows]
            *new, rows = comm.reshard(out=out, cast=True)
            assert all((np.asarray(each) == 2 * w).all() for each in new) and (arrays[0] == w).all()
            assert [each.sharding for each in new[:5]] == [*shardings, shardings[0]]
            assert new[4].dtype == "bfloat16" and (rows.array == 2 * w[[7, 0]]).all()
        with pytest.raises(commlib.UnsupportedType, match="would narrow float64"):
            comm.reshard(np.ones(2), out=jax.ShapeDtypeStruct([2], np.float64))
        stage = jax.device_put(w + comm.rank, shardings[0])
        with pytest.raises(commlib.MismatchError, match="ranks 0 and 1 both have"):
            comm.reshard(stage, out=np.zeros_like(w))
        expert = commlib.Part(stage, (2, 8, 6), comm.rank)
        other = commlib.Part(stage, (2, 8, 6), 1 - comm.rank)
        other = comm.reshard(expert, out=other).array
        assert other.sharding == shardings[0] and (other == w + 1 - comm.rank).all()
        abstract = NamedSharding(mesh.abstract_mesh, specs[0])
        keys = jax.random.split(jax.random.key(1), 4)
        template = jax.ShapeDtypeStruct(keys.shape, keys.dtype, sharding=shardings[1])
        with jax.set_mesh(mesh):
            out = [jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=abstract), template]
            new = comm.reshard([w, keys], out=out)
        assert new[0].sharding == shardings[0] and (np.asarray(new[0]) == w).all()
        assert len(new[1].sharding.device_set) == 4 and (new[1] == keys).all()
        key = comm.reshard({"key": jax.random.key(3)}, out={"key": jax.random.key(0)})["key"]
        print("all well" * bool(key == jax.random.key(3)))
    """
    result = jobs.run(jobs.under_mpirun(2, jobs.script(tmp_path, source), python=jobs.WARM))
    assert result.code == 0 and result.output.count("all well") == 2, result.output


@pytest.mark.job
def test_training_outlives_its_server_and_updates_the_next():
    example = jobs.ROOT / "examples" / "train_and_serve.py"
    result = jobs.run([jobs.WARM, example, "--tiny"], deadline=240)
    assert result.code == 0, result.output
    found = re.findall(r"Server (\d) is (\S+) from one process; a step made (\S+)\.", result.output)
    assert [number for number, _, _ in found].count("2") == 3 <= len(found) - 3
    assert all(float(error) < 1e-4 < float(change) / 10 for _, error, change in found)
    assert "Step" in result.output.partition("Server 1 is lost")[2]
