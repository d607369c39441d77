"""`shrink`: runs the survivors' election, and builds what it invites."""

from __future__ import annotations

from time import monotonic
from typing import Any

from commlib.communicator import Communicator
from commlib.errors import PeerError, UsageError
from commlib.peers import isolation
from commlib.peers.election import Election
from commlib.protocol import MeetingPlace
from commlib.runtime.guard import guarded
from commlib.runtime.view import integer
from commlib.start import registry
from commlib.start.attempt import Attempt
from commlib.start.opening import opening_of
from commlib.wire.frames import Roster, Shrink, fitted

_LEAST_BUILD_SECONDS = 30.0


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
        self._building: tuple[Roster, float] | None = None
        self._places: dict[int, MeetingPlace] = {}

    def run(self) -> Communicator:
        view, election, engine = self._view, self._election, self._engine
        first, reason = self._view.collectives_started, f"rank {view.rank} called shrink"
        self._engine.change(isolation.break_group, self._view, first, reason, None)
        while not election.is_over:
            election.tick(monotonic())
            view.wait_until(self._step, min(self._seconds / 8, 1))
        roster = election.decided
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
        shrunk = self._attempts.pop(roster).comm
        assert shrunk is not None
        shrunk.previous_ranks = list(roster.members)
        return self._comm._adopt(shrunk, dict(enumerate(roster.members)))

    def end(self) -> None:
        self._election.resign("it was interrupted")
        self._engine.change(self._trade)
        for attempt in self._attempts.values():
            attempt.call_off("shrink chose other members")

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
            self._report(*self._building)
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
            self._attempts.pop(self._building[0]).call_off("shrink has begun anew")
        opening, members = self._opening, roster.members
        rank = members.index(self._view.rank)
        self._attempts[roster] = Attempt(
            self._comm._session,
            (opening.name, opening.host),
            opening.settings,
            (rank, len(members)),
            (roster.host, roster.port),
            None if rank else self._places[roster.port],
        )
        self._building = roster, monotonic() + max(self._seconds, _LEAST_BUILD_SECONDS)

    def _report(self, roster: Roster, deadline: float) -> None:
        attempt = self._attempts[roster]
        if attempt.is_over or monotonic() > deadline:
            self._building = None
            failure = None if attempt.comm else fitted(str(attempt.error or "it timed out"))
            self._election.built(roster, failure)
