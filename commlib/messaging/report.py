"""What a timeout says about the rank's state, so that a wrong tag or peer is plain."""

from __future__ import annotations

from typing import TYPE_CHECKING

from commlib.messaging.operations import Operation, Outgoing, tag_name
from commlib.wire.tree import summary

if TYPE_CHECKING:
    from commlib.messaging.endpoint import Endpoint

_MOST = 8


def _section(title: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST} more"] if len(lines) > _MOST else []
    return f"\n{title}:" + "".join(f"\n  {line}" for line in lines[:_MOST] + more) if lines else ""


def situation(endpoint: Endpoint, besides: Operation | None = None) -> str:
    engine = endpoint.engine

    def where(group: int) -> str:
        return "" if group == endpoint.group else " (in another group)"

    with engine.lock:
        links = engine.links.values()
        unclaimed = []
        for link in links:
            for (group, tag), queue in link.inbox.items():
                rank = endpoint.rank_of(link) if group == endpoint.group else link.rank
                first = summary(queue[0].envelope.layout)
                more = f", and {len(queue) - 1} behind it" if len(queue) > 1 else ""
                unclaimed.append(f"from rank {rank}, {tag_name(tag)}{where(group)}: {first}{more}")
        sends: list[Outgoing] = [item for item in engine.moving if isinstance(item, Outgoing)]
        sends += [send for link in links for send in link.backlog]
        pending = [
            f"{op.call} {op}{where(op.endpoint.group)}"
            for op in (*engine.matcher.receives(), *sends)
            if op is not besides
        ]
        matcher = engine.matcher
        full = not all(map(matcher.fits, matcher.held))

    text = _section("Arrived but unclaimed", unclaimed) or "\nNothing has arrived unclaimed."
    text += _section("Also pending", pending)
    if full:
        text += (
            f"\nUnclaimed messages do not fit in max_buffered_bytes ({matcher.budget:,}), "
            "so their senders are waiting."
        )
    if sends or isinstance(besides, Outgoing):
        text += "\nA send waits if its peer is stopped, or has no room in max_buffered_bytes."
    return text
