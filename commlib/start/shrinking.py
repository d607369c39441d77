"""`shrink`: runs the survivors' election, and builds what it invites."""

from __future__ import annotations

from time import monotonic
from typing import Any

from commlib.communicator import Communicator
from commlib.errors import CommError, CommTimeout, ConfigError, PeerError, UsageError
from commlib.network.descriptors import Shortage
from commlib.peers import isolation
from commlib.peers.election import Election
from commlib.protocol import MeetingPlace
from commlib.runtime.guard import guarded
from commlib.runtime.view import integer
from commlib.start import generations, registry
from commlib.start.attempt import Attempt
from commlib.start.launch import Launch
from commlib.start.opening import MOST_CHILD_LINK_SECONDS, Opening, opening_of
from commlib.wire.frames import Roster, Shrink, fitted

_BEAT_SECONDS = 0.5
_LEAST_BUILD_SECONDS, _MOST_BUILD_SECONDS = 5.0, 30.0


def shrink(comm: Communicator, min_size: Any, timeout: Any) -> Communicator:
    view = comm._view
    if not view.engine.isolates:
        raise UsageError('shrink needs a communicator with on_peer_loss="isolate"')
    quorum = view.size // 2 + 1 if min_size is None else integer(min_size, "min_size")
    if not 1 <= quorum <= view.size:
        raise UsageError(f"min_size must be from 1 to {view.size}, not {quorum}")
    seconds = view.seconds(timeout)
    view.engine.has_raised = True  # whoever shrinks knows that GPU transfers have failed
    view.check()
    shrinking = _Shrinking(comm, quorum, seconds)
    try:
        shrunk = guarded(shrinking.run)
    finally:
        shrinking.end()
    return shrunk


class _Shrinking:
    def __init__(self, comm: Communicator, quorum: int, seconds: float) -> None:
        self._comm, self._view, self._seconds, self._quorum = comm, comm._view, seconds, quorum
        self._engine = comm._view.engine
        self._opening = opening_of(comm)
        self._number = self._view.elections
        self._view.elections += 1
        self._election = Election(comm.rank, comm.world_size, quorum, seconds, monotonic())
        self._attempts: dict[Roster, Attempt] = {}  # a later leader may choose any that was built
        self._building: Roster | None = None
        self._last_failure = ""
        # A port that cannot be reached, its owner, and when. The owner may have just died.
        self._misconfigured: tuple[ConfigError, int, float] | None = None
        # Silent ranks are left out at the timeout, and the rest then need a moment to connect.
        has_links = self._comm._session.gpu.links.transport is not None
        grace = max(_LEAST_BUILD_SECONDS, seconds / 10) + MOST_CHILD_LINK_SECONDS * has_links
        self._end = monotonic() + seconds + grace
        self._places: dict[int, MeetingPlace] = {}

    def run(self) -> Communicator:
        view, election, engine = self._view, self._election, self._engine
        first, reason = self._view.collectives_started, f"rank {view.rank} called shrink"
        self._engine.change(isolation.break_group, self._view, first, reason, None)
        while not election.is_over:
            self._engine.change(self._trade)  # so that the tick suspects nobody who has spoken
            election.tick(monotonic())
            if monotonic() > self._end and not election.is_over:
                raise CommTimeout(
                    f"rank {view.rank}: shrink timed out after {self._seconds:g} s, as the "
                    f"survivors did not connect in time. {self._last_failure}".rstrip()
                )
            view.wait_until(self._step, min(self._seconds / 8, _BEAT_SECONDS))
        roster = election.decided
        if roster is None and self._misconfigured is not None:
            raise self._misconfigured[0]
        if roster is None:
            raise PeerError(f"rank {view.rank}: shrink failed, as {election.refusal}")
        self._engine.change(self._trade)
        if view.rank not in roster.members or len(roster.members) < self._quorum:
            text = f"rank {view.rank} is left out, as the others went on as ranks"
            raise PeerError(f"{text} {list(roster.members)}")
        for rank in set(range(view.size)) - set(roster.members):
            peer = engine.locked(engine.peer, view.members[rank])
            if view.departure(peer) is None or peer.rank in engine.membership.given_up:
                self._comm._session.give_up(peer.rank, "shrink left it out")
        shrunk = self._attempts.pop(roster).take()
        shrunk.previous_ranks = list(roster.members)
        return generations.adopt(self._comm, shrunk, dict(enumerate(roster.members)))

    def end(self) -> None:
        self._election.resign("it was interrupted")
        self._engine.change(self._trade)
        for attempt in self._attempts.values():
            attempt.call_off("shrink chose other members")
        for place in self._places.values():
            place.close()

    def _step(self) -> bool:
        election = self._election
        self._engine.change(self._trade)
        if election.needs_place and not election.is_over:
            host = self._engine.backend.meeting_host
            place = registry.meeting_place(self._opening.name, self._opening.host, host=host)
            self._places[place.port] = place
            election.invite(host, place.port)
        if (roster := election.invited) is not None:
            election.invited = None
            self._build(roster)
        if self._building is not None:
            self._report(self._building)
        if self._misconfigured is not None and election.has_heard(*self._misconfigured[1:]):
            raise self._misconfigured[0]
        self._engine.change(self._trade)
        return election.is_over

    def _trade(self) -> None:
        """Hands the election what has come, and sends what it has to say."""
        engine, group, election = self._engine, self._view, self._election
        votes = engine.membership.votes
        for _ in range(len(votes)):
            rank, step = entry = votes.popleft()
            if step.group != group.id or step.election > self._number:
                votes.append(entry)
            elif step.election == self._number:
                election.hear(group.rank_of(rank), step.vote)
        left = engine.gone.keys() | engine.notices.get(group.id, {}).keys()
        election.suspect(*[group.rank_of(rank) for rank in left if rank in group.members])
        while election.outbox:
            rank, vote = election.outbox.pop(0)
            if rank == group.rank:
                election.hear(rank, vote)
            else:
                peer = engine.contact(group.members[rank])
                engine.send_control(peer, Shrink(group.id, self._number, vote))

    def _build(self, roster: Roster) -> None:
        if self._building is not None:
            self._attempts.pop(self._building).call_off("shrink has begun anew")
        parent, members = self._opening, roster.members
        rank, address = members.index(self._view.rank), (roster.host, roster.port)
        here = Launch("address", rank, len(members), self._comm.local_rank, False, address)
        seconds = max(min(self._end - monotonic(), _MOST_BUILD_SECONDS), _LEAST_BUILD_SECONDS)
        opening = Opening(parent.name, parent.host, parent.settings, here, None, seconds)
        self._attempts[roster] = Attempt(opening, None if rank else self._places.pop(roster.port))
        self._building, self._misconfigured = roster, None

    def _report(self, roster: Roster) -> None:
        if not (attempt := self._attempts[roster]).is_over:
            return
        self._building, error = None, attempt.error
        if isinstance(error, Shortage):
            raise CommError(f"rank {self._view.rank}: shrink failed, as {error}")
        if isinstance(error, ConfigError):
            self._misconfigured = error, roster.members[0], monotonic()
        else:
            self._last_failure = fitted(str(error or ""))
            self._election.built(roster, None if error is None else self._last_failure)
