"""Keeps track of who has closed the communicator or a sub-group, in lists that the kernel reads.

- `engine.gone` has the peers that have said goodbye, or are lost.
- `engine.notices` has, for each sub-group, the members that have left it.
- `engine.closing` has the groups that this rank has begun to close, each with the members that have
  yet to. A sub-group is forgotten once there are none, as no more of its messages can come then.
"""

from __future__ import annotations

from commlib._kernel import Engine, Group


class Departures:
    def __init__(self, engine: Engine) -> None:
        self._own, self._gone = engine.rank, engine.gone
        self._notices, self._closing = engine.notices, engine.closing
        self._closed: set[int] = set()

    def begin_closing(self, group: Group) -> None:
        if group.id not in self._closing:
            others = set(group.members if group.id else ()) - {self._own}
            self._closing[group.id] = others.difference(self._gone, self._notices.get(group.id, ()))

    def end_closing(self, group: Group) -> None:
        self._closed.add(group.id)
        self.cross_off(self._own, [group.id])

    def cross_off(self, rank: int, groups: list[int]) -> None:
        """Notes that a rank has left these groups."""
        for group in groups:
            if (remaining := self._closing.get(group)) is not None:
                remaining.discard(rank)
                if not remaining and group in self._closed:
                    self._notices.pop(group, None)
                    del self._closing[group]
                    self._closed.discard(group)

    def left_before(self, group: Group, collective: int) -> int | None:
        """Gives a member that left without finishing the collective of this number."""
        if group.id:
            words = dict(self._notices.get(group.id, {}))
            return next((r for r, said in words.items() if said.collectives <= collective), None)
        gone = list(self._gone.values())
        return next((peer.rank for peer in gone if peer.goodbye.collectives <= collective), None)
