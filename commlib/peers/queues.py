"""Lists what is pending in an engine. Call these under its lock."""

from __future__ import annotations

from commlib._kernel import Engine, Group, Operation, Queue, Receive


def queues(engine: Engine) -> list[Queue]:
    return [
        queue for peer in (engine.anyone, *engine.peers.values()) for queue in peer.all_queues()
    ]


def posted(engine: Engine) -> list[Receive]:
    """Lists the receives that wait for a message."""
    return [receive for queue in queues(engine) for receive in queue.posted.items()]


def in_flight(engine: Engine, group: Group) -> list[Operation]:
    """Lists the sends and the matched receives that closing this group must wait for."""
    messages = [queue.offered for queue in queues(engine) if queue.offered is not None]
    messages += [message for peer in engine.peers.values() for message in peer.receiving.values()]
    operations = [
        *engine.unfinished,
        *[each.receive for each in messages if each.receive is not None],
    ]
    return [operation for operation in operations if not group.id or operation.group is group]


def is_quiet(engine: Engine, group: Group) -> bool:
    """True if the group has nothing in flight. The whole communicator also parks nothing."""
    if in_flight(engine, group):
        return False
    arriving = [message for peer in engine.peers.values() for message in peer.receiving.values()]
    return bool(group.id) or not (engine.discards or any(m.buffers is not None for m in arriving))
