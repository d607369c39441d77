"""`Publisher`."""

from __future__ import annotations

from typing import Any, Self

from commlib.communicator import Communicator
from commlib.eager import eager
from commlib.errors import CommTimeout, UsageError
from commlib.reshard.claims import SCALAR, Piece
from commlib.reshard.leaves import Local
from commlib.runtime.view import integer
from commlib.weights import deltas as encoding
from commlib.weights import jobs, sources
from commlib.weights.host import Copier
from commlib.weights.links import Shared, Unreadable
from commlib.weights.messages import Offer, decode, encode
from commlib.weights.serving import Server, SubscriberInfo
from commlib.weights.snapshots import Snapshots
from commlib.weights.sources import Layout, Sources


@eager
class Publisher:
    """Offers versions of a model to every `Subscriber` that connects, and never waits for one.

    Every rank of the trainer's communicator `comm` makes a publisher, and calls each method except
    `recv` and `subscribers`. `address` and `secret` are as in `Communicator.listen`, and so are the
    errors. The attribute `address` has the real port. `dtype` casts the floating arrays. With
    `deltas=False` every version travels whole. `options` are `init`'s, for the links to the
    subscribers.
    """

    def __init__(
        self,
        comm: Communicator,
        address: str,
        *,
        dtype: Any = None,
        deltas: bool = True,
        secret: str | bytes | None = None,
        **options: Any,
    ) -> None:
        def judge(dtypes: list[str | None]) -> list[Any]:
            return [(jobs.same(dtypes, "dtype"), jobs.new_identity())] * comm.world_size

        name, feed = jobs.agree(comm, "Publisher", lambda: sources.float_name(dtype), judge)
        options, timeout = jobs.link_options(comm, options)
        self._comm, self._dependants = comm, comm._dependants()
        self._private = jobs.private_copy(comm, "Publisher")
        try:
            listener = self._private.listen(address, secret=secret, **options)
        except BaseException:
            self._private.close()
            raise
        self.address: str = listener.address
        self._sources = Sources(comm.rank, name, comm._view.engine.limit // 2)
        self._told = b""  # the description of this rank's parts that rank 0 has
        self._compared: list[Piece] = []
        self._layout: Layout | None = None  # on rank 0
        self._version: int | None = None
        self._is_closed = False
        self._shared = Shared(feed, Snapshots(bool(deltas)), timeout)
        self._server = Server(self._private, listener, self._shared)
        self._attached: dict[str, object] = {}  # on rank 0, what looks after each vLLM server
        self._dependants[self] = lambda error, deadline: self.close()

    def publish(self, obj: Any, *, version: int | None = None, check: bool = True) -> int:
        """Copies this rank's shards of `obj` to the host as a new version, and returns its number.

        `obj` and `check` are as in `Communicator.reshard`. The caller may change `obj` once the
        call has returned. `version` is an int that must rise; by default, versions count from 0.
        Raises `MismatchError` on every rank, and publishes nothing, if the ranks disagree.
        """
        self._check_open()
        comm, server, parts = self._comm, self._server, list[Local]()
        offer: Offer | None = None  # on rank 0

        def describe() -> tuple[int, bool, bytes | None]:
            number = self._next_version(version)
            parts[:] = self._sources.walk(obj)
            described = self._sources.described
            return number, bool(check), None if described == self._told else described

        def copy() -> tuple[list[int], list[tuple[str, bytes]]]:
            copier = Copier(parts, False, comm, self._private)
            claims = self._sources.claims
            snapshot = self._shared.snapshots.take(slot, number, claims, parts, copier)
            hashes = [
                0 if piece.dtype == SCALAR else encoding.hash_of(snapshot.values(piece))
                for piece in self._compared
            ]
            return hashes, sources.scalars_in(parts)

        def judge(reports: list[Any]) -> list[None]:
            nonlocal offer
            offer = self._offer_of(number, reports)
            return [None] * len(reports)

        try:
            number, slot, compared = jobs.agree(comm, "publish", describe, self._begin)
            self._told = self._sources.described
            if compared is not None:
                self._compared = decode(compared, list[Piece])
            jobs.agree(comm, "publish", copy, judge)
        except BaseException:
            server.commit(None)
            raise
        self._version = number
        server.forget_those_who_left(number)
        server.commit(offer)  # last, as the threads that it wakes would slow this one
        return int(number)

    def _next_version(self, given: Any) -> int:
        last, version = self._version, jobs.checked_version(given, "version")
        if version is None:
            return 0 if last is None else last + 1
        if last is not None and version <= last:
            raise UsageError(f"versions must rise, but {version} follows {last}")
        return version

    def _begin(self, openings: list[tuple[int, bool, bytes | None]]) -> list[Any]:
        """Runs on rank 0. Gives each rank the version, its slot, and any new pieces to compare."""
        versions, checks, news = zip(*openings)
        version, old = jobs.same(versions, "version"), self._layout
        known = [b""] * len(news) if old is None else old.described
        is_new = old is None or any(news) or old.check != all(checks)
        if is_new:
            self._layout = Layout([new or own for new, own in zip(news, known)], all(checks))
        assert self._layout is not None
        slot = self._server.claim()
        return [
            (version, slot, encode(self._layout.compared(rank)) if is_new else None)
            for rank in range(len(openings))
        ]

    def _offer_of(self, version: int, reports: list[Any]) -> Offer:
        """Runs on rank 0, once every rank has made its copy. Raises if replicas differ."""
        layout, (hashes, scalars) = self._layout, zip(*reports)
        assert layout is not None
        layout.comparisons.judge(dict(enumerate(hashes)))
        mark = self._shared.feed, version
        return Offer(mark, layout.digest, layout.catalog, *sources.merged(scalars))

    def wait(self, subscribers: int = 1, *, timeout: float | None = None) -> None:
        """Waits until `subscribers` servers have applied the newest version, and returns None.

        Raises `CommTimeout` after `timeout` seconds, and `UsageError` before the first `publish`.
        If a vLLM server cannot apply the version, and too few others are connected, the call raises
        that server's `MismatchError` or `PeerError` at once.
        """
        self._check_open()
        server, shared, seconds = self._server, self._shared, self._comm._view.seconds(timeout)

        def count() -> int:
            if (number := integer(subscribers, "subscribers")) < 0:
                raise UsageError(f"subscribers cannot be negative, as {number} is")
            if self._version is None:
                raise UsageError("wait needs a version to wait for; call publish first")
            return number

        def ready() -> list[bytes]:
            return shared.holders(self._version)

        def refusal(wanted: int) -> jobs.Fault | None:
            """Gives a server's reason for failing, if too few subscribers are left without it."""
            links, mark = shared.connected(), (shared.feed, self._version)
            verdicts = {who: link.verdict for who, link in links.items()}
            faults = {who: v.fault for who, v in verdicts.items() if v and v.mark == mark}
            is_short = len(links.keys() - faults.keys() | set(ready())) < wanted
            return next(iter(faults.values()), None) if is_short else None

        def judge(counts: list[int]) -> list[list[bytes]]:
            wanted = jobs.same(counts, "subscribers")
            with shared.changed:
                shared.changed.wait_for(
                    lambda: len(ready()) >= wanted or server.failure or refusal(wanted),
                    jobs.bounded(seconds),
                )
                if len(found := ready()) >= wanted:
                    return [found] * len(counts)
                if (fault := refusal(wanted)) is not None:
                    raise jobs.error_of(fault)
                absent = [f"{url} is not connected: {why}" for url, why in shared.absences.items()]
            known = [f"{each.name} has {each.version}" for each in server.subscribers()] + absent
            raise server.failure or CommTimeout(
                f"wait timed out after {seconds:g} s, as {len(found)} of {wanted} subscribers have "
                f"applied version {self._version} ({', '.join(known) or 'none is connected'}). "
                "The publisher still works."
            )

        patience = seconds + self._comm._view.seconds(None)
        found = jobs.agree(self._comm, "wait", count, judge, patience)
        if self._comm.rank:  # so that `subscribers` agrees, on a rank that has not heard yet
            with shared.changed:
                for who in found:
                    shared.standings[who].version = self._version

    def subscribers(self) -> list[SubscriberInfo]:
        """Returns each subscriber's `name`, applied `version`, and `bytes_sent` by this rank."""
        return self._server.subscribers()

    def recv(self, *, timeout: float | None = None) -> tuple[str, Any]:
        """Returns (name, message) for the oldest message from any subscriber's `send`.

        Raises `UsageError` on any rank but 0, and `CommTimeout` after `timeout` seconds.
        """
        self._check_open()
        if self._comm.rank:
            raise UsageError(f"subscribers' messages go to rank 0, not to rank {self._comm.rank}")
        server, shared, seconds = self._server, self._shared, self._comm._view.seconds(timeout)
        with shared.changed:
            shared.changed.wait_for(
                lambda: shared.mail or server.failure or self._is_closed, jobs.bounded(seconds)
            )
            if not shared.mail:
                self._check_open()
                raise server.failure or CommTimeout(
                    f"recv timed out after {seconds:g} s, with {len(server.subscribers())} "
                    "subscribers connected. The publisher still works."
                )
            link, message = shared.mail.popleft()
            link.unread -= 1
            shared.changed.notify_all()
        if isinstance(message, Unreadable):
            raise type(message.error)(f"a message from {link.name} is lost: {message.error}")
        return link.name, message

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("the publisher is closed")

    def close(self) -> None:
        """Frees the port and the snapshots. A version that is still on its way does not arrive."""
        with self._shared.changed:
            was_closed, self._is_closed = self._is_closed, True
            self._shared.changed.notify_all()
        if not was_closed:
            self._dependants.pop(self, None)
            self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", closed" * self._is_closed
        return f"<commlib.weights.Publisher at {self.address}, version {self._version}{state}>"
