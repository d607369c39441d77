"""Registered classes, the built-in types, and the objects of real trainers."""

import dataclasses
import enum
import io
import re
from collections import Counter, OrderedDict
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as torch_trees

import commlib
from commlib import autograd
from commlib.testing.conformance.samples import assert_same

on_two = pytest.mark.ranks(2, backends=["local", "mpi", "torch"], deadline=120)
on_processes = pytest.mark.ranks(2, backends=["mpi", "torch"], deadline=120)


def exchange(comm, obj, **options):
    return comm.sendrecv(obj, 1 - comm.rank, 1 - comm.rank, **options)


def by_every_call(comm, obj):
    """Gives what arrives by each call that takes a message. Both ranks pass an equal one."""
    peer = 1 - comm.rank
    if comm.rank == 0:
        comm.send_channel(1, like=obj).send(obj)
    else:
        yield comm.recv_channel(0).recv()
    yield exchange(comm, obj)
    comm.send({"in": [obj]}, peer)
    yield comm.irecv(peer).wait()["in"][0]
    yield comm.broadcast(None if comm.rank else obj)
    yield comm.all_gather(obj)[peer]
    yield comm.all_to_all([obj, obj])[peer]
    yield comm.scatter(None if comm.rank else [obj, obj])


@commlib.register
class Phase(enum.Enum):
    TRAIN = object()
    EVALUATE = 2


@commlib.register
class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Episode:
    def __init__(self, rewards, source):
        self.rewards, self.source = rewards, source


commlib.register(Episode, to_tree=vars, from_tree=lambda fields: Episode(**fields))

RECORD = np.dtype([("id", "<i8"), ("at", "<f4", (2,)), ("inner", [("name", "U3"), ("ok", "?")])])


@on_two
def test_built_in_types_arrive_as_they_left(comm):
    records = np.zeros(5000, RECORD)
    records["id"], records["inner"]["name"] = range(5000), "é"
    message = {
        "numbers": [1 - 2j, np.complex64(3j)],
        "sets": [set(), {1, "a", (2, None), 2**80}, frozenset({frozenset({b"x"})})],
        "bytes": [bytearray(b"\0ab\0"), np.bytes_(b"ab\0\0"), np.str_("ab\0"), np.str_("")],
        "paths": [Path("runs/é 1"), Path("\udcff"), PureWindowsPath(r"C:\runs")],
        "dtypes": [np.dtype(">i2"), np.dtype("M8[ns]"), RECORD, torch.bfloat16],
        "torch": [torch.Size([2, 0]), torch.device("cuda", 3), torch.device("cpu")],
        "members": [Phase.TRAIN, Access.READ | Access.WRITE, Access(0)],
        "keys": {Phase.EVALUATE: 1, frozenset({1, 2}): 2, Path("a"): 3, 1j: 4},
        "records": [records, records[:3], records[1]],
    }
    for got in by_every_call(comm, message):
        assert_same(got, message)
        assert len(got["bytes"][1]) == 4 and len(got["bytes"][2]) == 3


@on_two
def test_jax_keys_give_the_same_numbers(comm):
    import jax

    for key in jax.random.key(7), jax.random.split(jax.random.key(7, impl="rbg"), 3):
        for got in by_every_call(comm, key):
            assert got.dtype == key.dtype and (got == key).all()
    with pytest.raises(commlib.UnsupportedType, match="key"):
        comm.all_reduce({"rng": jax.random.key(0)})


@on_two
def test_any_class_travels_through_two_functions(comm):
    for size in 3, 50_000:
        episode = Episode(np.arange(size), Episode(None, Phase.TRAIN))
        for got in by_every_call(comm, episode):
            assert type(got) is type(got.source) is Episode and got.source.source is Phase.TRAIN
            assert_same(got.rewards, episode.rewards)
        out = Episode(np.zeros(size, int), Episode(None, None))
        filled = exchange(comm, episode, out=out)
        assert filled.rewards is out.rewards and filled.source.source is Phase.TRAIN
        assert_same(out.rewards, episode.rewards)
    joined = comm.all_gather(Episode(np.full(comm.rank + 1, comm.rank), np.ones(1)), dim=0)
    assert (joined.rewards.tolist(), joined.source.tolist()) == ([0, 1, 1], [1, 1])


