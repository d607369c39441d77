"""torch's modules and optimizers on either side, against the model in one process."""

import copy
import io
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch_world import on_torch, process_group

import commlib

X = torch.linspace(-1, 1, 12).view(3, 4)


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = OrderedDict(first=nn.Linear(4, 5), module=nn.Linear(5, 5), last=nn.Linear(5, 3))
    return nn.Sequential(layers).to(dtype)


def step(model, optimizer, times=1):
    def loss():
        optimizer.zero_grad()
        (value := model(X.to(next(model.parameters()).dtype)).square().mean()).backward()
        return value

    for _ in range(times):
        optimizer.step(loss)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_weights(model, expected, tolerance=0.0):
    for got, own in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(whole(got), own, rtol=0, atol=tolerance)


def trade(comm, own, out, **options):
    """Rank 0 is the source, and every rank a target."""
    return comm.reshard(None if comm.rank else own, out=out, **{"strict": True, **options})


@pytest.mark.ranks(2, **on_torch)
def test_wrappers_add_no_prefix(comm, tmp_path, monkeypatch):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped(seed):
        model = network(seed)
        model.first = checkpoint_wrapper(torch.compile(model.first, backend="eager"))
        model.last = nn.DataParallel(model.last)
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")

    with process_group(comm, tmp_path, monkeypatch):
        plain, model = network(1).state_dict(), wrapped(2)
        optimizer, fresh = (
            optim.Adam(model.parameters()),
            optim.Adam((new := network(3)).parameters()),
        )
        comm.reshard(wrapped(0), out=plain, strict=True)
        assert all(map(torch.equal, plain.values(), network(0).parameters()))
        assert comm.reshard(plain, out=model, strict=True) is model
        assert_same_weights(model, network(0))
        comm.reshard([model, optimizer], out=[new, fresh], strict=True)
        assert_same_weights(new, network(0))


class Fused(nn.Module):
    """Its state dict has copies under other names, and a value of its own."""

    def __init__(self, seed, loads=True):
        super().__init__()
        self.both, self.version = nn.Parameter(torch.full((2, 3), float(seed))), seed
        self.register_state_dict_post_hook(Fused.split)
        if loads:
            self.register_load_state_dict_pre_hook(Fused.fuse)

    def split(self, state, prefix, _):
        state["gate"], state["up"] = state.pop("both").clone()

    def fuse(self, state, *_):
        state["both"] = torch.stack([state.pop("gate"), state.pop("up")])

    def get_extra_state(self):
        return {"version": self.version}

    def set_extra_state(self, state):
        self.version = state["version"]


@pytest.mark.ranks(2, backends=["local", "mpi", "torch"])
def test_a_module_takes_its_weights_as_from_load_state_dict(comm):
    got = trade(comm, {"actor": Fused(3)}, {"actor": Fused(0)})["actor"]
    assert got.both.eq(3).all() and got.version == 3
    with pytest.raises(commlib.MismatchError, match="makes 'gate' as a copy"):
        trade(comm, Fused(3), Fused(0, loads=False))
    with torch.inference_mode():
        served = Fused(0)
    assert trade(comm, Fused(4), served).both.eq(4).all()
    (noisy := Fused(5)).get_extra_state = io.BytesIO
    assert trade(comm, noisy, {"up": torch.zeros(3)}, strict=False)["up"].eq(5).all()
    talking = Fused(6)
    talking.register_load_state_dict_post_hook(lambda *_: comm.barrier())
    assert trade(comm, Fused(7), talking).version == 7


@pytest.mark.ranks(2, **on_torch)
def test_fsdp_computes_with_the_new_weights(comm, tmp_path, monkeypatch):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    with process_group(comm, tmp_path, monkeypatch), torch.no_grad():
        for keeps, dtype in [(False, torch.float32), (True, torch.float32), (True, torch.float64)]:
            model, policy = network(0), MixedPrecisionPolicy(dtype)
            fully_shard(model.first, reshard_after_forward=not keeps, mp_policy=policy)
            fully_shard(model, mp_policy=policy)
            for version in (1, 2):
                model(X)
                comm.reshard(network(version), out=model)
                assert torch.equal(model(X), network(version, dtype)(X.to(dtype)))
            assert_same_weights(comm.reshard(model, out=network(9)), network(2))


