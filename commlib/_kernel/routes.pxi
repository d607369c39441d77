# The two ways to a peer: the backend, and a ring in shared memory. A frame is written in the
# route's own buffer between `reserve` and `commit`, and read there between `peek` and `release`.

cdef enum:
    FRAME_BYTES = 256 << 10  # the longest frame on a backend
    MAX_TRANSFER = 1 << 30
    RING = 384 << 10
    RECORD = 128 << 10  # the longest frame in a ring. It may run on past the end, and never wraps.
    RECORDS_AT = 4096  # a ring's words come first, in groups that share no cache line
    AHEAD = 2 << 10  # bytes that are prefetched at a time
    READ = 0  # a ring's words
    WRITTEN = 16
    PREVIEW = 17  # a count of previews, and then 20 bits each for a place and a length
    SOUNDING = 128  # changes with each frame that has long values
    DISTANCE = 256  # the reader's verdict on those soundings: 1 if the writer's cache is far
    PREVIEW_STEP = 16 << 10
    RINGS = 0  # a bell's words
    SLEEPERS = 16

RING_BYTES = RECORDS_AT + RING + RECORD
cdef int64_t END_MARK = 0x6C9E3779B97F4A7D  # follows a frame, for a backend with `take_landed`
cdef bint HAS_SLOW_FAR_CACHES = has_slow_far_caches()
cdef double FAR_SECONDS = 55e-9  # a word takes about 20 ns from a near cache, and 110 from afar
cdef object IS_DONE = methodcaller("done")


cdef class Route:
    cdef Engine engine
    cdef Peer peer
    cdef readonly bint is_shared
    cdef Py_ssize_t longest
    cdef readonly list outgoing, incoming  # the sends and messages whose payloads are moving

    def __cinit__(self):
        self.outgoing, self.incoming = [], []

    cdef inline void note_movement(self) noexcept:
        self.peer.moved_at = self.engine.now()
        self.engine.progress += 1

    cdef char* reserve(self, Py_ssize_t* room) except NULL:
        """Says where the next frame can be written, and how long it may be. Promises nothing."""

    cdef void fill(self, char* into, char* data, Py_ssize_t nbytes, bint is_first) noexcept:
        """Copies an array's values into that frame."""
        copy(into, data, nbytes)

    cdef int commit(self, Py_ssize_t size) except -1:
        """Sends what was written there, after putting `size` in its first word."""

    cdef Py_ssize_t peek(self, char** frame, int polls) except -1:
        """Finds the next frame, which stays valid until `release`. Gives its size, or 0."""

    cdef void release(self) noexcept:
        pass

    cdef int send_payloads(self, Send send) except -1:
        """Starts to move a send's host payloads."""

    cdef int receive_payloads(self, Message message) except -1:
        """Starts to move a message's host payloads into its buffers."""

    cdef int tend(self, bint is_hurried) except -1:
        """Moves payloads on, and lets go of what has been sent."""


@cython.final
cdef class Frame:
    """A buffer for frames, and its transfer. With `BareCalls`, that transfer serves many times."""
    cdef object buffer, transfer
    cdef Py_ssize_t size
    cdef int lane


cdef Frame new_frame(buffer, int lane):
    cdef Frame frame = Frame.__new__(Frame)
    frame.buffer, frame.size, frame.lane = buffer, len(buffer), lane
    return frame


