"""What errors say about an operation and the rank's state, so that a wrong tag is plain."""

from __future__ import annotations

import shlex
import sys

from commlib._kernel import Engine, Group, Message, Operation, Receive, Send
from commlib.errors import CommError, PeerError
from commlib.interrupts import reraise_interrupt
from commlib.peers import queues
from commlib.trees.flat import summary
from commlib.trees.layout import read_message
from commlib.wire.frames import FIRST_CHANNEL_TAG, MAX_TAG, OPEN_CHANNEL_TAG

_MOST = 8


def _tag_name(tag: int) -> str:
    if tag <= MAX_TAG:
        return f"tag {tag}"
    return "a collective" if tag < OPEN_CHANNEL_TAG else "a channel"


def title_of(operation: Operation) -> str:
    """Gives the start of an operation's errors: its rank, and any peer and tag."""
    group = operation.group
    if not isinstance(operation, Send | Receive):
        return f"rank {group.rank}"
    peer = "any rank" if operation.peer is None else f"rank {group.rank_of(operation.peer.rank)}"
    arrow = "->" if isinstance(operation, Send) else "<-"
    return f"rank {group.rank} {arrow} {peer}, {_tag_name(operation.tag)}"


def advice_if_alone(group: Group) -> str:
    """Gives the end of an error that a missing launcher may explain, or "" among several ranks."""
    if group.engine.size > 1:
        return ""
    main = sys.modules.get("__main__")
    is_script = getattr(main, "__spec__", None) is None and hasattr(main, "__file__")
    script = sys.argv[0] if is_script and sys.argv else "SCRIPT.py"
    return (
        "\nThere is no other rank. Plain `python` starts only one; to start two, run: "
        f"commlib run -n 2 {shlex.quote(script)}"
    )


def error_in(group: Group, error: CommError) -> CommError:
    """Copies an error of the whole communicator's, to blame a rank by its number in a group."""
    if not isinstance(error, PeerError):
        return type(error)(*error.args)
    if error.rank is None or error.rank not in group.members:
        return PeerError(*error.args)
    return PeerError(*error.args, rank=group.rank_of(error.rank))


def _section(title: str, lines: list[str], count: int) -> str:
    more = [f"and {count - _MOST} more"] if count > _MOST else []
    return f"\n{title}:" + "".join(f"\n  {line}" for line in lines + more) if lines else ""


def _snapshot(engine: Engine) -> tuple[list[tuple[Message, int]], list[Receive], list[Send], bool]:
    lines = [line for queue in queues.queues(engine) if (line := queue.unexpected.items())]
    sizes = [message.size() for message in engine.held] + [ask[-1] for ask in engine.asks.values()]
    is_full = any(engine.buffered + size > engine.budget for size in sizes)
    firsts = sorted([(line[0], len(line)) for line in lines], key=lambda each: each[0].order)
    return firsts, queues.posted(engine), list(engine.unfinished), is_full


def _contents(engine: Engine, message: Message) -> str:
    if message.tag >= FIRST_CHANNEL_TAG:
        return "a message"
    if message.is_note:
        return "the start of a call"
    try:
        engine.locked(message.keep)
        return summary(read_message(message)[0])
    except CommError as error:
        reraise_interrupt(error)
        return "an unreadable message"


def situation(besides: Operation) -> str:
    group, engine = besides.group, besides.group.engine
    firsts, receives, sends, full = engine.locked(_snapshot, engine)

    def where(id: int) -> str:
        return "" if id == group.id else " (in another group)"

    unclaimed = []
    for message, count in firsts[:_MOST]:
        id, tag, rank = message.group, message.tag, message.peer.rank
        source = f"from rank {group.rank_of(rank) if id == group.id else rank}"
        more = f", and {count - 1} behind it" if count > 1 else ""
        unclaimed.append(
            f"{source}, {_tag_name(tag)}{where(id)}: {_contents(engine, message)}{more}"
        )
    others = [op for op in (*receives, *sends) if op is not besides]
    pending = [f"{op.name} {op}{where(op.group.id)}" for op in others[:_MOST]]

    text = _section("Arrived but unclaimed", unclaimed, len(firsts))
    text = text or "\nNothing has arrived unclaimed."
    text += _section("Also pending", pending, len(others))
    if full:
        text += (
            "\nUnclaimed messages do not fit in max_buffered_bytes "
            f"({engine.budget:,}), so their senders are waiting."
        )
    if sends or isinstance(besides, Send):
        text += "\nA send waits if its peer is stopped, or has no room in max_buffered_bytes."
    return text + advice_if_alone(group)
