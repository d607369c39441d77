# The protocol for frames: operations and their states, the posted and unexpected queues, and
# credit. Everything here runs under the engine's lock, and reads no clock.
#
# - Messages from one peer with one tag are offered to receives one at a time, in their order. A
#   receive that declines ends alone, and the message goes on to the next one, or back to its queue.
# - Each frame spends its sender's credit. An unexpected message is first *held*, and keeps that
#   credit. Once it is *admitted* to `max_buffered_bytes`, or claimed, the credit goes back. So
#   neither this rank's queues nor a transport's hidden ones grow without bound.

cpdef enum State:
    NEW
    QUEUED  # a send waits for credit, or for its arrays to come from the GPU
    POSTED  # a receive waits for a message
    MATCHED  # a receive has been offered a message, and may still refuse it
    TRANSFERRING
    DONE
    FAILED
    CANCELLED
    UNMET  # a peer's states start here
    OPEN
    CLOSING  # this rank has said goodbye, and the peer has not
    LEAVING  # the peer has said goodbye, and this rank has not
    CLOSED
    LOST

cdef int[14] MOVES  # for each state, a bit for each that may follow
for _state, _following in {
    NEW: (QUEUED, POSTED, MATCHED, TRANSFERRING, FAILED, CANCELLED),
    QUEUED: (TRANSFERRING, FAILED, CANCELLED),
    POSTED: (MATCHED, FAILED, CANCELLED),
    MATCHED: (TRANSFERRING, DONE, FAILED, CANCELLED),
    TRANSFERRING: (DONE, FAILED, CANCELLED),  # a receive is cancelled by putting its message back
    DONE: (CANCELLED,),
    UNMET: (OPEN, CLOSING, LEAVING, LOST),
    OPEN: (CLOSING, LEAVING, LOST),
    CLOSING: (CLOSED, LOST),
    LEAVING: (CLOSED, LOST),
    CLOSED: (LOST,),
}.items():
    MOVES[_state] = sum([1 << each for each in _following])

cdef enum Kind:  # of frame
    MESSAGE = 1
    NOTE  # a message of bare bytes, inside a collective
    CONTROL  # for `commlib.peers`
    LONG, PIECE, CREDIT, ASK, LOAN, PULL, SEAL, TAKEN, WANTED, ATTACHED, SWITCH

cdef enum:
    HAS_PAYLOADS = 1  # a frame's flags
    PACED = 2  # its sender would rather wait than have its payloads parked
    WINDOW = 2 << 20  # the credit that a peer starts with
    CHANNEL_WINDOW = 512 << 10
    OVERHEAD = 1024  # what a message costs of that, beyond its frame
    SLACK = 64 << 10  # arrays that add up to exactly the budget must fit, with their headers
    MAX_TAG = 0x7FFFFFFF  # higher tags number the collectives, open channels, and name each channel

cdef uint64_t FIRST_CHANNEL_TAG = <uint64_t>1 << 32

cdef packed struct Head:
    uint64_t length
    uint8_t kind, flags
    uint16_t lanes  # these and the credit go back to the frame's receiver
    uint32_t credit
    uint64_t group, tag

cdef packed struct Signal:  # a frame of the kernel's own, which a piece of bytes may follow
    Head head
    uint64_t value

cdef enum:
    HEAD = 32
    SIGNAL = 40


cdef inline int move(State* state, State to) except -1:
    if not MOVES[<int>state[0]] >> to & 1:
        return refuse_move(state[0], to)
    state[0] = to


cdef int refuse_move(State state, State to) except -1:
    raise AssertionError(f"commlib has a bug: it moved from state {state} to state {to}")


@cython.final
cdef class Line:
    """Items in order. Most lines hold one item, which costs no container."""
    cdef object first, rest

    cdef inline int append(self, item) except -1:
        if self.first is None:
            self.first = item
            return 0
        if self.rest is None:
            self.rest = OrderedDict()
        self.rest[item] = None

    cdef inline int remove(self, item) except -1:
        if item is not self.first:
            del self.rest[item]
        else:
            has_more = self.rest is not None and len(self.rest) > 0
            self.first = self.rest.popitem(False)[0] if has_more else None

    cdef int prepend(self, item) except -1:
        second, self.first = self.first, item
        if second is not None:
            self.append(second)
            self.rest.move_to_end(second, False)

    cpdef list items(self):
        return [] if self.first is None else [self.first, *(self.rest or ())]


