# The protocol for payloads: the arrays over 64 KiB, and the GPU arrays, that follow a frame.
#
# - Over shared memory, the frame says where its payloads lie, and the receiver copies them.
# - Over a backend, a few messages' payloads are posted at once, each on a lane of its own, so that
#   the receiver can take them in any order. The rest wait until the receiver *pulls* them, and
#   share one lane in the order of the pulls. A *seal* follows once the backend has read them. A
#   sender that gives up sends no seal, so what it then writes to its arrays is never handed over.
# - Payloads that stay unclaimed are *parked* in a buffer, if they fit the budget. Those that nobody
#   can claim any more are discarded, so that their send ends.

cdef enum:
    FRAME_LANE, HELLO_LANE, PULL_LANE, FIRST_OWN_LANE
    OWN_LANES = 16  # for each peer, and also the most that are in use to all peers

cdef packed struct Trailer:  # ends a frame, after the payloads' sizes and addresses
    uint64_t serial, stamp, lane, host, gpu


cdef int write_payloads(Encoder encoder, gpu_sizes) except -1:
    """Ends a frame with the list of its payloads, if it has any."""
    cdef Py_ssize_t nbytes, count = 0 if encoder.payloads is None else len(encoder.payloads)
    if count or gpu_sizes:
        sizes = <Word*>encoder.take(16 * count)  # and then the addresses, for `announce`
        for at in range(count):
            start_of(encoder.payloads[at], &nbytes)
            sizes[at].value, sizes[count + at].value = nbytes, 0
        for size in gpu_sizes:
            (<Word*>encoder.take(8)).value = size
        trailer = Trailer(1, len(gpu_sizes) > 0, PULL_LANE, count, len(gpu_sizes))
        (<Trailer*>encoder.take(sizeof(Trailer)))[0] = trailer
        (<Head*>encoder.start).flags |= HAS_PAYLOADS


cdef int read_payloads(Message message, Head* head) except -1:
    cdef Py_ssize_t words = (message.length - HEAD - <Py_ssize_t>sizeof(Trailer)) // 8
    if message.length < HEAD + <Py_ssize_t>sizeof(Trailer) or message.is_note:
        raise ProtocolError("a frame lacks its list of payloads")
    cdef Trailer trailer = (<Trailer*>(message.data + message.length))[-1]
    if not (trailer.serial and PULL_LANE <= trailer.lane < FIRST_OWN_LANE + OWN_LANES
            and max(trailer.host, trailer.gpu) <= <uint64_t>words
            and 0 < 2 * trailer.host + trailer.gpu <= <uint64_t>words
            and (trailer.gpu > 0) == (trailer.stamp > 0)):
        raise ProtocolError("a frame's list of payloads is not valid")
    message.tree_end -= sizeof(Trailer) + 8 * (2 * trailer.host + trailer.gpu)
    message.serial, message.stamp, message.lane = trailer.serial, trailer.stamp, trailer.lane
    message.parts, message.is_paced = (trailer.host > 0) + (trailer.gpu > 0), head.flags & PACED
    message.sizes = <Word*>(message.data + message.tree_end)
    message.host_count, message.gpu_count = trailer.host, trailer.gpu
    for at in range(message.host_count + message.gpu_count):
        size = message.sizes[at if at < message.host_count else at + message.host_count].value
        if not 0 < size < VAST - message.payload_bytes:
            raise ProtocolError("a payload's size is not valid")
        message.payload_bytes += size


# The sender's side.

cdef int announce(Engine engine, Send send, char* frame_end) except -1:
    """Numbers a send that has payloads, and tells the receiver in its frame how to get them."""
    cdef Py_ssize_t nbytes, total = 0
    peer, trailer = send.peer, <Trailer*>frame_end - 1
    peer.serial += 1
    send.serial, send.route, send.lane = peer.serial, peer.going, PULL_LANE
    peer.sending[send.serial] = send
    engine.unfinished[send] = None
    if send.slot is not None:
        send.on_link, send.slot.owner = True, send
        trailer.stamp = engine.gpu_order.propose(send.slot, peer, send.serial)
    if send.payloads is not None:
        send.on_host, addresses = True, <Word*>trailer - trailer.gpu - trailer.host
        for at in range(len(send.payloads)):
            data = start_of(send.payloads[at], &nbytes)
            addresses[at].value = <size_t>data if send.route.is_shared else 0
            total += nbytes
        if not send.route.is_shared and engine.unpulled < OWN_LANES and total < engine.pull_from:
            take_lane(engine, send)
    trailer.serial, trailer.lane = send.serial, send.lane


