"""The public face. It checks arguments and hands the work down."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from time import monotonic
from types import TracebackType
from typing import Any, Self

from commlib.arrays.runtime import StreamHandle
from commlib.collectives import groups
from commlib.collectives.agreement import Refused
from commlib.collectives.broadcast import Barrier, Broadcast
from commlib.collectives.exchange import AllToAll, Gather, Scatter
from commlib.collectives.reductions import Reduce, ReduceScatter
from commlib.collectives.task import Collective, Group, Task
from commlib.errors import CommError, CommTimeout, UsageError
from commlib.messaging import channels, quick
from commlib.messaging.channels import RecvChannel, SendChannel
from commlib.messaging.endpoint import Endpoint, checked_tag
from commlib.messaging.landing import Wanted
from commlib.messaging.requests import Request
from commlib.session import Session
from commlib.wire.tree import Flat

_LAST_CHANCE = 0.5  # seconds for a sendrecv's send, once its time is up
_quick_send, _quick_receive = quick.send, quick.receive


@dataclass(frozen=True, slots=True)
class Stats:
    """One communicator's counts so far. Messages include those inside its collectives."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    wait_seconds: float


class Communicator:
    """A group of ranks, from `init`, `wrap`, `split` or `mesh`. Ranks are always local to it.

    A `timeout` is in seconds. None means the configured one, and math.inf means never.
    """

    def __init__(self, session: Session, group: Group) -> None:
        self._session = session
        self._group = group
        self._endpoint = group.endpoint

    @property
    def rank(self) -> int:
        return self._endpoint.rank

    @property
    def world_size(self) -> int:
        return len(self._endpoint.members)

    @property
    def local_rank(self) -> int:
        """This process's number on its host. It is the same in every sub-group."""
        return self._endpoint.engine.gpu.local_rank

    @property
    def device(self) -> str:
        """Where GPU arrays land, as "cuda:N", or "cpu" if this rank has no GPU."""
        device = self._endpoint.engine.gpu.device()
        return "cpu" if device is None else f"cuda:{device}"

    @property
    def backend(self) -> str:
        return self._session.backend

    def send(self, obj: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends a message. Returns when the caller may change `obj` (on a GPU: in stream order)."""
        endpoint = self._endpoint
        if timeout is not None or not _quick_send(endpoint, obj, dst, tag):
            seconds, tag, flat = endpoint.seconds(timeout), checked_tag(tag), Flat(obj)
            if not quick.send_tree(endpoint, flat, dst, tag):
                send = endpoint.prepare_send("send", flat, dst, tag)
                endpoint.complete(endpoint.submit(send), seconds)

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
        endpoint = self._endpoint
        if timeout is None and framework is None and device is None:
            message = _quick_receive(endpoint, src, tag, out)
            if message is not None:
                return message
        seconds, wanted = endpoint.seconds(timeout), Wanted.of(out, framework, device)
        receive = endpoint.prepare_receive("recv", src, checked_tag(tag), wanted)
        return endpoint.complete(endpoint.post(receive), seconds)

    def isend(self, obj: Any, dst: int, *, tag: int = 0) -> Request:
        """Starts a send. Leave `obj`'s arrays unchanged until the request is done."""
        endpoint = self._endpoint
        send = endpoint.prepare_send("isend", Flat(obj), dst, checked_tag(tag))
        return Request(endpoint.submit(send))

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
        endpoint, wanted = self._endpoint, Wanted.of(out, framework, device)
        receive = endpoint.prepare_receive("irecv", src, checked_tag(tag), wanted)
        return Request(endpoint.post(receive), fills_out=out is not None)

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
        endpoint = self._endpoint
        seconds, wanted = endpoint.seconds(timeout), Wanted.of(out, framework, device)
        receive = endpoint.prepare_receive("recv_any", None, checked_tag(tag), wanted)
        message = endpoint.complete(endpoint.post(receive), seconds)
        assert receive.link is not None
        return endpoint.rank_of(receive.link), message

    def probe(self, src: int, *, tag: int = 0, timeout: float | None = None) -> Any:
        """The next message's tree, with an `ArraySpec` for each array. The message stays."""
        endpoint = self._endpoint
        seconds = endpoint.seconds(timeout)
        probe = endpoint.prepare_receive("probe", src, checked_tag(tag), Wanted())
        return endpoint.complete(endpoint.post(probe), seconds)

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
        """Sends to `dst` while receiving from `src`. `out` may be `obj` itself."""
        endpoint, tag = self._endpoint, checked_tag(tag)
        seconds, wanted = endpoint.seconds(timeout), Wanted.of(out, framework, device)
        deadline = monotonic() + seconds
        endpoint.link(src, "src")
        send = endpoint.prepare_send("sendrecv", Flat(obj), dst, tag, may_change=out)
        receive = endpoint.prepare_receive("sendrecv", src, tag, wanted)
        endpoint.submit(send)
        try:
            message = endpoint.complete(endpoint.post(receive), seconds)
        except BaseException as error:
            # The send must not outlive the call, but the receive's error is the one to report.
            with suppress(CommError):
                refused = isinstance(error, Exception) and not isinstance(error, CommTimeout)
                endpoint.complete(send, deadline - monotonic() if refused else _LAST_CHANCE)
            raise
        endpoint.complete(send, max(deadline - monotonic(), _LAST_CHANCE))
        return message

    def send_channel(self, dst: int, like: Any, *, timeout: float | None = None) -> SendChannel:
        """Opens a channel for messages shaped as `like`. `dst` calls `recv_channel`."""
        return channels.open_sender(self._endpoint, dst, like, timeout)

    def recv_channel(self, src: int, *, timeout: float | None = None) -> RecvChannel:
        """The other end of the next channel that `src` opens to this rank."""
        return channels.open_receiver(self._endpoint, src, timeout)

    def using(self, stream: object = None, direct: bool = True) -> AbstractContextManager[None]:
        """Chooses, for this thread, the stream for GPU work and whether it bypasses the host."""
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if handle is not None and (type(handle) is not int or handle < 0):
            raise UsageError(f"stream must be torch's, CuPy's or a raw handle, not {stream!r}")
        chosen = None if handle is None else StreamHandle(handle, stream)
        return self._endpoint.using(chosen, bool(direct))

    def barrier(self, *, timeout: float | None = None) -> None:
        self._run("barrier", timeout, Barrier)

    def broadcast(
        self, obj: Any = None, *, root: int = 0, out: Any = None, timeout: float | None = None
    ) -> Any:
        """The root's message, on every rank. With `out`, in place."""
        return self._run("broadcast", timeout, lambda: Broadcast(self._endpoint, obj, root, out))

    def all_reduce(
        self,
        obj: Any,
        *,
        op: str = "sum",
        out: Any = None,
        check: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Reduces every leaf over all ranks. `all_reduce(grads, out=grads)` works in place.

        `op` is "sum", "prod", "min", "max" or "mean". With `check=False` the caller vouches that
        the ranks agree.
        """
        call = "all_reduce"
        return self._run(
            call, timeout, lambda: Reduce(self._endpoint, call, obj, op, None, out, check), check
        )

    def iall_reduce(
        self, obj: Any, *, op: str = "sum", out: Any = None, check: bool = True
    ) -> Request:
        """Starts an all_reduce. Leave the arrays alone until the request is done."""
        call = "iall_reduce"
        task = self._start(
            call, lambda: Reduce(self._endpoint, call, obj, op, None, out, check), check
        )
        task.detach()
        return Request(task, fills_out=out is not None)

    def reduce(
        self, obj: Any, *, root: int = 0, op: str = "sum", timeout: float | None = None
    ) -> Any:
        """The reduction on the root, and None elsewhere."""
        return self._run("reduce", timeout, lambda: Reduce(self._endpoint, "reduce", obj, op, root))

    def all_gather(self, obj: Any, *, dim: int | None = None, timeout: float | None = None) -> Any:
        """Every rank's message, as a list. With `dim`, their arrays joined along it."""
        call = "all_gather"
        return self._run(call, timeout, lambda: Gather(self._endpoint, call, obj, None, dim))

    def gather(
        self, obj: Any, *, root: int = 0, dim: int | None = None, timeout: float | None = None
    ) -> Any:
        """As `all_gather` on the root, and None elsewhere."""
        return self._run(
            "gather", timeout, lambda: Gather(self._endpoint, "gather", obj, root, dim)
        )

    def scatter(
        self, objs: Sequence[Any] | None = None, *, root: int = 0, timeout: float | None = None
    ) -> Any:
        """This rank's message out of the root's list."""
        return self._run("scatter", timeout, lambda: Scatter(self._endpoint, objs, root))

    def all_to_all(self, objs: Sequence[Any], *, timeout: float | None = None) -> list[Any]:
        """Sends `objs[r]` to each rank r, and lists what each sent here."""
        result: list[Any] = self._run("all_to_all", timeout, lambda: AllToAll(self._endpoint, objs))
        return result

    def reduce_scatter(
        self, x: Any, *, op: str = "sum", dim: int = 0, timeout: float | None = None
    ) -> Any:
        """This rank's part of the reduced array, split along `dim` as numpy.array_split does."""
        return self._run(
            "reduce_scatter", timeout, lambda: ReduceScatter(self._endpoint, x, op, dim)
        )

    def split(
        self, color: int | str | None, key: int | None = None, *, timeout: float | None = None
    ) -> Communicator | None:
        """The ranks that passed this color, ordered by `key` and then rank. None gives None."""
        made = self._split("split", timeout, lambda: groups.by_color(self._endpoint, color, key))
        return made[0] if made else None

    def mesh(self, **axes: int) -> Mesh:
        """Lays the ranks out on named axes, the last varying fastest. One length may be -1."""
        made = self._split("mesh", None, lambda: groups.by_axes(self._endpoint, axes))
        return Mesh(dict(zip(axes, made)))

    def _split(
        self, call: str, timeout: float | None, prepare: Callable[[], Collective]
    ) -> list[Communicator]:
        session = self._session
        memberships = self._run(call, timeout, prepare)
        return [Communicator(session, session.add_group(*each)) for each in memberships]

    def _start(self, call: str, prepare: Callable[[], Collective], check: bool) -> Task:
        self._endpoint.check()
        try:
            collective = prepare()
        except Exception as error:
            if not check:
                raise
            collective = Refused(error)
        return Task(self._group, call, collective)

    def _run(
        self,
        call: str,
        timeout: float | None,
        prepare: Callable[[], Collective],
        check: bool = True,
    ) -> Any:
        seconds = self._endpoint.engine.timeout

        def with_timeout() -> Collective:
            nonlocal seconds
            seconds = self._endpoint.seconds(timeout)
            return prepare()

        return self._start(call, with_timeout, check).run(seconds)

    def stats(self) -> Stats:
        endpoint: Endpoint = self._endpoint
        return Stats(*(getattr(endpoint, name) for name in Stats.__slots__))

    def close(self) -> None:
        """Drains sends and tells the peers. Closing what `init` gave closes its sub-groups too."""
        self._session.close_group(self._group)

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
            self._session.abort_group(self._group, error)

    def __repr__(self) -> str:
        state = ", closed" * self._endpoint.closed
        return (
            f"<commlib.Communicator {self.backend}, rank {self.rank} of {self.world_size}{state}>"
        )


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

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: Any) -> None:
        self._stack.__exit__(*raised)
