"""`Communicator`, and the objects that its calls return. The layers below do the work."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from commlib import channels
from commlib._kernel import ALL_REDUCE, ANY_RANK, IRECV, ISEND, RECV, SEND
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


@dataclass(frozen=True, slots=True)
class Stats:
    """One communicator's counts so far, from `Communicator.stats`.

    `messages_sent` and `messages_received` include the messages inside collectives. `bytes_sent`
    and `bytes_received` count the arrays' bytes. `wait_seconds` is the time spent waiting.
    """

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
    """A group of ranks that trade messages. `init`, `wrap` and `split` each return one.

    `rank` is this process's number in the group, from 0 to `world_size` - 1. A message is any tree
    of dicts, lists and tuples whose leaves are arrays or scalars.

    A `timeout` is in seconds: None means the configured timeout, and math.inf means never. Every
    rank must call the collectives in the same order. A collective's optional `name` is a str that
    the ranks compare, so that two swapped calls of one shape are an error.

    Any call that communicates can raise `UsageError` for a bad argument, `CommTimeout` when its
    time runs out, and `PeerError` if a rank that the call needs has failed or closed.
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
        """This process's number among the ranks of its host. Sub-groups do not change it."""
        return self._session.local_rank

    @property
    @eager
    def device(self) -> str:
        """The device on which GPU arrays land, as "cuda:N", or "cpu" on a rank with no GPU."""
        device = self._session.gpu.card.device()
        return "cpu" if device is None else f"cuda:{device}"

    @property
    def backend(self) -> str:
        """The name of the backend in use, such as "mpi" or "torch"."""
        return self._session.backend

    @property
    def lost(self) -> frozenset[int]:
        """The ranks that are known to have died or raised, or that this rank has given up on."""
        group, lost = self._view, self._view.engine.lost
        return frozenset(map(group.rank_of, lost.intersection(group.members)))

    # A method returns what its guard gives with no further line, where an interrupt could lose it.

    def send(self, obj: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends the message `obj` to rank `dst`, which receives it with the same `tag`.

        Returns None once the caller may change `obj` (on a GPU: in stream order). Raises
        `UnsupportedType` if a leaf cannot travel, and `CommTimeout` after `timeout` seconds.
        """
        return SEND[self._view, obj, dst, tag, timeout]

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
        """Waits for the next message from rank `src` with this `tag`, and returns it.

        Arrays arrive in the sender's framework, unless `framework` is "numpy", "torch", "cupy" or
        "jax". `device` says where they land. Or pass `out`, a tree that matches the message, to
        have it filled in place and returned.

        Raises `MismatchError` if `out` does not match, and the message can then still be received.
        Raises `CommTimeout` after `timeout` seconds.
        """
        return RECV[self._view, "recv", src, tag, out, framework, device, timeout]

    def isend(self, obj: Any, dst: int, *, tag: int = 0) -> Request:
        """Starts to send `obj` to rank `dst` with this `tag`, and returns a `Request`.

        Leave `obj`'s arrays unchanged until the request is done. Raises `UnsupportedType` if a leaf
        cannot travel.
        """
        return ISEND[self._view, obj, dst, tag]  # type: ignore[no-any-return]

    def irecv(
        self,
        src: int,
        *,
        tag: int = 0,
        out: Any = None,
        framework: str | None = None,
        device: object = None,
    ) -> Request:
        """Starts a receive from rank `src`, and returns a `Request`.

        `tag`, `out`, `framework` and `device` are as in `recv`. The request's `wait` returns the
        message, or raises what `recv` would raise.
        """
        return IRECV[self._view, "irecv", src, tag, out, framework, device]  # type: ignore[no-any-return]

    def recv_any(
        self,
        *,
        tag: int = 0,
        out: Any = None,
        framework: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> tuple[int, Any]:
        """Waits for the oldest message with this `tag` from any rank, and returns (src, message).

        `out`, `framework`, `device`, `timeout` and the errors are as in `recv`.
        """
        return RECV[self._view, "recv_any", ANY_RANK, tag, out, framework, device, timeout]  # type: ignore[no-any-return]

    def irecv_any(
        self, *, tag: int = 0, out: Any = None, framework: str | None = None, device: object = None
    ) -> Request:
        """Starts a receive from any rank, and returns a `Request`.

        `tag`, `out`, `framework` and `device` are as in `recv`. The request's `wait` returns (src,
        message), or raises what `recv` would raise.
        """
        return IRECV[self._view, "irecv_any", ANY_RANK, tag, out, framework, device]  # type: ignore[no-any-return]

    def probe(self, src: int, *, tag: int = 0, timeout: float | None = None) -> Any:
        """Describes the next message from rank `src` with this `tag`, and leaves it waiting.

        Returns the message's tree, with an `ArraySpec` in place of each array. Raises `CommTimeout`
        if no message has come after `timeout` seconds.
        """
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
        """Sends `obj` to rank `dst` while receiving from rank `src`, and returns what came.

        `tag` applies to both messages. `out`, `framework`, `device` and `timeout` are as in `recv`,
        and `out` may be `obj` itself. Raises as `send` and `recv` do. A call that raises has
        received nothing, and its error says whether `obj` was sent.
        """
        return guarded(sendrecv, self._view, obj, dst, src, tag, (out, framework, device), timeout)

    def send_channel(self, dst: int, like: Any, *, timeout: float | None = None) -> SendChannel:
        """Opens a channel to rank `dst`, for messages with the shapes and dtypes of `like`.

        `dst` calls `recv_channel`. Returns a `SendChannel`, or raises `CommTimeout` after `timeout`
        seconds.
        """

        def open_end() -> SendChannel:
            return SendChannel(channels.open_sender(self._view, dst, like, timeout), self)

        return guarded(open_end)

    def recv_channel(self, src: int, *, timeout: float | None = None) -> RecvChannel:
        """Waits for the next channel that rank `src` opens to this rank.

        Returns a `RecvChannel`, or raises `CommTimeout` after `timeout` seconds.
        """

        def open_end() -> RecvChannel:
            return RecvChannel(channels.open_receiver(self._view, src, timeout), self)

        return guarded(open_end)

    def using(self, stream: object = None, direct: bool = True) -> AbstractContextManager[None]:
        """Returns a context manager that changes how this thread's calls move GPU arrays.

        `stream` is torch's, CuPy's or a raw handle, and replaces the current stream. Any other
        value but None raises `UsageError`. With `direct=False`, GPU arrays go through the host.
        """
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
        """Waits until every rank has called `barrier`, and returns None.

        Every rank must pass the same `name`. `timeout` is in seconds. Raises `MismatchError` if
        some rank is in another collective.
        """
        self._run("barrier", name, timeout, Barrier)

    def ibarrier(self, *, name: str | None = None) -> Request:
        """Starts a `barrier`, and returns a `Request` that ends once every rank has started one.

        `name` is as in `barrier`.
        """
        return self._start("ibarrier", name, None, Barrier)

    def broadcast(
        self,
        obj: Any = None,
        *,
        root: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Returns, on every rank, the message `obj` that rank `root` passed.

        With `out`, a matching tree, the message is written in place: `broadcast(out=state)` works
        on every rank. On other ranks than the root, `obj` must be None or `out`. Every rank must
        pass the same `name`. `timeout` is in seconds. Raises `MismatchError` on every rank if the
        ranks disagree.
        """
        return self._run("broadcast", name, timeout, lambda: Broadcast(self._view, obj, root, out))

    def ibroadcast(
        self, obj: Any = None, *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Request:
        """Starts a `broadcast`, and returns a `Request`.

        `obj`, `root`, `out` and `name` are as in `broadcast`. Leave the arrays alone until the
        request is done. The request's `wait` returns the result, or raises as `broadcast` does. GPU
        arrays raise `UsageError`.
        """
        return self._start("ibroadcast", name, out, lambda: Broadcast(self._view, obj, root, out))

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
        """Reduces each leaf of the tree `obj` over all ranks, and returns the result on each.

        `op` is "sum", "prod", "min", "max" or "mean", or the bitwise "and", "or" or "xor". The
        result is a new tree, unless `out` names one to fill: `all_reduce(grads, out=grads)` works
        in place. Every rank must pass the same `name`. `timeout` is in seconds.

        Raises `MismatchError` on every rank if the ranks disagree on the tree, a shape, a dtype or
        `op`. `check=False` skips that comparison, so the caller must be sure that the ranks agree.
        """
        if self._session.dropped:
            self._session.close_dropped()
        return ALL_REDUCE[self._view, reductions.all_reduce, obj, op, out, check, name, timeout]

    def iall_reduce(
        self,
        obj: Any,
        *,
        op: str = "sum",
        out: Any = None,
        check: bool = True,
        name: str | None = None,
    ) -> Request:
        """Starts an `all_reduce` of `obj`, and returns a `Request`.

        `op`, `out`, `check` and `name` are as in `all_reduce`. Leave the arrays alone until the
        request is done. The request's `wait` returns the result, or raises as `all_reduce` does.
        """
        return guarded(reductions.iall_reduce, self._view, obj, op, out, check, name)

    def reduce(
        self,
        obj: Any,
        *,
        root: int = 0,
        op: str = "sum",
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Reduces `obj` over all ranks. Returns the result on rank `root`, and None elsewhere.

        `op`, `out`, `name`, `timeout` and the errors are as in `all_reduce`. Only the root's `out`
        is filled.
        """
        prepare = partial(Reduce, self._view, "reduce", obj, op, root, out, True)
        return self._run("reduce", name, timeout, prepare)

    def ireduce(
        self, obj: Any, *, root: int = 0, op: str = "sum", out: Any = None, name: str | None = None
    ) -> Request:
        """Starts a `reduce`, and returns a `Request`.

        `obj`, `root`, `op`, `out` and `name` are as in `reduce`. Leave the arrays alone until the
        request is done. The request's `wait` returns the result, or raises as `reduce` does.
        """
        prepare = partial(Reduce, self._view, "ireduce", obj, op, root, out, True)
        return self._start("ireduce", name, out, prepare)

    def all_gather(
        self,
        obj: Any,
        *,
        dim: int | None = None,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Returns a list of every rank's message `obj`, in the order of the ranks.

        With `dim`, returns one tree instead, whose arrays are the ranks' arrays joined along that
        dimension. `out` has the form of the result, is filled in place, and may share memory with
        `obj`. Every rank must pass the same `name`. `timeout` is in seconds.

        Raises `MismatchError` on every rank if the ranks disagree on `dim`, if their arrays cannot
        be joined, or if some rank's `out` does not fit.
        """
        prepare = partial(Gather, self._view, "all_gather", obj, None, dim, out)
        return self._run("all_gather", name, timeout, prepare)

    def iall_gather(
        self, obj: Any, *, dim: int | None = None, out: Any = None, name: str | None = None
    ) -> Request:
        """Starts an `all_gather`, and returns a `Request`.

        `obj`, `dim`, `out` and `name` are as in `all_gather`. Leave the arrays alone until the
        request is done. The request's `wait` returns the result, or raises as `all_gather` does.
        GPU arrays raise `UsageError`.
        """
        prepare = partial(Gather, self._view, "all_gather", obj, None, dim, out)
        return self._start("iall_gather", name, out, prepare)

    def gather(
        self,
        obj: Any,
        *,
        root: int = 0,
        dim: int | None = None,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Gathers every rank's message `obj`. Returns them on rank `root`, and None elsewhere.

        `dim`, `out`, `name`, `timeout` and the errors are as in `all_gather`. Only the root's `out`
        is filled.
        """
        prepare = partial(Gather, self._view, "gather", obj, root, dim, out)
        return self._run("gather", name, timeout, prepare)

    def igather(
        self,
        obj: Any,
        *,
        root: int = 0,
        dim: int | None = None,
        out: Any = None,
        name: str | None = None,
    ) -> Request:
        """Starts a `gather`, and returns a `Request`.

        `obj`, `root`, `dim`, `out` and `name` are as in `gather`. Leave the arrays alone until the
        request is done. The request's `wait` returns the result, or raises as `gather` does. GPU
        arrays raise `UsageError`.
        """
        prepare = partial(Gather, self._view, "gather", obj, root, dim, out)
        return self._start("igather", name, out, prepare)

    def scatter(
        self,
        objs: Sequence[Any] | None = None,
        *,
        root: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Returns this rank's message out of `objs`, a list with one message for each rank.

        Only rank `root` passes `objs`; the other ranks pass None. With `out`, a matching tree, the
        message is written in place. Every rank must pass the same `name`. `timeout` is in seconds.
        Raises `MismatchError` on every rank if the ranks disagree, or if some rank's `out` does not
        fit.
        """
        return self._run("scatter", name, timeout, partial(Scatter, self._view, objs, root, out))

    def iscatter(
        self,
        objs: Sequence[Any] | None = None,
        *,
        root: int = 0,
        out: Any = None,
        name: str | None = None,
    ) -> Request:
        """Starts a `scatter`, and returns a `Request`.

        `objs`, `root`, `out` and `name` are as in `scatter`. Leave the arrays alone until the
        request is done. The request's `wait` returns the result, or raises as `scatter` does. GPU
        arrays raise `UsageError`.
        """
        return self._start("iscatter", name, out, partial(Scatter, self._view, objs, root, out))

    def all_to_all(
        self,
        objs: Sequence[Any],
        *,
        out: Sequence[Any] | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Sends the message `objs[r]` to each rank r, and returns a list of what each sent here.

        The messages may have any shapes. `out` lists one tree to fill for each rank, and may share
        memory with `objs`. Every rank must pass the same `name`. `timeout` is in seconds. Raises
        `MismatchError` on every rank if the ranks disagree, or if some rank's `out` does not fit.
        """
        prepare = partial(AllToAll, self._view, objs, out)
        return self._run("all_to_all", name, timeout, prepare)  # type: ignore[no-any-return]

    def iall_to_all(
        self, objs: Sequence[Any], *, out: Sequence[Any] | None = None, name: str | None = None
    ) -> Request:
        """Starts an `all_to_all`, and returns a `Request`.

        `objs`, `out` and `name` are as in `all_to_all`. Leave the arrays alone until the request is
        done. The request's `wait` returns the result, or raises as `all_to_all` does. GPU arrays
        raise `UsageError`.
        """
        return self._start("iall_to_all", name, out, partial(AllToAll, self._view, objs, out))

    def reduce_scatter(
        self,
        x: Any,
        *,
        op: str = "sum",
        dim: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Reduces the array `x` over all ranks, and returns this rank's part of the result.

        The result is split along `dim` as numpy.array_split does. `out` is an array of the part's
        shape to fill, and may share memory with `x`. `op`, `name`, `timeout` and the errors are as
        in `all_reduce`.
        """
        prepare = partial(ReduceScatter, self._view, x, op, dim, out)
        return self._run("reduce_scatter", name, timeout, prepare)

    def ireduce_scatter(
        self, x: Any, *, op: str = "sum", dim: int = 0, out: Any = None, name: str | None = None
    ) -> Request:
        """Starts a `reduce_scatter`, and returns a `Request`.

        `x`, `op`, `dim`, `out` and `name` are as in `reduce_scatter`. Leave the arrays alone until
        the request is done. The request's `wait` returns the result, or raises as `reduce_scatter`
        does. GPU arrays raise `UsageError`.
        """
        prepare = partial(ReduceScatter, self._view, x, op, dim, out)
        return self._start("ireduce_scatter", name, out, prepare)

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
        """Fills the weights in `out` from the weights in any rank's `obj`, and returns `out`.

        Every rank calls it, with `obj`, `out`, both or neither. Leaves match by path. A leaf is a
        torch module or its optimizer, a DTensor, a JAX array, a `Part`, a list of `Part`s, a whole
        array or a scalar. With `cast=True` on every rank, floats arrive in `out`'s dtype.
        `check=False` skips the comparison of arrays that several ranks offer. Every rank must pass
        the same `name`. `timeout` is in seconds.

        A source that nobody wants, or a scalar on which ranks differ, gives a warning.
        `strict=True` makes that an error, and `strict=False` silences it. Raises `MismatchError` on
        every rank if the sources do not fit `out`, which is then untouched.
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
        """Returns a communicator of the ranks that passed the same `color`, an int or a str.

        Every rank calls it. The new ranks are ordered by `key`, and then by their old rank. A rank
        that passes `color=None` gets None. Every rank must pass the same `name`. `timeout` is in
        seconds. Raises `MismatchError` on every rank if the ranks disagree on the call.
        """
        prepare = partial(groups.by_color, self._view, color, key)
        return self._split("split", name, timeout, prepare, lambda made: made[0] if made else None)

    def subgroup(self, ranks: Sequence[int]) -> Communicator:
        """Returns a communicator of `ranks`, in the given order. Only those ranks call it.

        Unlike `split`, the call sends nothing and waits for nobody. The members must pass the same
        list: ranks with different lists are in different groups, whose calls then time out. Raises
        `UsageError` if `ranks` lacks the caller's rank, or holds a rank twice.
        """
        session, view = self._session, self._view
        session.close_dropped()

        def add() -> Communicator:
            made = session.add_group(view, *groups.by_ranks(view, ranks, session.subgroups))
            return Communicator(session, made, self._whole or self)

        return guarded(add)

    def mesh(self, **axes: int | str) -> Mesh:
        """Lays the ranks out on named `axes`, as in `mesh(dp=-1, tp=2)`, and returns a `Mesh`.

        Every rank calls it. The last axis varies fastest, and one length may be -1. A `name` that
        is a str names the call, and is no axis. Raises `UsageError` if the lengths do not fit the
        number of ranks, and `MismatchError` if the ranks disagree.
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

    def _start(self, what: str, name: str | None, out: Any, prepare: calls.Prepare) -> Request:
        return guarded(calls.start, self._view, what, prepare, out is not None, True, name)

    def listen(
        self, address: str, *, secret: str | bytes | None = None, **options: Any
    ) -> Listener:
        """Has rank 0 listen for other jobs at `address`, a "host:port". Returns a `Listener`.

        Every rank calls it. Any address but loopback needs `secret`, or COMMLIB_SECRET. `options`
        are `init`'s, for the joined communicators, which otherwise have this communicator's. Raises
        `ConfigError` if rank 0 cannot listen at `address`, or if the secret is missing.
        """
        return Regrouping.listen(self, address, secret, options)

    def connect(
        self, address: str, *, secret: str | bytes | None = None, **options: Any
    ) -> Communicator:
        """Joins the job that listens at `address`, and returns a communicator of both jobs.

        Every rank calls it. The listener's ranks come first. `secret` and `options` are as in
        `listen`. Raises `ConfigError` for a wrong secret or an address with no route, and
        `CommTimeout` if no listener has accepted this job within the `timeout` option.
        """
        return Regrouping.connect(self, address, secret, options)

    def shrink(self, *, min_size: int | None = None, timeout: float | None = None) -> Communicator:
        """Returns a communicator of the surviving ranks, in their old order.

        Every survivor calls it, and on_peer_loss must be "isolate". A rank that is silent for
        `timeout` seconds is left out. Raises `PeerError` on a rank that is left out, or if fewer
        than `min_size` ranks are left. The default `min_size` is a majority.
        """
        return Regrouping.shrink(self, min_size, timeout)

    def _dependants(self) -> dict[object, Close]:
        return self._session.dependants.setdefault(self._view, {})

    def stats(self) -> Stats:
        """Returns this communicator's counts of messages, bytes and waiting, as a `Stats`."""
        return Stats(*(getattr(self._view, name) for name in Stats.__slots__))

    def close(self, timeout: float | None = None) -> None:
        """Finishes this rank's sends, tells the peers, and frees the communicator.

        Closing the communicator from `init` closes its sub-groups too. If a peer has not answered
        within `timeout` seconds, `close` frees everything and raises `CommTimeout`.
        """
        deadline = None if timeout is None else Deadline(self._view.seconds(timeout))
        self._session.close(self._view, deadline=deadline)

    def abort(self, reason: str = "") -> None:
        """Fails this communicator and its sub-groups, and returns at once.

        Pending and later calls on them raise `PeerError` with the text `reason`, here and on the
        peers. Call `close` afterwards to free them.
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
    """Admits other jobs. `Communicator.listen` returns one, and it is a context manager.

    `address` is the "host:port" that other jobs pass to `connect`.
    """

    def __init__(self, reception: Any) -> None:
        self._reception = reception
        self.address: str = reception.address

    def accept(self, timeout: float | None = None) -> Communicator:
        """Waits for the next job to connect, and returns a communicator of both jobs.

        Every rank of this job calls it. Raises `CommTimeout` after `timeout` seconds, and the
        listener can then be used again.
        """
        return self._reception.accept(timeout)  # type: ignore[no-any-return]

    def poll(self) -> Communicator | None:
        """Returns a communicator with a job that has joined, or None if no job has joined yet.

        Every rank of this job calls it, and it never waits for the other job. One call starts a
        join in the background, and a later call returns the communicator.
        """
        return self._reception.poll()  # type: ignore[no-any-return]

    def close(self) -> None:
        """Frees the port. The communicators from `accept` and `poll` stay open."""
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
        """Sends the message `obj`, and returns None once the caller may change it.

        The call may wait for the receive. Raises `MismatchError` if `obj` lacks the channel's
        shapes and dtypes, and `CommTimeout` after `timeout` seconds.
        """
        return guarded(self._send, obj, timeout)


@eager
class RecvChannel:
    """The receiving end of a channel, from `Communicator.recv_channel`."""

    def __init__(self, end: channels.ChannelEnd, comm: Communicator | None = None) -> None:
        self._receive, self._comm = end.receive, comm

    def recv(self, out: Any = None, *, timeout: float | None = None) -> Any:
        """Waits for the channel's next message, and returns it, in `out` if that is given.

        Raises `MismatchError` if `out` does not match, and `CommTimeout` after `timeout` seconds.
        """
        return guarded(self._receive, out, timeout)


class Mesh(Mapping[str, Communicator]):
    """Maps each axis's name to this rank's communicator along that axis.

    `Communicator.mesh` returns one, and it is a context manager.
    """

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
        """Closes the communicator of every axis."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    @eager
    def __exit__(self, *raised: Any) -> None:
        self._stack.__exit__(*raised)
