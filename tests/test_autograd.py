"""commlib.autograd against one process that computes the sum of all ranks' losses."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import commlib
from commlib import autograd
from commlib.autograd import Tape


def ranks(*sizes):
    return pytest.mark.ranks(*sizes, backends=["local", "mpi", "torch"], deadline=40)


def random(seed, *shape, grad=True):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, dtype=torch.float64, generator=generator).requires_grad_(grad)


def loss_of(y, rank):
    """Another for each rank, and not linear, so that a wrong scale or a swap shows."""
    return (y.sin() * random(100 + rank, y.shape, grad=False)).sum()


@commlib.register
@dataclass(frozen=True)
class Hidden:
    states: torch.Tensor
    step: int


@commlib.register
class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


# name: (rank r's shape, the call, what rank r gets from everyone's inputs)
COLLECTIVES = {
    "all_reduce": (lambda r: (3, 2), autograd.all_reduce, lambda xs, r: sum(xs)),
    "all_reduce mean, 0-d": (
        lambda r: (),
        lambda comm, x: autograd.all_reduce(comm, x, op="mean"),
        lambda xs, r: sum(xs) / len(xs),
    ),
    "all_reduce, large": (lambda r: (300, 500), autograd.all_reduce, lambda xs, r: sum(xs)),
    "all_gather, uneven": (
        lambda r: (2, (3, 0, 1, 2)[r]),
        lambda comm, x: autograd.all_gather(comm, x, dim=-1),
        lambda xs, r: torch.cat(xs, -1),
    ),
    "all_gather, list": (
        lambda r: (r + 1,),
        lambda comm, x: torch.cat([m["x"] for m in autograd.all_gather(comm, {"x": x})]),
        lambda xs, r: torch.cat(xs),
    ),
    "reduce_scatter": (
        lambda r: (2, 5),
        lambda comm, x: autograd.reduce_scatter(comm, x, dim=1),
        lambda xs, r: sum(xs).tensor_split(len(xs), 1)[r],
    ),
    "reduce_scatter mean, too short": (
        lambda r: (2, 3),
        lambda comm, x: autograd.reduce_scatter(comm, x, op="mean"),
        lambda xs, r: sum(xs).tensor_split(len(xs))[r] / len(xs),
    ),
    "all_to_all": (
        lambda r: (r + 2, 7),
        lambda comm, x: torch.cat(autograd.all_to_all(comm, x.tensor_split(comm.world_size, 1))),
        lambda xs, r: torch.cat([x.tensor_split(len(xs), 1)[r] for x in xs]),
    ),
}


def inputs(comm, shape, frozen=()):
    return [random(r, shape(r), grad=r not in frozen) for r in range(comm.world_size)]


@ranks(1, 2, 3, 4)
def test_collectives_have_one_process_gradients(comm):
    rank, size = comm.rank, comm.world_size
    for name, (shape, call, answer) in COLLECTIVES.items():
        for frozen in [(), (size - 1,)][:size]:
            xs, x = inputs(comm, shape, frozen), inputs(comm, shape, frozen)[rank]
            sum(loss_of(answer(xs, r) * 2, r) for r in range(size)).backward()
            y = call(comm, x)
            assert_close(y, answer(xs, rank))
            loss_of(y.mul_(2), rank).backward()  # a result may be changed in place
            assert_close(x.grad, xs[rank].grad, msg=lambda text, name=name: f"{name}: {text}")


@ranks(3)
def test_a_result_that_some_ranks_leave_unused(comm):
    rank = comm.rank
    for shape, call, answer in COLLECTIVES.values():
        xs, x = inputs(comm, shape), inputs(comm, shape)[rank]
        # Rank 0 uses only the first result, rank 1 only the second, and rank 2 has no loss.
        (loss_of(answer(xs, 0), 0) + loss_of(answer([3 * x for x in xs], 1), 1)).backward()
        with Tape() as tape:
            results = [call(comm, x), call(comm, 3 * x)]
            loss = loss_of(results[rank], rank) if rank < 2 else None
            del results
            tape.backward(loss)
        assert_close(x.grad, xs[rank].grad)

        x.grad = None
        with Tape() as tape:
            call(comm, x)
            tape.backward()
        assert x.grad is None


@ranks(3)
def test_without_a_tape_skipped_calls_raise_everywhere_and_never_swap(comm):
    for shape, call, _ in COLLECTIVES.values():
        x = inputs(comm, shape)[comm.rank]
        results = [call(comm, x) for _ in range(3)]
        with pytest.raises(commlib.MismatchError, match="Tape"):
            results[comm.rank].sum().backward()
        assert x.grad is None

        y = call(comm, x)
        with pytest.raises(commlib.MismatchError):
            call(comm, x) if comm.rank == 0 else y.sum().backward()
    assert comm.all_reduce(1) == 3


@ranks(2)
def test_only_tensors_with_gradients_get_them(comm):
    x, ignored, wide = random(0, 4), random(1, 4), random(2, 20_000)
    plain, mask = random(3, 4, grad=False), torch.tensor([1, 0, 1, 1])
    with Tape() as tape:
        if comm.rank == 0:
            message = {"mask": mask, "x": Hidden(x * 2, 7), "rest": [Pair(plain, ignored * 2)]}
            autograd.send(comm, message | {"tied": (wide, wide, wide.detach())}, 1)
            tape.backward()
            assert_close(x.grad, 2 * mask * plain)
            assert ignored.grad is None
            assert_close(wide.grad, torch.full_like(wide, 3))
        else:
            got = autograd.recv(comm, 0)
            pair, tied = got["rest"][0], got["tied"]
            tensors = [got["x"].states, got["mask"], *pair, *tied]
            assert [t.requires_grad for t in tensors] == [1, 0, 0, 1, 1, 1, 0]
            assert (type(pair), got["x"].step) == (Pair, 7)
            loss = (got["x"].states * got["mask"] * pair.left).sum()
            tape.backward(loss + (tied[0] + 2 * tied[1] + 4 * tied[2]).sum())

    message = {"mask": mask, "plain": plain, "x": x}
    for got in autograd.all_to_all(comm, [message, message]):
        assert [t.requires_grad for t in got.values()] == [False, False, True]


@ranks(1, 2, 3)
def test_a_ring_with_tags_out_of_order_and_a_collective_between(comm):
    rank, size = comm.rank, comm.world_size
    xs, x = inputs(comm, lambda r: (5,)), random(rank, 5)
    with Tape() as tape:
        for _ in range(2):  # gradients add up over micro-batches
            for tag in (1, 2):
                autograd.send(comm, x**tag, (rank + 1) % size, tag=tag)
            second = autograd.recv(comm, (rank - 1) % size, tag=2)
            total = autograd.all_reduce(comm, second * x)
            first = autograd.recv(comm, (rank - 1) % size, tag=1)
            tape.backward(loss_of(first * total, rank))
    total = sum(xs[r - 1] ** 2 * xs[r] for r in range(size))
    sum(loss_of(xs[r - 1] * total, r) for r in range(size)).backward()
    assert_close(x.grad, 2 * xs[rank].grad)


@ranks(1, 2, 3)
def test_a_ring_of_exchanges_and_requests(comm):
    rank, size = comm.rank, comm.world_size
    after, before = (rank + 1) % size, (rank - 1) % size

    def by_requests(y):
        coming, going = autograd.irecv(comm, before), autograd.isend(comm, {"y": y}, after)
        got, _ = commlib.wait_all([coming, going])
        assert coming.wait() is got
        return got["y"]

    def by_awaiting(y):
        async def exchange():
            await autograd.isend(comm, y, after)
            return await autograd.irecv(comm, before)

        return asyncio.run(exchange())

    for shape in (3,), (300, 100):
        xs = inputs(comm, lambda r, shape=shape: shape)
        ys = xs
        for _ in range(2):
            ys = [ys[r - 1].sin() * xs[r] for r in range(size)]
        sum(map(loss_of, ys, range(size))).backward()
        for shift in lambda y: autograd.sendrecv(comm, y, after, before), by_requests, by_awaiting:
            y = x = random(rank, shape)
            with Tape() as tape:
                for _ in range(2):
                    y = shift(y).sin() * x
                tape.backward(loss_of(y, rank))
            assert_close(y, ys[rank])
            assert_close(x.grad, xs[rank].grad)


@ranks(2)
def test_requests_that_are_waited_for_out_of_order_never_or_cancelled(comm):
    peer = 1 - comm.rank
    xs, x = inputs(comm, lambda r: (3,)), random(comm.rank, 3)
    sum(loss_of(xs[1 - r] - 3 * xs[1 - r] ** 2, r) for r in range(2)).backward()
    with Tape() as tape:
        coming = [autograd.irecv(comm, peer) for _ in range(3)]
        assert autograd.irecv(comm, peer, tag=1).cancel()
        for power in 1, 2, 3:
            autograd.isend(comm, x**power, peer)
        got = {at: coming[at].wait() for at in ((1, 0) if comm.rank else (0, 1))}
        tape.backward(loss_of(got[0] - 3 * got[1], comm.rank))
    assert_close(x.grad, xs[comm.rank].grad)

    with torch.no_grad():
        coming = autograd.irecv(comm, peer)
    with Tape() as tape:
        autograd.isend(comm, x, peer)
        assert not coming.wait().requires_grad
        tape.backward()
    assert_close(x.grad, xs[comm.rank].grad)

    comm.send("plain", peer)
    with pytest.raises(commlib.MismatchError, match="not sent by commlib.autograd") as caught:
        autograd.irecv(comm, peer).wait()
    assert caught.value.received == "plain"


@ranks(3)
def test_an_unused_message_leaves_no_sender_waiting(comm):
    x = random(comm.rank, 3)
    with Tape() as tape:  # rank 1 passes it on, and rank 2 drops it
        if comm.rank == 0:
            autograd.send(comm, x, 1)
        elif comm.rank == 1:
            autograd.send(comm, autograd.recv(comm, 0) * x, 2)
        else:
            autograd.recv(comm, 1)
        tape.backward(x.sum() if comm.rank == 2 else None)
    assert (x.grad is not None) == (comm.rank == 2)

    if comm.rank == 0:
        with Tape() as tape:
            autograd.send(comm, x, 1)
            tape.backward()
        assert x.grad is None
        with torch.no_grad():
            autograd.send(comm, x, 1)
    elif comm.rank == 1:
        with torch.no_grad():
            assert not autograd.recv(comm, 0).requires_grad
        assert not autograd.recv(comm, 0).requires_grad


@ranks(2)
def test_a_receiver_that_cannot_give_gradients_tells_the_sender(comm):
    def no_tape():
        autograd.recv(comm, 0)

    def on_a_tape(finish):
        with Tape() as tape:
            finish(tape, autograd.recv(comm, 0))

    def in_a_checkpoint(reentrant):
        with Tape():
            checkpoint(lambda w: w * autograd.recv(comm, 0), x, use_reentrant=reentrant)

    x = random(0, 3)
    for mistake, text in [
        (no_tape, "must be inside `with"),
        (lambda: on_a_tape(lambda tape, y: None), "ended before tape.backward"),
        (lambda: on_a_tape(lambda tape, y: y.sum().backward()), "not loss.backward"),
        (lambda: on_a_tape(lambda tape, y: tape.backward(y)), r"one value.*float64\[3\]"),
        (lambda: on_a_tape(lambda tape, y: int("the model")), "the model"),
        (lambda: in_a_checkpoint(True), "activation checkpointing"),
        (lambda: in_a_checkpoint(False), "activation checkpointing"),
    ]:
        if comm.rank == 0:
            with pytest.raises(commlib.PeerError, match=text), Tape() as tape:
                autograd.send(comm, x, 1)
                tape.backward()
        else:
            with pytest.raises(ValueError, match=text):
                mistake()
    assert x.grad is None


@ranks(3)
def test_a_backward_that_fails_on_one_rank_fails_on_all(comm):
    def fail(gradient):
        raise ValueError("no room for one value")

    x = random(comm.rank, 3)
    for last_call in ("collective", "message"):
        for mistake in ("loss", "hook"):
            with pytest.raises((commlib.CommError, ValueError), match="one value"), Tape() as tape:
                y = autograd.all_reduce(comm, autograd.all_gather(comm, x, dim=0))
                if last_call == "message" and comm.rank == 0:
                    autograd.send(comm, y, 1)
                elif last_call == "message" and comm.rank == 1:
                    y = autograd.recv(comm, 0)
                if comm.rank == 1 and mistake == "hook":
                    y.register_hook(fail)
                tape.backward(y if comm.rank == 1 and mistake == "loss" else y.sum())
            assert comm.all_reduce(1) == 3


@ranks(2)
def test_a_refused_send_tells_the_receiver(comm):
    def send(obj):
        autograd.send(comm, obj, 1)

    x = random(0, 3)
    for mistake, text in [
        (lambda: send(x), "must be inside `with"),
        (lambda: send({"lock": object()}), "cannot travel"),
        (lambda: checkpoint(send, x, use_reentrant=True), "activation checkpointing"),
        (lambda: checkpoint(send, x, use_reentrant=False), "activation checkpointing"),
    ]:
        with pytest.raises(commlib.CommError, match=text):
            mistake() if comm.rank == 0 else autograd.recv(comm, 0)

    y = x * 2
    y.register_hook(send)  # as another library's checkpoint would repeat it
    with pytest.raises(commlib.UsageError, match="activation checkpointing"):
        y.sum().backward()
    with pytest.raises(commlib.UsageError, match="dst"):
        autograd.send(comm, 1, 2)
    comm.send(x, comm.rank)
    with pytest.raises(commlib.MismatchError, match="still waiting"):
        autograd.recv(comm, comm.rank)
    assert_close(comm.recv(comm.rank), x)


@ranks(2)
def test_collectives_under_activation_checkpointing(comm):
    rank = comm.rank

    def block(x):
        y = autograd.all_reduce(comm, x.sin())
        z = autograd.all_gather(comm, y * x, dim=0)
        return z.cos() if rank else z  # so torch would recompute more on one rank

    def twice(x, **options):
        return checkpoint(block, checkpoint(block, x, **options), **options)

    def one_process(xs):
        z = torch.cat([sum(x.sin() for x in xs) * x for x in xs])
        return [z, z.cos()]

    for reentrant in (False, True):
        xs, x = inputs(comm, lambda r: (3,)), random(rank, 3)
        sum(map(loss_of, one_process(one_process(xs)), range(2))).backward()
        loss_of(twice(x, use_reentrant=reentrant), rank).backward()
        assert_close(x.grad, xs[rank].grad)

    xs, x = inputs(comm, lambda r: (3,)), random(rank, 3)
    loss_of(one_process(one_process(xs))[1], 1).backward()
    with Tape() as tape:
        y = twice(x, use_reentrant=False)
        tape.backward(loss_of(y, 1) if rank else None)
    assert_close(x.grad, xs[rank].grad)

    with pytest.raises(commlib.UsageError, match="use_reentrant=True"), Tape():
        twice(x, use_reentrant=True)


@ranks(2)
def test_bad_input_on_one_rank_raises_on_all(comm):
    x, odd = random(0, 4, 2), comm.rank == 1
    for call, good, bad, text in [
        (autograd.all_reduce, {"x": x}, {"x": [1.0]}, "takes a torch tensor"),
        (autograd.all_reduce, {"x": x}, {"x": x, "op": "max"}, "'sum' and 'mean'"),
        (autograd.all_reduce, {"x": x}, {"x": x, "op": "mean"}, "op=mean"),
        (autograd.all_reduce, {"x": x}, {"x": x.long(), "op": "mean"}, "cannot hold a mean"),
        (autograd.all_reduce, {"x": x}, {"x": x[:3]}, r"\[3, 2\]"),
        (autograd.all_gather, {"obj": x, "dim": 0}, {"obj": x, "dim": 2}, "no dim=2"),
        (autograd.all_gather, {"obj": x, "dim": 0}, {"obj": x.float(), "dim": 0}, "float32"),
        (autograd.all_gather, {"obj": x}, {"obj": object()}, "cannot travel"),
        (autograd.reduce_scatter, {"x": x}, {"x": x[:3]}, r"\[3, 2\]"),
        (autograd.reduce_scatter, {"x": x}, {"x": x, "dim": 1}, "dim=1"),
        (autograd.all_to_all, {"objs": [x, x]}, {"objs": [x]}, "list of 2"),
    ]:
        with pytest.raises(commlib.CommError, match=text):
            call(comm, **(bad if odd else good))

    for call in (autograd.all_reduce, autograd.reduce_scatter):
        with pytest.raises(commlib.MismatchError, match="no_grad"), torch.set_grad_enabled(odd):
            call(comm, x)
        with pytest.raises(commlib.CommError, match="create_graph"):
            torch.autograd.grad(call(comm, x).sum(), x, create_graph=odd)
    with torch.inference_mode():
        assert_close(autograd.all_reduce(comm, x), 2 * x)
