# The engine: one for each rank, shared by a communicator and its sub-groups.
#
# One lock guards the protocol's state and the transport. Whoever waits drives the engine, and a
# background thread does so when nobody waits. The user's code, and imports, run outside the lock.
#
# Compiled code runs no signal handler, so signals come in only in the wait loop and in Python
# code. `repeat` defers those that come in Python code under the lock. Any other exception in
# mid-change *tears* the engine: its state cannot be trusted, so the communicator fails.

cdef enum:
    ANY_SOURCE = -1
    HELLO_BYTES = 32 << 10
    FRAMES_PER_POLL = 64  # from one peer

ctypedef int (*Change)(Engine, object, object) except -1
ctypedef int (*UncheckedChange)(Engine, object, object) noexcept


@cython.final
cdef class Lock:
    """The GIL guards these fields, so only a thread that must wait touches the system's lock."""
    cdef PyThread_type_lock gate
    cdef long owner
    cdef int depth, users

    def __cinit__(self):
        self.gate = PyThread_allocate_lock()
        if self.gate == NULL:
            raise MemoryError
        PyThread_acquire_lock(self.gate, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.gate != NULL:
            PyThread_free_lock(self.gate)

    cdef inline void acquire(self) noexcept:
        thread = this_thread()
        if self.owner != thread:
            self.users += 1
            if self.users > 1:
                with nogil:
                    PyThread_acquire_lock(self.gate, WAIT_LOCK)
            self.owner = thread
        self.depth += 1

    cdef inline void release(self) noexcept:
        self.depth -= 1
        if not self.depth:
            self.owner = 0
            self.users -= 1
            if self.users:
                PyThread_release_lock(self.gate)


cdef Lock ONE_AT_A_TIME = Lock()  # a transport that is not thread-safe is so for the whole process


cdef class Engine:
    """`commlib.runtime.engine` completes this class with the steps that are rare."""
    cdef public object backend, membership, gpu, gpu_order, alarm, nudge, greeting
    cdef public object failure, link_failure  # of the communicator; of its GPU transfers alone
    cdef readonly int rank, size, waiters
    cdef readonly bint threaded, isolates, wakes, is_torn
    cdef public bint gpu_in_use, handed_over, dozing
    cdef public double timeout, busy_until, clock_offset
    cdef public Py_ssize_t limit, filling  # while that is not 0, every `out` is filled at once
    cdef readonly Py_ssize_t budget, buffered, calls, polls, progress, ended
    cdef readonly Peer own, anyone  # the latter holds the receives from any rank
    cdef readonly dict peers, senders, unanswered  # all; with unexpected messages; leaving
    cdef readonly dict held, discards, asks  # messages and flows that wait for memory
    cdef readonly dict unfinished  # sends that are queued, or have payloads in flight
    cdef dict snapshots  # those that wait only for the GPU, and whose callers wait for them
    cdef readonly dict deferred  # operations with work due, for which no caller stays
    cdef readonly dict gone, notices, closing, broken  # see `commlib.peers`
    cdef readonly dict awaited  # operations that asyncio tasks wait for, by their observers
    cdef readonly set lost, natives  # ranks; the backend's own collectives that are running
    cdef readonly list still_lent  # messages whose buffers a neighbour may yet write to
    cdef public Region bell

    cdef Lock lock
    cdef object isend, irecv, interrupt
    cdef object make_send, make_receive, start_frame, frame_has_ended, free_frame, leave_frame
    cdef object take_landed
    cdef long watcher  # a thread that looks for frames in their buffers, and asks no backend
    cdef bint is_restartable, spins_little, talks_to_itself
    cdef bint has_put_off  # a fault or an interrupt, until the end of the present change
    cdef list polled, faults, abandoned
    cdef dict hellos  # by source: a buffer, and its receive if that is posted
    cdef int depth, unheard, unpulled, sleepers
    cdef Py_ssize_t pull_from, posted_any, progress_before
    cdef uint64_t order
    cdef double next_watch, next_parking, next_asking

    def __init__(self, backend, double timeout, limit, budget, bint isolates, bint watches):
        """A rank that `watches` keeps a receive posted for each peer, which raises if that dies."""
        self.backend, self.isend, self.irecv = backend, backend.isend, backend.irecv
        self.rank, self.size, self.timeout = backend.rank, backend.world_size, timeout
        self.limit, self.budget, self.isolates = min(limit, VAST), min(budget, VAST), isolates
        self.threaded = getattr(backend, "thread_safe", True)
        self.wakes = getattr(backend, "idle_wakes", False)
        self.pull_from = min(getattr(backend, "pull_from", VAST), VAST)
        self.is_restartable = all([
            hasattr(call, "is_restartable") and not hasattr(call, "__wrapped__")
            for call in (self.isend, self.irecv)])
        bare = getattr(backend, "bare_calls", None) if self.is_restartable else None
        self.take_landed = getattr(backend, "take_landed", None) if self.is_restartable else None
        calls = bare or (self.isend, self.irecv, None, IS_DONE, None, None)
        self.make_send, self.make_receive, self.start_frame = calls[:3]
        self.frame_has_ended, self.free_frame, self.leave_frame = calls[3:]
        self.lock = Lock() if self.threaded else ONE_AT_A_TIME
        self.senders, self.unanswered, self.held, self.discards, self.asks = {}, {}, {}, {}, {}
        self.unfinished, self.snapshots, self.deferred, self.peers = {}, {}, {}, {}
        self.awaited, self.natives = {}, set()
        self.gone, self.notices, self.closing, self.broken, self.lost = {}, {}, {}, {}, set()
        self.faults, self.abandoned, self.still_lent, self.polled = [], [], [], []
        others = [rank for rank in range(self.size) if rank != self.rank]
        self.unheard = len(others)
        self.hellos = {source: [memoryview(new_bytearray(HELLO_BYTES)), None]
                       for source in (others if watches or not others else [ANY_SOURCE])}
        self.own, self.anyone, memory = self.peer(self.rank), Peer(-1), Region(-1, 0, RING_BYTES)
        self.attach(self.own, Ring(memory, memory, None, None))
        self.own.going = self.own.coming = self.own.ring
        self.own.state = OPEN
        self.own.heard = self.own.listening = self.own.greeted = self.own.is_polled = True

    cdef inline double now(self) noexcept:
        return monotonic() + self.clock_offset

    cpdef int check_thread(self) except -1:
        if not self.threaded and hasattr(self.backend, "check_thread"):
            self.backend.check_thread()

    cpdef wake(self):
        """Has the background thread take over soon, as a call is leaving work behind."""
        self.handed_over = True
        if self.dozing:
            self.dozing = False
            self.alarm.put(None)
        elif self.sleepers:
            ring_bell(self.bell)

    def notify(self):
        """Ends any sleep, as a transfer of the backend's has ended. It needs no lock."""
        self.progress += 1
        if self.sleepers:
            ring_bell(self.bell)

    def change(self, function, *arguments):
        """Runs Python code that changes the protocol's state, under the lock."""
        enter(self)
        try:
            return function(*arguments)
        except BaseException as error:
            tear(self, error)
            raise
        finally:
            leave(self)

    def locked(self, function, *arguments):
        """Runs Python code under the lock that leaves the state whole wherever it is cut short."""
        enter(self)
        try:
            return function(*arguments)
        finally:
            leave(self)

    def step(self, bint may_block, bint may_poll=True):
        """Makes one round of progress. True if anything moved."""
        self.check_thread()
        progress = self.progress
        if may_poll:
            poll(self, None, True)
        if self.deferred:
            work(self, may_block)
        return progress != self.progress

    def pause(self, Py_ssize_t progress, double quiet, double most):
        pause(self, progress, quiet, most, self.will_be_woken())

    cpdef bint will_be_woken(self) except -1:
        """True if whatever is under way will end a sleep, so that nobody needs to poll for it."""
        cdef Peer peer
        if self.wakes or self.bell is None or self.natives or self.gpu_in_use:
            return self.wakes
        for peer in self.polled:
            if peer.state != OPEN or not (peer.coming.is_shared and peer.going.is_shared):
                return False
            if peer.backend.sending or peer.backend.outgoing or peer.backend.incoming:
                return False
        return len(self.polled) > 0

    def is_moving(self):
        """True if frames or payloads are on their way that this rank should help along."""
        cdef Peer peer
        for peer in self.polled:
            if peer.unsent or peer.sending or peer.coming.incoming or peer.backend.incoming:
                return True
        return False

    # `commlib.peers` and `commlib.gpu` call the rest under the lock.

    cpdef Peer peer(self, int rank):
        cdef Peer peer = self.peers.get(rank)
        cdef BackendRoute route
        if peer is None:
            peer, route = Peer(rank), BackendRoute()
            route.engine, route.peer, route.longest = self, peer, FRAME_BYTES
            route.sending, route.pulled = [], []
            peer.backend = peer.going = peer.coming = route
            self.peers[rank] = peer
        return peer

    cpdef Peer contact(self, int rank):
        """Gives the peer, and greets it if this is the first contact."""
        peer = self.peer(rank)
        if peer.state == UNMET:
            change(self, greet, peer, self.greeting)
        return peer

    def listen(self, Peer peer not None):
        """Greets a peer whose hello has come, and reads its frames from now on."""
        self.contact(peer.rank)
        peer.listening = peer.goodbye is None and peer.state != LOST

    def sweep(self):
        change(self, poll_all, None, False)

    def attach(self, Peer peer not None, Ring ring not None):
        """Notes that this rank has mapped a peer's shared memory."""
        ring.engine, ring.peer, peer.ring = self, peer, ring
        if peer.state == OPEN:
            change(self, <Change>tell_attached, peer, None)

    def tell(self, Peer peer not None, bytearray frame not None):
        if peer.state == OPEN:
            change(self, <Change>write_frame, peer, frame)

    def say_goodbye(self, Peer peer not None, bytearray frame not None, hello):
        """Sends a peer its last frame, or to one that has had no hello, that hello."""
        if peer.state == UNMET or peer.state == OPEN or peer.state == LEAVING:
            change(self, say_goodbye, peer, frame if peer.greeted else hello)

    def hear_goodbye(self, Peer peer not None, goodbye):
        if peer.goodbye is None and peer.state != LOST:
            move(&peer.state, CLOSED if peer.state == CLOSING else LEAVING)
            if peer.state == LEAVING:
                self.unanswered[peer] = None
        peer.goodbye, peer.listening, self.gone[peer.rank] = goodbye, False, peer

    def lose(self, Peer peer not None):
        """Stops all traffic with a peer."""
        move(&peer.state, LOST)
        self.unanswered.pop(peer, None)
        peer.listening, peer.unsent = False, []
        if peer.ring is not None:
            stop_copies(peer.ring)

    def end_sends(self, Peer peer not None, reason):
        change(self, <Change>end_sends, peer, reason)

    def drop_partial(self, Peer peer not None, reason):
        return drop_partial(self, peer, reason)

    def review(self, Peer peer not None):
        """Discards the peer's messages that nobody wants, and fails receives that wait in vain."""
        change(self, review_all, peer, None)

    def departure(self, Group group not None, Peer peer not None):
        return departure(self, group, peer)

    def end_gpu_part(self, owner):
        """Is told that the GPU has taken over a send's or a message's payloads, or never will."""
        if type(owner) is Message:
            (<Message>owner).room.slot.owner = None
            part_received(self, owner)
        else:
            part_sent(self, owner, False)

    def stop_copies(self):
        for peer in list(self.peers.values()):
            if peer.ring is not None:
                stop_copies(peer.ring)

    def has_parted(self, Peer peer not None):
        """True if the transport has nothing more to do with this peer."""
        if peer.state == LOST or peer is self.own:
            return True
        if peer.is_faulty:  # no answer can come, but this rank's goodbye may still get there
            return not peer.backend.sending or (<Frame>peer.backend.sending[0]).transfer is ABSENT
        if peer.goodbye is None or not peer.heard or peer.unsent or peer.backend.sending:
            return False
        return self.failure is not None or not (peer.backend.outgoing or peer.backend.incoming)

    def stop(self, bint is_forked):
        """Makes sure that nothing calls the transport again. Gives what that may still touch."""
        cdef Peer peer
        if is_forked:
            self.lock, self.depth = Lock(), 0
        in_use = [self.hellos, self.abandoned, *self.peers.values()]
        self.hellos, self.polled, self.nudge, self.unanswered = {}, [], None, {}
        for peer in self.peers.values():
            return_frame(peer)
            peer.backend.leave_frames()
            peer.state, peer.ring, peer.listening = LOST, None, False
            peer.going = peer.coming = peer.backend
        return in_use


cdef inline void drop_first(list items) noexcept:
    """Is `del items[0]`, but keeps the memory of a list that becomes empty."""
    slots, count = PySequence_Fast_ITEMS(items), len(items) - 1
    first = slots[0]
    memmove(slots, slots + 1, count * sizeof(PyObject*))
    Py_SET_SIZE(items, count)
    Py_DECREF(<object>first)


cdef inline void enter(Engine engine) noexcept:
    engine.lock.acquire()
    if not engine.depth:
        engine.progress_before = engine.progress
    engine.depth += 1


cdef inline int leave(Engine engine) except -1:
    if engine.depth == 1 and (engine.has_put_off or engine.sleepers or engine.talks_to_itself):
        return leave_slowly(engine)
    engine.depth -= 1
    engine.lock.release()


cdef inline bint has_own_work(Peer own) noexcept:
    if own.state != OPEN:
        return False
    return own.ring.written != own.ring.read or own.unsent or own.ring.incoming


cdef int leave_slowly(Engine engine) except -1:
    """Does what had to wait for the end of a change, and then raises any deferred interrupt."""
    try:
        while engine.faults or has_own_work(engine.own):
            if engine.faults:
                engine.membership.blame(*engine.faults.pop(0))
            else:
                poll_peer(engine, engine.own, None, 1, False)
        if engine.sleepers and engine.progress != engine.progress_before:
            ring_bell(engine.bell)  # another thread may be asleep on what this one has done
    except BaseException as error:
        tear(engine, error)
        raise
    finally:
        interrupt, engine.interrupt = engine.interrupt, None
        engine.has_put_off = len(engine.faults) > 0
        engine.depth -= 1
        engine.lock.release()
    if interrupt is not None:
        raise interrupt


cdef inline int change(Engine engine, Change function, first, second) except -1:
    enter(engine)
    result = (<UncheckedChange>function)(engine, first, second)  # as `try` is not free
    if result < 0:
        return leave_torn(engine)
    leave(engine)
    return result


cdef int leave_torn(Engine engine) except -1:
    try:
        raise_pending()
    except BaseException as error:
        tear(engine, error)
        raise
    finally:
        leave(engine)


cdef int tear(Engine engine, error) except -1:
    if not engine.is_torn:
        engine.is_torn, was_sound = True, engine.failure is None
        if was_sound:
            engine.failure = TORN  # in case there is no memory even to say more
        engine.recover(error, was_sound)


cdef object TORN = CommError("an error broke off a change to the communicator's state")


cdef object repeat(Engine engine, function, tuple arguments):
    """Calls Python code that can be cut short and run again. A signal's exception is deferred."""
    while True:
        try:
            return function(*arguments)
        except BaseException as error:
            if not is_deferred(engine, error):
                raise


cdef bint is_deferred(Engine engine, error) except -1:
    """Keeps a signal's exception until the lock is released, unless it has one already."""
    if engine.interrupt is not None or not is_interrupt(error):
        return False
    engine.interrupt, engine.has_put_off = error, True
    return True


cdef int greet(Engine engine, peer, hello) except -1:
    cdef Peer met = peer
    if met.state == UNMET:
        move(&met.state, OPEN)
        met.listening = True
        send_hello(engine, met, hello)


cdef int send_hello(Engine engine, Peer peer, hello) except -1:
    peer.greeted = True
    peer.backend.send(new_frame(hello, HELLO_LANE))
    keep_polling(engine, peer)


cdef int keep_polling(Engine engine, Peer peer) except -1:
    if not peer.is_polled:
        peer.is_polled = True
        engine.polled.append(peer)


cdef int tell_attached(Engine engine, Peer peer, _) except -1:
    signal(engine, peer, ATTACHED, 0)


cdef int say_goodbye(Engine engine, peer, frame) except -1:
    cdef Peer parting = peer
    move(&parting.state, CLOSED if parting.state == LEAVING else CLOSING)
    engine.unanswered.pop(parting, None)
    if parting.greeted:
        write_frame(engine, parting, frame)
    else:
        send_hello(engine, parting, frame)


cdef int review_all(Engine engine, peer, _) except -1:
    cdef Queue queue
    queues = peer.all_queues() + engine.anyone.all_queues()
    for group, tag in [(queue.group, queue.tag) for queue in queues]:
        review(engine, peer, (<Peer>peer).queue(group, tag))


# Polling.

cdef inline int poll(Engine engine, Operation awaited, bint everything) except -1:
    """Asks the transport what has ended, without waiting. A waiter's own peer is asked most."""
    engine.polls += 1
    if everything or awaited.peer is None or engine.polls % 16 == 0:
        is_hurried = not everything or awaited is not None and must_sleep(engine, awaited)
        change(engine, poll_all, awaited, is_hurried)
    else:
        change(engine, <Change>poll_awaited, awaited, None)
    if (engine.held or engine.discards or engine.asks) and engine.failure is None:
        park_what_is_due(engine)


cdef int park_what_is_due(Engine engine) except -1:
    now = engine.now()
    if now >= engine.next_parking:
        engine.next_parking, due = now + 0.001, []
        change(engine, list_due, due, None)
        for message in due:
            memory = engine.find_memory(message)
            if memory is not None:
                change(engine, <Change>park, message, memory)


cdef int list_due(Engine engine, due, _) except -1:
    due.extend(due_to_park(engine))


cdef int poll_awaited(Engine engine, Operation awaited, _) except -1:
    poll_peer(engine, awaited.peer, awaited, 16, True)


cdef int poll_all(Engine engine, awaited, hurried) except -1:
    """Polls everything. A caller that is in a hurry leaves some housekeeping for later."""
    cdef Peer peer
    cdef bint is_hurried = hurried, has_parted = False
    if engine.hellos:
        poll_hellos(engine)
    elif engine.nudge is not None and not is_hurried:
        engine.nudge()
    polls = 16 if is_hurried and len(engine.polled) == 1 and not must_sleep(engine, None) else 1
    for peer in engine.polled:
        poll_peer(engine, peer, awaited, polls, is_hurried and peer.state == OPEN)
        has_parted |= peer.state != OPEN
    if has_parted:
        for peer in engine.polled:
            peer.is_polled = peer.state in (OPEN, LEAVING) or not engine.has_parted(peer)
        engine.polled = [peer for peer in engine.polled if peer.is_polled]
    if engine.unanswered:
        repeat(engine, engine.membership.answer_goodbyes, ())
    if engine.gpu_in_use and repeat(engine, engine.gpu.is_busy, ()):
        repeat(engine, engine.gpu.poll, ())


cdef int poll_hellos(Engine engine) except -1:
    """First contact comes through one receive from any source, however large the world."""
    if not engine.unheard:  # the receives that are left only watch for a death
        if monotonic() < engine.next_watch:
            return 0
        engine.next_watch = monotonic() + 0.001
    for source, entry in list(engine.hellos.items()):
        faults = len(engine.faults)
        while engine.unheard or source != ANY_SOURCE:
            if entry[1] is None:
                entry[1] = start_transfer(engine, engine.irecv, entry[0], source, HELLO_LANE)
            if not has_ended(engine, IS_DONE, entry[1], source, 1):
                break
            entry[1] = None
            engine.unheard -= 1
            engine.progress += 1
            repeat(engine, engine.membership.hear_hello, (entry[0],))
            faults = len(engine.faults)
        is_faulty = source in engine.peers and (<Peer>engine.peers[source]).is_faulty
        if entry[1] is None or len(engine.faults) > faults or is_faulty:
            engine.abandoned.append(engine.hellos.pop(source))


cdef int poll_peer(
    Engine engine, Peer peer, Operation awaited, int polls, bint is_hurried
) except -1:
    """Reads a peer's frames, up to the one that matches `awaited`, and moves its payloads."""
    cdef char* frame
    cdef bint is_unmatched = awaited is not None and awaited.state == POSTED
    if not is_unmatched and (peer.sending or peer.receiving or peer.unsent):
        polls = 1
    try:
        for _ in range(FRAMES_PER_POLL):
            return_frame(peer)
            size = peer.coming.peek(&frame, polls) if peer.listening else 0
            if not size:
                break
            peer.lender, polls = peer.coming, 1
            read_from(engine, peer, frame, size, None)
            if is_unmatched and awaited.state != POSTED:
                return 0
        if peer.state != LOST:
            peer.backend.tend(is_hurried)
            if peer.ring is not None:
                peer.ring.tend(is_hurried)
            if peer.unsent:
                flush(engine, peer)
    except ProtocolError as error:
        peer.listening = False
        engine.membership.refuse(peer, error)


cdef inline int return_frame(Peer peer) except -1:
    """Gives the last frame's place back to its route. A message that is still in use is copied."""
    if peer.lent is not None:
        if Py_REFCNT(<PyObject*>peer.lent) > 1:
            peer.lent.keep()
        peer.lent = None
    if peer.lender is not None:
        peer.lender.release()
        peer.lender = None


cdef int read_from(Engine engine, Peer peer, char* frame, Py_ssize_t size, owner) except -1:
    cdef Head head = (<Head*>frame)[0]
    engine.progress += 1
    if head.kind == CONTROL:
        repeat(engine, engine.membership.hear, (peer, frame[HEAD:size]))
        return 0
    if head.tag >> 33 or (head.kind > CONTROL and size < SIGNAL):
        raise ProtocolError("a frame's head is not valid")
    if head.kind == SWITCH:
        if peer.ring is None:
            raise ProtocolError("it has moved to shared memory that this rank has not mapped")
        peer.coming = peer.ring
    elif engine.failure is not None:
        return 0
    elif head.kind == MESSAGE or head.kind == NOTE:
        message = new_message(&head, frame, size, owner)
        check_size(message.tree_end + message.payload_bytes, head.tag, engine.limit, engine.size)
        peer.lent = message
        arrive(engine, peer, message)
    else:
        read_signal(engine, peer, &head, (<Signal*>frame).value, frame + SIGNAL, size - SIGNAL)
    peer.busy_lanes &= ~head.lanes
    if head.credit or head.kind == LOAN:
        flow = peer.flow_of(head.tag)
        flow.credit += head.credit
        if flow.backlog.first is not None:
            advance_flow(engine, peer, flow)


cdef int read_signal(
    Engine engine, Peer peer, Head* head, uint64_t value, char* data, Py_ssize_t size
) except -1:
    flow = peer.flow_of(head.tag)
    if value >= <uint64_t>VAST:
        raise ProtocolError("a frame has too large a number")
    if head.kind == LONG:
        read_long(engine, peer, flow, head.tag, value, data, size)
    elif head.kind == PIECE:
        stream_in(engine, peer, value, data, size)
    elif head.kind == ASK:
        check_size(value, head.tag, engine.limit, engine.size)
        engine.asks[flow] = peer, head.group, head.tag, value
    elif head.kind == LOAN:
        flow.credit = min(flow.credit + <Py_ssize_t>value, VAST // 2)
    elif head.kind == SEAL:
        if value in peer.receiving:
            (<Message>peer.receiving[value]).is_sealed = True
    elif head.kind == PULL or head.kind == TAKEN or head.kind == WANTED:
        hear_of_payloads(engine, peer, head.kind, value, head.group)
    elif head.kind == ATTACHED:
        peer.attached = True
        flush(engine, peer)
    elif head.kind != CREDIT:
        raise ProtocolError("a frame is of no known kind")


cdef int read_long(Engine engine, Peer peer, Flow flow, uint64_t tag, Py_ssize_t total,
                   char* data, Py_ssize_t size) except -1:
    """Takes one piece of a long frame. Memory is found only for one that its sender may send."""
    if peer.partial is None:
        check_size(total // 2, tag, engine.limit, engine.size)
        if not HEAD <= total <= max(flow.window, flow.window - flow.owed - flow.held):
            raise ProtocolError("a frame is longer than its sender's credit")
        peer.partial, peer.partial_at = new_bytearray(total), 0
    frame = peer.partial
    if size > len(frame) - peer.partial_at:
        raise ProtocolError("a long frame has too many pieces")
    copy(PyByteArray_AS_STRING(frame) + peer.partial_at, data, size)
    peer.partial_at += size
    if peer.partial_at == len(frame):
        peer.partial = None
        if (<Head*>PyByteArray_AS_STRING(frame)).kind > CONTROL:
            raise ProtocolError("a long frame is not a message's")
        read_from(engine, peer, PyByteArray_AS_STRING(frame), len(frame), frame)


# Waiting.

cdef bint wait(Engine engine, Operation operation, double seconds) except -1:
    """Drives the engine until the operation is over. False if the time runs out first.

    It raises if the communicator fails first, unless the operation outlasts that.
    """
    cdef bint is_over = False, sleeps, spins, watches
    if operation.advance(True):
        return True
    if not engine.threaded:
        engine.check_thread()
    start = now = moved_at = monotonic()
    # After a long wait it hardly spins, as the peer may be waiting for this very processor.
    cdef double spin_seconds = 2e-6 if engine.spins_little else 30e-6
    engine.waiters += 1
    operation.waiters += 1
    try:
        while True:
            progress, awaited = engine.progress, operation.awaited()
            sleeps = engine.wakes and must_sleep(engine, awaited)
            spins = not sleeps and now - moved_at < spin_seconds and now - start < seconds
            watches = sleeps and now - start < seconds and may_watch(engine, now, moved_at)
            engine.watcher = this_thread() if watches else 0
            poll(engine, awaited, not spins)
            engine.watcher = 0
            is_over = operation.advance(True)
            if not is_over and engine.deferred:
                work(engine, not engine.threaded or engine.filling)
                is_over = operation.advance(True)
            if is_over:
                break
            PyErr_CheckSignals()
            is_late = now - start >= seconds
            now = monotonic()
            if (is_late or progress == engine.progress) and not operation.outlasts_failure:
                operation.group.check_failure()
            if is_late:
                break
            if progress != engine.progress:
                moved_at = now
                if engine.polls % 64 == 0:
                    with nogil:  # other threads' turn
                        pass
            elif watches:
                with nogil:
                    sched_yield()
            elif not spins:
                pause(engine, progress, now - moved_at, seconds - (now - start), sleeps)
                now = monotonic()
    finally:
        engine.waiters, engine.watcher = engine.waiters - 1, 0
        engine.calls += 1
        operation.waiters -= 1
        if operation.state == MATCHED and not operation.blocking:
            engine.deferred[operation] = None
    operation.group.wait_seconds += now - start
    engine.spins_little = now - moved_at > 100e-6
    return is_over


cdef inline bint may_watch(Engine engine, double now, double moved_at) noexcept:
    """True if a waiter may spare the backend's threads. Only asking those finds a dead peer."""
    if engine.take_landed is None or now - moved_at > 0.0005:
        return False
    if now < engine.next_asking:
        return True
    engine.next_asking = now + 0.02
    return False


cdef bint must_sleep(Engine engine, Operation awaited) except -1:
    """True if a waiter should not spin, because the backend's own threads will wake it."""
    cdef Peer peer
    if not engine.wakes or engine.bell is None:
        return engine.wakes
    if awaited is not None and awaited.peer is not None:
        return not awaited.peer.coming.is_shared
    for peer in engine.polled:
        if peer.listening and not peer.coming.is_shared:
            return True
    return len(engine.natives) > 0


cdef int pause(
    Engine engine, Py_ssize_t progress, double quiet, double most, bint sleeps
) except -1:
    """Idles for longer the longer it has been quiet, so that lateness stays in proportion.

    It does not sleep if anything has happened since the engine's count was `progress`.
    """
    cdef double seconds = min(quiet / 32, 0.004)
    cdef bint is_timed
    cdef Peer peer
    if not sleeps and (quiet < 0.002 or engine.now() < engine.busy_until and (
            engine.natives or engine.is_moving())):
        seconds = 0
    elif sleeps or engine.wakes:  # waking for nothing takes the processor from other threads
        is_timed = engine.held or engine.asks or engine.discards or engine.deferred
        is_timed = is_timed or engine.gpu_in_use or engine.talks_to_itself
        for peer in engine.polled:
            is_timed = is_timed or peer.unsent or peer.going.is_shared and peer.going.outgoing
        least = 0.0002 if is_timed else 0.005 if engine.waiters else 0.02
        seconds = min(max(quiet / 8, least), 0.1 if quiet > 1 else 0.02)
    seconds = max(min(seconds, most), 0)
    if engine.bell is None:
        engine.backend.idle(seconds)
    elif seconds == 0:
        with nogil:
            sched_yield()
    elif progress == engine.progress:
        # Waking a processor takes about as long as a transport's own thread takes to answer.
        sleep(engine, seconds, min(0.0005 - quiet, seconds) if sleeps and engine.waiters else 0)


cdef void sleep(Engine engine, double seconds, double lightly) noexcept:
    """Waits for the bell. For the first `lightly` seconds, it only yields the processor."""
    cdef Peer peer
    cdef bint has_work = False
    bell = engine.bell
    words = <uint64_t*>bell.data
    add_word(words + SLEEPERS, 1)
    ticket = load_word(words + RINGS)
    for peer in engine.polled:  # a neighbour that acted just before did not ring
        if peer.ring is not None and peer.state != LOST:
            has_work |= peer.listening and peer.coming is peer.ring and peer.ring.has_frame()
            has_work |= len(peer.ring.incoming) > 0 and not peer.ring.neighbour.is_writing()
            has_work |= len(peer.sending) > 0 and is_wanted_here(peer.ring.neighbour)
    engine.sleepers += 1
    with nogil:  # in any case, as the caller may be waiting for another thread
        end = monotonic() + lightly
        while not has_work and load_word(words + RINGS) == ticket and monotonic() < end:
            sched_yield()
        if has_work:
            sched_yield()
        elif load_word(words + RINGS) == ticket:
            sleep_on(words + RINGS, ticket, seconds - max(lightly, 0))
        add_word(words + SLEEPERS, -1)  # or each frame would ring until this thread has the GIL
    engine.sleepers -= 1


cdef int work(Engine engine, bint may_block) except -1:
    """Does the work that is due for operations whose callers have moved on."""
    cdef Operation operation
    for operation in list(engine.deferred):
        if (may_block or not operation.is_slow) and operation.advance(may_block):
            if operation.fills_out and operation.state == DONE:
                operation.fill_unasked()
            else:
                engine.deferred.pop(operation, None)
        if operation.is_slow and not may_block:
            engine.wake()