cdef void take_lane(Engine engine, Send send) noexcept:
    for lane in range(OWN_LANES):
        if not send.peer.busy_lanes >> lane & 1:
            send.peer.busy_lanes |= 1 << lane
            send.lane = FIRST_OWN_LANE + lane
            engine.unpulled += 1
            return


cdef int offer_payloads(Engine engine, Send send) except -1:
    if not send.on_host:
        await_gpu(engine, send)
    elif send.lane != PULL_LANE:
        send.peer.backend.send_payloads(send)


cdef int hear_of_payloads(
    Engine engine, Peer peer, int kind, uint64_t serial, uint64_t index
) except -1:
    """Acts on a receiver's PULL, TAKEN or WANTED."""
    cdef Send send = peer.sending.get(serial)
    if send is None or not send.on_host or send.lane != PULL_LANE or send.is_moving:
        raise ProtocolError("it asked for payloads that were never announced")
    if kind == TAKEN:
        return part_sent(engine, send, True)
    if send.route.is_shared != (kind == WANTED) or index >= <uint64_t>len(send.payloads):
        raise ProtocolError("it asked for payloads in a way that was never offered")
    send.index = index
    send.route.send_payloads(send)


cdef int part_sent(Engine engine, Send send, bint on_host) except -1:
    if on_host:
        engine.unpulled -= send.lane != PULL_LANE
        send.on_host, send.payloads = False, None
    else:
        send.on_link, send.slot.owner = False, None
    engine.progress += 1
    if send.on_host:
        return 0
    if send.on_link:
        return await_gpu(engine, send)
    del send.peer.sending[send.serial], engine.unfinished[send]
    if not send.finished:
        finish(send, DONE, None)
    if send.slot is not None:
        engine.snapshots.pop(send, None)
        await_gpu(engine, None)


cdef int await_gpu(Engine engine, Send send) except -1:
    """Ends the blocking sends that wait only for the GPU, unless too many of their copies wait."""
    if send is not None and send.blocking:
        engine.snapshots[send] = None
    if engine.gpu_order.unsent_bytes <= engine.budget:
        for send in engine.snapshots:
            if not send.finished:
                finish(send, DONE, None)
        engine.snapshots.clear()


cdef int end_sends(Engine engine, Peer peer, reason) except -1:
    """Fails the sends that a peer has not taken on the host, as it has said goodbye or is lost.

    A peer says goodbye only after the seal of every payload that it wanted.
    """
    cdef Flow flow
    cdef Send send
    cdef bint is_lost = peer.state == LOST
    for flow in peer.flows():
        for send in flow.backlog.items():
            unqueue(engine, send, flow)
            not_received(send, reason)
    for send in list(peer.sending.values()):
        if send.on_host or is_lost:
            not_received(send, reason)
        if send.on_host and (is_lost or not send.is_moving or send.route.is_shared):
            part_sent(engine, send, True)
        if send.on_link and is_lost:
            part_sent(engine, send, False)
    if peer.ring is not None:
        peer.ring.outgoing.clear()
    if is_lost:
        peer.sending.clear()


# The receiver's side.

cdef int await_payloads(Engine engine, Message message) except -1:
    peer = message.peer
    message.route, message.arrived = peer.coming, engine.now()
    if message.serial in peer.receiving or (peer.coming.is_shared and message.lane != PULL_LANE):
        raise ProtocolError("it announced payloads twice, or on the wrong route")
    peer.receiving[message.serial] = message


cdef int take_payloads(Engine engine, Message message, list buffers, room) except -1:
    peer = message.peer
    message.buffers, message.room, peer.moved_at = buffers or [], room, engine.now()
    if message.is_declined or not message.host_count:
        pass
    elif message.lane != PULL_LANE or peer.state == OPEN:
        message.route.receive_payloads(message)
    elif message.receive is None:
        part_received(engine, message)  # the ranks are parting, so these will never be sent
    else:
        raise ProtocolError("it closed before it had sent a message's payloads")
    if not message.gpu_count:
        pass
    elif room.slot is None or peer.state != OPEN or engine.link_failure is not None:
        part_received(engine, message)  # a receive raises the link's failure as it delivers
    else:
        room.slot.owner = message
        engine.gpu_order.accept(room.slot, peer, message.serial, message.stamp)


