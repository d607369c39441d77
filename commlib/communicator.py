"""The public face. It checks arguments and hands the work down."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from commlib import channels
from commlib._kernel import ANY_RANK, Guarded
from commlib.arrays.runtime import StreamHandle
from commlib.collectives import calls, groups, reductions
from commlib.collectives.broadcast import Barrier, Broadcast
from commlib.collectives.exchange import AllToAll, Gather, Scatter
from commlib.collectives.reduce_scatter import ReduceScatter
from commlib.collectives.reductions import Reduce
from commlib.eager import eager
from commlib.errors import UsageError
from commlib.reshard import call as resharding
from commlib.runtime.closing import Deadline
from commlib.runtime.guard import guarded
from commlib.runtime.requests import Request
from commlib.runtime.sendrecv import sendrecv
from commlib.runtime.view import GroupView
from commlib.session import Close, Session

_T = TypeVar("_T")

# Each method returns what the guard gives with no further line, where an interrupt could lose it.
_SEND, _RECV = Guarded(GroupView.send), Guarded(GroupView.recv)
_ISEND, _IRECV = Guarded(GroupView.isend), Guarded(GroupView.irecv)
_ALL_REDUCE = Guarded(GroupView.all_reduce)


@dataclass(frozen=True, slots=True)
class Stats:
    """One communicator's counts so far. Messages include those inside its collectives."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    wait_seconds: float


class Regrouping:
    """The calls that start a communicator. `start/`, which builds on this module, fills them in."""

    listen: Callable[..., Listener]
    connect: Callable[..., Communicator]
    shrink: Callable[..., Communicator]


