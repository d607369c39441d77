"""Ending a sub-group, or the whole engine, so that nothing is lost and the peers know."""

from __future__ import annotations

from time import monotonic

from commlib.errors import CommError, CommTimeout, UsageError
from commlib.messaging.endpoint import Endpoint
from commlib.messaging.engine import Engine
from commlib.messaging.link import Link, reap
from commlib.messaging.matching import Intake
from commlib.messaging.operations import Operation, Outgoing, Receive
from commlib.messaging.partings import Departures
from commlib.messaging.report import situation
from commlib.wire.frames import Goodbye, Leave, fitted

_GRACE_SECONDS = 1.0  # how long a failed rank tries to tell the others


def _sends(engine: Engine) -> list[Outgoing]:
    queued = [send for link in engine.links.values() for send in link.backlog]
    return queued + [item for item in engine.moving if isinstance(item, Outgoing)]


def _cancel(receive: Receive) -> UsageError:
    return UsageError(f"{receive}: the communicator was closed before a message came")


def _owned(endpoint: Endpoint) -> list[Operation]:
    engine = endpoint.engine
    intakes = [item for item in engine.moving if isinstance(item, Intake)]
    receives = [intake.receive for intake in intakes if intake.receive is not None]
    whole = endpoint.group == 0
    return [op for op in (*_sends(engine), *receives) if whole or op.endpoint is endpoint]


def is_quiet(endpoint: Endpoint) -> bool:
    """Whether nothing of this endpoint's is in flight."""
    engine = endpoint.engine
    with engine.lock:
        if _owned(endpoint) or endpoint.tasks:
            return False
        if endpoint.group == 0:
            return not (engine.moving or engine.gpu.watches) and _channels_sent(engine)
        return not any(watch.link is endpoint.gpu_link for watch in engine.gpu.watches)


def _drain(endpoint: Endpoint, deadline: float) -> CommError | None:
    """Waits for the endpoint's transfers. Gives the error of one that failed meanwhile."""
    engine = endpoint.engine
    with engine.lock:
        pending = [op for op in _owned(endpoint) if not op.finished]
    if not is_quiet(endpoint):
        with engine.lock:
            _stop_wanting(endpoint)  # a peer that is draining too must not wait for this rank
        if not engine.wait(lambda: is_quiet(endpoint), deadline):
            text = f"rank {endpoint.rank}: close timed out before its sends were received."
            engine.fail_now(CommTimeout(text + situation(endpoint)))
    engine.check()
    return next((op.error for op in pending if op.error is not None), None)


def _channels_sent(engine: Engine) -> bool:
    for link in engine.links.values():
        if not link.finished:
            engine.attempt(link, reap, link.channel_sending)
    return not any(link.channel_sending and not link.finished for link in engine.links.values())


def _stop_wanting(endpoint: Endpoint) -> None:
    engine = endpoint.engine
    if endpoint.tasks:
        return  # an unfinished collective still needs its messages
    if endpoint.group:
        engine.partings.groups.setdefault(endpoint.group, Departures()).members = endpoint.members
        for rank in endpoint.members:
            engine.link_to(rank)
    else:
        engine.partings.closing = True
    for link in engine.links.values():
        engine.attempt(link, engine.matcher.drop_unwanted, link)


def leave(endpoint: Endpoint, how: str) -> None:
    """Closes a sub-group."""
    engine = endpoint.engine
    if engine.failure is not None:
        return
    lost = _drain(endpoint, monotonic() + engine.timeout)
    with engine.lock:
        engine.matcher.end_receives(lambda r: _cancel(r) if r.endpoint is endpoint else None)
        _stop_wanting(endpoint)
        for rank in endpoint.members:
            link = engine.links[rank]
            engine.attempt(
                link, link.tell, Leave(endpoint.group, endpoint.collectives, fitted(how))
            )
        engine.partings.forget_departed()
    engine.step()
    if endpoint.gpu_link is not None:
        engine.gpu.close([endpoint.gpu_link])
    if lost is not None:
        raise lost


def say_goodbye(root: Endpoint, reason: str) -> None:
    """Drains sends, tells every peer, and waits until each has taken what it needs."""
    engine = root.engine
    if engine.failure is not None:
        return
    deadline = monotonic() + engine.timeout
    engine.step()
    if engine.failure is not None and not (_sends(engine) or engine.gpu.spoilt):
        return
    lost = _drain(root, deadline)
    with engine.lock:
        engine.matcher.end_receives(_cancel)
        peers = [engine.link_to(r, greet=False) for r in range(engine.size) if r != engine.rank]
        for link in peers:
            dropped = [message.envelope.serial for message in link.unposted.values()]
            goodbye = Goodbye(
                reason, False, root.collectives, link.seen, dropped, link.channel_sent
            )
            link.say_goodbye(goodbye)
        _stop_wanting(root)

    def parted() -> bool:
        return engine.failure is not None or (not engine.moving and all(map(_parted, peers)))

    if not engine.wait(parted, deadline):
        silent = [link.rank for link in peers if not _parted(link)]
        engine.fail_now(
            CommTimeout(
                f"rank {engine.rank}: close timed out after {engine.timeout:g} s, because ranks "
                f"{silent} did not confirm that they have this rank's messages"
            )
        )
        engine.check()
    if lost is not None:
        raise lost


def _parted(link: Link) -> bool:
    return link.broken or (link.goodbye is not None and link.heard and not link.sending)


def last_words(engine: Engine) -> None:
    """After a failure, gives the peers a moment to learn its cause."""
    with engine.lock:
        engine.partings.tell_failure()
    peers = [link for link in engine.links.values() if link.rank != engine.rank]
    deadline = monotonic() + _GRACE_SECONDS
    engine.wait(lambda: all(map(_parted, peers)), deadline, despite_failure=True)


def tear_down(engine: Engine) -> None:
    """Frees the transport, or gives it up if it may still hold anything."""
    engine.gpu.shut_down()
    links = engine.links.values()
    unsettled = any(
        link.broken
        or link.channel_sending
        or (link.goodbye and link.goodbye.channel_messages != link.channel_received)
        for link in links
    )
    with engine.lock:
        if engine.failure is None and not unsettled:
            engine.backend.close()
        else:
            engine.abandon([(link.sending, link.channel_sending, link.overflow) for link in links])
            engine.backend.abort(str(engine.failure or "closed with transfers in flight"))
        engine.failure = engine.failure or UsageError("the communicator is closed")
        engine.stop_sweeping()