@cython.final
cdef class BackendRoute(Route):
    """Transfers by a `P2PBackend`."""
    cdef bytearray outbox
    cdef Frame inbox, spare  # the latter has been sent, and may carry the next of its size
    cdef bint is_receiving
    cdef list sending  # frames
    cdef Py_ssize_t sending_bytes
    cdef list pulled  # the sends that wait for their turn on the pull lane

    cdef char* reserve(self, Py_ssize_t* room) except NULL:
        if self.outbox is None:
            self.outbox = new_bytearray(FRAME_BYTES + 8)
        # Where asking about a send wakes a thread, it pays to ask about many at once.
        if len(self.sending) > 16 or self.sending_bytes > FRAME_BYTES:
            self.reap()
        room[0] = FRAME_BYTES if self.sending_bytes < 2 * WINDOW else 0
        return PyByteArray_AS_STRING(self.outbox)

    cdef int commit(self, Py_ssize_t size) except -1:
        cdef Frame frame
        (<Head*>PyByteArray_AS_STRING(self.outbox)).length = size
        if self.engine.take_landed is not None:
            (<Word*>(PyByteArray_AS_STRING(self.outbox) + size)).value = END_MARK
            size += 8
        if self.spare is None or self.spare.size != size:
            frame = new_frame(new_bytearray(size), FRAME_LANE)
        else:
            frame, self.spare = self.spare, None
        copy(PyByteArray_AS_STRING(frame.buffer), PyByteArray_AS_STRING(self.outbox), size)
        self.send(frame)

    cdef int send(self, Frame frame) except -1:
        self.start(frame, self.engine.make_send)
        self.sending.append(frame)
        self.sending_bytes += frame.size

    cdef int start(self, Frame frame, make) except -1:
        engine = self.engine
        if frame.transfer is None or engine.start_frame is None:
            frame.transfer = start_transfer(engine, make, frame.buffer, self.peer.rank, frame.lane)
        if engine.start_frame is not None and frame.transfer is not ABSENT:
            try:
                engine.start_frame(frame.transfer)
            except BaseException as error:
                frame.transfer = ABSENT
                note_transport_error(engine, self.peer.rank, error)

    cdef int reap(self) except -1:
        cdef Frame frame
        while self.sending and self.is_sent(<Frame>self.sending[0]):
            frame = <Frame>self.sending[0]
            self.sending_bytes -= frame.size
            drop_first(self.sending)
            if self.engine.free_frame is not None:
                if frame.lane == FRAME_LANE:
                    frame, self.spare = self.spare, frame
                if frame is not None:
                    self.engine.free_frame(frame.transfer)

    cdef inline bint is_sent(self, Frame frame) except -1:
        engine = self.engine
        return has_ended(engine, engine.frame_has_ended, frame.transfer, self.peer.rank, 1)

    cdef int leave_frames(self) except -1:
        """Hands the persistent transfers to the backend, whose closing cancels and frees them."""
        cdef Frame frame
        for frame in () if self.engine.leave_frame is None else (self.inbox, self.spare):
            if not (frame is None or frame.transfer is None or frame.transfer is ABSENT):
                self.engine.leave_frame(frame.transfer)
                frame.transfer = ABSENT

    cdef Py_ssize_t peek(self, char** frame, int polls) except -1:
        engine = self.engine
        if self.inbox is None:
            self.inbox = new_frame(memoryview(new_bytearray(FRAME_BYTES + 8)), FRAME_LANE)
        data = frame[0] = <char*>PyMemoryView_GET_BUFFER(self.inbox.buffer).buf
        if not self.is_receiving:
            (<Head*>data).length = 0
            self.start(self.inbox, engine.make_receive)
            self.is_receiving = True
        if self.sending and not engine.wakes:
            self.reap()
        is_done = engine.frame_has_ended
        if engine.take_landed is not None:
            if has_landed(data):
                is_done = engine.take_landed
            elif engine.watcher == this_thread():
                return 0
        if not has_ended(engine, is_done, self.inbox.transfer, self.peer.rank, polls):
            return 0
        self.is_receiving = False
        size = checked_length((<Head*>data).length, FRAME_BYTES)
        (<Word*>(data + size)).value = 0
        return size

    cdef list start_transfers(self, function, list buffers, int lane):
        cdef Py_ssize_t nbytes, at
        engine, transfers = self.engine, []
        for buffer in buffers:
            data, at = start_of(buffer, &nbytes), 0
            # Some transports move data only while both sides poll, at 0.5 GB/s or better.
            engine.busy_until = max(engine.busy_until, engine.now()) + nbytes / 5e8
            while at < nbytes:
                piece = window(data + at, min(nbytes - at, MAX_TRANSFER), buffer, True)
                transfers.append(start_transfer(engine, function, piece, self.peer.rank, lane))
                at += MAX_TRANSFER
        return transfers[::-1]

    cdef bint have_ended(self, list transfers, int polls) except -1:
        while transfers and has_ended(self.engine, IS_DONE, transfers[-1], self.peer.rank, polls):
            transfers.pop()
            self.note_movement()
        return not transfers

    cdef int send_payloads(self, Send send) except -1:
        if send.lane == PULL_LANE and not send.is_moving:
            send.is_moving = True
            self.pulled.append(send)
            if len(self.pulled) > 1:
                return 0
        send.is_moving = True
        send.transfers = self.start_transfers(self.engine.isend, send.payloads, send.lane)
        self.outgoing.append(send)

    cdef int receive_payloads(self, Message message) except -1:
        message.transfers = self.start_transfers(self.engine.irecv, message.buffers, message.lane)
        self.incoming.append(message)
        keep_polling(self.engine, self.peer)  # which may have ended, if the two have parted
        if message.lane == PULL_LANE:
            signal(self.engine, self.peer, PULL, message.serial)
        else:
            self.peer.finished_lanes |= 1 << message.lane - FIRST_OWN_LANE
            if (<object>self.peer.finished_lanes).bit_count() >= OWN_LANES // 2:
                signal(self.engine, self.peer, CREDIT, 0)

    cdef int tend(self, bint is_hurried) except -1:
        cdef Send send
        cdef Message message
        engine = self.engine
        if self.sending and not is_hurried:
            self.reap()
        if engine.failure is not None or not (self.outgoing or self.incoming):
            return 0
        # Some transports move data only as fast as they are asked about it.
        polls = 1 if engine.wakes or len(self.outgoing) + len(self.incoming) > 1 else 16
        for send in self.outgoing[:]:  # these end in any order
            if self.have_ended(send.transfers, polls):
                self.outgoing.remove(send)
                signal(engine, self.peer, SEAL, send.serial)
                part_sent(engine, send, True)
                if send.lane == PULL_LANE:
                    del self.pulled[0]
                    if self.pulled:
                        self.send_payloads(self.pulled[0])
        while self.incoming:  # these end without this rank's help
            message = self.incoming[0]
            if not (self.have_ended(message.transfers, polls) and message.is_sealed):
                break
            del self.incoming[0]
            part_received(engine, message)