cdef int part_received(Engine engine, Message message) except -1:
    message.parts -= 1
    engine.progress += 1
    if not message.parts:
        del message.peer.receiving[message.serial]
        receive = message.receive
        if receive is not None and receive.state == TRANSFERRING:
            message.receive = None
            finish(receive, DONE, None)


cdef int discard(Engine engine, Message message) except -1:
    let_go(engine, message)
    message.is_sealed = True  # nobody will read its payloads
    if not message.parts or message.buffers is not None:
        return 0
    if message.host_count and not message.is_declined and message.lane == PULL_LANE:
        signal(engine, message.peer, TAKEN, message.serial)
        message.is_declined = True
        part_received(engine, message)
    if message.parts:
        engine.discards[message] = None


cdef list due_to_park(Engine engine):
    """Lends and admits what it can, and lists the messages that now need memory for payloads."""
    cdef Message message
    cdef Flow flow
    cdef Peer peer
    cdef Py_ssize_t planned = 0, cost
    now, due = engine.now(), list(engine.discards)
    for flow, (peer, group, tag, cost) in list(engine.asks.items()):
        queue = peer.queue(group, tag)
        if fits(engine, cost) or is_awaited(engine, queue) or not is_wanted(engine, peer, queue):
            del engine.asks[flow]
            flow.loan, flow.owed = flow.loan + cost, flow.owed - cost
            engine.buffered += cost
            signal(engine, peer, LOAN, cost, 0, flow.tag)
    cdef bint is_stalled = engine.waiters > 0
    for peer in engine.polled:
        is_stalled &= not (peer.coming.incoming or peer.backend.incoming)
    for message in list(engine.held):
        if message.receive is not None or message.peer.state == CLOSING:
            continue
        if not message.parts:
            if fits(engine, planned + message.size()):
                admit(engine, message)
        elif message.peer.goodbye is not None:
            due.append(message)  # only the transport holds its payloads, and is about to go
        elif now - message.arrived >= patience(message, is_stalled):
            if message.may_park and fits(engine, planned + message.size()):
                planned += message.size()
                due.append(message)
            elif message.stamp:
                engine.gpu_order.decline(message.peer, message.serial)
    return due


cdef double patience(Message message, bint is_stalled) except -1:
    """Parking costs a copy, so a receive that may be about to come gets that copy's time."""
    if message.is_paced:
        return 0.5
    cdef double seconds = 0.002 + sum(message.host_sizes) / 1e9
    return min(seconds, 0.01) if is_stalled else seconds


cdef int park(Engine engine, Message message, tuple memory) except -1:
    """Takes a message's payloads into (buffers, room), unless it was claimed meanwhile."""
    buffers, room, is_scratch = memory
    waiting = engine.discards if is_scratch else engine.held
    if engine.failure is not None or message not in waiting:
        return 0
    if is_scratch:
        del engine.discards[message]
    elif message.receive is not None or message.peer.state == CLOSING:
        return 0
    elif fits(engine, message.size()) or message.peer.goodbye is not None:
        admit(engine, message)
    else:
        return 0
    message.is_parked = True
    take_payloads(engine, message, buffers, room)


cdef list drop_partial(Engine engine, Peer peer, reason):
    """Drops a lost peer's partial messages, and those behind them. Lists the receives that fail."""
    cdef Message message, later
    cdef Flow flow
    failed = []
    for message in list(peer.receiving.values()):
        queue, receive = peer.queue(message.group, message.tag), message.receive
        if queue.offered is message:
            queue.offered = None
        if receive is not None:
            finish(receive, FAILED, blaming(receive, peer, f"the message broke off, as {reason}"))
            failed.append(receive)
        if message.room is not None and message.room.slot is not None:
            message.room.slot.owner = None
        engine.discards.pop(message, None)
        let_go(engine, message)
        for later in queue.unexpected.items():
            if later.order >= message.order:
                let_go(engine, dequeue(engine, peer, queue, later))
    peer.receiving.clear()
    for flow in peer.flows():
        engine.asks.pop(flow, None)
        engine.buffered, flow.loan = engine.buffered - flow.loan, 0
    return failed
