"""Who has closed the communicator or a sub-group, and what that ends. Under the engine's lock."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from commlib.errors import PeerError
from commlib.messaging.link import Link
from commlib.messaging.operations import Outgoing, Receive
from commlib.wire.frames import Goodbye, Key, Leave, fitted

if TYPE_CHECKING:
    from commlib.messaging.engine import Engine


@dataclass
class Departures:
    """Who has closed a sub-group. Forgotten once all its members have."""

    notices: dict[int, Leave] = field(default_factory=dict)
    members: tuple[int, ...] | None = None  # set when this rank closes it


class Partings:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.groups: dict[int, Departures] = {}
        self.departed: list[Link] = []  # peers that have said goodbye
        self.unanswered: list[Link] = []  # those whose goodbye awaits ours
        self.closing = False  # no more messages are wanted
        self.on_leave: Callable[[int], None] = lambda group: None

    def wants(self, link: Link, key: Key) -> bool:
        """Unwanted payloads are taken in and thrown away, so that their sends end."""
        if link.said_goodbye and link.goodbye is None:
            return True  # for now, so that the peer learns first that they were not received
        if self.closing and not (key in link.posted or key in self._engine.matcher.posted_any):
            return False
        return key[0] not in self.groups or self.groups[key[0]].members is None

    def forget_departed(self) -> None:
        for group, departures in list(self.groups.items()):
            if departures.members is not None and all(
                rank in departures.notices or self._engine.links[rank].finished
                for rank in departures.members
            ):
                del self.groups[group]

    def hear_leave(self, link: Link, leave: Leave) -> None:
        self.groups.setdefault(leave.group, Departures()).notices[link.rank] = leave
        self.on_leave(leave.group)
        self._engine.matcher.end_receives(Receive.hopeless)
        self.forget_departed()

    def hear_goodbye(self, link: Link, goodbye: Goodbye) -> None:
        engine, matcher = self._engine, self._engine.matcher
        link.goodbye, link.open = goodbye, False
        self.unanswered.append(link)
        self.departed.append(link)
        if goodbye.failed:
            engine.fail(PeerError(goodbye.reason), tell=False)  # the peer tells everyone itself
        if engine.failure is not None:
            return
        engine.gpu.order.forget(link)
        sends = [item for item in engine.moving if isinstance(item, Outgoing) and item.link is link]
        for send in [*sends, *link.backlog]:
            send.end_if_dropped(goodbye)
        link.backlog.clear()
        matcher.end_receives(Receive.hopeless)
        self.forget_departed()
        matcher.drop_unwanted(link)
        for message in list(link.unposted.values()):
            matcher.admit(message)  # an eager transport holds them, and is about to go

    def answer(self) -> None:
        """The answer lets a peer tear its transport down, so it waits for what is in flight."""
        engine = self._engine
        wanted = [item for item in engine.moving if not (isinstance(item, Outgoing) and item.error)]
        busy = {item.link.rank for item in wanted if item.link is not None}
        busy.update(peer for watch in engine.gpu.watches for peer in watch.peers)
        for link in [link for link in self.unanswered if link.rank not in busy]:
            self.unanswered.remove(link)
            link.say_goodbye(Goodbye(f"rank {engine.rank} closed", False))

    def tell_failure(self) -> None:
        engine, error = self._engine, self._engine.failure
        reason = str(error)
        if not isinstance(error, PeerError):  # that names its rank already
            reason = f"rank {engine.rank} failed with {type(error).__name__}: {error}"
        goodbye = Goodbye(fitted(reason), True)
        for rank in range(engine.size):
            if rank != engine.rank:
                engine.link_to(rank, greet=False).say_goodbye(goodbye)