cdef inline bint has_landed(char* frame) noexcept:
    """True if a frame that a backend's thread may still be writing has its end mark."""
    length = load_word(<uint64_t*>frame)
    return HEAD <= length <= FRAME_BYTES and (<Word*>(frame + length)).value == END_MARK


cdef inline Py_ssize_t checked_length(uint64_t length, uint64_t longest) except -1:
    if not HEAD <= length <= longest:
        raise ProtocolError("a frame is too short or too long")
    return length


cdef object start_transfer(Engine engine, function, buffer, int rank, int lane):
    """Calls the backend's `isend` or `irecv`. If that fails, gives a transfer that never ends."""
    while True:
        try:
            return function(buffer, rank, lane)
        except BaseException as error:
            if not (engine.is_restartable and is_deferred(engine, error)):
                note_transport_error(engine, rank, error)
                return ABSENT


cdef bint has_ended(Engine engine, is_done, transfer, int rank, int polls) except -1:
    while transfer is not ABSENT:
        try:
            for _ in range(polls):
                if is_done(transfer):
                    return True
            return False
        except BaseException as error:
            if not is_deferred(engine, error):
                note_transport_error(engine, rank, error)
                break
    return False


cdef int note_transport_error(Engine engine, int rank, error) except -1:
    if not isinstance(error, Exception):
        raise error
    note_fault(engine, rank, error)