@cython.final
cdef class Queue:
    """The receives and the messages of one peer, group and tag that wait for each other."""
    cdef readonly uint64_t group, tag
    cdef readonly Line posted, unexpected
    cdef readonly Message offered  # the messages behind this one wait for its fate

    def __cinit__(self):
        self.posted, self.unexpected = Line.__new__(Line), Line.__new__(Line)


@cython.final
cdef class Flow:
    """The credit for the frames to and from one peer. Each channel has a flow of its own."""
    cdef uint64_t tag
    cdef Py_ssize_t window, credit
    cdef Py_ssize_t owed  # what the peer may have back
    cdef Py_ssize_t held  # what it may not have back yet, as its messages are unclaimed
    cdef readonly Py_ssize_t loan  # what it was lent beyond the window
    cdef Line backlog
    cdef Send asked_for  # a send that needs more than the window

    def __cinit__(self, uint64_t tag):
        self.tag, self.backlog = tag, Line.__new__(Line)
        self.window = self.credit = CHANNEL_WINDOW if tag else WINDOW


@cython.final
cdef class Peer:
    """All that this rank knows of one other rank, or of itself as a destination."""
    cdef readonly int rank
    cdef readonly State state
    cdef public object goodbye, roll_call  # the last of each that it has sent
    cdef public bint heard, listening  # whether its hello has come; whether more frames will
    cdef public Py_ssize_t channels_opened
    cdef Flow flow
    cdef dict channel_flows, queues
    cdef Queue recent  # the one queue that is not in `queues`
    cdef Py_ssize_t unclaimed  # how many unexpected messages it has
    cdef Forecast forecast

    cdef uint64_t serial  # counts the messages with payloads that were sent to it
    cdef readonly dict sending, receiving  # those whose payloads are in flight, by serial
    cdef uint32_t busy_lanes, finished_lanes
    cdef readonly double moved_at  # when any of those last began or moved on

    cdef readonly BackendRoute backend
    cdef readonly Ring ring
    cdef Route going, coming  # each starts as the backend, and may become the ring
    cdef readonly bint attached  # whether it has mapped this rank's shared memory
    cdef readonly bint greeted
    cdef bint is_polled, is_faulty
    cdef list unsent  # frames that wait for room in the route
    cdef bytearray partial  # a long frame that is coming in
    cdef Py_ssize_t unsent_at, partial_at
    cdef Route lender  # the route that still holds the last frame
    cdef Message lent  # that frame's message

    def __cinit__(self, int rank):
        self.rank, self.state, self.flow, self.recent = rank, UNMET, Flow(0), Queue.__new__(Queue)
        self.channel_flows, self.queues, self.sending, self.receiving = {}, {}, {}, {}
        self.unsent, self.forecast = [], Forecast.__new__(Forecast)

    cdef inline Flow flow_of(self, uint64_t tag):
        if tag < FIRST_CHANNEL_TAG:
            return self.flow
        if tag not in self.channel_flows:
            self.channel_flows[tag] = Flow(tag)
        return <Flow>self.channel_flows[tag]

    cdef inline Queue queue(self, uint64_t group, uint64_t tag):
        """Finds a queue, which is valid until this peer is asked for another."""
        if self.recent.tag != tag or self.recent.group != group:
            self.turn_to(group, tag)
        return self.recent

    cdef int turn_to(self, uint64_t group, uint64_t tag) except -1:
        old = self.recent
        cdef bint in_use = old.posted.first is not None or old.unexpected.first is not None
        in_use |= old.offered is not None
        cdef Queue new = self.queues.pop((group, tag), None) if self.queues else None
        if in_use:
            self.queues[old.group, old.tag] = old
        self.recent = new if new is not None else Queue.__new__(Queue) if in_use else old
        self.recent.group, self.recent.tag = group, tag

    cpdef list all_queues(self):
        return [self.recent, *self.queues.values()]

    cpdef list flows(self):
        return [self.flow, *self.channel_flows.values()]


