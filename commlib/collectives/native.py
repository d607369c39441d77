"""Opening a group's native collectives, on first use, so that a split costs little."""

from __future__ import annotations

from typing import cast

from commlib.collectives.agreement import Signature, agree
from commlib.collectives.task import Steps, Task
from commlib.protocol import DeviceCollectives, HostCollectives


def host_collectives(task: Task) -> Steps[HostCollectives | None]:
    group, endpoint = task.group, task.endpoint
    if not group.host_opened:
        # Opening may block, so first make sure that every member is here.
        yield from agree(task, Signature("opening the group"))
        backend_open = getattr(endpoint.engine.backend, "open_collectives")  # noqa: B009 - optional
        group.host = yield from task.elsewhere(
            lambda: backend_open(endpoint.members, f"{endpoint.group:x}")
        )
        group.host_opened = True
    return group.host


def device_collectives(task: Task) -> Steps[DeviceCollectives]:
    endpoint = task.endpoint
    if endpoint.gpu_link is None:
        gpu = endpoint.engine.gpu
        transport = gpu.transport
        assert transport is not None
        token = None if task.rank else transport.new_token()
        notes = yield from agree(task, Signature("opening the group's GPU link"), token)
        link = yield from task.elsewhere(lambda: transport.open_link(endpoint.members, notes[0]))
        gpu.links.append(link)
        endpoint.gpu_link = cast(DeviceCollectives, link)
    return endpoint.gpu_link
