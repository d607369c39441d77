"""Differentiable collectives.

A few numbers travel with the tensors, so no call costs a second round. In forward they tell whether
any rank needs a gradient, in which case all take part in backward, and they give the call a ticket.
In backward the ranks compare tickets, so that the gradients of two calls can never be swapped.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import count, islice
from typing import Any, cast

import torch
from torch import Tensor

from commlib import CommError, CommTimeout, Communicator, MismatchError, PeerError, UsageError
from commlib.autograd.agreement import refusing_together, require_same
from commlib.autograd.tape import (
    Edge,
    Gradients,
    checkpoint_frames,
    open_tape,
    refuse_transforms,
    shown,
)
from commlib.autograd.trees import tensors_in, trainable
from commlib.eager import eager

_TICKETS = 1 << 22  # small enough that a sum of their squares fits 64 bits
_UNUSED = (
    "If a rank can leave a collective's result unused, run the step inside `with "
    "commlib.autograd.Tape() as tape:` and call tape.backward(loss) on every rank."
)
_serials = count()


@eager
def all_reduce(
    comm: Communicator, x: Tensor, *, op: str = "sum", name: str | None = None
) -> Tensor:
    """Returns the sum or the mean of the tensor `x` over the ranks of `comm`.

    `op` is "sum" or "mean". The gradient of `x` is the same reduction of the ranks' gradients of
    the result. `name` is as in `Communicator.all_reduce`. Raises `MismatchError` if the ranks
    disagree.
    """
    with refusing_together(comm):
        _check_reduction("all_reduce", x, op)
        _check_place()
    if op == "mean":
        x = x / comm.world_size
    recording = torch.is_grad_enabled()
    notes = (next(_serials), int(recording and x.requires_grad), int(recording))
    call = f"autograd.all_reduce(op={op})"
    total, (ticket, wanting, recorders) = comm.all_reduce({call: (x, notes)}, name=name)[call]
    if wanting:
        _check_recording(comm, recorders)
        total = _Summed(comm, ticket % _TICKETS, total).attach([x], total, [0])
    return cast(Tensor, total)


@eager
def all_gather(
    comm: Communicator, obj: Any, *, dim: int | None = None, name: str | None = None
) -> Any:
    """Returns a list of the message `obj` of every rank of `comm`.

    With `dim`, `obj` is one tensor, and the result is the ranks' tensors joined along `dim`, in any
    lengths. The gradient of `obj` is the sum of all ranks' gradients of this rank's part. `name` is
    as in `Communicator.all_gather`. Raises `MismatchError` if the ranks disagree.
    """
    if dim is None:
        return exchange(comm, "all_gather()", [obj], to_all=True, name=name)
    with refusing_together(comm):
        dim = _checked_dim("all_gather", obj, dim)
        sizes = ", ".join("*" if i == dim else str(size) for i, size in enumerate(obj.shape))
    call = f"all_gather of {obj.dtype}[{sizes}] on {obj.device.type}"
    return torch.cat(exchange(comm, call, [obj], to_all=True, name=name), dim)


@eager
def reduce_scatter(
    comm: Communicator, x: Tensor, *, op: str = "sum", dim: int = 0, name: str | None = None
) -> Tensor:
    """Reduces the tensor `x` over the ranks of `comm`, and returns this rank's part.

    `op` is "sum" or "mean". The result is split along `dim` as numpy.array_split does. The gradient
    of `x` is the ranks' gradients joined, and for "mean" divided by the number of ranks. `name` is
    as in `Communicator.reduce_scatter`. Raises `MismatchError` if the ranks disagree.
    """
    with refusing_together(comm):
        _check_reduction("reduce_scatter", x, op)
        dim = _checked_dim("reduce_scatter", x, dim)
    call = f"reduce_scatter(op={op}, dim={dim}) of {shown(x)} on {x.device.type}"
    parts = torch.stack(exchange(comm, call, x.tensor_split(comm.world_size, dim), name=name))
    return parts.mean(0) if op == "mean" else parts.sum(0, dtype=x.dtype)


@eager
def all_to_all(comm: Communicator, objs: Sequence[Any], *, name: str | None = None) -> list[Any]:
    """Sends the message `objs[r]` to each rank r of `comm`, and returns what each sent here.

    Each tensor that needs a gradient gets its receiver's, unscaled, or none if it went unused.
    `name` is as in `Communicator.all_to_all`. Raises `MismatchError` if the ranks disagree.
    """
    with refusing_together(comm):
        if not isinstance(objs, list | tuple) or len(objs) != comm.world_size:
            given = len(objs) if isinstance(objs, list | tuple) else shown(objs)
            raise UsageError(f"all_to_all takes a list of {comm.world_size} messages, not {given}")
    return exchange(comm, "all_to_all()", objs, name=name)


def exchange(
    comm: Communicator,
    call: str,
    objs: Sequence[Any],
    to_all: bool = False,
    name: str | None = None,
) -> list[Any]:
    """An all_to_all, or an all_gather of `objs[0]`, in which ranks must agree on `call`."""
    with refusing_together(comm):
        _check_place()
        sent = [trainable(obj) for obj in objs]
    notes = (next(_serials), any(sent), torch.is_grad_enabled())
    parcels = [(call, notes, list(own), obj) for own, obj in zip(sent, objs)]
    if to_all:
        arrived = comm.all_gather(parcels[0], name=name)
    else:
        arrived = comm.all_to_all(parcels, name=name)
    all_notes, places, messages = _opened(comm, arrived)
    ticket, wanting, recorders = map(sum, zip(*all_notes))
    if not wanting:
        return messages
    _check_recording(comm, recorders)
    flat_places, start = [], 0
    for own, message in zip(places, messages):
        flat_places += [start + place for place in own]
        start += len(tensors_in(message))
    edge = _Exchanged(comm, f"the backward of {call}, ticket {ticket}", [len(p) for p in places])
    going = [tensor for own in sent * (comm.world_size if to_all else 1) for tensor in own.values()]
    return list(edge.attach(going, messages, flat_places))


def _opened(comm: Communicator, arrived: list[Any]) -> list[list[Any]]:
    """The parcels' columns, once it is certain that all ranks are in the same call."""
    calls = [
        each[0]
        if type(each) is tuple and len(each) == 4 and type(each[0]) is str
        else "a plain call"
        for each in arrived
    ]
    require_same(comm, calls)
    return [list(column) for column in zip(*arrived)][1:]