@cython.final
@cython.freelist(16)
cdef class Message:
    """A message that has arrived, though perhaps without its payloads. It stays undecoded."""
    cdef readonly Peer peer
    cdef readonly uint64_t group, tag, order
    cdef char* data  # the frame, which lies in its route until it has an owner
    cdef readonly object frame
    cdef readonly Py_ssize_t length
    cdef Py_ssize_t tree_end
    cdef readonly bint is_note
    cdef readonly Receive receive
    cdef bint is_credited, is_admitted

    cdef readonly uint64_t serial, stamp
    cdef Py_ssize_t host_count, gpu_count  # of payloads
    cdef Word* sizes  # the host payloads', then their addresses, and then the GPU payloads'
    cdef readonly int parts  # host and GPU payloads, as far as they are still to come
    cdef readonly list buffers  # for the host payloads, once they are on their way
    cdef readonly object room  # the GPU's memory and slot, and whatever keeps `out` alive
    cdef readonly bint is_parked
    cdef public bint may_park
    cdef double arrived
    cdef readonly Route route
    cdef Py_ssize_t payload_bytes, index, offset
    cdef list transfers
    cdef int lane
    cdef bint is_paced, is_sealed
    cdef bint is_declined  # its host payloads will never come

    @property
    def host_sizes(self):
        return [self.sizes[at].value for at in range(0 if self.is_declined else self.host_count)]

    @property
    def gpu_sizes(self):
        return [self.sizes[2 * self.host_count + at].value for at in range(self.gpu_count)]

    cpdef Py_ssize_t size(self):
        """Gives what it costs of `max_buffered_bytes`."""
        return self.length + OVERHEAD + self.payload_bytes

    cpdef int keep(self) except -1:
        """Copies the frame out of its route."""
        if self.frame is None:
            self.frame = new_bytearray(self.length)
            copy(PyByteArray_AS_STRING(self.frame), self.data, self.length)
            self.data = PyByteArray_AS_STRING(self.frame)

    cdef inline Decoder decoder(self):
        if self.is_note:
            raise ProtocolError("it sent a collective's bytes where a message's header was due")
        decoder = new_decoder(self.data, HEAD, self.tree_end)
        decoder.sizes, decoder.count_of_sizes = self.sizes, self.host_count
        return decoder

    def describe(self, bint may_import=True):
        """Gives (outline, leaves, scalars, classes, whether GPU arrays travel on the GPU)."""
        assert self.frame is not None, "a frame in its route may be read only under the lock"
        return self.decoder().description(may_import)


cdef inline Message new_message(Head* head, char* data, Py_ssize_t length, frame):
    cdef Message message = Message.__new__(Message)
    message.group, message.tag, message.is_note = head.group, head.tag, head.kind == NOTE
    message.data, message.frame, message.may_park = data, frame, True
    message.length = message.tree_end = length
    if head.flags & HAS_PAYLOADS:
        message.keep()  # it will outlive its route's loan, and no neighbour may change its sizes
        read_payloads(message, head)
    return message


cdef inline int check_size(Py_ssize_t nbytes, uint64_t tag, Py_ssize_t limit, int ranks) except -1:
    """Refuses what no sender would have sent. A collective may widen, or pass on, every message."""
    cdef double most = limit * 1.125 + 4096
    if MAX_TAG < tag < FIRST_CHANNEL_TAG - 1:
        most = (4 * most + 1e6) * ranks
    if nbytes > most:
        raise ProtocolError(f"a message of {nbytes} bytes is past max_message_bytes")


def read_frame(buffer, Py_ssize_t limit):
    """Gives the message whose frame starts this buffer, or raises ProtocolError."""
    cdef Py_ssize_t nbytes
    head = <Head*>start_of(buffer, &nbytes)
    if nbytes < HEAD or not HEAD <= head.length <= <uint64_t>nbytes or head.kind != MESSAGE:
        raise ProtocolError("a frame is not a message's, or is shorter than it says")
    message = new_message(head, <char*>head, head.length, buffer)
    check_size(message.tree_end + message.payload_bytes, 0, limit, 1)
    return message


