"""What a backend provides. Backends move bytes and know nothing of shapes.

Only `P2PBackend` is required. docs/backends.md describes the optional parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

ANY_SOURCE = -1
LANES = 32768  # MPI promises no more tags than this
MAX_TRANSFER = 1 << 30  # Open MPI refuses 2 GiB, so larger arrays travel in pieces

Bytes = bytes | bytearray | memoryview
_Method = TypeVar("_Method", bound=Callable[..., Any])


def restartable(method: _Method) -> _Method:
    """Marks a backend's `isend` or `irecv` as having started nothing if a signal cuts it short.

    commlib then calls it again. Otherwise such a signal fails the communicator. Python may handle
    a signal after any call, so the marked method itself must start the transfer by unpacking a
    `map`, say, and must call nothing afterwards.
    """
    method.is_restartable = True  # type: ignore[attr-defined]
    return method


class BareCalls(NamedTuple):
    """A transport's own compiled functions, with which a small message runs no Python.

    Their transfers are persistent, as in MPI: one that has ended can be started again.
    """

    make_send: Callable[[Bytes, int, int], Any]  # takes what `isend` takes, and starts nothing
    make_receive: Callable[[memoryview, int, int], Any]  # the same; it never gets ANY_SOURCE
    start: Callable[[Any], None]  # this and the rest take a result of those two
    done: Callable[[Any], bool]
    free: Callable[[Any], None]  # for a transfer that has ended
    adopt: Callable[[Any], None]  # for one that `close` or `abort` must cancel and free


class Transfer(Protocol):
    """One send, receive or native collective in flight."""

    def done(self) -> bool:
        """Never blocks, may be repeated, and raises if the transport failed."""


class P2PBackend(Protocol):
    """Ordered byte transfers between distinct ranks.

    commlib makes one call at a time, from any thread, except that `idle` may overlap any call.
    """

    rank: int
    world_size: int

    def isend(self, data: Bytes, dst: int, lane: int) -> Transfer:
        """Starts to send `data`, of 1 to `MAX_TRANSFER` bytes, and returns the `Transfer`.

        Transfers to one rank `dst` on one `lane` must arrive in order.
        """

    def irecv(self, into: memoryview, src: int, lane: int) -> Transfer:
        """Starts a receive from rank `src` on `lane`, and returns the `Transfer`.

        The buffer `into` may be longer than the data. `src` may be `ANY_SOURCE`.
        """

    def idle(self, seconds: float) -> None:
        """Gives up the processor for at most `seconds`. It may return early."""

    def close(self) -> None:
        """Frees the transport. Every send has ended; receives may still be posted."""

    def abort(self, reason: str) -> None:
        """Gives up the transport for this `reason`, with no wait. Transfers may be in flight."""


class HostCollectives(Protocol):
    """A transport's own collectives on host memory, from `backend.open_collectives`.

    A method that returns None, on every rank alike, leaves the job to commlib. Sizes are in bytes.
    """

    dtypes: frozenset[str]  # what `reduce` and `reduce_scatter` accept

    def reduce(
        self, data: memoryview, into: memoryview, dtype: str, op: str, root: int | None
    ) -> Transfer | None:
        """Reduces to `root`, or to every rank if it is None. `into` may be `data` itself."""

    def reduce_scatter(
        self, data: memoryview, into: memoryview, sizes: Sequence[int], dtype: str, op: str
    ) -> Transfer | None: ...

    def broadcast(self, data: memoryview, root: int) -> Transfer | None: ...

    def all_gather(self, blocks: memoryview, sizes: Sequence[int]) -> Transfer | None:
        """Fills in the other ranks' blocks around this rank's own."""

    def all_to_all(
        self, data: memoryview, sizes: Sequence[int], into: memoryview, into_sizes: Sequence[int]
    ) -> Transfer | None: ...

    def close(self) -> None: ...


@dataclass(slots=True, frozen=True)
class Span:
    """Contiguous bytes of GPU memory, which `owner` keeps alive."""

    pointer: int
    nbytes: int
    owner: object

    def part(self, start: int, nbytes: int) -> Span:
        return Span(self.pointer + start, nbytes, self.owner)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.pointer, False)
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": data, "version": 2}


class DeviceLink(Protocol):
    """One NCCL-like communicator: no tags, equal sizes, and one operation after another.

    Calls enqueue work on `stream`, a raw handle, and may block while a connection is cold.
    If `close` waits for the other members, an optional `leave()` does that waiting first, and
    returns False if one will never come; the link is then aborted. An optional `forsake()` tells
    the others not to wait for this member, whose process is ending.
    """

    def exchange(
        self, sends: Sequence[tuple[int, Span]], receives: Sequence[tuple[int, Span]], stream: int
    ) -> None:
        """Runs all these (peer, memory) transfers as one step."""

    def check(self) -> None:
        """Raises if the link has failed in the background."""

    def close(self) -> None: ...

    def abort(self) -> None:
        """Frees streams and threads that are stuck in this link."""


class DeviceCollectives(DeviceLink, Protocol):
    """A link that has collectives too, and whose calls a CUDA graph can capture."""

    dtypes: frozenset[str]

    def reduce(
        self, data: Span, into: Span, dtype: str, op: str, root: int | None, stream: int
    ) -> None: ...

    def reduce_scatter(self, data: Span, into: Span, dtype: str, op: str, stream: int) -> None:
        """Leaves one of the equal blocks of the result on each rank."""

    def broadcast(self, data: Span, root: int, stream: int) -> None: ...

    def all_gather(self, blocks: Span, stream: int) -> None:
        """Fills in the other ranks' equal blocks around this rank's own."""


class DeviceTransport(Protocol):
    """A backend's way to move GPU memory, found at `backend.gpu`.

    If it raises as a communicator opens, GPU arrays go through the host. Its optional parts are
    `starts_cold = False`, which skips the warm-up, and `obstacle(cards, facts)`, which says why
    ranks cannot be linked, or gives None, from each one's (host, GPU) and what its `facts()` gave.
    """

    runtime: str  # "cupy" or "torch": whose streams, events and allocator to use
    has_collectives: bool  # whether its links are `DeviceCollectives`

    def bind(self, device: int, shared: bool) -> int | None:
        """Called once, first. May return a stream for transfers; otherwise commlib makes one.

        `shared` says that some ranks of the job share a GPU.
        """

    def new_token(self) -> bytes:
        """A fresh name for a link, which commlib hands to all its members."""

    def open_link(self, members: Sequence[int], token: bytes) -> DeviceLink:
        """Called by all `members` together. Peers are then named by their index in it."""


class MeetingPlace(Protocol):
    """Where the ranks of a new communicator can meet, from an entry point's `meeting_place`."""

    port: int

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a backend's entry point, `start(job) -> P2PBackend`, is told."""

    rank: int
    world_size: int
    launcher: str  # "torchrun", "mpirun", "srun", "address", "threads" or "none"
    one_host: bool  # if so, listen on loopback only
    address: tuple[str, int] | None  # where the launcher wants ranks to meet
    other_hosts: tuple[str, ...] = ()  # further addresses of that host, in case its first fails
    timeout: float  # for starting up
    use_gpu: bool  # False under device="cpu"
    group: Any  # what `wrap` was given, or what the threads of one process share, or None
    start_host: Callable[[], P2PBackend]  # starts the configured `host_backend`
    all_gather: Callable[[bytes], list[bytes]]  # trades addresses over the host backend
    # Wraps a start-up step that cannot be interrupted. Past the timeout it ends the process.
    watchdog: Callable[[str], AbstractContextManager[None]]
    absent: Callable[[], str]  # names the ranks that have not started, as far as is known
    close: Callable[[], None] = lambda: None  # closes the communicator, before its transport ends
    check: Callable[[], None] = lambda: None  # raises if the start has been called off
    is_child: bool = False  # whether the communicator comes from a join or from `shrink`

    @property
    def wrapping(self) -> bool:
        """Whether `wrap` is starting the backend, on the program's own `group`."""
        return self.group is not None and self.launcher != "threads"
