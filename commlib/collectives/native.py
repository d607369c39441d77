"""Opening a group's native collectives, on first use, so that a split costs little."""

from __future__ import annotations

from typing import cast

from commlib._kernel import Peer
from commlib.collectives.agreement import Signature, agree
from commlib.collectives.task import Steps, Task
from commlib.gpu.hooks import gpu_of
from commlib.protocol import DeviceCollectives, HostCollectives
from commlib.runtime.tasks import Condition

# A reduction's pieces. In shared memory they are small, to be still in the cache as they are added.
_NEAR_PIECE, _FAR_PIECE = 64 << 10, 255 << 10


def host_collectives(task: Task) -> Steps[HostCollectives | None]:
    """Gives None if the members all share memory, as commlib's own algorithms are then faster."""
    view = task.group
    if not view.has_host_way:
        apart: object = None
        if view.size > 1:
            is_near = yield from _is_near(task, task.peer_at(task.rank - 1))
            # Opening may block, so first make sure that every member is here.
            apart = yield from agree(task, Signature("opening the group"), None if is_near else b"")
        backend_open = getattr(view.engine.backend, "open_collectives", None)
        if apart and backend_open and view.engine.may_use_natives:
            view.host = yield from task.in_thread(
                lambda: backend_open(view.members, f"{view.id:x}")
            )
        if view.host is None:
            view.piece_bytes = _FAR_PIECE if apart else _NEAR_PIECE
        view.has_host_way = True
    return view.host


def _is_near(task: Task, peer: Peer) -> Steps[bool]:
    greeting = Condition(task.group, lambda: peer.heard)
    greeting.peer = peer
    yield [greeting]
    return peer.ring is not None


def device_collectives(task: Task) -> Steps[DeviceCollectives]:
    view = task.group
    view.engine.check_gpu(view)
    if view.gpu_link is None:
        links = gpu_of(view).links
        transport = links.transport
        assert transport is not None
        token = None if task.rank else transport.new_token()
        notes = yield from agree(task, Signature("opening the group's GPU link"), token)
        link = yield from task.in_thread(lambda: transport.open_link(view.members, notes[0]))
        links.open.append(link)
        view.gpu_link = cast(DeviceCollectives, link)
    return view.gpu_link
