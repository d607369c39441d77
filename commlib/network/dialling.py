"""Makes TCP connections, within a deadline and with no signal handler's exception lost."""

from __future__ import annotations

import errno
import logging
import os
import select
import socket
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from time import monotonic

from commlib.errors import ConfigError
from commlib.interrupts import reraise_interrupt
from commlib.network import addresses, descriptors
from commlib.network.addresses import Endpoint, joined
from commlib.network.blocking import SLICE, Check, interruptibly, pause

# A connection takes milliseconds. These add up to less than the 5 s in which an error is due.
FIRST_SECONDS, SECOND_SECONDS = 1.0, 2.0
_PATIENCE_SECONDS = 3.0  # for a name or a route to appear
_RETRY_SECONDS = 0.5  # for the caller's `check` to hear that the port's owner has died
_NO_ROUTE = (errno.ENETUNREACH, errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _start(endpoint: Endpoint) -> socket.socket | OSError:
    try:
        family, *_, place = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)[0]
        connection = descriptors.closed_on_fork(socket.socket(family))
    except OSError as error:
        reraise_interrupt(error)
        descriptors.name_shortage(error)
        return error
    connection.setblocking(False)
    if (number := connection.connect_ex(place)) in (0, errno.EINPROGRESS):
        return connection
    connection.close()
    return _error(number)


def _outcomes(
    endpoints: Iterable[Endpoint], seconds: float, check: Check
) -> Generator[tuple[Endpoint, socket.socket | OSError], None, None]:
    """Dials all of them at once, and yields each connection or error as it comes."""
    pending: dict[int, tuple[Endpoint, socket.socket]] = {}
    poll, end = select.poll(), monotonic() + seconds
    try:
        for endpoint in endpoints:
            if isinstance(started := _start(endpoint), OSError):
                yield endpoint, started
            else:
                pending[started.fileno()] = endpoint, started
                poll.register(started, select.POLLOUT)
        is_late = False
        while pending and not is_late:
            is_late = monotonic() > end
            for number, _ in poll.poll(1000 * SLICE):
                poll.unregister(number)
                endpoint, connection = pending[number]
                failure = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if not failure and connection.getsockname()[:2] == endpoint:
                    failure = (
                        errno.ECONNREFUSED
                    )  # a socket may be given the very port that it dials
                del pending[number]
                if failure:
                    connection.close()
                yield endpoint, _error(failure) if failure else connection
            check()
        for endpoint, _ in pending.values():
            yield endpoint, OSError(errno.ETIMEDOUT, "no answer")
    finally:
        for _, connection in pending.values():
            connection.close()


def obstacles(endpoints: Iterable[Endpoint], seconds: float, check: Check) -> dict[Endpoint, str]:
    """Tries each endpoint, and says for those that cannot be reached why."""
    found = {}
    for endpoint, outcome in _outcomes(endpoints, seconds, check):
        if isinstance(outcome, OSError):
            found[endpoint] = str(outcome.strerror)
        else:
            outcome.close()
    return found


def reach(hosts: Sequence[str], port: int, check: Check) -> socket.socket | dict[str, OSError]:
    """Connects to the first of a host's addresses, or else to any. Failing that, says why."""
    errors = {}
    for chosen, seconds in ((hosts[:1], FIRST_SECONDS), (hosts, SECOND_SECONDS)):
        with closing(_outcomes([(host, port) for host in chosen], seconds, check)) as outcomes:
            for (host, _), outcome in outcomes:
                if not isinstance(outcome, OSError):
                    return outcome
                errors[host] = outcome
    return errors


def listed(errors: dict[str, OSError], port: int) -> str:
    return " or ".join(f"{joined(host, port)} ({error.strerror})" for host, error in errors.items())


def peer_of(connection: socket.socket, otherwise: str) -> str:
    """Gives the address at the other end, unless that has hung up already."""
    try:
        return addresses.unmapped(connection.getpeername()[0])
    except OSError as error:
        reraise_interrupt(error)
        return otherwise


def way_to(hosts: Sequence[str], port: int, check: Check, refusal: str) -> str:
    """Gives the address at which a port answers, which its owner is known to have opened.

    Otherwise raises `refusal` as a ConfigError, with what was tried in place of its "{}".
    """
    start = monotonic()
    while isinstance(outcome := reach(hosts, port, check), dict):
        if monotonic() - start > _RETRY_SECONDS:
            raise ConfigError(refusal.format(listed(outcome, port)))
        pause(start)
    with outcome:
        return peer_of(outcome, hosts[0])


def _resolved(host: str) -> list[str] | socket.gaierror:
    try:
        return addresses.resolve(host)
    except socket.gaierror as error:
        return error


class Dialler:
    """Dials an address that a user gave, again and again, as its owner may start later."""

    def __init__(self, hosts: Sequence[str], port: int) -> None:
        self._hosts, self._port, self._start = hosts, port, monotonic()
        self._has_warned = False
        self.name = joined(hosts[0], port)
        self.address = hosts[0]  # the number that last answered
        self.obstacle = f"{self.name} does not answer"
        self.cure = ""  # for an obstacle that waiting will not remove

    def dial(self, check: Check) -> socket.socket | None:
        """Tries once. It raises ConfigError once waiting makes no more sense."""
        host, found = self._hosts[0], self._hosts
        if not addresses.is_number(host):
            answer = interruptibly(partial(_resolved, host), check)
            if isinstance(answer, OSError):
                self._note_unknown_name(host, answer)
                return None
            found = answer
        outcome = reach(found, self._port, check)
        if not isinstance(outcome, dict):
            self.address = peer_of(outcome, found[0])
            return outcome
        numbers, tried = {error.errno for error in outcome.values()}, listed(outcome, self._port)
        self.obstacle = (
            "nothing listens at " + f"{self.name}, that is at " * (host not in outcome) + tried
        )
        if numbers.issubset(_NO_ROUTE):
            self.obstacle = f"this host has no route to {tried}"
            own = ", ".join(addresses.own()) or "only loopback"
            self._lose_patience(f"Give an address on a network that it shares. It has {own}")
        elif errno.ECONNREFUSED not in numbers:
            self.obstacle = f"this host cannot reach {tried}, which is down or behind a firewall"
        return None

    def _note_unknown_name(self, host: str, error: OSError) -> None:
        self.obstacle = f"the name in {self.name} does not resolve on this host ({error.strerror})"
        # Kubernetes publishes a name such as "trainer-0.trainer" only once its pod is running.
        if "." not in host or "KUBERNETES_SERVICE_HOST" not in os.environ:
            self._lose_patience("Give the IP address instead, or a name that every host knows")
        elif not self._has_warned and monotonic() - self._start > _PATIENCE_SECONDS:
            self._has_warned = True
            logging.getLogger("commlib").warning("commlib: still waiting, as %s", self.obstacle)

    def _lose_patience(self, cure: str) -> None:
        self.cure = f"{cure}."
        if monotonic() - self._start > _PATIENCE_SECONDS:
            raise ConfigError(f"{self.obstacle}. {cure}")