cdef int note_fault(Engine engine, int rank, error) except -1:
    """Has `commlib.peers` deal with a transport's error, once the present change is over."""
    cdef Peer peer = None if rank < 0 else engine.peer(rank)
    fault = TransportError(error)  # which raises a signal handler's exception again
    if peer is None or not peer.is_faulty:
        engine.faults.append((peer, fault))
        engine.has_put_off = True
    if peer is not None:
        peer.is_faulty = True


@cython.final
cdef class Region:
    """A mapped part of a file, or private memory if the descriptor is -1."""
    cdef char* data
    cdef Py_ssize_t size

    def __cinit__(self, int descriptor, long long offset, Py_ssize_t size):
        flags = MAP_PRIVATE | MAP_ANON if descriptor < 0 else MAP_SHARED
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, descriptor, offset)
        if data == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.data, self.size = <char*>data, size

    def __dealloc__(self):
        if self.size:
            munmap(self.data, self.size)

    def memory(self):
        return window(self.data, self.size, self, True)


def new_file(bytes name not None):
    """Gives the descriptor of an empty file in memory, which nobody can shrink."""
    descriptor = open_nameless(name)
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor


cdef inline void ring_bell(Region bell) noexcept:
    """Wakes a process's threads. That costs a system call only while one of them sleeps."""
    words = <uint64_t*>bell.data
    fence()
    if load_word(words + SLEEPERS):
        add_word(words + RINGS, 1)
        wake_all(words + RINGS)