@on_two
def test_an_out_that_hands_out_copies_is_refused(comm):
    class Scaled:
        def __init__(self, values):
            self.values = values

    name = f"scaled by rank {comm.rank}"
    commlib.register(Scaled, to_tree=lambda s: s.values * 1, from_tree=Scaled, name=name)
    comm.send(Scaled(np.ones(3)), comm.rank)
    with pytest.raises(commlib.UsageError, match="gives out copies"):
        comm.recv(comm.rank, out=Scaled(np.zeros(3)))
    assert comm.recv(comm.rank).values.sum() == 3


@on_processes
def test_a_name_joins_classes_that_jobs_import_differently(comm):
    own = dataclasses.make_dataclass(f"Batch{comm.rank}", ["ids"])
    assert commlib.register(own, name="a batch") is own
    assert exchange(comm, own(comm.rank)) == own(1 - comm.rank)

    names = [f"os.{comm.backend}{rank}" for rank in (0, 1)]  # backends may share these processes
    commlib.register(other := dataclasses.make_dataclass("Other", ["x"]), name=names[comm.rank])
    comm.send([other(1)], 1 - comm.rank)
    with pytest.raises(commlib.UnsupportedType, match=f"{names[1 - comm.rank]}.*commlib.register"):
        comm.recv(1 - comm.rank)
    commlib.register(other, name=names[1 - comm.rank])
    assert comm.recv(1 - comm.rank) == [other(1)]


def test_register_refuses_what_could_not_arrive():
    class Plain:
        pass

    for cls, options, text in [
        (Plain, {}, r"register\(Plain, to_tree=\.\.\., from_tree=\.\.\.\)"),
        (Plain, {"to_tree": vars}, "both to_tree and from_tree"),
        (Plain, {"to_tree": vars, "from_tree": 3}, "both to_tree and from_tree"),
        (Phase, {"name": ""}, "name must be"),
        (Phase, {"name": 3}, "name must be"),
        (dict, {}, "cannot travel yet"),
        (Plain(), {}, "takes a class"),
    ]:
        with pytest.raises(commlib.CommError, match=text):
            commlib.register(cls, **options)


@pytest.mark.ranks(1, backends=["local"], deadline=60)
def test_a_refusal_says_what_to_write(comm):
    @dataclasses.dataclass
    class Unknown:
        x: int

    layer = nn.Linear(2, 2)
    for value, advice in [
        (Unknown(1), "commlib.register(Unknown)"),
        (enum.Enum("Colour", "RED").RED, "commlib.register(Colour)"),
        (io.StringIO, "send its name"),
        (slice(3), "commlib.register(slice, to_tree=..., from_tree=...)"),
        (layer.parameters(), "list(...)"),
        (layer.state_dict().values(), "list(...)"),
        (range(3), "list(...)"),
        (layer, "state_dict()"),
        ({Unknown}, "a set that holds"),
    ]:
        with pytest.raises(commlib.UnsupportedType, match=rf'obj\["x"\] is .*{re.escape(advice)}'):
            comm.send({"x": value}, 0)


@on_two
def test_an_exception_in_from_tree_reaches_the_caller_and_loses_nothing(comm):
    class Fussy:
        def __init__(self, values):
            self.values = values

    def build(values):
        if broken:
            raise KeyError("not today")
        return Fussy(values)

    own, broken = comm.rank, True
    commlib.register(Fussy, to_tree=lambda f: f.values, from_tree=build, name=f"fussy {own}")
    for size in 3, 300_000:
        for receive in (
            lambda: comm.recv(own),
            lambda: comm.irecv(own).wait(),
            lambda: comm.recv_any(),
        ):
            broken = True
            comm.send(Fussy(np.arange(size)), own)
            comm.send("behind it", own)
            with pytest.raises(KeyError, match="not today"):
                receive()
            broken = False
            assert_same(comm.recv(own).values, np.arange(size))
            assert comm.recv(own) == "behind it"
    assert comm.all_reduce(1) == 2