# Sending.

cdef inline object refusal_of(Engine engine, Send send):
    reason = departure(engine, send.group, send.peer)
    if reason is not None:
        return blaming(send, send.peer, f"cannot send, as {reason}")
    if send.slot is not None and engine.link_failure is not None:
        return repeat(engine, send.group.error_like, (engine.link_failure,))


cdef int submit(Engine engine, Send send, Encoder encoder) except -1:
    """Starts a send whose frame was written in its route, or else queues it."""
    peer, flow = send.peer, send.peer.flow_of(send.tag)
    if engine.failure is not None:
        return 0
    error = refusal_of(engine, send)
    if error is not None:
        return finish(send, FAILED, error)
    if encoder is not None and encoder.spare is None:
        return start_send(engine, send, flow, encoder.start, encoder.size)
    move(&send.state, QUEUED)
    flow.backlog.append(send)
    engine.unfinished[send] = None
    if encoder is None and not send.blocking:
        engine.deferred[send] = None
    advance_flow(engine, peer, flow)


cdef int advance_flow(Engine engine, Peer peer, Flow flow) except -1:
    """Starts the queued sends that can start. A frame within the window may overdraw the credit."""
    cdef Send send
    while flow.backlog.first is not None:
        send = <Send>flow.backlog.first
        if send.frame is None or flow.credit <= 0:
            return 0
        cost = len(send.frame) + OVERHEAD
        if cost > flow.window and cost > flow.credit:
            if flow.asked_for is not send:
                flow.asked_for = send
                signal(engine, peer, ASK, cost, send.group.id, send.tag)
            return 0
        unqueue(engine, send, flow)
        start_send(engine, send, flow, PyByteArray_AS_STRING(send.frame), len(send.frame))


cdef int unqueue(Engine engine, Send send, Flow flow) except -1:
    flow.backlog.remove(send)
    del engine.unfinished[send]
    if flow.asked_for is send:
        flow.asked_for = None


cdef int start_send(Engine engine, Send send, Flow flow, char* frame, Py_ssize_t size) except -1:
    peer = send.peer
    move(&send.state, TRANSFERRING)
    flow.credit -= size + OVERHEAD
    repay(peer, flow, <Head*>frame)
    if (<Head*>frame).flags & HAS_PAYLOADS:
        announce(engine, send, frame + size)
    if send.frame is None:
        peer.going.commit(size)
    else:
        write_frame(engine, peer, send.frame)
        send.frame = None
    send.group.messages_sent += 1
    send.group.bytes_sent += send.nbytes
    if send.serial:
        offer_payloads(engine, send)
    elif peer.is_faulty:  # losing the peer will fail the sends that are listed here
        peer.sending[send] = send
    else:
        finish(send, DONE, None)


cdef inline void repay(Peer peer, Flow flow, Head* head) noexcept:
    """Gives credit and lanes back, in a frame that is going to the peer."""
    head.credit = min(max(flow.owed, 0), 1 << 30)
    flow.owed -= head.credit
    head.lanes, peer.finished_lanes = peer.finished_lanes, 0


cdef int not_received(Send send, reason) except -1:
    if not send.finished:
        finish(send, FAILED, blaming(send, send.peer, f"the message was not received, as {reason}"))


# The budget.

cdef inline bint fits(Engine engine, Py_ssize_t nbytes) noexcept:
    return nbytes - SLACK <= engine.budget - engine.buffered


cdef int hold(Engine engine, Message message) except -1:
    if message.is_admitted:
        return 0
    if message.is_credited or (not message.parts and fits(engine, message.size())):
        return admit(engine, message)
    engine.held[message] = None
    settle(engine, message.peer, message.peer.flow_of(message.tag))


cdef int admit(Engine engine, Message message) except -1:
    message.is_admitted = True
    engine.buffered += message.size()
    give_credit(engine, message)


