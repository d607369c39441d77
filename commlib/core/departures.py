"""Keeps track of who has closed the communicator or a sub-group, or is lost."""

from __future__ import annotations

from commlib.core.state import Group, Peer
from commlib.errors import CommError
from commlib.wire.frames import Broken, Key, Leave, collective_of, group_of


class Departures:
    def __init__(self, own: int) -> None:
        self._own = own
        self.gone: dict[int, Peer] = {}  # the peers that have said goodbye
        self.notices: dict[int, dict[int, Leave]] = {}  # by sub-group and rank
        # The groups that this rank has begun to close. A sub-group is forgotten once the members
        # listed here have closed it too, as no more of its messages can come then.
        self.closing: dict[int, set[int]] = {}
        self._closed: set[int] = set()
        self.lost: set[int] = set()  # the ranks that have died or raised, or were given up
        self.given_up: set[int] = set()  # those of them that may be alive, though silent
        self.broken: dict[int, Broken] = {}  # by group
        self.gpu_failure: CommError | None = None  # which leaves the host's transfers working

    def begin_closing(self, group: Group) -> None:
        if group.id not in self.closing:
            others = set(group.members if group.id else ()) - {self._own}
            self.closing[group.id] = others.difference(self.gone, self.notices.get(group.id, ()))

    def end_closing(self, group: Group) -> None:
        self._closed.add(group.id)
        self._cross_off(group.id, self._own)

    def is_closing(self, group: int) -> bool:
        return bool(self.closing) and (group in self.closing or 0 in self.closing)

    def is_broken(self, key: Key) -> bool:
        notice = self.broken.get(group_of(key))
        return notice is not None and collective_of(key) >= notice.first

    def hear_leave(self, peer: Peer, leave: Leave) -> None:
        self.notices.setdefault(leave.group, {})[peer.rank] = leave
        self._cross_off(leave.group, peer.rank)

    def hear_goodbye(self, peer: Peer) -> None:
        self.gone[peer.rank] = peer
        for group in list(self.closing):
            self._cross_off(group, peer.rank)

    def _cross_off(self, group: int, rank: int) -> None:
        remaining = self.closing.get(group)
        if remaining is not None:
            remaining.discard(rank)
            if not remaining and group in self._closed:
                self._closed.remove(group)
                del self.closing[group]
                self.notices.pop(group, None)

    def reason(self, group: Group, peer: Peer) -> str | None:
        """Says why the peer takes no further part in the group, or gives None if it does."""
        if self.notices and peer.rank in self.notices.get(group.id, ()):
            return f"rank {group.rank_of(peer.rank)} {self.notices[group.id][peer.rank].how}"
        return None if peer.goodbye is None else peer.goodbye.reason

    def all_others_left(self, group: Group) -> bool:
        notices = self.notices.get(group.id, {})
        if group.size == 1 or len(self.gone) + len(notices) < group.size - 1:
            return False
        return sum([r in self.gone or r in notices for r in group.members]) == group.size - 1

    def left_before(self, group: Group, collective: int) -> int | None:
        """Gives a member that left without finishing the collective of this number."""
        if group.id:
            for rank, notice in list(self.notices.get(group.id, {}).items()):
                if notice.collectives <= collective:
                    return rank
            return None
        for rank, peer in list(self.gone.items()):
            if peer.goodbye is not None and peer.goodbye.collectives <= collective:
                return rank
        return None