@eager
class Communicator:
    """A group of ranks, as from `init`, `wrap` or `split`. Ranks are always local to it.

    A `timeout` is in seconds. None means the configured one, and math.inf means never.
    A collective's `name` must be the same on every rank, so that two calls cannot be swapped.
    """

    def __init__(self, session: Session, view: GroupView, whole: object = None) -> None:
        self._session = session
        self._whole = whole  # a sub-group's origin, which must not count as dropped
        self._view = view
        self.rank: int = view.rank
        self.world_size: int = view.size
        self.remote_ranks = range(0)  # the other job's, if this is a joined communicator
        self.previous_ranks: list[int] = []  # each rank's number before, if it is a shrunk one
        if view is not session.whole:
            # The callback runs no Python, as a signal handler's exception would be lost there.
            view.watch = weakref.ref(self, partial(next, map(session.dropped.append, [view])))

    @property
    def local_rank(self) -> int:
        """This process's number on its host. It is the same in every sub-group."""
        return self._session.local_rank

    @property
    @eager
    def device(self) -> str:
        """Where GPU arrays land, as "cuda:N", or "cpu" if this rank has no GPU."""
        device = self._session.gpu.card.device()
        return "cpu" if device is None else f"cuda:{device}"

    @property
    def backend(self) -> str:
        return self._session.backend

    @property
    def lost(self) -> frozenset[int]:
        """The ranks that are known to have died or raised, or that were given up."""
        group, lost = self._view, self._view.engine.lost
        return frozenset(map(group.rank_of, lost.intersection(group.members)))

    def send(self, obj: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends a message. Returns when the caller may change `obj` (on a GPU: in stream order)."""
        return _SEND[self._view, obj, dst, tag, timeout]

    def recv(
        self,
        src: int,
        *,
        tag: int = 0,
        out: Any = None,
        framework: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> Any:
        """The next message from `src` with this tag.

        Arrays arrive in the sender's framework, or in `framework`. `out`, a matching tree, is
        checked whole, then filled in place and returned.
        """
        return _RECV[self._view, "recv", src, tag, out, framework, device, timeout]

    def isend(self, obj: Any, dst: int, *, tag: int = 0) -> Request:
        """Starts a send. Leave `obj`'s arrays unchanged until the request is done."""
        return _ISEND[self._view, obj, dst, tag]  # type: ignore[no-any-return]

    def irecv(
        self,
        src: int,
        *,
        tag: int = 0,
        out: Any = None,
        framework: str | None = None,
        device: object = None,
    ) -> Request:
        """Starts a receive. Its request's `wait` gives the message."""
        return _IRECV[self._view, "irecv", src, tag, out, framework, device]  # type: ignore[no-any-return]

    def recv_any(
        self,
        *,
        tag: int = 0,
        out: Any = None,
        framework: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> tuple[int, Any]:
        """The oldest message with this tag from any rank, as (src, message)."""
        return _RECV[self._view, "recv_any", ANY_RANK, tag, out, framework, device, timeout]  # type: ignore[no-any-return]

    def irecv_any(
        self, *, tag: int = 0, out: Any = None, framework: str | None = None, device: object = None
    ) -> Request:
        """Starts a receive from any rank. Its request's `wait` gives (src, message)."""
        return _IRECV[self._view, "irecv_any", ANY_RANK, tag, out, framework, device]  # type: ignore[no-any-return]

    def probe(self, src: int, *, tag: int = 0, timeout: float | None = None) -> Any:
        """The next message's tree, with an `ArraySpec` for each array. The message stays."""
        return guarded(self._view.probe, src, tag, timeout)

    def sendrecv(
        self,
        obj: Any,
        dst: int,
        src: int,
        *,
        tag: int = 0,
        out: Any = None,
        framework: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> Any:
        """Sends to `dst` while receiving from `src`. `out` may be `obj` itself.

        If it raises, it has received nothing, and the error says whether `obj` was sent.
        """
        return guarded(sendrecv, self._view, obj, dst, src, tag, (out, framework, device), timeout)

    def send_channel(self, dst: int, like: Any, *, timeout: float | None = None) -> SendChannel:
        """Opens a channel for messages shaped as `like`. `dst` calls `recv_channel`."""

        def open_end() -> SendChannel:
            return SendChannel(channels.open_sender(self._view, dst, like, timeout), self)

        return guarded(open_end)

    def recv_channel(self, src: int, *, timeout: float | None = None) -> RecvChannel:
        """The other end of the next channel that `src` opens to this rank."""

        def open_end() -> RecvChannel:
            return RecvChannel(channels.open_receiver(self._view, src, timeout), self)

        return guarded(open_end)

    def using(self, stream: object = None, direct: bool = True) -> AbstractContextManager[None]:
        """Chooses, for this thread, the stream for GPU work and whether it bypasses the host."""
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if handle is not None and (type(handle) is not int or handle < 0):
            raise UsageError(f"stream must be torch's, CuPy's or a raw handle, not {stream!r}")
        chosen = None if handle is None else StreamHandle(handle, stream)
        return self._using(chosen, bool(direct))

    @contextmanager
    @eager
    def _using(self, stream: int | None, direct: bool) -> Iterator[None]:
        choice = self._view.choice
        before = choice.stream, choice.direct
        self._view.has_chosen = True
        choice.stream, choice.direct = stream, direct
        try:
            yield
        finally:
            choice.stream, choice.direct = before

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        self._run("barrier", name, timeout, Barrier)

    def broadcast(
        self,
        obj: Any = None,
        *,
        root: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The root's message, on every rank. With `out`, in place."""
        return self._run("broadcast", name, timeout, lambda: Broadcast(self._view, obj, root, out))

    def all_reduce(
        self,
        obj: Any,
        *,
        op: str = "sum",
        out: Any = None,
        check: bool = True,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Reduces every leaf over all ranks. `all_reduce(grads, out=grads)` works in place.

        `op` is "sum", "prod", "min", "max" or "mean". With `check=False` the caller vouches that
        the ranks agree.
        """
        if self._session.dropped:
            self._session.close_dropped()
        return _ALL_REDUCE[self._view, reductions.all_reduce, obj, op, out, check, name, timeout]

    def iall_reduce(
        self,
        obj: Any,
        *,
        op: str = "sum",
        out: Any = None,
        check: bool = True,
        name: str | None = None,
    ) -> Request:
        """Starts an all_reduce. Leave the arrays alone until the request is done."""
        return guarded(reductions.iall_reduce, self._view, obj, op, out, check, name)

    def reduce(
        self,
        obj: Any,
        *,
        root: int = 0,
        op: str = "sum",
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The reduction on the root, and None elsewhere."""
        prepare = partial(Reduce, self._view, "reduce", obj, op, root, None, True)
        return self._run("reduce", name, timeout, prepare)

    def all_gather(
        self,
        obj: Any,
        *,
        dim: int | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Every rank's message, as a list. With `dim`, their arrays joined along it."""
        call = "all_gather"
        return self._run(call, name, timeout, lambda: Gather(self._view, call, obj, None, dim))

    def gather(
        self,
        obj: Any,
        *,
        root: int = 0,
        dim: int | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """As `all_gather` on the root, and None elsewhere."""
        return self._run(
            "gather", name, timeout, lambda: Gather(self._view, "gather", obj, root, dim)
        )

    def scatter(
        self,
        objs: Sequence[Any] | None = None,
        *,
        root: int = 0,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """This rank's message out of the root's list."""
        return self._run("scatter", name, timeout, lambda: Scatter(self._view, objs, root))

    def all_to_all(
        self, objs: Sequence[Any], *, name: str | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Sends `objs[r]` to each rank r, and lists what each sent here."""
        prepare = partial(AllToAll, self._view, objs)
        return self._run("all_to_all", name, timeout, prepare)  # type: ignore[no-any-return]

    def reduce_scatter(
        self,
        x: Any,
        *,
        op: str = "sum",
        dim: int = 0,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """This rank's part of the reduced array, split along `dim` as numpy.array_split does."""
        return self._run(
            "reduce_scatter", name, timeout, lambda: ReduceScatter(self._view, x, op, dim)
        )

    def reshard(
        self,
        obj: Any = None,
        *,
        out: Any = None,
        cast: bool = False,
        check: bool = True,
        strict: bool | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Fills the parts of arrays that `out` wants from those that any rank's `obj` has.

        Leaves match by path, and are torch modules and their optimizers, DTensors, JAX arrays,
        `Part`s, lists of `Part`s, whole arrays or scalars. With `cast=True` on every rank, floats
        arrive in `out`'s dtype. `check=False` skips the comparison of arrays that several ranks
        offer. Sources that nobody wants, and scalars on which ranks differ, give a warning: with
        `strict=True` a MismatchError, and with `strict=False` nothing. It returns `out`.
        """
        call = resharding.Reshard(self._view, obj, out, cast, check, strict)
        guarded(call.run, name, timeout)
        return call.result()

    def split(
        self,
        color: int | str | None,
        key: int | None = None,
        *,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Communicator | None:
        """The ranks that passed this color, ordered by `key` and then rank. None gives None."""
        prepare = partial(groups.by_color, self._view, color, key)
        return self._split("split", name, timeout, prepare, lambda made: made[0] if made else None)

    def mesh(self, **axes: int | str) -> Mesh:
        """Lays the ranks out on named axes, the last varying fastest. One length may be -1.

        A `name` that is a str is the call's name, and no axis.
        """
        name = axes.pop("name") if isinstance(axes.get("name"), str) else None
        prepare = partial(groups.by_axes, self._view, axes)
        return self._split("mesh", name, None, prepare, lambda made: Mesh(dict(zip(axes, made))))

    def _split(
        self,
        what: str,
        name: object,
        timeout: float | None,
        prepare: calls.Prepare,
        present: Callable[[list[Communicator]], _T],
    ) -> _T:
        session = self._session
        session.close_dropped()

        def split() -> _T:
            memberships = calls.run(self._view, what, prepare, timeout, True, name)
            views = [session.add_group(self._view, *each) for each in memberships]
            return present([Communicator(session, view, self._whole or self) for view in views])

        return guarded(split)

    def _run(
        self,
        what: str,
        name: str | None,
        timeout: float | None,
        prepare: calls.Prepare,
    ) -> Any:
        if self._session.dropped:
            self._session.close_dropped()
        return guarded(calls.run, self._view, what, prepare, timeout, True, name)

    def listen(
        self, address: str, *, secret: str | bytes | None = None, **options: Any
    ) -> Listener:
        """Has rank 0 listen at "host:port" for other jobs. Every rank calls it.

        Off loopback it needs a secret, or COMMLIB_SECRET. `options` are `init`'s, for the joined
        communicators, which otherwise have this one's.
        """
        return Regrouping.listen(self, address, secret, options)

    def connect(
        self, address: str, *, secret: str | bytes | None = None, **options: Any
    ) -> Communicator:
        """Joins the job that listens there, whose ranks come first. Every rank calls it."""
        return Regrouping.connect(self, address, secret, options)

    def shrink(self, *, min_size: int | None = None, timeout: float | None = None) -> Communicator:
        """The survivors, in their old order. Each of them calls it.

        It raises `PeerError` on a rank that is left out, or if fewer than `min_size` are left,
        which is a majority by default. A rank that is silent for `timeout` is left out.
        """
        return Regrouping.shrink(self, min_size, timeout)

    def _dependants(self) -> dict[object, Close]:
        return self._session.dependants.setdefault(self._view, {})

    def stats(self) -> Stats:
        return Stats(*(getattr(self._view, name) for name in Stats.__slots__))

    def close(self, timeout: float | None = None) -> None:
        """Drains sends and tells the peers. Closing what `init` gave closes its sub-groups too.

        If a peer has not answered within `timeout`, it frees everything and raises `CommTimeout`.
        """
        deadline = None if timeout is None else Deadline(self._view.seconds(timeout))
        self._session.close(self._view, deadline=deadline)

    def abort(self, reason: str = "") -> None:
        """Fails this communicator and its sub-groups at once. It never waits.

        Calls on them raise `PeerError` with the reason, here and on the peers. `close` frees them.
        """
        if not isinstance(reason, str):
            raise UsageError(f"reason must be a str, not {reason!r}")
        self._session.abort(self._view, reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._session.close(self._view, error=error)

    def __repr__(self) -> str:
        state = ", closed" * self._view.closed
        return (
            f"<commlib.Communicator {self.backend}, rank {self.rank} of {self.world_size}{state}>"
        )


@eager
class Listener:
    """Admits other jobs, from `Communicator.listen`. `address` has the real port."""

    def __init__(self, reception: Any) -> None:
        self._reception = reception
        self.address: str = reception.address

    def accept(self, timeout: float | None = None) -> Communicator:
        """A communicator of this job and the next that connects. Every rank calls it."""
        return self._reception.accept(timeout)  # type: ignore[no-any-return]

    def poll(self) -> Communicator | None:
        """As `accept`, but it waits for no other job, and gives None if none has joined yet.

        It starts a waiting job's join in the background, and a later call gives the communicator.
        """
        return self._reception.poll()  # type: ignore[no-any-return]

    def close(self) -> None:
        """Frees the port. The communicators that it has given stay open."""
        self._reception.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()


@eager
class SendChannel:
    """The sending end of a channel, from `Communicator.send_channel`."""

    def __init__(self, end: channels.ChannelEnd, comm: Communicator | None = None) -> None:
        self._send, self._comm = end.send, comm  # which must not count as dropped

    def send(self, obj: Any, *, timeout: float | None = None) -> None:
        """Returns when the caller may change `obj`, which may mean waiting for the receive."""
        return guarded(self._send, obj, timeout)


@eager
class RecvChannel:
    """The receiving end of a channel, from `Communicator.recv_channel`."""

    def __init__(self, end: channels.ChannelEnd, comm: Communicator | None = None) -> None:
        self._receive, self._comm = end.receive, comm

    def recv(self, out: Any = None, *, timeout: float | None = None) -> Any:
        """The next message, in `out` if that is given."""
        return guarded(self._receive, out, timeout)


class Mesh(Mapping[str, Communicator]):
    """This rank's communicator along each axis."""

    def __init__(self, axes: dict[str, Communicator]) -> None:
        self._axes = axes
        self._stack = ExitStack()
        for comm in axes.values():
            self._stack.push(comm)

    def __getitem__(self, axis: str) -> Communicator:
        if axis not in self._axes:
            raise KeyError(f"the mesh has the axes {list(self._axes)}, not {axis!r}")
        return self._axes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._axes)

    def __len__(self) -> int:
        return len(self._axes)

    @eager
    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    @eager
    def __exit__(self, *raised: Any) -> None:
        self._stack.__exit__(*raised)
