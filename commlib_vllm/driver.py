"""The first worker's thread, which updates the server through the server's own routes.

The trainer takes no part in an update, so a trainer that dies or stalls cannot leave the server
paused. The server stays paused only while its weights are a mixture of versions.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from commlib.errors import CommError, ConfigError
from commlib.network import dialling
from commlib.start import launch
from commlib.weights import jobs
from commlib.weights.jobs import LOG, Fault
from commlib.weights.messages import HEARTBEAT, Mark, Refusal, Verdict
from commlib.weights.staging import Receipt
from commlib.weights.vllm_routes import Order, Routes
from commlib_vllm.reloading import Model
from commlib_vllm.session import Session

_TRIES = 2  # at one version, after which `Publisher.wait` raises. The driver still tries on.
_MOST_RETRY_SECONDS = 60.0
# Requests in flight are kept, and lose their cached keys and values as all others do.
_PAUSE = "pause?mode=keep&clear_cache=true"
_ADVICE = (
    "Publish the architecture that the server was started with, under its checkpoint's names and "
    "shapes. The server keeps the weights that it has"
)


@dataclass
class Pause:
    """Outlasts sessions, so that a later trainer's version ends the pause of a failed update."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    is_ours: bool = False


class Driver:
    def __init__(self, session: Session, model: Model, pause: Pause) -> None:
        self._session, self._model, self._pause = session, model, pause
        self._name = f"the vLLM server at {session.order.url}"
        self._verdict: Verdict | None = None
        self._told: object = None  # the link and the verdict that was sent on it
        self._warned = ""
        self._done: Receipt | None = None  # the last that was applied or refused
        self._failed: tuple[Receipt | None, int] = None, 0  # and how often in a row
        self._due = 0.0  # the earliest time for the next update

    def run(self) -> None:
        session = self._session
        try:
            self._connect()
        except CommError as error:
            session.obstacle = jobs.fault_of(error)
            return
        while not session.closed.is_set():
            try:
                self._step()
            except CommError as error:
                self._warn(f"{self._name} cannot follow the feed: {error}")
                session.closed.wait(1)

    def _connect(self) -> None:
        order = self._session.order
        host, port = launch.parse_address(order.address)
        dialler = dialling.Dialler([host], port)
        if (connection := dialler.dial(lambda: None)) is None:
            raise ConfigError(
                f"its workers cannot reach the publisher, as {dialler.obstacle}. Have the "
                "publisher listen where the server can reach it, or pass that place as address="
            )
        connection.close()
        url = os.environ.get("COMMLIB_VLLM_URL", order.url)
        try:
            self._routes = Routes(url, order.api_key)
            self._routes.order(Order("connect", self._session.token))
        except CommError as error:
            raise ConfigError(
                f"its workers cannot call their own server at {url}, as {error}. Start the server "
                "with COMMLIB_VLLM_URL set to its URL as its own host sees it"
            ) from None

    def _pending(self) -> Receipt | None:
        """Gives the newest staged version, unless it is done with or must wait."""
        follower = self._session.follower
        receipt = follower.staging.receipt
        if receipt is None or receipt is self._done or receipt.goal != follower.goal.number:
            return None
        return receipt

    def _rest(self, receipt: Receipt | None) -> float:
        """Gives the seconds until a version is due. A new one need not wait for a failed one."""
        is_spared = self._failed[0] not in (None, receipt)
        return HEARTBEAT if receipt is None else 0 if is_spared else self._due - monotonic()

    def _step(self) -> None:
        session, follower = self._session, self._session.follower
        with follower.changed:
            if follower.unmatched is None and (rest := self._rest(self._pending())) > 0:
                follower.changed.wait(min(rest, HEARTBEAT))
            receipt, problem, is_new = self._pending(), follower.problem, follower.unmatched
        if problem is not None and problem.mark is not None:
            self._verdict = Verdict(problem.mark, problem.fault)
        if is_new:
            self._fit()
        elif receipt is not None and session.misfit is not None:
            text = f"version {receipt.version} does not fit {self._name}: {session.misfit}"
            self._done = receipt
            self._refuse(receipt.offer.mark, ("MismatchError", f"{text}. {_ADVICE}"))
        elif self._rest(receipt) <= 0 and receipt is not None:
            self._try(receipt)
        self._tell()

    def _fit(self) -> None:
        session = self._session
        self._routes.order(Order("fit", session.token))
        self._verdict = Verdict() if session.misfit is None else None
        if session.is_unchecked:
            self._warn(
                f"vLLM cannot trace the loaders of {self._name}, so a weight that is missing or "
                "too large may go unnoticed. Check the names and shapes against its checkpoint"
            )
        if session.unused:
            more = f" and {len(session.unused) - 1} more arrays" * (len(session.unused) > 1)
            self._warn(f"{self._name} does not load {session.unused[0]}{more}")

    def _try(self, receipt: Receipt) -> None:
        start = monotonic()
        try:
            with self._pause.lock, self._routes.kept_open():
                is_updated = self._update()
        except CommError as error:
            return self._note_failure(receipt, error)
        if not is_updated:
            self._warn(f"{self._name} may be asleep, so it takes no version until it is resumed")
            self._due = monotonic() + HEARTBEAT
        elif (applied := self._session.applied) is not None:
            self._session.follower.report(applied.offer.mark)
            self._done, self._failed, self._verdict, self._warned = (
                applied,
                (None, 0),
                Verdict(),
                "",
            )
            self._due = 2 * monotonic() - start  # so the server runs for half of the time at least

    def _update(self) -> bool:
        """False if the server's owner has paused it, and the weights may be out of its memory."""
        routes, pause, session = self._routes, self._pause, self._session
        if not routes.get("is_paused")["is_paused"]:
            pause.is_ours = True
        elif self._model.can_sleep and not pause.is_ours:
            return False
        try:
            routes.post(_PAUSE)
            routes.post("start_weight_update")
            routes.post("update_weights", update_info={"token": session.token})
            assert session.applied is not None
            routes.post("finish_weight_update", weight_version=str(session.applied.version))
        except CommError:
            with suppress(CommError):  # an update that is left open would refuse the next
                routes.post("finish_weight_update")
            raise
        finally:
            if not pause.is_ours and not routes.get("is_paused")["is_paused"]:
                pause.is_ours = True  # its owner has resumed it, so old weights may have run since
                routes.post(_PAUSE)
            if pause.is_ours and not self._model.is_torn:
                routes.post("resume")
                pause.is_ours = False
        return True

    def _note_failure(self, receipt: Receipt, error: CommError) -> None:
        count = 1 + (self._failed[1] if self._failed[0] is receipt else 0)
        self._failed = receipt, count
        self._due = monotonic() + min(2.0 ** min(count - 1, 10) - 1, _MOST_RETRY_SECONDS)
        state = "stays paused until it has a whole version" if self._model.is_torn else "serves on"
        text = f"{self._name} failed to apply version {receipt.version}: {error}. It {state}"
        if count < _TRIES:
            self._warn(text)
        else:
            self._refuse(receipt.offer.mark, ("PeerError", text))

    def _refuse(self, mark: Mark, fault: Fault) -> None:
        self._warn(fault[1])
        self._verdict = Verdict(mark, fault)

    def _warn(self, text: str) -> None:
        """Logs a text on the server and on the trainer, unless it is the same as the last."""
        if text != self._warned and not self._session.closed.is_set():
            self._warned = text
            LOG.warning("commlib: %s", text)
            if (link := self._session.follower.link) is not None:
                with suppress(CommError):
                    link.tell(Refusal(text))

    def _tell(self) -> None:
        link = self._session.follower.link
        if link is not None and self._verdict is not None and self._told != (link, self._verdict):
            with suppress(CommError):
                link.tell(self._verdict)
            self._told = link, self._verdict
