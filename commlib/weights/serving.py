"""A publisher rank's background: a thread that admits subscribers, and one that offers versions."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from time import monotonic

from commlib.communicator import Communicator, Listener
from commlib.errors import CommError
from commlib.weights import jobs
from commlib.weights.jobs import LOG
from commlib.weights.links import Link, Shared
from commlib.weights.messages import Offer

_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class SubscriberInfo:
    """One of `Publisher.subscribers()`."""

    name: str
    version: int | None  # the one that it has applied, of this publisher's
    bytes_sent: int  # by this rank, since the subscriber connected


class Server:
    def __init__(self, private: Communicator, listener: Listener, shared: Shared) -> None:
        self._private, self._listener, self._shared = private, listener, shared
        self.failure: CommError | None = None  # of this rank's own job
        self.stopping = threading.Event()
        self._admitting = jobs.start("admit", self._admit)
        if private.rank == 0:
            jobs.start("offer", self._offer)

    def _admit(self) -> None:
        try:
            while not self._private.all_reduce(
                self.stopping.wait(_POLL_SECONDS), op="max", timeout=math.inf
            ):
                self._poll()
        except CommError as error:
            with self._shared.changed:
                self.failure = error
                self._shared.changed.notify_all()
            self._listener.close()
            self._end_links(f"the publisher failed: {error}")

    def _poll(self) -> None:
        try:
            both = self._listener.poll()
        except CommError as error:  # if this job itself has failed, its next collective says so
            return LOG.warning("commlib: a subscriber could not join: %s", error)
        if both is not None:
            with self._shared.changed:
                self._shared.links.append(Link(self._shared, both))

    def _offer(self) -> None:
        shared = self._shared
        while True:
            with shared.changed:
                if self.stopping.is_set():
                    return
                now = monotonic()
                due = [(link, link.take_offer()) for link in shared.links if link.due_at() <= now]
                if not due:
                    soonest = min([link.due_at() for link in shared.links], default=math.inf)
                    shared.changed.wait(jobs.bounded(soonest - now))
            for link, offer in due:
                link.send_offer(offer)

    def _end_links(self, reason: str) -> list[Link]:
        with self._shared.changed:
            links = list(self._shared.links)
            self._shared.changed.notify_all()
        for link in links:
            link.end(reason)
        return links

    def claim(self) -> int:
        """Gives the slot for the next version. `commit` must follow."""
        with self._shared.changed:
            return self._shared.scheduler.claim(monotonic())

    def commit(self, offer: Offer | None) -> None:
        """Offers a version that every rank has copied. None gives the claimed slot up."""
        shared = self._shared
        with shared.changed:
            shared.scheduler.commit(None if offer is None else offer.mark[1], monotonic())
            if offer is not None:
                shared.offers[offer.mark[1]] = offer
            shared.offers = {v: o for v, o in shared.offers.items() if v in shared.scheduler.slots}
            shared.changed.notify_all()

    def forget_those_who_left(self, newest: int) -> None:
        """One that has left counts in `wait` for as long as its version is the newest."""
        shared = self._shared
        with shared.changed:
            here = {link.identity for link in shared.links}
            for who, own in list(shared.standings.items()):
                if who not in here and own.version != newest:
                    del shared.standings[who]

    def subscribers(self) -> list[SubscriberInfo]:
        shared = self._shared
        with shared.changed:
            return [
                SubscriberInfo(link.name, shared.standings[who].version, link.bytes_sent())
                for who, link in shared.connected().items()
            ]

    def close(self) -> None:
        self.stopping.set()
        self._admitting.join(jobs.CLOSE_SECONDS)
        if self._admitting.is_alive():  # another of this job's ranks has stopped
            self._private.abort("the publisher was closed")
            self._admitting.join()
        self._listener.close()
        end = monotonic() + jobs.CLOSE_SECONDS
        for link in self._end_links("the publisher has closed"):
            link.thread.join(max(end - monotonic(), 0))
        self._shared.snapshots.free()
        self._private.close()
