"""The one rule for addresses: a rank advertises numbers that its host has, and never a name.

A host's name may mean loopback on the host itself, and nothing at all on the others.
"""

from __future__ import annotations

import os
import socket
from ipaddress import ip_address
from pathlib import Path

from commlib.errors import ConfigError
from commlib.interrupts import ignoring, reraise_interrupt
from commlib.network import descriptors

Endpoint = tuple[str, int]
LOOPBACK = "127.0.0.1"
_BACKLOG = 4096
_ANY_IPV4, _ANY_IPV6 = "0.0.0.0", "::"


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def unmapped(address: str) -> str:
    """Gives the IPv4 address that a socket of both families writes as IPv6."""
    return address.removeprefix("::ffff:") if "." in address else address


def is_loopback(address: str) -> bool:
    return ip_address(unmapped(address)).is_loopback


def is_wildcard(address: str) -> bool:
    return ip_address(address).is_unspecified


def is_number(host: str) -> bool:
    with ignoring(ValueError):
        ip_address(host)
        return True
    return False


def means_loopback(name: str) -> bool:
    return "localhost" in name.lower() or "loopback" in name.lower()


def resolve(host: str) -> list[str]:
    """Lists a name's addresses, with IPv4 first, or raises `socket.gaierror`."""
    if is_number(host):
        return [host]
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, "it is not a valid name") from error
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=family_of)


def _default_interfaces() -> set[str]:
    found: set[str] = set()
    for table, mask, name in (("route", 7, 0), ("ipv6_route", 1, -1)):
        with ignoring(OSError):
            rows = map(str.split, Path("/proc/self/net", table).read_text().splitlines())
            found |= {row[name] for row in rows if not row[mask].strip("0")}
    return found - {"lo"}


def by_interface() -> dict[str, list[str]]:
    """Gives the addresses of each interface that is up. The default route's comes first."""
    descriptors.require(2)
    import psutil  # slow to import

    flags = {name: facts.flags.split(",") for name, facts in psutil.net_if_stats().items()}
    table, default = psutil.net_if_addrs(), _default_interfaces()
    names = [name for name in table if "up" in flags.get(name.partition(":")[0], ())]
    names.sort(key=lambda name: (name not in default, "running" not in flags.get(name, ())))
    families = socket.AF_INET, socket.AF_INET6
    return {
        # An address with a scope is link-local, and means nothing to another host.
        name: [a.address for a in table[name] if a.family in families and "%" not in a.address]
        for name in names
    }


def own() -> list[str]:
    """Lists the addresses at which other hosts may reach this one, the likeliest first."""
    return [each for listed in by_interface().values() for each in listed if not is_loopback(each)]


def is_own(address: str) -> bool:
    try:
        with socket.socket(family_of(address)) as probe:
            probe.bind(socket.getaddrinfo(address, 0)[0][4])
    except OSError as error:
        reraise_interrupt(error)
        descriptors.name_shortage(error)
        return False
    return True


def route_to(address: str) -> str | None:
    """Gives this host's address on the way to another."""
    with ignoring(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # which sends nothing
        source: str = probe.getsockname()[0]
        return source
    return None


def namespace_id() -> str:
    """Gives a text that is the same in all processes that share a loopback interface."""
    with ignoring(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def everywhere() -> str:
    """Gives the wildcard that covers all of this host's addresses."""
    return _ANY_IPV6 if any(":" in each for each in own()) else _ANY_IPV4


def to_bind(host: str, port: int) -> str:
    """Gives the address to listen at, so that whoever dials this host's name or number arrives."""
    cure = "Give one of this host's own addresses, or 0.0.0.0 for all of them"
    try:
        found = resolve(host)
    except socket.gaierror as error:
        if host.lower() in (name := socket.gethostname().lower(), name.partition(".")[0]):
            return everywhere()
        raise ConfigError(
            f"rank 0 cannot listen at {joined(host, port)}, as that name does not resolve "
            f"({error.strerror}). {cure}"
        ) from None
    if found[0] == _ANY_IPV4:
        return _ANY_IPV4 if any(":" not in each for each in own()) else everywhere()
    if not (usable := list(filter(is_own, found))):
        raise ConfigError(
            f"rank 0 cannot listen at {joined(host, port)}, as {found[0]} is not among its "
            f"addresses ({', '.join([*own(), LOOPBACK])}). {cure}"
        )
    if is_number(host) or means_loopback(host):
        return usable[0]
    # Debian and Ubuntu give the host's own name the address 127.0.1.1.
    return next((each for each in usable if not is_loopback(each)), None) or everywhere()


def listen(address: str, port: int = 0) -> socket.socket:
    """Gives a listening socket, or raises OSError. The IPv6 wildcard takes IPv4 callers too."""
    family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    takes_both = address == _ANY_IPV6
    try:
        made = socket.create_server(
            place, family=family, backlog=_BACKLOG, dualstack_ipv6=takes_both
        )
    except OSError as error:
        descriptors.name_shortage(error)
        raise
    return descriptors.closed_on_fork(made)


def dialable(bound: str) -> list[str]:
    """Lists the addresses that lead to a socket that is bound to this one, the likeliest first."""
    if not is_wildcard(bound):
        return [bound]
    return [each for each in own() if ":" in bound or ":" not in each] + [LOOPBACK]
