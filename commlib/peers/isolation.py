"""What a rank does about a lost peer, where that does not fail the communicator.

Whatever needs the peer fails, and the rest goes on. A collective that is running fails only once it
cannot finish, and its rank then tells the others that the group's collectives are *broken* from
that one on.
"""

from __future__ import annotations

from collections.abc import Iterable

from commlib._kernel import Engine, Group, Peer, State
from commlib.errors import CommError, PeerError
from commlib.peers import queues
from commlib.wire.frames import Broken, Goodbye, control_frame, fitted

_ALL_FINISHED = 1 << 60  # so that a lost peer's made-up goodbye ends no collective by itself


def forget(engine: Engine, groups: Iterable[Group], peer: Peer, reason: str) -> None:
    """Ends all that involves a peer that has just been lost."""
    has_closed = peer.goodbye is not None and not peer.goodbye.failed
    if has_closed:
        reason = f"rank {peer.rank} closed in mid-transfer"
    else:
        engine.hear_goodbye(peer, Goodbye(reason, True, _ALL_FINISHED))
        engine.lost.add(peer.rank)
    engine.end_sends(peer, reason)
    reported = [receive.group for receive in engine.drop_partial(peer, reason) if receive.from_any]
    if not has_closed:
        fail_gpu(
            engine, PeerError(f"no GPU transfer works until shrink, as {reason}", rank=peer.rank)
        )
        for group in list(groups):
            note_loss(group, peer, group in reported)
    engine.review(peer)


def note_loss(group: Group, peer: Peer, is_reported: bool) -> None:
    """Breaks a group's collectives. Its receives from any rank fail, or else the next one will."""
    if peer.rank not in group.members or peer.goodbye is None:
        return
    pending = [
        each for each in queues.posted(group.engine) if each.from_any and each.group is group
    ]
    for receive in pending:
        receive.end(PeerError(f"{receive}: {peer.goodbye.reason}", rank=group.rank_of(peer.rank)))
    if not (pending or is_reported):
        group.unreported.append(peer)
    break_group(group, group.collectives_started, peer.goodbye.reason, peer.rank)


def break_group(group: Group, first: int, reason: str, blames: int | None) -> None:
    """Ends the group's collectives from the one of this number on, here and on every member."""
    engine, notice = group.engine, Broken(group.id, first, fitted(reason), blames)
    if hear(engine, notice):
        for rank in group.members:
            if rank != engine.rank:
                engine.tell(engine.contact(rank), control_frame(notice))


def hear(engine: Engine, notice: Broken) -> bool:
    """Gives True if it is news."""
    known = engine.broken.get(notice.group)
    is_news = known is None or notice.first < known.first
    if is_news:
        engine.broken[notice.group] = notice
    for peer in list(engine.senders):
        engine.review(peer)
    return is_news


def fail_gpu(engine: Engine, error: CommError) -> None:
    """Ends every GPU transfer, and leaves the host's working."""
    if engine.link_failure is not None:
        return
    engine.link_failure = error
    engine.gpu.abort(error)
    engine.gpu_order.clear()
    for send in list(engine.unfinished)[::-1]:  # so that withdrawing one starts no other
        if send.slot is not None and send.state == State.QUEUED:
            send.withdraw(send.group.error_like(error))
        elif send.on_link:
            send.end(send.group.error_like(error))
            engine.end_gpu_part(send)
    for message in [each for peer in engine.peers.values() for each in peer.receiving.values()]:
        if message.room is not None and message.room.slot is not None and message.room.slot.owner:
            engine.end_gpu_part(message)