@pytest.mark.ranks(2, 3, **on_torch)
def test_fsdps_own_tensors_are_filled_rightly_or_refused(comm, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    with process_group(comm, tmp_path, monkeypatch), torch.no_grad():
        model, bystander = network(0), fully_shard(network(0))
        fully_shard(model.first, reshard_after_forward=False)
        fully_shard(model)
        kept = [model.state_dict(), dict(model.named_parameters())]
        bystander(X)
        for version, out in enumerate(2 * kept, 1):
            comm.reshard(network(version), out=out)
            assert torch.equal(model(X), network(version)(X))
        assert not hasattr(bystander.last.weight, "to_local")  # it is still gathered
        with pytest.raises(commlib.MismatchError, match="FSDP2's gathered copy.*Pass the module"):
            comm.reshard(network(9), out=dict(model.named_parameters()))
        assert torch.equal(model(X), network(4)(X))


@pytest.mark.ranks(4, **on_torch)
def test_fsdp_that_keeps_copies_cut_over_fewer_ranks(comm, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    with process_group(comm, tmp_path, monkeypatch), torch.no_grad():
        model = network(0)
        for layer in model:
            fully_shard(layer, reshard_after_forward=2)
        kept = fully_shard(model).state_dict()
        for version, out in enumerate([model, kept, model, kept], 1):
            comm.reshard(network(version), out=out)
            assert torch.equal(model(X), network(version)(X))
        with pytest.raises(commlib.MismatchError, match="FSDP2's gathered copy"):
            comm.reshard(network(9), out=dict(model.named_parameters()))
        assert_same_weights(comm.reshard(model, out=network(9)), network(4))


@pytest.mark.ranks(2, **on_torch)
def test_inference_mode_and_zero(comm, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with process_group(comm, tmp_path, monkeypatch):
        own = [trained := network(0), optim.Adam(trained.parameters())]
        step(*own)
        zero = ZeroRedundancyOptimizer(list((plain := network(1)).parameters()), optim.Adam)
        with pytest.raises(commlib.UnsupportedType, match="a ZeroRedundancyOptimizer"):
            comm.reshard(own, out=[plain, zero])
        assert_same_weights(plain, network(1))
        out = [model := fully_shard(network(2)), optim.Adam(model.parameters())]
        with torch.inference_mode():
            comm.reshard(own, out=out)
        step(*own)
        step(*out)
        assert_same_weights(model, trained, 1e-6)


OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, amsgrad=True, betas=(0.5, 0.7)),
    "SGD": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "tensor rate": lambda own, lr: optim.Adam(own, torch.tensor(lr)),
    "NAdam": optim.NAdam,
    "Adagrad": optim.Adagrad,
    "ASGD": optim.ASGD,
    "Adafactor": optim.Adafactor,
    "LBFGS": partial(optim.LBFGS, max_iter=2),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.ranks(1, backends=["local"])
def test_the_next_step_is_the_trainers(comm, kind):
    for dtype, source_steps, target_steps in [
        ("float32", 3, 0),
        ("bfloat16", 2, 1),
        ("float32", 0, 2),
    ]:
        pairs = []
        for seed, steps in enumerate([source_steps, target_steps]):
            model = network(seed, getattr(torch, dtype))
            pairs.append([model, OPTIMIZERS[kind](model.parameters(), lr=0.1 / (1 + seed))])
            step(*pairs[-1], steps)
        assert trade(comm, *pairs) is pairs[1]
        for pair in pairs:
            step(*pair, 2)
        assert_same_weights(pairs[1][0], pairs[0][0])


@pytest.mark.ranks(2, backends=["mpi"])
def test_stages_and_groups_match_by_the_parameters_names(comm):
    def trained(rates):
        model = network(0)
        model.module.bias.requires_grad = False
        groups = [{"params": getattr(model, n).parameters(), "lr": lr} for n, lr in rates.items()]
        return {"model": model, "optimizer": optim.AdamW(groups)}

    def stage(names, rate):
        model = nn.ModuleDict({name: getattr(network(1), name) for name in names})
        return {"model": model, "optimizer": optim.AdamW(model.parameters(), rate)}

    rates = {"first": 0.1, "module": 0.01, "last": 0.01}
    step(*(trainer := trained(rates)).values(), 2)
    own = trade(comm, trainer, stage([["first"], ["module", "last"]][comm.rank], 1.0))
    assert own["optimizer"].param_groups[0]["lr"] == [0.1, 0.01][comm.rank]
    again = comm.reshard(
        own, out=trained(dict.fromkeys(["last", "first", "module"], 1.0)), strict=True
    )
    for each in (trainer, again):
        step(*each.values())
    assert_same_weights(again["model"], trainer["model"])

    model = network(2)
    for out, text in [
        (stage(rates, 1.0), "'first.weight' and 'module.weight' are in one group.* lr is 0.1"),
        ({"model": model, "optimizer": optim.SGD(model.first.parameters())}, "so it is no SGD"),
        (
            {"model": model, "other": optim.AdamW(model.parameters())},
            r'"other"\]\["state".*nearest',
        ),
    ]:
        before = copy.deepcopy(out["model"])
        with pytest.raises(commlib.MismatchError, match=text):
            comm.reshard(own, out=out)
        assert_same_weights(out["model"], before)
        assert not list(out.values())[1].state
    with pytest.raises(commlib.UnsupportedType, match="no module beside it"):
        comm.reshard(own, out={"optimizer": own["optimizer"]})
    trainer["optimizer"].param_groups[0]["lr"] = comm.rank
    with pytest.raises(commlib.MismatchError, match=r'values for .*\["first.bias"\]\["lr"\]'):
        comm.reshard(trainer, out=again, strict=True)


@pytest.mark.ranks(1, backends=["local"])
def test_ties_casts_several_modules_and_torchs_own_form(comm):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def tied(names, dtype=torch.float32):
        layer = nn.Linear(4, 4).to(dtype)
        model = nn.Sequential(OrderedDict.fromkeys(names, layer))
        return [model, optim.Adam(model.parameters(), 0.1)]

    def moment(pair):
        return next(iter(pair[1].state.values()))["exp_avg"]

    step(*(source := tied(["embed", "head"])))
    assert torch.equal(moment(trade(comm, source, tied(["head"]))), moment(source))
    got = trade(comm, source, tied(["head", "embed"], torch.bfloat16), cast=True)
    assert torch.equal(moment(got), moment(source).bfloat16())
    saved = [source[0], get_optimizer_state_dict(*source)]
    assert torch.equal(moment(trade(comm, saved, tied(["embed"]))), moment(source))
    blank = tied(["embed"])
    got = trade(comm, source, [blank[0], get_optimizer_state_dict(*blank)])[1]
    assert torch.equal(got["state"]["embed.weight"]["exp_avg"], moment(source))

    def both(seed):
        actor, critic = network(seed), network(seed + 1)
        optimizer = optim.Adam([*actor.parameters(), *critic.parameters()])
        return {"optimizer": optimizer, "actor": actor, "critic": critic}

    source, target = both(0), both(2)
    step(source["critic"], source["optimizer"])
    trade(comm, source, target)
    states = [each["optimizer"].state_dict()["state"] for each in (source, target)]
    assert list(states[1]) == list(range(6, 12))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.ranks(2, **on_torch)
def test_a_sharded_optimizer_on_either_side(comm, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    def pair(model):
        return [model, optim.AdamW(model.parameters(), 0.1)]

    with process_group(comm, tmp_path, monkeypatch):
        alone, sharded, last = pair(network(0)), pair(fully_shard(network(1))), pair(network(2))
        step(*alone, 2)
        sharded[0](X)  # which leaves whole copies in place of its parameters
        comm.reshard(alone, out=sharded, strict=True)
        step(*sharded)
        comm.reshard(sharded, out=last, strict=True)
        step(*last)
        step(*alone, 2)
        assert_same_weights(last[0], alone[0], 1e-6)


@pytest.mark.ranks(2, **on_torch)
def test_torchaos_float8_training_weights(comm, tmp_path, monkeypatch):
    float8 = pytest.importorskip("torchao.float8")
    from torch.distributed.fsdp import fully_shard

    def plain(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(16, 32, bias=False))

    def trainer(seed):
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return float8.convert_to_float8_training(plain(seed), config=config)

    with process_group(comm, tmp_path, monkeypatch):
        for model in (trainer(0), sharded := fully_shard(trainer(0))):
            if model is sharded:
                float8.precompute_float8_dynamic_scale_for_fsdp(model)
            own = dict(model.named_parameters())
            assert_same_weights(comm.reshard(own, out=plain(1)), plain(0))
            comm.reshard(plain(2), out=model)
            assert_same_weights(comm.reshard(model, out=plain(1)), plain(2))


class Scaled(torch.Tensor):
    """Shows its inner tensor times a factor."""

    @staticmethod
    def __new__(cls, inner, factor):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner, made.factor = inner, factor
        return made

    def __tensor_flatten__(self):
        return ["inner"], self.factor

    @staticmethod
    def __tensor_unflatten__(tensors, factor, *_):
        return Scaled(tensors["inner"], factor)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        plain = [x.inner * x.factor if isinstance(x, Scaled) else x for x in arguments]
        return function(*plain, **options or {})


@pytest.mark.ranks(1, backends=["local"])
def test_a_wrapper_counts_only_if_it_shows_its_tensor_unchanged(comm):
    out = Scaled(Scaled(0 * X, 1), 1)
    comm.reshard(Scaled(X, 1), out=out)
    assert torch.equal(out.inner.inner, X) and out._version
    for own, out in [(Scaled(X, 2), 0 * X), (X, Scaled(0 * X, 2))]:
        with pytest.raises(commlib.UnsupportedType, match="a Scaled, whose values are not those"):
            comm.reshard(own, out=out)
