"""What a timeout says about the rank's state, so that a wrong tag or peer is plain."""

from __future__ import annotations

from commlib.core.rank import Rank
from commlib.core.state import Message, Request
from commlib.errors import ProtocolError
from commlib.runtime.engine import Engine
from commlib.runtime.operation import OUT, Operation, tag_name
from commlib.wire.frames import FIRST_CHANNEL_TAG, group_of
from commlib.wire.tree import summary
from commlib.wire.unpacking import read_layout

_MOST = 8


def _section(title: str, lines: list[str], count: int) -> str:
    more = [f"and {count - _MOST} more"] if count > _MOST else []
    return f"\n{title}:" + "".join(f"\n  {line}" for line in lines + more) if lines else ""


def _snapshot(core: Rank) -> tuple[list[tuple[Message, int]], list[Request], list[Request], bool]:
    peers = list(core.peers.values())
    queues = [(queue[0], len(queue)) for peer in peers for queue in peer.unexpected.values()]
    sizes = [message.size() for message in core.budget.held]
    sizes += [ask.nbytes for _, ask in core.receiver.asks.values()]
    full = not all(map(core.budget.fits, sizes))
    return queues, core.receiver.posted(peers), list(core.sender.unfinished), full


def _contents(message: Message) -> str:
    if message.envelope.tag >= FIRST_CHANNEL_TAG:
        return "a message"
    if message.envelope.header_start == message.envelope.scalars_start:
        return "the start of a call"
    try:
        return summary(read_layout(message.envelope))
    except ProtocolError:
        return "an unreadable message"


def situation(engine: Engine, besides: Operation) -> str:
    group = besides.group
    queues, receives, sends, full = engine.inspect(_snapshot, engine.core)

    def where(id: int) -> str:
        return "" if id == group.id else " (in another group)"

    unclaimed = []
    for message, count in queues[:_MOST]:
        id, tag, rank = group_of(message.envelope.key), message.envelope.tag, message.peer.rank
        source = f"from rank {group.rank_of(rank) if id == group.id else rank}"
        more = f", and {count - 1} behind it" if count > 1 else ""
        unclaimed.append(f"{source}, {tag_name(tag)}{where(id)}: {_contents(message)}{more}")
    others = [op for op in receives + sends if isinstance(op, Operation) and op is not besides]
    pending = [f"{op.name} {op}{where(op.group.id)}" for op in others[:_MOST]]

    text = _section("Arrived but unclaimed", unclaimed, len(queues))
    text = text or "\nNothing has arrived unclaimed."
    text += _section("Also pending", pending, len(others))
    if full:
        text += (
            "\nUnclaimed messages do not fit in max_buffered_bytes "
            f"({engine.core.budget.capacity:,}), so their senders are waiting."
        )
    if sends or besides.direction == OUT:
        text += "\nA send waits if its peer is stopped, or has no room in max_buffered_bytes."
    return text