@cython.final
cdef class Ring(Route):
    """Frames in shared memory, each starting on a cache line.

    The reader polls a count of the bytes that are written, which the writer stores last. So a
    process that stops in mid-frame has shown nothing of it. The count has a line of its own, as
    polling a frame's line would take that line from the writer between any two of its stores.

    The writer also posts a *preview* of how far it has copied a frame's first array, so that a
    waiting reader can copy close behind. Any later `reserve` withdraws the preview.

    On some processors, memory is quicker to read than a far core's cache. The reader times a word
    that the writer has just changed. While that is slow, long values are stored past the caches.
    """
    cdef Region going, coming, bell
    cdef uint64_t written, read  # by this rank
    cdef uint64_t freed, shown  # what the neighbour had read and written, when last asked
    cdef uint64_t previews, followed  # how many it has posted; the neighbour's, without its length
    cdef bint has_preview, has_arrived  # of its own; the followed preview's frame
    cdef Py_ssize_t last_size, owned  # of the last frame; of the next one's lines
    cdef uint64_t sounding  # the last that was timed
    cdef int slow_lead  # by how many the slow soundings lead the quick ones, up to 8
    cdef readonly Neighbour neighbour  # None in a rank's ring to itself

    def __init__(
        self, Region going not None, Region coming not None, Region bell, Neighbour neighbour
    ):
        if min(going.size, coming.size) < RING_BYTES or (bell is not None and bell.size < 4096):
            raise ValueError("a region is too small for a ring")
        self.going, self.coming, self.bell, self.neighbour = going, coming, bell, neighbour
        self.is_shared, self.longest = True, RECORD
        if neighbour is not None:
            neighbour.going = <Claims*>(going.data + 256)
            neighbour.coming = <Claims*>(coming.data + 256)

    cdef inline char* record(self, Region region, uint64_t position) noexcept:
        return region.data + RECORDS_AT + position % RING

    cdef char* reserve(self, Py_ssize_t* room) except NULL:
        if self.has_preview:
            self.has_preview = False
            store_word(<uint64_t*>self.going.data + PREVIEW, 0)
        if self.written - self.freed > RING - RECORD:
            self.freed = load_word(<uint64_t*>self.going.data + READ) & -LINE
        cdef uint64_t used = self.written - self.freed
        room[0] = 0 if used >= RING else min(RECORD, RING - <Py_ssize_t>used)
        return self.record(self.going, self.written)

    cdef void fill(self, char* into, char* data, Py_ssize_t nbytes, bint is_first) noexcept:
        cdef Py_ssize_t at = 0
        self.previews += is_first
        if HAS_SLOW_FAR_CACHES:
            store_word(<uint64_t*>self.going.data + SOUNDING, self.written)
        while is_first and nbytes - at > PREVIEW_STEP:
            self.put(into + at, data + at, PREVIEW_STEP)
            at, self.has_preview = at + PREVIEW_STEP, True
            preview = self.previews << 40 | into - self.going.data << 20 | at
            store_word(<uint64_t*>self.going.data + PREVIEW, preview)
        self.put(into + at, data + at, nbytes - at)

    cdef inline bint is_far(self) noexcept:
        return load_word(<uint64_t*>self.going.data + DISTANCE) != 0

    cdef inline void put(self, char* into, char* data, Py_ssize_t nbytes) noexcept:
        if self.is_far():
            copy_past_caches(into, data, nbytes)
        else:
            copy(into, data, nbytes)

    cdef void judge_distance(self) noexcept:
        words, start = <uint64_t*>self.coming.data, monotonic()
        sounding, end = load_word(words + SOUNDING), monotonic()
        cdef bint is_slow = (end - start) - (monotonic() - end) > FAR_SECONDS
        if sounding != self.sounding:
            self.sounding = sounding
            self.slow_lead = max(0, min(self.slow_lead + (1 if is_slow else -1), 8))
            if self.slow_lead == (0 if load_word(words + DISTANCE) else 8):
                store_word(words + DISTANCE, self.slow_lead > 0)

    cdef int commit(self, Py_ssize_t size) except -1:
        (<Head*>self.record(self.going, self.written)).length = size
        self.last_size, self.owned = size + LINE - 1 & -LINE, 0
        if size >= PADDED and self.is_far():
            self.owned = self.last_size
        self.written += self.last_size
        store_word(<uint64_t*>self.going.data + WRITTEN, self.written)
        if self.bell is None:
            self.engine.talks_to_itself = True
        else:
            ring_bell(self.bell)

    cdef inline bint has_frame(self) noexcept:
        if self.shown == self.read:
            self.shown = load_word(<uint64_t*>self.coming.data + WRITTEN)
        return self.shown != self.read

    cdef Py_ssize_t peek(self, char** frame, int polls) except -1:
        for _ in range(4 * polls - 3):
            if self.owned < self.last_size:
                self.take_lines()
            has_frame = self.has_frame()
            preview = load_word(<uint64_t*>self.coming.data + PREVIEW)
            if preview >> 20 != self.followed:
                self.followed, self.has_arrived, self.peer.forecast.copied = preview >> 20, False, 0
            if has_frame:
                self.has_arrived = True
                frame[0], unread = self.record(self.coming, self.read), self.shown - self.read
                if unread > RING or unread % LINE:
                    raise ProtocolError("its ring's count of bytes is not valid")
                if unread >= PADDED and HAS_SLOW_FAR_CACHES:
                    self.judge_distance()
                prefetch_to_read(frame[0], frame[0] + min(unread, AHEAD))
                size = checked_length(load_word(<uint64_t*>frame[0]), min(unread, RECORD))
                self.read += size + LINE - 1 & -LINE
                return size
            if preview and not self.has_arrived:
                self.follow(preview >> 20 & 0xFFFFF, preview & 0xFFFFF)
            relax()
        return 0

    cdef void follow(self, Py_ssize_t start, Py_ssize_t nbytes) noexcept:
        if start + nbytes <= self.coming.size:
            self.peer.forecast.read_ahead(self.coming.data + start, nbytes)

    cdef inline void take_lines(self) noexcept:
        """Takes some lines of the next outgoing frame from its reader's cache, ahead of time."""
        following, start = self.record(self.going, self.written), self.owned
        self.owned = min(start + AHEAD, self.last_size)
        prefetch_to_write(following + start, following + self.owned)

    cdef void release(self) noexcept:
        store_word(<uint64_t*>self.coming.data + READ, self.read)

    cdef int send_payloads(self, Send send) except -1:
        send.is_moving = True
        self.outgoing.append(send)

    cdef int receive_payloads(self, Message message) except -1:
        self.incoming.append(message)

    cdef int tend(self, bint is_hurried) except -1:
        if self.engine.failure is None:
            if self.incoming:
                copy_in(self)
            elif self.peer.sending and self.neighbour is not None:
                copy_out(self)
            if self.outgoing and not self.peer.unsent:
                stream_out(self)
        if self.neighbour is not None and has_gone(self):
            error = ConnectionError("it has left the shared memory")
            note_fault(self.engine, self.peer.rank, error)