@on_processes
def test_an_exception_in_users_functions_leaves_the_ranks_in_step(comm):
    class Fussy:
        def __init__(self, values):
            self.values = values

    def unless_broken(step, result):
        if broken == (step, comm.rank):
            raise KeyError("not today")
        return result

    commlib.register(
        Fussy,
        to_tree=lambda fussy: unless_broken("to", fussy.values),
        from_tree=lambda values: unless_broken("from", Fussy(values)),
    )
    for size in 3, 300_000:
        obj, broken = Fussy(np.arange(size)), ("to", 0)
        with pytest.raises(commlib.CommError if comm.rank else KeyError, match="not today"):
            comm.all_gather(obj)
        broken = "from", 1
        if comm.rank == 0:
            comm.broadcast(obj)
            comm.send(obj, 1)
            comm.send_channel(1, like=obj).send(obj)
            continue
        with pytest.raises(KeyError, match="not today"):
            comm.broadcast()
        channel = comm.recv_channel(0)
        for receive in lambda: comm.recv(0), channel.recv:
            broken = "from", 1
            with pytest.raises(KeyError, match="not today"):
                receive()
            broken = None
            assert_same(receive().values, obj.values)


@on_processes
def test_transformers_objects(comm):
    from transformers import BatchEncoding, DynamicCache, GPT2Config, GPT2LMHeadModel
    from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions

    commlib.register(CausalLMOutputWithCrossAttentions)
    commlib.register(BatchEncoding, to_tree=dict, from_tree=BatchEncoding)
    commlib.register(DynamicCache, to_tree=list, from_tree=DynamicCache)

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=9)).eval()
    ids = torch.tensor([[1, 2, 3, 4]])
    batch = exchange(comm, BatchEncoding({"input_ids": ids[:, :3]}))
    assert type(batch) is BatchEncoding and torch.equal(batch.input_ids, ids[:, :3])
    output = model(**batch, use_cache=True)
    got = exchange(comm, output)
    assert type(got) is type(output) and list(got) == list(output) and got.loss is None
    assert got[0] is got.logits is got["logits"] and torch.equal(got.logits, output.logits)
    later = model(ids[:, 3:], past_key_values=got.past_key_values)
    assert_close(later.logits[:, 0], model(ids).logits[:, 3])


@on_processes
def test_a_tensordict(comm):
    from tensordict import TensorDict

    def rollout(rank):
        nested = TensorDict({"reward": torch.arange(3.0) + rank}, [3])
        return TensorDict({"obs": torch.full((3, 2), rank), "next": nested, "env": "maze"}, [3])

    commlib.register(TensorDict)
    peer = 1 - comm.rank
    got = exchange(comm, rollout(comm.rank))
    assert type(got["next"]) is TensorDict and got.batch_size == (3,) and got["env"] == "maze"
    assert (got.exclude("env") == rollout(peer).exclude("env")).all()
    out = rollout(7)
    assert exchange(comm, rollout(comm.rank), out=out) is out
    assert (out.exclude("env") == rollout(peer).exclude("env")).all()
    both = [rollout(rank).exclude("env") for rank in (0, 1)]
    assert (comm.all_gather(both[comm.rank], dim=0) == torch.cat(both)).all()
    assert (comm.all_reduce(both[comm.rank]) == both[0] + both[1]).all()


@on_processes
def test_optax_state_needs_no_registering_where_each_rank_has_its_own(comm):
    import jax
    import optax

    def state_of(rank):
        weights = {"w": jax.numpy.ones(3)}
        optimizer = optax.chain(optax.clip(9.0), optax.adamw(0.1))
        grads = {"w": jax.numpy.full(3, rank + 1.0)}
        return optimizer.update(grads, optimizer.init(weights), weights)[1]

    def assert_equal(got, expected):
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        jax.tree.map(np.testing.assert_array_equal, got, expected)

    own = state_of(comm.rank)
    assert_equal(comm.all_reduce(own), jax.tree.map(np.add, state_of(0), state_of(1)))
    assert_equal(comm.broadcast(out=state_of(comm.rank)), state_of(0))
    commlib.register(optax.EmptyState)
    commlib.register(optax.ScaleByAdamState)
    assert_equal(exchange(comm, own), state_of(1 - comm.rank))


@on_two
def test_an_optimizer_and_a_scheduler_go_on_from_their_state_dicts(comm):
    def trainer():
        weight = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.AdamW([weight], lr=0.1, betas=(0.8, 0.9))
        steps = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3, 3])
        return weight, optimizer, steps

    def train(weight, optimizer, scheduler):
        for _ in range(2):
            weight.grad = weight.detach().sin()
            optimizer.step()
            scheduler.step()

    first, second = trainer(), trainer()
    train(*first)
    weight, *states = exchange(comm, [first[0], first[1].state_dict(), first[2].state_dict()])
    second[0].data.copy_(weight)
    for part, state in zip(second[1:], states):
        part.load_state_dict(state)
    assert states[1]["milestones"] == Counter([1, 3, 3])
    train(*first)
    train(*second)
    assert torch.equal(first[0], second[0]) and first[2].get_last_lr() == second[2].get_last_lr()


