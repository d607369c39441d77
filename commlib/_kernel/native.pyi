"""What Python may use of the kernel. The .pxi files beside this one document each name."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, Generic, TypeVar, final

import numpy as np
from typing_extensions import disjoint_base

from commlib.errors import CommError
from commlib.protocol import Bytes, P2PBackend
from commlib.wire.formats import Format
from commlib.wire.outline import ClassNode, Node

_T = TypeVar("_T")
_Steps = Generator[list[Operation], list[Any], _T]
_Description = tuple[Node, list[Leaf], list[Any], list[ClassNode], bool]

ANY_RANK: object
RING_BYTES: int

# arrays.pxi and codec.pxi

@final
class Leaf:
    format: Format
    shape: tuple[int, ...]
    nbytes: int
    offset: int
    adapter: Any
    array: Any
    data: Any
    def __init__(self, format: Format, shape: tuple[int, ...], nbytes: int) -> None: ...
    @property
    def spec(self) -> tuple[str, str, tuple[int, ...], bool]: ...

def are_apart(buffers: list[Any]) -> bool: ...
def write_header(tree: Node, leaves: list[Leaf], direct: bool) -> bytes: ...
def describe_header(header: bytes) -> _Description: ...
def has_header(obj: Any, header: bytes, scalar_bytes: int) -> bool: ...
def fits_header(out: Any, header: bytes) -> bool: ...

# match.pxi

class State(IntEnum):
    NEW = 0
    QUEUED = 1
    POSTED = 2
    MATCHED = 3
    TRANSFERRING = 4
    DONE = 5
    FAILED = 6
    CANCELLED = 7
    UNMET = 8
    OPEN = 9
    CLOSING = 10
    LEAVING = 11
    CLOSED = 12
    LOST = 13

@final
class Line:
    def items(self) -> list[Any]: ...

@final
class Queue:
    group: int
    tag: int
    posted: Line
    unexpected: Line
    offered: Message | None

@final
class Flow:
    loan: int

@final
class Peer:
    rank: int
    state: State
    goodbye: Any
    roll_call: int | None
    heard: bool
    listening: bool
    attached: bool
    channels_opened: int
    sending: dict[int, Send]
    receiving: dict[int, Message]
    moved_at: float
    backend: Route
    ring: Ring | None
    def all_queues(self) -> list[Queue]: ...
    def flows(self) -> list[Flow]: ...

@final
class Message:
    peer: Peer
    group: int
    tag: int
    order: int
    frame: Any
    length: int
    is_note: bool
    receive: Receive | None
    serial: int
    stamp: int
    host_sizes: list[int]
    gpu_sizes: list[int]
    parts: int
    buffers: list[Any] | None
    room: Any
    is_parked: bool
    may_park: bool
    route: Route | None
    def size(self) -> int: ...
    def keep(self) -> int: ...
    def describe(self, may_import: bool = True) -> _Description: ...

def read_frame(buffer: Any, limit: int) -> Message: ...

# routes.pxi and copying.pxi

@disjoint_base
class Route:
    is_shared: bool
    outgoing: list[Send]
    incoming: list[Message]

@final
class Region:
    def __new__(cls, descriptor: int, offset: int, size: int) -> Region: ...
    def memory(self) -> memoryview: ...

@final
class Neighbour:
    refusal: int
    def __init__(self, pid: int, proof_at: int, proof: int, descriptor: int) -> None: ...

@final
class Ring(Route):
    neighbour: Neighbour | None
    def __init__(
        self, going: Region, coming: Region, bell: Region | None, neighbour: Neighbour | None
    ) -> None: ...

def new_file(name: bytes) -> int: ...

# engine.pxi

@disjoint_base
class Engine:
    backend: Any
    membership: Any
    gpu: Any
    gpu_order: Any
    alarm: Any
    nudge: Callable[[], object] | None
    greeting: bytearray
    failure: CommError | None
    link_failure: CommError | None
    rank: int
    size: int
    waiters: int
    threaded: bool
    isolates: bool
    wakes: bool
    is_torn: bool
    gpu_in_use: bool
    handed_over: bool
    dozing: bool
    natives: set[Operation]
    awaited: dict[Callable[[Operation], None], Operation]
    timeout: float
    busy_until: float
    clock_offset: float
    limit: int
    filling: int
    budget: int
    buffered: int
    calls: int
    polls: int
    progress: int
    ended: int
    own: Peer
    anyone: Peer
    peers: dict[int, Peer]
    senders: dict[Peer, None]
    unanswered: dict[Peer, None]
    held: dict[Message, None]
    discards: dict[Message, None]
    asks: dict[Flow, tuple[Peer, int, int, int]]
    unfinished: dict[Send, None]
    deferred: dict[Operation, None]
    gone: dict[int, Peer]
    notices: dict[int, dict[int, Any]]
    closing: dict[int, set[int]]
    broken: dict[int, Any]
    lost: set[int]
    still_lent: list[Message]
    bell: Region | None
    def __init__(
        self,
        backend: P2PBackend,
        timeout: float,
        limit: int,
        budget: int,
        isolates: bool,
        watches: bool,
    ) -> None: ...
    def check_thread(self) -> int: ...
    def wake(self) -> None: ...
    def notify(self) -> None: ...
    def change(self, function: Callable[..., _T], *arguments: Any) -> _T: ...
    def locked(self, function: Callable[..., _T], *arguments: Any) -> _T: ...
    def step(self, may_block: bool, may_poll: bool = True) -> bool: ...
    def pause(self, progress: int, quiet: float, most: float) -> None: ...
    def will_be_woken(self) -> bool: ...
    def is_moving(self) -> bool: ...
    def peer(self, rank: int) -> Peer: ...
    def contact(self, rank: int) -> Peer: ...
    def listen(self, peer: Peer) -> None: ...
    def sweep(self) -> None: ...
    def attach(self, peer: Peer, ring: Ring) -> None: ...
    def tell(self, peer: Peer, frame: bytearray) -> None: ...
    def say_goodbye(self, peer: Peer, frame: bytearray, hello: bytearray) -> None: ...
    def hear_goodbye(self, peer: Peer, goodbye: Any) -> None: ...
    def lose(self, peer: Peer) -> None: ...
    def end_sends(self, peer: Peer, reason: str) -> None: ...
    def drop_partial(self, peer: Peer, reason: str) -> list[Receive]: ...
    def review(self, peer: Peer) -> None: ...
    def departure(self, group: Group, peer: Peer) -> str | None: ...
    def end_gpu_part(self, owner: Operation | Message) -> None: ...
    def stop_copies(self) -> None: ...
    def has_parted(self, peer: Peer) -> bool: ...
    def stop(self, is_forked: bool) -> object: ...

# calls.pxi

@final
class Call:
    engine: Engine | None
    send: Operation | None
    receive: Operation | None
    is_critical: bool
    in_step: BaseException | None
    what: str
    afterwards: list[Callable[[], object]] | None

@final
class Guarded(Generic[_T]):
    def __init__(self, function: Callable[..., _T]) -> None: ...
    def __getitem__(self, arguments: tuple[Any, ...], /) -> _T: ...

@disjoint_base
class Handle:
    _operation: Operation

def current_modes() -> tuple[Any, Any]: ...
def current_call() -> Any: ...

@disjoint_base
class Operation:
    group: Any
    peer: Peer | None
    tag: int
    name: str
    state: State
    finished: bool
    blocking: bool
    error: BaseException | None
    result: Any
    layout: Any
    fills_out: bool
    on_gpu: bool
    outlasts_failure: bool
    is_slow: bool
    def __init__(
        self, group: Group, name: str, peer: Peer | None = None, tag: int = 0, blocking: bool = True
    ) -> None: ...
    def advance(self, may_block: bool) -> bool: ...
    def deliver(self, is_waiter: bool) -> Any: ...
    def release(self) -> None: ...
    def observe(self, observer: Callable[[Operation], None]) -> None: ...
    def end(self, error: BaseException | None = None) -> None: ...
    def withdraw(self, error: BaseException | None) -> bool: ...
    def drive(self, seconds: float) -> bool: ...
    def check_outcome(self) -> None: ...
    def complete(self, seconds: float) -> Any: ...
    def wait(self, timeout: Any) -> Any: ...
    def collect(self) -> None: ...
    def alone(self, function: Callable[..., _T], *arguments: Any) -> _T: ...
    def detach(self) -> Any: ...

@disjoint_base
class Packed:
    layout: Any
    gpu_sizes: Sequence[int]
    scalars: list[Any]
    staging: Sequence[Any] | None
    def frame(self) -> tuple[bytearray, list[memoryview]]: ...

@final
class Send(Operation):
    slot: Any
    is_paced: bool
    serial: int
    on_host: bool
    on_link: bool
    def host_payloads(self) -> list[memoryview]: ...
    def start(self, obj: Any) -> None: ...
    def submit(self, obj: Any, limit: int) -> None: ...

@final
class Receive(Operation):
    out: Any
    framework: str | None
    device: int | None
    streams: Any
    modes: Any
    avoid: Any
    needs_python: bool
    destination: Any
    scalars: Any
    wrote_out: bool
    message: Message | None
    from_any: bool
    def start(self) -> None: ...
    def post(self) -> None: ...
    def accept(
        self, message: Message, destination: Any, scalars: Any, buffers: list[Any] | None, room: Any
    ) -> None: ...
    def decline(self, message: Message, error: BaseException | None) -> None: ...
    def put_back(self, error: BaseException) -> None: ...

@disjoint_base
class Group:
    engine: Engine
    id: int
    members: tuple[int, ...]
    rank: int
    size: int
    closed: bool
    has_chosen: bool
    trace: Any
    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    wait_seconds: float
    unreported: list[Peer]
    tasks: list[Task]
    collectives_started: int
    collectives_finished: int
    plans: dict[Any, Any]
    piece_bytes: int
    def __init__(self, engine: Engine, id: int, members: tuple[int, ...]) -> None: ...
    def rank_of(self, member: int) -> int: ...
    def check(self) -> None: ...
    def seconds(self, timeout: Any) -> float: ...
    def peer(self, rank: Any, name: str) -> Peer: ...
    def may_use_gpu(self) -> bool: ...
    def new_send(self, name: str, dst: Any, tag: Any, blocking: bool) -> Send: ...
    def new_receive(
        self, name: str, src: Any, tag: Any, out: Any, framework: Any, device: Any, blocking: bool
    ) -> Receive: ...

SEND: Guarded[None]
ISEND: Guarded[Any]
RECV: Guarded[Any]
IRECV: Guarded[Any]

def wait_for(request: Handle, timeout: Any, /) -> Any: ...

# tasks.pxi and reduce.pxi

@disjoint_base
class Task(Operation):
    label: str | None
    rank: int
    size: int
    number: int
    horizon: int
    waiting: list[Operation] | None
    started: list[Operation] | None
    abandoned: CommError | None
    def __init__(
        self, group: Group, name: str, collective: Any, blocking: bool, label: str | None
    ) -> None: ...
    def noted(self, operation: Operation) -> Operation: ...
    def peer_at(self, rank: int) -> Peer: ...
    def result_of(self, operation: Operation) -> Any: ...
    def conclude(self, error: BaseException | None, is_in_step: bool) -> int: ...
    def run(self, seconds: float) -> Any: ...

@final
class Agreement:
    def __init__(
        self,
        task: Task,
        signature: Any,
        note: Bytes | None,
        letters: Mapping[int, bytes] | None,
        riders: list[Run] | None = None,
    ) -> None: ...
    def rounds(self) -> _Steps[dict[int, bytes]]: ...
    def letters(self) -> dict[int, bytes]: ...

@final
class Arithmetic:
    def __init__(self, function: np.ufunc, dtype: np.dtype[Any]) -> None: ...

@final
class Run:
    def __init__(self, source: Any, target: Any, arithmetic: Arithmetic) -> None: ...
    def reduce(self, task: Task, root: int | None) -> Iterable[list[Operation]]: ...

@disjoint_base
class Plan:
    header: bytes | None
    op: str
    digest: bytes
    runs: list[tuple[list[int], Arithmetic]]
    rides: bool

@final
class PlainReduction: ...

ALL_REDUCE: Guarded[Any]

def plain_reduction(
    group: Group, obj: Any, op: Any, out: Any, check: Any, has_natives: bool
) -> PlainReduction | None: ...