cdef inline int let_go(Engine engine, Message message) except -1:
    """Takes a message that has been claimed or discarded off the budget."""
    if message.is_admitted:
        message.is_admitted = False
        engine.buffered -= message.size()
    give_credit(engine, message)


cdef inline int give_credit(Engine engine, Message message) except -1:
    if not message.is_credited:
        message.is_credited = True
        if engine.held:
            engine.held.pop(message, None)
        flow = message.peer.flow_of(message.tag)
        flow.held -= message.length + OVERHEAD
        flow.owed += message.length + OVERHEAD
        settle(engine, message.peer, flow)


cdef inline int settle(Engine engine, Peer peer, Flow flow) except -1:
    """Returns credit that has found no frame to ride on: much at a time, or to a peer with none."""
    while peer.state == OPEN and flow.owed > 0 and (
            2 * flow.owed >= flow.window or flow.owed + flow.held >= flow.window):
        signal(engine, peer, CREDIT, 0, 0, flow.tag)


# Receiving.

cdef int post(Engine engine, Receive receive, _) except -1:
    cdef Peer peer = receive.peer
    group = receive.group
    if engine.failure is not None:
        return 0
    if is_closing(engine, group.id):
        return finish(receive, FAILED, repeat(engine, group.closed_before, (receive,)))
    if peer is None and group.unreported:
        peer = group.unreported.pop(0)
        return finish(receive, FAILED, blaming(receive, peer, peer.goodbye.reason))
    if peer is None and engine.senders:
        peer = oldest_sender(engine, group.id, receive.tag)
    if peer is not None:
        queue = peer.queue(group.id, receive.tag)
        if queue.unexpected.first is not None and queue.offered is None:
            return offer(engine, queue, dequeue(engine, peer, queue), receive)
    error = why_no_message(engine, receive) if engine.gone or engine.notices else None
    if error is not None:
        return finish(receive, FAILED, error)
    engine.order += 1
    receive.order = engine.order
    move(&receive.state, POSTED)
    engine.posted_any += receive.from_any
    owner = engine.anyone if receive.from_any else peer
    owner.queue(group.id, receive.tag).posted.append(receive)


cdef Peer oldest_sender(Engine engine, uint64_t group, uint64_t tag):
    cdef Message oldest = None, message
    cdef Peer peer
    for peer in engine.senders:
        queue = peer.queue(group, tag)
        message = <Message>queue.unexpected.first
        if message is not None and queue.offered is None:
            oldest = message if oldest is None or message.order < oldest.order else oldest
    return None if oldest is None else oldest.peer


cdef int arrive(Engine engine, Peer peer, Message message) except -1:
    flow = peer.flow_of(message.tag)
    engine.order += 1
    message.peer, message.order = peer, engine.order
    if message.serial:
        await_payloads(engine, message)
    flow.held += message.length + OVERHEAD
    engine.buffered -= flow.loan
    flow.loan = 0
    if engine.asks:
        engine.asks.pop(flow, None)  # the send that asked was cancelled
    if is_broken(engine, message.group, message.tag):
        return discard(engine, message)  # even if it is awaited, as earlier ones have gone
    queue = peer.queue(message.group, message.tag)
    receive = next_receive(engine, queue) if queue.offered is None else None
    if receive is not None:
        offer(engine, queue, message, receive)
    elif is_wanted(engine, peer, queue):
        enqueue(engine, queue, message, False)
    else:
        discard(engine, message)


cdef inline Receive next_receive(Engine engine, Queue queue):
    """Removes and gives the earliest receive that a message in this queue would match."""
    cdef Receive receive = <Receive>queue.posted.first, other
    if engine.posted_any:
        anyone = engine.anyone.queue(queue.group, queue.tag)
        other = <Receive>anyone.posted.first
        if other is not None and (receive is None or other.order < receive.order):
            receive, queue = other, anyone
            engine.posted_any -= 1
    if receive is not None:
        queue.posted.remove(receive)
    return receive


