"""Who competes in each kind of case. Messages go between ranks 0 and 1, and collectives use all."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import cached_property
from importlib.util import find_spec
from itertools import cycle, islice, repeat
from math import log2
from typing import TYPE_CHECKING, Any

import numpy as np

from commlib import Communicator
from commlib.cli.bench import messages
from commlib.cli.bench.peers import RAW, RAW_GLOO, RAW_MPI, Peers, Way
from commlib.cli.bench.record import Role
from commlib.cli.bench.rounds import Contestant

if TYPE_CHECKING:
    from commlib.cli.bench.gloo_peers import GlooPeers

COMMLIB = "commlib"
OUT = "commlib, out="
NEW_SHAPES = "commlib, new shapes"
CHANNEL = "commlib, channel"
CHANNEL_OUT = "commlib, channel, out="
TIMEOUT = "commlib, timeout="
REQUESTS = "commlib, isend and irecv"
ANY = "commlib, recv_any"
WITH_STEP = "commlib, with a step"
FORMS = (COMMLIB, TIMEOUT, REQUESTS, ANY, WITH_STEP)
UNCHECKED = "commlib, check=False"
COMMLIB_EACH = "commlib, a call for each"
RAW_EACH = "raw, a call for each"
PICKLE = "pickle"

_BURST = 200
_MPIRUNS = ("mpirun",)


def _exchange(rank: int, way: Way, outgoing: Any, burst: int) -> Callable[[int], Any]:
    """Rank 0 sends `burst` messages, and rank 1 answers with one."""
    send, recv = way

    def ping(calls: int) -> Any:
        for message in islice(outgoing, calls):
            send(message)
            got = recv()
        return got

    def pong(calls: int) -> Any:
        for message in islice(outgoing, calls):
            got = recv()
            send(message)
        return got

    def pour(calls: int) -> Any:
        for _ in range(calls):
            for message in islice(outgoing, burst):
                send(message)
            got = recv()
        return got

    def drain(calls: int) -> Any:
        for message in islice(outgoing, calls):
            for _ in range(burst):
                got = recv()
            send(message)
        return got

    if rank > 1:
        return lambda calls: None
    return ((ping, pong) if burst == 1 else (pour, drain))[rank]


def _repeated(call: Callable[[], Any]) -> Callable[[int], Any]:
    def run(calls: int) -> Any:
        for _ in range(calls):
            got = call()
        return got

    return run


class Field:
    """Builds the contestants for one communicator. Every rank makes the same calls."""

    def __init__(self, comm: Communicator, stack: ExitStack, launcher: str) -> None:
        self._comm, self._stack, self._peer = comm, stack, comm.rank ^ 1
        self._has_mpi = comm.backend == "mpi" or (launcher in _MPIRUNS and find_spec("mpi4py"))

    @cached_property
    def _gloo(self) -> GlooPeers:
        from commlib.cli.bench.gloo_peers import connected

        return self._stack.enter_context(connected(self._comm))

    @cached_property
    def _mpi(self) -> Peers:
        if not self._has_mpi:
            return Peers()
        from commlib.cli.bench.mpi_peers import MpiPeers

        return MpiPeers()

    @cached_property
    def peers(self) -> Peers:
        """Those on the backend's own transport."""
        if self._comm.backend == "torch":
            return self._gloo
        return self._mpi if self._comm.backend == "mpi" else Peers()

    def _plain(self) -> Way:
        send, recv, peer = self._comm.send, self._comm.recv, self._peer
        return Way(lambda x: send(x, peer), lambda: recv(peer))

    def _channel(self, like: Any) -> tuple[Any, Any]:
        comm = self._comm
        if comm.rank == 0:
            return comm.send_channel(1, like=like), comm.recv_channel(1)
        if comm.rank == 1:
            receiver = comm.recv_channel(0)
            return comm.send_channel(0, like=like), receiver
        return None, None

    def exchanges(
        self, message: Any, *, burst: bool = False, in_place_only: bool = False
    ) -> list[Contestant]:
        """Round trips of one message, or with `burst`, many of it one way."""
        rank, peer, recv = self._comm.rank, self._peer, self._comm.recv
        out, count = deepcopy(message), _BURST if burst else 1
        ours = {OUT: Way(self._plain().send, lambda: recv(peer, out=out))}
        if not in_place_only:
            tx, rx = self._channel(message)
            ours = {COMMLIB: self._plain(), **ours}
            if sum(leaf.nbytes for leaf in messages.leaves(message)) < 1 << 20:
                ours[CHANNEL] = Way(lambda x: tx.send(x), lambda: rx.recv())
            ours[CHANNEL_OUT] = Way(lambda x: tx.send(x), lambda: rx.recv(out=out))

        def entries(role: Role, sent: Any, ways: dict[str, Way]) -> list[Contestant]:
            return [
                Contestant(
                    name,
                    role,
                    _exchange(rank, way, repeat(sent), count),
                    lambda got, calls: rank > 1 or messages.equal(got, sent),
                    lambda: messages.clear(out),
                    operations=count,
                )
                for name, way in ways.items()
            ]

        native = self.peers.native(message)
        return [
            *entries("commlib", message, ours),
            *entries("raw", native, self.peers.raw(native, self.peers.native(out))),
            *entries("raw", *self._raw_mpi(message, out)),
            *entries("raw", message, self._on_gloo(message, out)),
            *entries("shape-free", native, {} if in_place_only else self.peers.shape_free(native)),
            *entries("shape-free", message, self._pickled(message)),
        ]

    def _raw_mpi(self, message: Any, out: Any) -> tuple[Any, dict[str, Way]]:
        """One array as NumPy's, and raw MPI's way to send it, unless "raw" is that already.

        mpi4py is slow to find a tensor's memory, so "raw" with a tensor is an easier peer.
        """
        backends = ("torch",) if isinstance(message, np.ndarray) else ("mpi", "torch")
        if isinstance(message, dict) or self._comm.backend not in backends:
            return message, {}
        array = np.asarray(message)
        ways = self._mpi.raw(array, np.asarray(out))
        return array, {RAW_MPI: ways[RAW]} if ways else {}

    def _on_gloo(self, message: Any, out: Any) -> dict[str, Way]:
        """What the users of tensors have on gloo, beyond the backend's own raw calls."""
        backend = self._comm.backend
        if backend not in ("mpi", "torch") or isinstance(messages.leaves(message)[0], np.ndarray):
            return {}
        if isinstance(message, dict):
            return self._gloo.tensordict(message, out)
        return {RAW_GLOO: self._gloo.raw(message, out)[RAW]} if backend == "mpi" else {}

    def _pickled(self, message: Any) -> dict[str, Way]:
        """mpi4py's pickle of a tree of small arrays, where MPI is not the backend."""
        wanted = self._comm.backend == "torch" and isinstance(message, dict)
        small = sum(leaf.nbytes for leaf in messages.leaves(message)) < 1 << 20
        ways = self._mpi.shape_free(message) if wanted and small else {}
        return {PICKLE: ways[PICKLE]} if ways else {}

    def forms(self, message: Any) -> list[Contestant]:
        """The same round trip, in the other forms of call."""
        comm, peer, (send, recv) = self._comm, self._peer, self._plain()
        ways = {
            TIMEOUT: Way(
                lambda x: comm.send(x, peer, timeout=60), lambda: comm.recv(peer, timeout=60)
            ),
            REQUESTS: Way(lambda x: comm.isend(x, peer).wait(), lambda: comm.irecv(peer).wait()),
            ANY: Way(send, lambda: comm.recv_any()[1]),
        }
        sent = dict.fromkeys(ways, message) | {WITH_STEP: {"x": message, "step": 3}}
        ways[WITH_STEP] = Way(send, recv)

        def entry(name: str) -> Contestant:
            run = _exchange(comm.rank, ways[name], repeat(sent[name]), 1)
            return Contestant(
                name,
                "commlib",
                run,
                lambda got, _: comm.rank > 1 or messages.equal(got, sent[name]),
            )

        return [entry(name) for name in ways]

    def new_shapes(self, pool: list[Any]) -> Contestant:
        """The ranks send different halves of the pool, so no reply repeats a shape either."""
        rank = self._comm.rank
        own, others = pool[rank % 2 :: 2], pool[1 - rank % 2 :: 2]
        exchange, sent = _exchange(rank, self._plain(), cycle(own), 1), 0

        def run(calls: int) -> Any:
            nonlocal sent
            sent += calls
            return exchange(calls)

        def is_right(got: Any, calls: int) -> bool:
            return rank > 1 or messages.equal(got, others[(sent - 1) % len(others)])

        return Contestant(NEW_SHAPES, "commlib", run, is_right)

    def all_reduces(self, start: Any) -> list[Contestant]:
        """Sums in place. Rank r begins with `start` times r + 1."""
        comm, raw, size = self._comm, self.peers.all_reduce(), self._comm.world_size
        x = deepcopy(start)
        arrays = messages.leaves(x)
        pairs = [(np.asarray(a), np.asarray(b)) for a, b in zip(arrays, messages.leaves(start))]

        def reset() -> None:
            for now, first in pairs:
                np.multiply(first, comm.rank + 1, out=now)

        def is_right(_: Any, calls: int) -> bool:
            factor = size ** (calls - 1) * size * (size + 1) / 2
            return all(np.abs(now / first / factor - 1).max() < 1e-4 for now, first in pairs)

        calls: dict[tuple[str, Role], Callable[[], Any]] = {
            (OUT, "commlib"): lambda: comm.all_reduce(x, out=x),
            (UNCHECKED, "commlib"): lambda: comm.all_reduce(x, out=x, check=False),
        }
        own = messages.leaves(self.peers.native(x))
        if isinstance(x, dict):
            calls[COMMLIB_EACH, "commlib"] = lambda: [comm.all_reduce(a, out=a) for a in arrays]
            if raw is not None:
                calls[RAW_EACH, "raw"] = lambda: [raw(a) for a in own]
        elif raw is not None:
            calls[RAW, "raw"] = lambda: raw(own[0])
            if comm.backend == "torch" and (mpi := self._mpi.all_reduce()) is not None:
                calls[RAW_MPI, "raw"] = lambda: mpi(x)
        finite = int(100 / log2(size))  # each call multiplies the values by the number of ranks
        return [
            Contestant(name, role, _repeated(call), is_right, reset, most_calls=finite)
            for (name, role), call in calls.items()
        ]

    def all_gathers(self, length: int) -> list[Contestant]:
        comm = self._comm
        parts = [messages.array((length + 7 * r,), "numpy", r) for r in range(comm.world_size)]
        theirs = self.peers.all_gathers()
        if comm.backend == "mpi" and find_spec("torch"):
            theirs |= self._gloo.all_gathers()

        def entry(name: str, role: Role, gather: Callable[[Any], Any]) -> Contestant:
            run = _repeated(lambda: gather(parts[comm.rank]))
            return Contestant(name, role, run, lambda got, _: messages.equal(got, parts))

        ours = entry(COMMLIB, "commlib", comm.all_gather)
        return [ours, *(entry(name, "shape-free", gather) for name, gather in theirs.items())]

    def broadcasts(self, message: Any) -> list[Contestant]:
        comm, raw, x = self._comm, self.peers.broadcast(), deepcopy(message)

        def entry(name: str, role: Role, call: Callable[[], Any]) -> Contestant:
            reset = (lambda: messages.clear(x)) if comm.rank else lambda: None
            return Contestant(
                name, role, _repeated(call), lambda *_: messages.equal(x, message), reset
            )

        ours = entry(OUT, "commlib", lambda: comm.broadcast(x, out=x))
        own = self.peers.native(x)
        return [ours] if raw is None else [ours, entry(RAW, "raw", lambda: raw(own))]