def _check_reduction(call: str, x: Any, op: str) -> None:
    if not isinstance(x, Tensor):
        raise UsageError(f"autograd.{call} takes a torch tensor, not {shown(x)}")
    if op not in ("sum", "mean"):
        raise UsageError(f"autograd.{call} differentiates op='sum' and 'mean', not {op!r}")
    if op == "mean" and not (x.is_floating_point() or x.is_complex()):
        raise UsageError(f"x is {shown(x)}, which cannot hold a mean")


def _checked_dim(call: str, x: Any, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise UsageError(f"with a dim, autograd.{call} takes a torch tensor, not {shown(x)}")
    if type(dim) is not int or not -x.ndim <= dim < x.ndim:
        raise UsageError(f"autograd.{call} got {shown(x)}, which has no dim={dim!r}")
    return dim % x.ndim


def _check_place() -> None:
    refuse_transforms()
    hidden = not torch.is_grad_enabled() and open_tape() is not None
    if hidden and "CheckpointFunction.forward" in checkpoint_frames():
        raise UsageError(
            "a Tape cannot record what runs under activation checkpointing with "
            "use_reentrant=True. Pass use_reentrant=False"
        )


def _check_recording(comm: Communicator, recorders: int) -> None:
    if recorders < comm.world_size:
        raise MismatchError(
            f"rank {comm.rank}: some tensors in this collective need gradients, but "
            f"{comm.world_size - recorders} of the {comm.world_size} ranks are under "
            "torch.no_grad() and would never give theirs. Use it on all ranks or on none"
        )


class _Collective(Edge):
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._entered = self._succeeded = False

    def move(self, gradients: Gradients) -> Gradients:
        raise NotImplementedError

    def backward(self, gradients: Gradients) -> Gradients:
        self._entered = True
        with refusing_together(self._comm):
            self.check_backward()
        try:
            back = self.move(gradients)
        except (MismatchError, CommTimeout, PeerError) as error:
            if self._tape is None:
                error.add_note(f"This was in backward. {_UNUSED}")
            raise
        self._succeeded = True
        return back

    def interrupt(self, error: Exception) -> bool:
        if not self._entered:
            with suppress(CommError), refusing_together(self._comm):
                raise PeerError(f"its backward failed with {type(error).__name__}: {error}")
        return not self._succeeded


class _Exchanged(_Collective):
    def __init__(self, comm: Communicator, call: str, counts: list[int]) -> None:
        super().__init__(comm)
        self._call, self._counts = call, counts

    def move(self, gradients: Gradients) -> Gradients:
        remaining = iter(gradients)
        parcels = [(self._call, (), (), list(islice(remaining, n))) for n in self._counts]
        arrived = _opened(self._comm, self._comm.all_to_all(parcels))[-1]
        return [gradient for own in arrived for gradient in own]


class _Summed(_Collective):
    def __init__(self, comm: Communicator, ticket: int, total: Tensor) -> None:
        super().__init__(comm)
        self._ticket = ticket
        self._shape, self._dtype, self._device = total.shape, total.dtype, total.device

    def move(self, gradients: Gradients) -> Gradients:
        comm, ticket, (own,) = self._comm, self._ticket, gradients
        notes = (int(own is not None), ticket, ticket * ticket)
        if own is None:
            own = torch.zeros(self._shape, dtype=self._dtype, device=self._device)
        name = "the backward of autograd.all_reduce"
        total, (users, tickets, squares) = comm.all_reduce({name: (own, notes)})[name]
        if comm.world_size * squares != tickets * tickets:  # only equal numbers have no variance
            raise MismatchError(f"rank {comm.rank}: ranks are in different all_reduce calls")
        return [total if users else None]
