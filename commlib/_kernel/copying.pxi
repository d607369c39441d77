# Payloads between the processes of one host, copied once from private memory to private memory.
#
# The receiver cuts an array into chunks, and reads them from the front. If the sender is inside
# commlib meanwhile, it writes them from the back, so both processors work. Where the kernel refuses
# such copies, the receiver asks for the bytes, which then come through the ring.
#
# Neither rank may touch the other's array once that one has given up. A sender that gives up raises
# a flag, and the receiver then discards what it has read. A receiver seals its *gate*: a page that
# each write must pass in the same system call as the data. Not even a stopped sender gets by later.

cdef struct Claims:  # in the ring's memory, about the array that its reader is copying
    uint64_t chunks  # a count of arrays, the first chunk that is left, and the end of those
    uint64_t serial, index, target, gate
    uint64_t apart[11]
    uint64_t writes  # how many chunks the sender has written, and in the top half, failed to
    uint64_t has_given_up

cdef enum:
    ONE_FRONT = 1 << 16
    PAGE = 64 << 10  # the largest in use
    STREAM_PIECE = 32 << 10


cdef inline uint64_t front(uint64_t chunks) noexcept:
    return chunks >> 16 & 0xFFFF


cdef inline uint64_t back(uint64_t chunks) noexcept:
    return chunks & 0xFFFF


