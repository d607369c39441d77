"""Opening a group's native collectives, on first use, so that a split costs little."""

from __future__ import annotations

from typing import cast

from commlib.collectives.agreement import Signature, agree
from commlib.collectives.task import Steps, Task
from commlib.core.state import Peer
from commlib.gpu.hooks import gpu_of
from commlib.protocol import DeviceCollectives, HostCollectives
from commlib.runtime.view import Condition


def host_collectives(task: Task) -> Steps[HostCollectives | None]:
    """Gives None if the members all share memory, as commlib's own algorithms are then faster."""
    group, view = task.shared, task.view
    if view.engine.has_natives and not group.host_opened:
        is_near = yield from _is_near(task, task.peer_at(task.rank - 1))
        # Opening may block, so first make sure that every member is here.
        apart = yield from agree(task, Signature("opening the group"), None if is_near else b"")
        if apart:
            backend_open = getattr(view.engine.backend, "open_collectives")  # noqa: B009 - optional
            group.host = yield from task.in_thread(
                lambda: backend_open(view.members, f"{view.group.id:x}")
            )
        group.host_opened = True
    return group.host


def _is_near(task: Task, peer: Peer) -> Steps[bool]:
    greeting = Condition(task.group, lambda: peer.connection.heard)
    greeting.peer = peer
    yield [greeting]
    return peer in task.view.engine.driver.neighbours.links


def device_collectives(task: Task) -> Steps[DeviceCollectives]:
    view = task.view
    view.engine.check_gpu(view.group)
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
