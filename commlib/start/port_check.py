"""Tries the further ports that a join needs, in both directions, with no join.

`commlib doctor HOST:PORT` calls as a job of no ranks. Each side then opens a port as a join would,
and the other dials it. The listener's program takes no part, and need not poll.
"""

from __future__ import annotations

from commlib.network import addresses, dialling
from commlib.start.line import MOST_HOSTS, Failure, Invitation, Line, Success

_ANSWER_SECONDS = 10.0


def _dial(invitation: Invitation) -> str | None:
    """Says what is in the way, if anything."""
    outcome = dialling.reach(invitation.hosts, invitation.port, lambda: None)
    if isinstance(outcome, dict):
        return dialling.listed(outcome, invitation.port)
    outcome.close()
    return None


def hosts_for(line: Line, bound: str) -> list[str]:
    """Lists where the line's other end may reach a socket that is bound to this address."""
    others = [each for each in addresses.dialable(bound) if not addresses.is_loopback(each)]
    return list(dict.fromkeys([line.own_host, *others]))[:MOST_HOSTS]


def answer(line: Line, bound: str) -> None:
    """The listener's side."""
    with addresses.listen(bound) as further:
        line.send(Invitation(0, hosts_for(line, bound), further.getsockname()[1]))
        theirs = line.read(_ANSWER_SECONDS)
    if isinstance(theirs, Invitation):
        obstacle = _dial(theirs)
        line.send(Success() if obstacle is None else Failure(obstacle))


def ask(line: Line, invitation: Invitation) -> tuple[str | None, str | None]:
    """The doctor's side. Gives what is in the way to the listener's host, and on the way back."""
    there = _dial(invitation)
    bound = line.own_host if addresses.is_loopback(line.own_host) else addresses.everywhere()
    with addresses.listen(bound) as further:
        line.send(Invitation(0, hosts_for(line, bound), further.getsockname()[1]))
        verdict = line.read(_ANSWER_SECONDS) or Failure("this host (the listener did not say why)")
    return there, verdict.reason if isinstance(verdict, Failure) else None