cdef inline int offer(Engine engine, Queue queue, Message message, Receive receive) except -1:
    queue.offered, message.receive = message, receive
    receive.message, receive.peer = message, message.peer
    move(&receive.state, MATCHED)
    if not (receive.blocking or receive.waiters):
        engine.deferred[receive] = None


cdef inline int undefer(Engine engine, Operation operation) except -1:
    if engine.deferred:
        engine.deferred.pop(operation, None)


cdef int enqueue(Engine engine, Queue queue, Message message, bint is_back) except -1:
    """Has a message wait. One that comes back takes its old place, whatever else has come back."""
    line, earlier = queue.unexpected, []
    while is_back and line.first is not None and (<Message>line.first).order < message.order:
        earlier.append(line.first)
        line.remove(line.first)
    if is_back:
        line.prepend(message)
    else:
        line.append(message)
    while earlier:
        line.prepend(earlier.pop())
    message.peer.unclaimed += 1
    if message.peer.unclaimed == 1:
        engine.senders[message.peer] = None
    hold(engine, message)


cdef Message dequeue(Engine engine, Peer peer, Queue queue, Message message=None):
    message = <Message>queue.unexpected.first if message is None else message
    queue.unexpected.remove(message)
    peer.unclaimed -= 1
    if not peer.unclaimed:
        del engine.senders[peer]
    return message


cdef int accept(Engine engine, Receive receive, Message message) except -1:
    """Has a receive claim the message that it was offered, unless it was cancelled meanwhile."""
    if not is_offered(engine, receive, message):
        return 0
    queue = message.peer.queue(message.group, message.tag)
    queue.offered = None
    receive.group.messages_received += 1
    receive.group.bytes_received += receive.nbytes
    let_go(engine, message)
    if message.parts:
        move(&receive.state, TRANSFERRING)
        if message.buffers is None:
            take_payloads(engine, message, receive.buffers, receive.room)
    else:
        message.receive = None
        finish(receive, DONE, None)
    receive.buffers = receive.room = None
    match(engine, message.peer, queue)


cdef inline bint is_offered(Engine engine, Receive receive, Message message) except -1:
    if receive.state != MATCHED or receive.message is not message:
        return False
    if not receive.blocking:
        undefer(engine, receive)
    return not engine.is_torn


cdef int decline(Engine engine, Receive receive, State state, error) except -1:
    """Ends a receive. Any message that it has goes to the next receive, or back to its queue."""
    message = receive.message
    if message is None:
        owner = engine.anyone if receive.from_any else receive.peer
        owner.queue(receive.group.id, receive.tag).posted.remove(receive)
        engine.posted_any -= receive.from_any
    elif receive.state != MATCHED:
        receive.group.messages_received -= 1
        receive.group.bytes_received -= receive.nbytes
    engine.deferred.pop(receive, None)
    finish(receive, state, error)
    if message is not None:
        queue = message.peer.queue(message.group, message.tag)
        if queue.offered is message:
            queue.offered = None
        receive.message = message.receive = receive.value = receive.buffers = None
        enqueue(engine, queue, message, True)
        match(engine, message.peer, queue)


cdef inline int match(Engine engine, Peer peer, Queue queue) except -1:
    """Goes on after an offer, with the next message and the next receive."""
    if queue.offered is not None:
        return 0
    if queue.unexpected.first is not None:
        receive = next_receive(engine, queue)
        if receive is not None:
            return offer(engine, queue, dequeue(engine, peer, queue), receive)
    if engine.gone or engine.notices or engine.closing or engine.broken:
        review(engine, peer, queue)


cdef int withdraw(Engine engine, Operation operation, error) except -1:
    """Cancels an operation of which nothing has been sent or consumed. Gives 0 if too late."""
    if engine.is_torn:
        return 0
    if operation.state == NEW:
        finish(operation, CANCELLED, error)
    elif operation.state == QUEUED:
        flow = operation.peer.flow_of(operation.tag)
        unqueue(engine, operation, flow)
        engine.deferred.pop(operation, None)
        finish(operation, CANCELLED, error)
        advance_flow(engine, operation.peer, flow)
    elif operation.state == POSTED or operation.state == MATCHED:
        decline(engine, operation, CANCELLED, error)
    return operation.state == CANCELLED


