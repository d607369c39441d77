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


def _first_unclaimed(engine: Engine) -> list[tuple[Message, int]]:
    """Gives each queue's first unexpected message and its count of them, oldest first."""
    lines = [line for queue in queues.queues(engine) if (line := queue.unexpected.items())]
    return sorted([(line[0], len(line)) for line in lines], key=lambda each: each[0].order)


def _snapshot(engine: Engine) -> tuple[list[Receive], list[Send], bool]:
    sizes = [message.size() for message in engine.held] + [ask[-1] for ask in engine.asks.values()]
    is_full = any(engine.buffered + size > engine.budget for size in sizes)
    return queues.posted(engine), list(engine.unfinished), is_full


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


def _where(group: Group, id: int) -> str:
    return "" if id == group.id else " (in another group)"


def unclaimed(group: Group) -> str:
    """Lists the messages that wait for a receive, or gives "" if there are none."""
    engine, lines = group.engine, []
    firsts = engine.locked(_first_unclaimed, engine)
    for message, count in firsts[:_MOST]:
        id, tag, rank = message.group, message.tag, message.peer.rank
        source = f"from rank {group.rank_of(rank) if id == group.id else rank}"
        more = f", and {count - 1} behind it" if count > 1 else ""
        lines.append(
            f"{source}, {_tag_name(tag)}{_where(group, id)}: {_contents(engine, message)}{more}"
        )
    return _section("Arrived but unclaimed", lines, len(firsts))


def situation(besides: Operation) -> str:
    group, engine = besides.group, besides.group.engine
    receives, sends, full = engine.locked(_snapshot, engine)
    others = [op for op in (*receives, *sends) if op is not besides]
    pending = [f"{op.name} {op}{_where(group, op.group.id)}" for op in others[:_MOST]]

    text = unclaimed(group) or "\nNothing has arrived unclaimed."
    text += _section("Also pending", pending, len(others))
    if full:
        text += (
            "\nUnclaimed messages do not fit in max_buffered_bytes "
            f"({engine.budget:,}), so their senders are waiting."
        )
    if sends or isinstance(besides, Send):
        text += "\nA send waits if its peer is stopped, or has no room in max_buffered_bytes."
    return text + advice_if_alone(group)
