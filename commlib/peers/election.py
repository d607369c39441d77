"""How survivors agree on the members of a shrunk communicator. Ranks here are the group's own.

It is Paxos, with the lowest rank that is not suspected as the leader, and that rank as its ballot.

1. Each rank *reports* to its leader, with any roster that it has accepted.
2. Once all that it does not suspect have, the leader *invites* them to build the communicator. If
   one of them fails meanwhile, it invites the rest anew. An earlier leader's roster skips this.
3. It *proposes* the roster, and *decides* it once they have all accepted.

So only a roster whose members have all built it can win, and nothing can fail after the decision.
With a majority as the quorum, no two ranks decide differently. Suspicion is mutual and final, so
the lowest live rank waits only for ranks that follow it.
"""

from __future__ import annotations

from commlib.wire.frames import Roster, Vote

_MOST_FAILED_BUILDS = 3
_LATE_SECONDS = 3.0  # of silence that is too long once the timeout has passed
_GATHERING, _INVITING, _BUILDING, _PROPOSING = range(4)


class Election:
    """Its owner sends what is in `outbox`, builds what is `invited`, and stops once it `is_over`.

    While it `needs_place`, the owner must `invite`.
    """

    def __init__(self, rank: int, size: int, quorum: int, seconds: float, now: float) -> None:
        self.outbox: list[tuple[int, Vote]] = []
        self.invited: Roster | None = None
        self.decided: Roster | None = None
        self.refusal: str | None = None
        self._rank, self._size, self._quorum, self._seconds = rank, size, quorum, seconds
        self._heard = dict.fromkeys(range(size), now)  # the ranks that are not suspected
        self._unheard = set(range(size)) - {rank}
        self._now = now
        self._began, self._longest_wait = now, 0.0  # the timeout counts from the first call
        self._leader = -1
        self._accepted = Vote("report")

        self._phase = _GATHERING
        self._reports: dict[int, Vote] = {}
        self._roster: Roster | None = None
        self._answered: set[int] = set()
        self._invitations = self._failed_builds = 0
        self._advance()

    @property
    def is_over(self) -> bool:
        return self.decided is not None or self.refusal is not None

    @property
    def needs_place(self) -> bool:
        return self._phase == _INVITING

    def _tell(self, ranks: list[int], vote: Vote) -> None:
        self.outbox += [(rank, vote) for rank in ranks]

    def suspect(self, *ranks: int) -> None:
        for rank in ranks:
            if rank != self._rank and not self.is_over and self._heard.pop(rank, None) is not None:
                self._tell([rank], Vote("resign"))
        self._advance()

    def tick(self, now: float) -> None:
        """Is called some times in each timeout."""
        self._now = now
        self._began = min(self._began, now - self._longest_wait)
        if now - self._began > self._seconds:
            patience = min(self._seconds, _LATE_SECONDS)
            silent = [rank for rank, then in self._heard.items() if now - then > patience]
            self.suspect(*self._unheard.union(silent))
        if not self.is_over:
            self._tell(list(self._heard), Vote("beat", waited=now - self._began))

    def has_heard(self, rank: int, since: float) -> bool:
        return rank == self._rank or self._heard.get(rank, since) > since

    def invite(self, host: str, port: int) -> None:
        if self.needs_place and not self.is_over:
            self._invitations += 1
            roster = Roster(tuple(self._heard), host, port, self._invitations)
            self._ask(_BUILDING, Vote("invite", roster))

    def built(self, roster: Roster, failure: str | None) -> None:
        self._tell([roster.members[0]], Vote("built", roster, failure=failure))

    def resign(self, why: str) -> None:
        if not self.is_over:
            self.refusal = why
            self._tell(list(self._heard), Vote("resign"))

    def hear(self, rank: int, vote: Vote) -> None:
        if vote.kind == "decide" and self.decided is None and self.refusal is None:
            self.decided = vote.roster
            self._tell(list(range(self._size)), vote)  # its sender may have died halfway
        if self.is_over or rank not in self._heard:
            return
        self._heard[rank] = self._now
        self._unheard.discard(rank)
        self._longest_wait = max(self._longest_wait, vote.waited)
        if vote.kind == "resign":
            self.suspect(rank)
        elif vote.kind == "report":
            self._reports[rank] = vote
        elif vote.kind == "invite" and rank == self._leader:
            self.invited = vote.roster
        elif vote.kind == "propose" and rank == self._leader:
            self._accepted = Vote("report", vote.roster, rank)
            self._tell([rank], Vote("accept", vote.roster))
        elif vote.roster == self._roster:
            self._hear_answer(rank, vote)
        self._advance()

    def _hear_answer(self, rank: int, vote: Vote) -> None:
        if (vote.kind, self._phase) not in (("built", _BUILDING), ("accept", _PROPOSING)):
            return
        self._answered.add(rank)
        if vote.failure is not None:
            self._phase = _INVITING
            self._failed_builds += 1
            if self._failed_builds >= _MOST_FAILED_BUILDS + self._size - len(self._heard):
                self.resign(f"rank {rank} could not connect to the others: {vote.failure}")

    def _ask(self, phase: int, vote: Vote) -> None:
        self._phase, self._roster, self._answered = phase, vote.roster, set()
        self._tell(list(self._heard), vote)

    def _advance(self) -> None:
        alive = self._heard.keys()
        if len(alive) < self._quorum:
            self.resign(f"only ranks {list(alive)} are left, but min_size is {self._quorum}")
        if self.is_over:
            return
        if (leader := min(alive)) != self._leader:
            self._leader = leader
            self._tell([leader], self._accepted)
        if leader != self._rank:
            return
        if self._phase == _GATHERING and alive <= self._reports.keys():
            latest = max(self._reports.values(), key=lambda report: report.ballot)
            if latest.roster is None:
                self._phase = _INVITING
            else:
                self._ask(_PROPOSING, Vote("propose", latest.roster))
        elif self._phase == _BUILDING and self._roster and len(alive) < len(self._roster.members):
            self._phase = _INVITING
        elif self._phase == _BUILDING and alive <= self._answered:
            self._ask(_PROPOSING, Vote("propose", self._roster))
        elif self._phase == _PROPOSING and alive <= self._answered:
            self.hear(self._rank, Vote("decide", self._roster))