cdef int finish(Operation operation, State state, error) except -1:
    engine = operation.group.engine
    move(&operation.state, state)
    operation.error, operation.finished = error, True
    engine.ended += 1
    engine.progress += 1
    if operation.fills_out and state == DONE:
        engine.deferred[operation] = None
    if operation.observers is not None:
        for observer in operation.observers:
            repeat(engine, observer, (operation,))


# What follows from a rank's closing. `commlib.peers` keeps the engine's lists of who has.

cdef inline object departure(Engine engine, Group group, Peer peer):
    """Says why a peer takes no further part in a group, or gives None if it does."""
    if engine.notices and peer.rank in engine.notices.get(group.id, ()):
        return f"rank {group.rank_of(peer.rank)} {engine.notices[group.id][peer.rank].how}"
    return None if peer.goodbye is None else peer.goodbye.reason


cdef inline bint is_closing(Engine engine, uint64_t group) except -1:
    return len(engine.closing) > 0 and (group in engine.closing or 0 in engine.closing)


cdef inline bint is_broken(Engine engine, uint64_t group, uint64_t tag) except -1:
    """True for the tag of a collective that its members have given up."""
    if not (engine.broken and MAX_TAG < tag < FIRST_CHANNEL_TAG - 1 and group in engine.broken):
        return False
    return tag - MAX_TAG - 1 >= engine.broken[group].first


cdef bint is_awaited(Engine engine, Queue queue) except -1:
    anyone = engine.anyone.queue(queue.group, queue.tag)
    return queue.posted.first is not None or anyone.posted.first is not None


cdef bint is_wanted(Engine engine, Peer peer, Queue queue) except -1:
    if is_broken(engine, queue.group, queue.tag):
        return False
    # A peer must hear this rank's goodbye first, or it would think its message received.
    return not is_closing(engine, queue.group) or peer.state == CLOSING or is_awaited(engine, queue)


cdef object why_no_message(Engine engine, Receive receive):
    """Gives the error for a receive whose message can no longer come, or None."""
    cdef Peer peer = receive.peer
    cdef Send send
    group = receive.group
    if not (engine.gone or engine.notices):
        return None
    if peer is not None:
        reason = departure(engine, group, peer)
        if reason is None or peer.queue(group.id, receive.tag).offered is not None:
            return None
        return blaming(receive, peer, f"no message will come, as {reason}")
    left = engine.notices.get(group.id, ())
    if group.size == 1 or len(engine.gone) + len(left) < group.size - 1:
        return None
    for rank in group.members:
        if not (rank == engine.rank or rank in engine.gone or rank in left):
            return None
    for peer in engine.peers.values():
        if peer.queue(group.id, receive.tag).offered is not None:
            return None
    for send in engine.own.flow.backlog.items():
        if send.group is group and send.tag == receive.tag:
            return None
    how = "closed" + " or is lost" * bool(engine.lost)
    for rank in [rank for rank in left if left[rank].how.startswith("aborted")][:1]:
        how = f"gone, and rank {group.rank_of(rank)} {left[rank].how}"
    return blaming(receive, None, f"no message will come, as every other rank has {how}")


cdef int review(Engine engine, Peer peer, Queue queue) except -1:
    """Discards messages that nobody can claim, and fails receives that wait in vain."""
    cdef Line line
    group, tag = queue.group, queue.tag
    if queue.unexpected.first is not None and not is_wanted(engine, peer, queue):
        while queue.unexpected.first is not None:
            discard(engine, dequeue(engine, peer, queue))
    for line in (queue.posted, engine.anyone.queue(group, tag).posted):
        while line.first is not None:
            error = why_no_message(engine, line.first)
            if error is None:
                break
            decline(engine, line.first, FAILED, error)


cdef object blaming(Operation operation, Peer peer, text):
    rank = None if peer is None else operation.group.rank_of(peer.rank)
    return repeat(operation.group.engine, peer_error, (operation, text, rank))


def peer_error(operation, text, rank):
    return PeerError(f"{operation}: {text}", rank=rank)
