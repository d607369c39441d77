"""Chooses each rank's address for gloo, from those that the other hosts have just reached.

Every rank offers its addresses, with a port open at each. One rank of each host dials the others'
favourites, and if any of that fails, all their addresses. Every rank then makes the same choice.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from ipaddress import ip_address

import msgspec

from commlib.errors import ConfigError
from commlib.network import addresses, dialling
from commlib.network.addresses import Endpoint, family_of, joined
from commlib.network.blocking import Check

from .groups import Gather

_VARIABLE = "GLOO_SOCKET_IFNAME"
_MOST_ADDRESSES = 8


class Offer(msgspec.Struct, array_like=True):
    rank: int
    ports: list[Endpoint]  # the favourite first
    named: int  # how many of those are there because the variable names their interfaces

    @property
    def hosts(self) -> list[str]:
        return [host for host, _ in self.ports]


Obstacles = dict[tuple[int, int, str], str]  # by the dialler, the dialled, and its address


def _offer(rank: int, route: str | None, stack: ExitStack) -> Offer:
    table, names = addresses.by_interface(), os.environ.get(_VARIABLE, "").split(",")
    named = [host for name in names for host in table.get(name.strip(), ())[:1]]
    hosts = [*named, *filter(None, [route]), *(host for each in table.values() for host in each)]
    ports: list[Endpoint] = []
    for host in dict.fromkeys(hosts):
        if not addresses.is_loopback(host) and len(ports) < max(_MOST_ADDRESSES, len(named) + 2):
            with suppress(OSError):  # such as an IPv6 address that is not ready yet
                ports.append((host, stack.enter_context(addresses.listen(host)).getsockname()[1]))
    return Offer(rank, ports, sum(host in named for host, _ in ports))


def choose(offers: Sequence[Offer], obstacles: Obstacles, depth: int) -> list[list[str]] | None:
    """Gives each offer's addresses, or None. Only the first `depth` of each have been tried."""
    blocked = {(target, host) for _, target, host in obstacles}
    tried = [offer.hosts[:depth] for offer in offers]
    good = [[h for h in hosts if (o.rank, h) not in blocked] for o, hosts in zip(offers, tried)]
    # gloo spreads its traffic over several interfaces, if every rank has equally many.
    named = [offer.hosts[: offer.named] for offer in offers]
    is_alike = len({tuple(map(family_of, hosts)) for hosts in named}) == 1
    if is_alike and named[0] and all(hosts == g[: len(hosts)] for hosts, g in zip(named, good)):
        return named
    # Two ranks connect only within one family, and the one with the higher address dials. So a
    # host that can dial but not be dialled, as behind NAT, will do if its address is high enough.
    for one_way in (False, True)[: 1 + (depth >= _MOST_ADDRESSES)]:
        for family in dict.fromkeys(map(family_of, tried[0])):
            picks = {}
            for offer, hosts, reached in zip(offers, tried, good):
                others = sorted((h for h in hosts if family_of(h) == family), key=ip_address)
                usable = [h for h in reached if family_of(h) == family] + others[::-1] * one_way
                picks[offer.rank] = usable[0] if usable else ""
            if all(picks.values()) and all(
                ip_address(picks[dialler]).packed < ip_address(host).packed
                for dialler, target, host in obstacles
                if picks[target] == host
            ):
                return [[host] for host in picks.values()]
    return None


def _refusal(offers: Sequence[Offer], obstacles: Obstacles) -> ConfigError:
    cure = (
        "The ranks dial each other at ports that the system picks, so their hosts need a network "
        "in common, with no firewall or NAT between them"
    )
    for offer in offers:
        if not offer.ports:
            return ConfigError(f"rank {offer.rank}'s host has no address but loopback. {cure}")
        failures = {
            h: (who, why) for (who, rank, h), why in obstacles.items() if rank == offer.rank
        }
        if len(failures) == len(offer.ports):
            ways = [
                f"from rank {failures[host][0]} at {joined(host, port)} ({failures[host][1]})"
                for host, port in offer.ports
            ]
            return ConfigError(f"rank {offer.rank} cannot be reached {', nor '.join(ways)}. {cure}")
    have = "; ".join(f"rank {offer.rank} has {', '.join(offer.hosts)}" for offer in offers[:8])
    return ConfigError(f"neither IPv4 nor IPv6 reaches every rank: {have}. {cure}")


def agree(
    rank: int, networks: Sequence[str], route: str | None, gather: Gather, check: Check
) -> list[str]:
    """Gives this rank's addresses. `route` is its address on the way to the store, if known."""
    with ExitStack() as stack:
        everyone = gather(msgspec.msgpack.encode(_offer(rank, route, stack)))
        offers = [msgspec.msgpack.decode(each, type=Offer) for each in everyone]
        # The first rank stands for all that have one host and the same addresses.
        keys = [(network, offer.named, *offer.hosts) for network, offer in zip(networks, offers)]
        firsts = dict(zip(keys[::-1], offers[::-1]))
        offers, own = sorted(firsts.values(), key=lambda offer: offer.rank), firsts[keys[rank]]
        favourites = max(1, *(offer.named for offer in offers))
        every = max(_MOST_ADDRESSES, *(len(offer.ports) for offer in offers))
        for depth, seconds in (
            (favourites, dialling.FIRST_SECONDS),
            (every, dialling.SECOND_SECONDS),
        ):
            others = [offer for offer in offers if offer is not own and own.rank == rank]
            targets = [(offer.rank, port) for offer in others for port in offer.ports[:depth]]
            failed = dialling.obstacles({port for _, port in targets}, seconds, check)
            found = [
                (rank, whose, port[0], failed[port]) for whose, port in targets if port in failed
            ]
            reports = map(msgspec.msgpack.decode, gather(msgspec.msgpack.encode(found)))
            obstacles = {(who, whose, h): why for each in reports for who, whose, h, why in each}
            if (choice := choose(offers, obstacles, depth)) is not None:
                hosts = choice[offers.index(own)]
                if (
                    own.rank == rank
                    and os.environ.get(_VARIABLE)
                    and hosts[0] not in own.hosts[: own.named]
                ):
                    text = f"{_VARIABLE}={os.environ[_VARIABLE]} does not reach every other rank"
                    logging.getLogger("commlib").warning(
                        "commlib: rank %d uses %s, as %s", rank, hosts[0], text
                    )
                return hosts
    raise _refusal(offers, obstacles)