cdef inline Py_ssize_t chunk_bytes(Py_ssize_t nbytes) noexcept:
    """Gives a little over half, as the receiver starts sooner, and its calls cost less."""
    return max(min(nbytes // 2 + (8 << 10) & -4096, 4 << 20), nbytes // 0x8000)


@cython.final
cdef class Neighbour:
    """A process on this host. It keeps a known word in its memory, and a lock on a file."""
    cdef int pid, descriptor
    cdef uint64_t proof_at, proof
    cdef readonly int refusal  # an errno, if the kernel allows no copies
    cdef Claims* going
    cdef Claims* coming
    cdef Region gate  # a write marks its first page before the data, and its second page after
    cdef uint64_t arrays, chunk_count
    cdef bint is_copying, is_refused, may_write, is_gone
    cdef double next_pulse, next_proof

    def __init__(self, int pid, uint64_t proof_at, uint64_t proof, int descriptor):
        self.pid, self.proof_at, self.proof, self.descriptor = pid, proof_at, proof, descriptor
        self.gate = Region(-1, 0, 2 * PAGE)
        self.refusal = self.read(proof_at, NULL, 0)
        self.may_write = not self.refusal

    cdef int read(self, uint64_t address, char* into, Py_ssize_t nbytes) noexcept:
        """Gives 0, or an errno. The known word shows that the id is still this very process's."""
        cdef uint64_t found = 0
        cdef iovec[2] own = [iovec(into, nbytes), iovec(&found, 8)]
        cdef iovec[2] theirs = [iovec(<void*>address, nbytes), iovec(<void*>self.proof_at, 8)]
        cdef int pid = self.pid
        with nogil:
            copied = copy_between(False, pid, own, theirs, 2)
            failure = errno
            fence()
        if copied != nbytes + 8:
            return failure if copied < 0 else EFAULT
        return 0 if found == self.proof else ESRCH

    cdef bint is_writing(self) noexcept:
        """True if the sender has claimed a chunk of the present array that it has yet to write."""
        chunks = load_word(&self.coming.chunks)
        writes = <uint32_t>load_word(&self.coming.writes)
        return self.is_copying and writes + back(chunks) < self.chunk_count

    cdef bint is_dead(self) noexcept:
        return self.descriptor >= 0 and lockf(self.descriptor, F_TEST, 1) == 0


cdef bint has_gone(Ring ring) noexcept:
    """True if the neighbour has died, and all that it left in the ring has been read."""
    neighbour, peer = ring.neighbour, ring.peer
    if neighbour.is_gone:
        if peer.listening and peer.coming is ring:
            return not ring.has_frame()
        return len(peer.unsent) > 0
    now = monotonic()
    if now > neighbour.next_pulse:
        neighbour.next_pulse, neighbour.is_gone = now + 0.002, neighbour.is_dead()
        ring.engine.progress += neighbour.is_gone
    return False


cdef int copy_in(Ring ring) except -1:
    """Moves the first incoming message on by at most one chunk."""
    cdef Message message = ring.incoming[0]
    cdef Py_ssize_t nbytes = message.sizes[message.index].value, start
    cdef uint64_t source = message.sizes[message.host_count + message.index].value, chunks
    target, neighbour = exactly(message.buffers[message.index], nbytes), ring.neighbour
    if neighbour is None:
        values = exactly((<Send>ring.peer.sending[message.serial]).payloads[message.index], nbytes)
        with nogil:
            memmove(target, values, nbytes)
        return end_copy(ring, message, True)
    if neighbour.refusal:
        return end_copy(ring, message, False)
    claims, step = neighbour.coming, chunk_bytes(nbytes)
    if not neighbour.is_copying:
        neighbour.is_copying, neighbour.is_refused = True, False
        neighbour.arrays, neighbour.chunk_count = neighbour.arrays + 1, (nbytes - 1) // step + 1
        claims.serial, claims.index, claims.writes = message.serial, message.index, 0
        claims.target, claims.gate = <size_t>target, <size_t>neighbour.gate.data
        store_word(&claims.chunks, neighbour.arrays << 32 | neighbour.chunk_count)
        ring_bell(ring.bell)
    chunks = load_word(&claims.chunks)
    if front(chunks) < back(chunks):
        start = front(chunks) * step
        if swap_word(&claims.chunks, chunks, chunks + ONE_FRONT) and not neighbour.is_refused:
            neighbour.is_refused = start >= nbytes or neighbour.read(
                source + start, target + start, min(step, nbytes - start)) != 0
        ring.note_movement()
        chunks = load_word(&claims.chunks)
    if front(chunks) >= back(chunks) and not neighbour.is_writing():
        neighbour.is_copying = False
        is_spoilt = neighbour.is_refused or load_word(&claims.writes) >> 32
        is_spoilt = is_spoilt or load_word(&claims.has_given_up)
        end_copy(ring, message, not is_spoilt)


cdef int end_copy(Ring ring, Message message, bint is_whole) except -1:
    ring.note_movement()
    message.index += is_whole
    if not is_whole:
        del ring.incoming[0]
        message.transfers = []  # which says that pieces are due
        signal(ring.engine, ring.peer, WANTED, message.serial, message.index)
    elif message.index == message.host_count:
        drop_first(ring.incoming)
        signal(ring.engine, ring.peer, TAKEN, message.serial)
        part_received(ring.engine, message)


cdef inline bint is_wanted_here(Neighbour neighbour) noexcept:
    """True if the neighbour is copying one of this rank's arrays, of which chunks are left."""
    chunks = load_word(&neighbour.going.chunks)
    return neighbour.may_write and front(chunks) < back(chunks)


cdef int copy_out(Ring ring) except -1:
    """Writes the last chunk that is left of the array that the neighbour is copying, if any."""
    cdef Py_ssize_t nbytes, start
    cdef iovec[3] own, theirs
    cdef uint64_t first, chunks
    cdef bint is_written
    neighbour = ring.neighbour
    claims, pid = neighbour.going, neighbour.pid
    first = load_word(&claims.chunks)
    if not is_wanted_here(neighbour):
        return 0
    cdef Send send = ring.peer.sending.get(claims.serial)
    cdef uint64_t index = claims.index, gate = claims.gate, target = claims.target
    if send is None or send.payloads is None or index >= <uint64_t>len(send.payloads):
        return 0
    source = start_of(send.payloads[index], &nbytes)
    start = (<Py_ssize_t>back(first) - 1) * chunk_bytes(nbytes)
    if not 0 <= start < nbytes:
        return 0
    nbytes = min(chunk_bytes(nbytes), nbytes - start)
    with nogil:  # a write that waited for a disk beyond the gate could not be stopped
        page_in(source + start, nbytes)
    if (now := monotonic()) > neighbour.next_proof:  # no process's id is used again that fast
        neighbour.may_write = neighbour.read(neighbour.proof_at, NULL, 0) == 0
        neighbour.next_proof = now + 0.001
    chunks = load_word(&claims.chunks)
    if (chunks ^ first) & ~<uint64_t>0xFFFF0000 or front(chunks) >= back(chunks):
        return 0
    if neighbour.may_write and swap_word(&claims.chunks, chunks, chunks - 1):
        own = [iovec(&chunks, 8), iovec(source + start, nbytes), iovec(&chunks, 8)]
        theirs = [iovec(<void*>gate, 8), iovec(<void*>(target + start), nbytes),
                  iovec(<void*>(gate + PAGE), 8)]
        with nogil:
            is_written = copy_between(True, pid, own, theirs, 3) == nbytes + 16
            add_word(&claims.writes, 1 + (<uint64_t>(not is_written) << 32))
        neighbour.may_write = is_written
        ring_bell(ring.bell)
        ring.note_movement()


cdef int stream_out(Ring ring) except -1:
    """Writes pieces of the payloads that the neighbour could not copy. Frames keep some room."""
    cdef Py_ssize_t room, nbytes, size
    cdef Send send
    for _ in range(64):
        into = ring.reserve(&room)
        if room < RECORD or not ring.outgoing:
            return 0
        send = ring.outgoing[0]
        source = start_of(send.payloads[send.index], &nbytes)
        size = min(nbytes - send.offset, STREAM_PIECE)
        write_piece(ring, into, PIECE, 0, send.serial, source + send.offset, size)
        ring.note_movement()
        send.offset += size
        if send.offset == nbytes:
            send.index, send.offset = send.index + 1, 0
            if send.index == len(send.payloads):
                del ring.outgoing[0]
                part_sent(ring.engine, send, True)


cdef int stream_in(
    Engine engine, Peer peer, uint64_t serial, char* data, Py_ssize_t size
) except -1:
    cdef Message message = peer.receiving.get(serial)
    if message is None or not message.route.is_shared or message.transfers is None:
        raise ProtocolError("it sent a piece of a payload that nobody had asked for")
    cdef Py_ssize_t nbytes = message.sizes[message.index].value
    if size > nbytes - message.offset:
        raise ProtocolError("it sent too long a piece of a payload")
    copy(exactly(message.buffers[message.index], nbytes) + message.offset, data, size)
    message.route.note_movement()
    message.offset += size
    if message.offset == nbytes:
        message.index, message.offset = message.index + 1, 0
        if message.index == message.host_count:
            message.transfers = None
            part_received(engine, message)


cdef int stop_copies(Ring ring) except -1:
    """Ends all copies, so that arrays are their owners' again, or else lists one as still lent."""
    neighbour, incoming, ring.incoming, ring.outgoing = ring.neighbour, ring.incoming, [], []
    if neighbour is None:
        return 0
    neighbour.may_write = False
    store_word(&neighbour.going.has_given_up, 1)
    fence()
    if not neighbour.is_copying:
        return 0
    claims, tokens = neighbour.coming, <uint64_t*>neighbour.gate.data
    for _ in range(1000):
        chunks = load_word(&claims.chunks)
        if swap_word(&claims.chunks, chunks, chunks & ~<uint64_t>0xFFFF0000 | back(chunks) << 16):
            break
    start = monotonic()
    if neighbour.is_writing():
        neighbour.gate.size = 0  # its addresses must never be used again
        mprotect(tokens, PAGE, PROT_READ)
    while neighbour.is_writing() and not neighbour.is_dead():
        is_past_the_gate = load_word(tokens) != load_word(tokens + PAGE // 8)
        if monotonic() - start > (2 if is_past_the_gate else 0.2):
            if is_past_the_gate:
                ring.engine.still_lent.append(incoming[0])
            break
        with nogil:
            sleep_on(&claims.writes, load_word(&claims.writes), 0.001)
    neighbour.is_copying = False
