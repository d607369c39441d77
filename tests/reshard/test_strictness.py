"""What reshard compares on every call, what it warns of, and what its errors say."""

import enum
import io
import time
import warnings

import numpy as np
import pytest
import torch

import commlib
from commlib import Part
from commlib.testing import run_ranks

HOSTS = ["local", "mpi", "torch"]
PROCESSES = ["mpi", "torch"]  # as threads would share the filters of warnings
W = np.arange(48, dtype=np.float32).reshape(8, 6)


def warned(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        call(*arguments, **options)
    assert all(each.filename == __file__ for each in seen)
    return "\n".join(str(each.message) for each in seen)


@pytest.mark.ranks(3, backends=HOSTS)
def test_replicas_that_drift_are_refused_on_any_call(comm):
    own = {"small": np.zeros(5000), "matrix": np.zeros((700, 300)), "flat": np.zeros(600_001)}
    out = {name: np.ones_like(array) for name, array in own.items()}
    sides = {"out": out} if comm.rank == 2 else {"obj": own}
    drifts = [("small", 4321), ("matrix", (17, 123)), ("flat", 0), ("flat", 550_000), ("flat", -1)]
    for name, index in drifts:
        comm.reshard(**sides)
        own[name][index] = 1 + comm.rank
        with pytest.raises(commlib.MismatchError, match=rf'ranks 0 and 1 both have \["{name}"\]'):
            comm.reshard(**sides)
        assert comm.rank < 2 or not any(array.any() for array in out.values())
        own[name][index] = 0


@pytest.mark.ranks(1, backends=["local"])
def test_one_ranks_overlapping_parts_must_agree(comm):
    parts = [Part(W[:5], W.shape, np.s_[:5]), Part(-W[4:], W.shape, np.s_[4:])]
    with pytest.raises(commlib.MismatchError, match="rank 0 has overlapping parts of the array"):
        comm.reshard(parts, out=np.zeros_like(W))
    padded = np.dtype([("id", "u1"), ("value", "f8")], align=True)
    copies = [np.full(2 * padded.itemsize, filler, np.uint8).view(padded) for filler in (1, 2)]
    for copy in copies:
        copy["id"], copy["value"] = 3, 4
    parts = [Part(copy, [2], ...) for copy in copies]
    assert (comm.reshard(parts, out=np.zeros(2, padded)) == copies[0]).all()


@pytest.mark.ranks(1, backends=["local"])
def test_the_copies_at_a_repeated_index_must_agree(comm):
    rng, whole = np.random.default_rng(0), np.arange(30.0).reshape(5, 6)
    for _ in range(20):
        index = [rng.permutation([*range(n), *rng.integers(n, size=2)]) for n in whole.shape]
        if rng.random() < 0.5:
            index[0] = [*range(5), *range(4, 1, -1)]
        part = Part(whole[np.ix_(*index)], whole.shape, tuple(index))
        assert (comm.reshard(part, out=np.zeros_like(whole)) == whole).all()
        repeated = np.bincount(whole.astype(int)[np.ix_(*index)].ravel()) > 1
        places = np.argwhere(repeated[part.array.astype(int)])
        part.array[tuple(rng.choice(places))] = -1
        with pytest.raises(commlib.MismatchError, match="an index twice in one part of the array"):
            comm.reshard(part, out=np.zeros_like(whole))
        comm.reshard(part, out=np.zeros_like(whole), check=False)


@pytest.mark.ranks(1, backends=["local"])
def test_a_lazily_conjugated_or_negated_view_is_not_tied_to_its_base(comm):
    z = torch.tensor([1 + 2j, 3 - 1j])
    for base, view in [(z, z.conj()), (z.imag, z.conj().imag)]:
        own, out = {"a": base, "b": view}, torch.zeros(2, dtype=base.dtype)
        with pytest.raises(commlib.MismatchError, match="their values differ"):
            comm.reshard(own, out={"a": out, "b": out})
        with pytest.raises(commlib.MismatchError, match=r'wants \["b"\]\.'):
            comm.reshard(own, out={"a": out}, strict=True)
        with pytest.raises(commlib.MismatchError, match="pass a copy"):
            comm.reshard(view, out=base)
        assert not out.any() and torch.equal(comm.reshard(view, out=out), view)


@pytest.mark.ranks(2, backends=PROCESSES)
def test_sources_that_nobody_wants(comm):
    own = {"w": W, "twin": W[:], "scale": np.ones(1), "extra": io.BytesIO()}
    out = {"w": np.zeros_like(W)}
    sides = {"out": out} if comm.rank else {"obj": own}
    with pytest.raises(commlib.MismatchError, match=r'wants \["extra"\], \["scale"\]\. Pass'):
        comm.reshard(**sides, strict=bool(comm.rank))
    assert not out["w"].any() and not warned(comm.reshard, **sides, strict=False)
    assert comm.rank == 0 or (out["w"] == W).all()
    assert 'wants ["extra"], ["scale"].' in warned(comm.reshard, **sides)
    assert not warned(comm.reshard, **sides)
    assert '["twin"], ["w"]' in warned(comm.reshard, own)  # `out` was forgotten
    layers = {f"{n}.{kind}": n for n in range(50) for kind in ("bias", "weight")} | {"z.scale": 1}
    text = warned(comm.reshard, layers)
    assert "z.scale" in text and "and 91 more" in text
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        comm.reshard(7)
    with pytest.raises(commlib.UsageError, match="strict must be None, True or False"):
        comm.reshard(strict="yes")
    assert comm.all_reduce(1) == 2


@pytest.mark.ranks(2, backends=PROCESSES)
def test_scalars_on_which_ranks_differ(comm):
    same = {"nan": float("nan"), "names": set("abcdefgh"), "w": W}
    out = {"nan": 0, "names": None, "w": np.zeros_like(W), "lr": 0}
    with pytest.raises(commlib.MismatchError, match=r'different values for \["lr"\]\. Pass'):
        comm.reshard(same | {"lr": 0.5 + comm.rank}, out=out, strict=True)
    assert out["lr"] == 0 and not out["w"].any()
    assert not warned(comm.reshard, same | {"lr": 0.5}, out=out)
    assert 'values for ["lr"],' in warned(comm.reshard, same | {"lr": 1.5 + comm.rank}, out=out)
    assert out["lr"] == 1.5 and out["names"] == same["names"]
    assert not warned(comm.reshard, same | {"lr": 2.5 + comm.rank}, out=out) and out["lr"] == 2.5
    assert not warned(comm.reshard, same | {"lr": 1.5 + comm.rank}, out=out, strict=False)


def random_call(seed, rank):
    """Few layouts and many values, so that plans are reused for calls that end differently."""
    rng = np.random.default_rng(seed)
    pick = lambda usual, odd, share=0.2: odd if rng.random() < share else usual  # noqa: E731
    memory = np.zeros_like(W, pick("f4", "f2", 0.3))
    own = {"a": W + seed + pick(0, rank), "step": pick(seed, rank)} | pick({}, {"extra": W})
    own["b"] = pick(own["a"], own["a"] + pick(0, 1, 0.5), 0.3)
    out = {"a": memory, "b": pick(memory, memory.copy()), "step": -1}
    strict = pick(False, [True, rank == 1][seed % 2], 0.3)
    options = {"cast": pick(True, False, 0.5), "check": pick(True, rank > 0), "strict": strict}
    return (own if rank < 2 else None), (out if rank == 2 else None), options


def outcome(comm, seed):
    own, out, options = random_call(seed, comm.rank)
    try:
        comm.reshard(own, out=out, **options)
    except commlib.MismatchError as error:
        return str(error), repr(out)
    return None, repr(out)


def test_a_cached_plan_never_changes_an_outcome():
    def job(comm):
        errors = set()
        for seed in range(120):
            with comm.split(0) as fresh:
                expected = outcome(fresh, seed)
            assert outcome(comm, seed) == expected, seed
            errors.add(expected[0])
        return errors

    errors = run_ranks(job, 3)[2]
    for text in ("cast=True", "both have", "values differ", "`out` wants", "different values for"):
        assert any(text in (error or "") for error in errors), text
    assert None in errors


@pytest.mark.ranks(2, backends=HOSTS)
def test_a_missing_path_shows_the_nearest_on_offer(comm):
    own = {f"module.layers.{2 * n + comm.rank}.weight": W for n in range(20)}
    out = {f"layers.{n}.weight": np.zeros_like(W) for n in (17, 18, 19)}
    text = r'\["layers.17.weight"\], but no rank has it, nor 2 more.*offer: \["module.layers.17\.'
    with pytest.raises(commlib.MismatchError, match=text):
        comm.reshard(own, out=out)
    with pytest.raises(commlib.MismatchError, match="No rank offers anything"):
        comm.reshard(out=out)


@pytest.mark.ranks(2, backends=HOSTS)
def test_an_entry_that_cannot_travel_is_refused_only_if_it_is_wanted(comm):
    blocked = [io.BytesIO(), torch.ones(2, device="meta"), torch.eye(2).to_sparse(), len]
    blocked += [torch.nn.UninitializedParameter(), torch.optim.SGD([torch.ones(1)])]
    for entry in blocked:
        own, out = {"w": W, "x": entry}, {"w": np.zeros_like(W)}
        for wanted in (np.zeros(2), {"inside": 0}):
            kind = commlib.MismatchError if comm.rank else commlib.UnsupportedType
            with pytest.raises(kind, match=r'obj\["x"\] is a'):
                comm.reshard(None if comm.rank else own, out=out | {"x": wanted})
            assert not out["w"].any()
        assert (comm.reshard(None if comm.rank else own, out=out, strict=False)["w"] == W).all()


@pytest.mark.ranks(2, backends=PROCESSES, max_message_bytes=100_000)
def test_a_scalar_that_cannot_arrive_is_refused_before_any_weight_moves(comm):
    stage = enum.Enum("OnlyTheSenderKnows", "WARM_UP")
    if comm.rank == 0:
        commlib.register(stage)
    out = {"w": np.zeros_like(W), "x": None}
    for scalar, refuser, text in [(stage.WARM_UP, 1, "register"), (bytes(60_000), 0, "60,0")]:
        kind = commlib.UnsupportedType if comm.rank == refuser else commlib.MismatchError
        with pytest.raises(kind, match=rf'\["x"\].*{text}'):
            comm.reshard(**({"out": out} if comm.rank else {"obj": {"w": W, "x": scalar}}))
        assert not out["w"].any() and comm.all_reduce(1) == 2


@pytest.mark.parametrize("phase", ["planning", "transfer"])
def test_a_timeout_names_the_seconds_that_the_caller_gave(phase, monkeypatch):
    from commlib.reshard.pieces import Arrays

    room = Arrays.room
    monkeypatch.setattr(Arrays, "room", lambda *arguments: time.sleep(1) or room(*arguments))

    def job(comm):
        comm.barrier()
        time.sleep(comm.rank * (1 if phase == "planning" else 0.1))
        with pytest.raises(commlib.CommError) as caught:
            comm.reshard(**({"out": 0 * W} if comm.rank else {"obj": W, "timeout": 0.6}))
        return str(caught.value)

    assert "reshard timed out after 0.6 s" in run_ranks(job, 2)[0]