cdef int signal(
    Engine engine, Peer peer, Kind kind, uint64_t value, uint64_t group=0, uint64_t tag=0
) except -1:
    """Sends a frame of the kernel's own, which needs no credit."""
    cdef Signal frame = Signal(Head(SIGNAL, kind, 0, 0, 0, group, tag), value)
    cdef Py_ssize_t room = 0
    if peer.state != OPEN:
        return 0
    repay(peer, peer.flow_of(tag), &frame.head)
    into = NULL if peer.unsent or kind == ATTACHED else peer.going.reserve(&room)
    if room < SIGNAL:
        return write_frame(engine, peer, bytearray((<char*>&frame)[:SIGNAL]))
    memcpy(into + 8, <char*>&frame + 8, SIGNAL - 8)
    peer.going.commit(SIGNAL)


cdef int write_frame(Engine engine, Peer peer, bytearray frame) except -1:
    """Sends a frame that was written outside its route, as soon as there is room."""
    peer.unsent.append(frame)
    flush(engine, peer)
    if peer.unsent:
        engine.wake()


cdef int flush(Engine engine, Peer peer) except -1:
    """Writes the frames that wait for room. One that is too long for the route goes in pieces."""
    cdef Py_ssize_t room, size, nbytes
    while peer.unsent:
        route, frame = peer.going, PyByteArray_AS_STRING(peer.unsent[0])
        into, size = route.reserve(&room), len(peer.unsent[0])
        nbytes = size
        if size > route.longest:
            nbytes = min(size - peer.unsent_at, route.longest - SIGNAL)
        if nbytes + SIGNAL * (size > route.longest) > room:
            return 0
        if size <= route.longest:
            copy(into + 8, frame + 8, size - 8)
            route.commit(size)
        else:
            write_piece(route, into, LONG, (<Head*>frame).tag, size, frame + peer.unsent_at, nbytes)
        engine.progress += 1
        peer.unsent_at += nbytes
        if peer.unsent_at == size:
            del peer.unsent[0]
            peer.unsent_at = 0
    may_switch = peer.attached and peer.ring is not None and peer.state == OPEN
    if may_switch and peer.going is peer.backend:
        switch_to_ring(engine, peer)


cdef int write_piece(Route route, char* into, Kind kind, uint64_t tag, uint64_t value,
                     char* data, Py_ssize_t nbytes) except -1:
    (<Signal*>into)[0] = Signal(Head(0, kind, 0, 0, 0, 0, tag), value)
    copy(into + SIGNAL, data, nbytes)
    route.commit(SIGNAL + nbytes)


cdef int switch_to_ring(Engine engine, Peer peer) except -1:
    """Sends the last frame on the backend, once both ranks have mapped the other's memory."""
    cdef Py_ssize_t room
    into = peer.backend.reserve(&room)
    write_piece(peer.backend, into, SWITCH, 0, 0, NULL, 0)
    peer.going = peer.ring
