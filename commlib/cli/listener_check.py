"""`commlib doctor HOST:PORT`: tries a listener from the other side, and says what is in the way."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from time import monotonic

from commlib.cli.checkup import Finding
from commlib.errors import CommError, CommTimeout
from commlib.network import addresses
from commlib.start import launch, port_check
from commlib.start.line import Caller

_FURTHER = (
    "A join needs further ports, which the system picks, so one open or forwarded port is not "
    "enough. Allow TCP between the two jobs' hosts, both ways."
)
_NO_LISTENER = (
    "Check that the job has called listen, that it listens at this address or at 0.0.0.0, and that "
    "no firewall blocks the port."
)


def examine(address: str, timeout: float) -> Iterator[tuple[str, Finding]]:
    """Yields each step's name and outcome. The secret is COMMLIB_SECRET."""
    (host, port), end = launch.parse_address(address), monotonic() + timeout

    def check() -> None:
        if monotonic() > end:
            raise CommTimeout(caller.obstacle)

    caller = Caller(host, port, os.fsencode(os.environ.get("COMMLIB_SECRET", "")), 0, check)
    try:
        answer = caller.call_once()
    except CommError as error:
        yield "the listener", Finding("broken", f"{error}.")
        return
    if answer is None:
        yield (
            "the listener",
            Finding("broken", f"{caller.obstacle}. {caller.dialler.cure or _NO_LISTENER}"),
        )
        return
    line, invitation = answer
    found = addresses.joined(caller.dialler.address, port)
    yield "the listener", Finding("ok", f"{found} has this wire version, and this secret.")
    with closing(line):
        there, back = port_check.ask(line, invitation)
    yield "its host's further ports", _finding(there, "this host cannot reach")
    yield "this host's ports", _finding(back, "the listener's host cannot reach")


def _finding(obstacle: str | None, who: str) -> Finding:
    if obstacle is None:
        return Finding("ok", "a connection came through.")
    return Finding("broken", f"{who} {obstacle}. {_FURTHER}")