@on_two
def test_a_state_dict_keeps_its_versions(comm):
    state = nn.Sequential(nn.BatchNorm1d(2)).state_dict()
    for got in [*by_every_call(comm, state), comm.all_reduce(state)]:
        assert isinstance(got, dict) and list(got) == list(state)
        assert got._metadata == {"": {"version": 1}, "0": {"version": 2}}
        torch.save(got, saved := io.BytesIO())
        assert torch.load(io.BytesIO(saved.getvalue()))._metadata == got._metadata
    assert type(exchange(comm, OrderedDict(a=1))) is dict


class Moments(NamedTuple):
    mean: object
    count: int


@dataclasses.dataclass
class Layer:
    weight: object
    heads: int


class Scale:
    def __init__(self, value, unit):
        self.value, self.unit = value, unit


torch_trees.register_pytree_node(Scale, lambda s: ([s.value], s.unit), lambda v, u: Scale(*v, u))


@on_processes
def test_static_fields_are_compared_and_never_reduced(comm):
    import jax

    static = jax.tree_util.register_dataclass(
        dataclasses.make_dataclass("Static", ["weight", "heads"]), ["weight"], ["heads"]
    )
    ones = np.ones(2, np.float32)
    for _ in "unregistered", "registered":
        total = comm.all_reduce([static(ones, 4), Scale(ones, 4), Layer(ones, 4), Moments(ones, 4)])
        assert list(map(type, total)) == [static, Scale, Layer, Moments]
        assert [total[0].heads, total[1].unit, total[2].heads, total[3].count] == [4, 4, 8, 8]
        assert total[0].weight.tolist() == total[1].value.tolist() == [2, 2]
        for cls in static, Scale:
            with pytest.raises(commlib.MismatchError, match="static fields"):
                comm.all_reduce({"layer": cls(ones, 4 + comm.rank)})
            commlib.register(cls)
    assert exchange(comm, Scale(ones, f"rank {comm.rank}")).unit == f"rank {1 - comm.rank}"


@on_two
def test_ranks_whose_dicts_differ_are_told_the_key(comm):
    grads = {f"layer{n}": np.ones(2) for n in range(300)}
    if comm.rank:
        del grads["layer217"]
    for call in comm.all_reduce, comm.reduce, lambda obj: comm.all_gather(obj, dim=0):
        with pytest.raises(commlib.MismatchError, match=r'lacks obj\["layer217"\]'):
            call(grads)
    with pytest.raises(commlib.MismatchError, match="layer217"):
        comm.broadcast(out=grads)


@on_two
def test_a_name_catches_collectives_in_the_wrong_order(comm):
    x = torch.ones(2)
    for call in [
        comm.barrier,
        lambda **named: comm.broadcast(out=x, **named),
        lambda **named: comm.all_reduce(x, **named),
        lambda **named: comm.iall_reduce(x, **named).wait(),
        lambda **named: comm.reduce(x, **named),
        lambda **named: comm.reduce_scatter(x, **named),
        lambda **named: comm.all_gather(x, **named),
        lambda **named: comm.gather(x, **named),
        lambda **named: comm.scatter(None if comm.rank else [x, x], **named),
        lambda **named: comm.all_to_all([x, x], **named),
        lambda **named: comm.split(0, **named).close(),
        lambda **named: comm.mesh(dp=2, **named).close(),
        lambda **named: autograd.all_reduce(comm, x, **named),
        lambda **named: autograd.all_gather(comm, x, **named),
        lambda **named: autograd.reduce_scatter(comm, x, **named),
        lambda **named: autograd.all_to_all(comm, [x, x], **named),
    ]:
        with pytest.raises(commlib.MismatchError, match="(?s)actor.*critic|critic.*actor"):
            call(name=["actor", "critic"][comm.rank])
        with pytest.raises(commlib.MismatchError, match="actor"):
            call(**({"name": "actor"} if comm.rank else {}))
        call(name="actor")
    with pytest.raises(commlib.UsageError, match="name must be"):
        comm.barrier(name=3)
