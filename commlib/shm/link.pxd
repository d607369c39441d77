cimport cython

from commlib cimport primitives
from commlib.shm cimport native
from commlib.shm.copying cimport Giver, Process, Taker
from commlib.shm.native cimport word
from commlib.shm.ring cimport Bell, Reader, Writer

cdef long long _FRAME, _OFFERED, _TAKEN, _WANTED, _STREAMED, _PIECE, _SPARE, _MOST_PER_POLL
cdef long long _POLLS_PER_PULSE
cdef double _PULSE_SECONDS

cdef class Link


@cython.final
cdef class Transfer:
    cdef Link link
    cdef object data
    cdef long long kind, key, total, moved, polls
    cdef word address
    cdef bint finished

    cdef Transfer set_up(self, Link link, long long kind, long long key, data)
    cpdef bint done(self)
    cdef finish(self)


@cython.locals(transfer=Transfer)
cdef Transfer _new_transfer(Link link, long long kind, long long key, data)


@cython.final
cdef class Link:
    cdef readonly Process neighbour
    cdef readonly long long events
    cdef public bytearray frame
    cdef bytearray _partial
    cdef Writer _writer
    cdef Reader _reader
    cdef Giver _giver
    cdef Taker _taker
    cdef Bell _own_bell
    cdef double _next_pulse
    cdef bint _is_gone, _has_given_up
    cdef long long _offers_made, _offers_seen, _filled
    cdef list _unsent, _streams, _copies
    cdef dict _offered, _posted, _unexpected, _wanted

    @cython.locals(sent=cython.longlong)
    cpdef send_frame(self, bytearray frame)
    cpdef Transfer offer(self, data, long long lane)
    cpdef Transfer irecv(self, into, lane)
    cdef _send(self, Transfer transfer)
    @cython.locals(nbytes=cython.longlong)
    cdef long long _write(
        self, long long kind, long long key, data, long long start, long long end, long long spare
    )
    @cython.locals(start=cython.longlong, end=cython.longlong)
    cdef bint _go_on(self, Transfer transfer, long long spare)
    @cython.locals(count=Py_ssize_t)
    cdef _flush(self, list queue, long long spare)
    @cython.locals(budget=cython.longlong, wanted=cython.longlong, offer=Transfer)
    cpdef poll(self)
    @cython.locals(transfer=Transfer, number=cython.longlong)
    cdef _hear(self, Reader record)
    cdef _accept(self, Transfer transfer, long long number, long long total, word address)
    cdef _ask_for(self, Transfer transfer)
    @cython.locals(transfer=Transfer)
    cdef _copy(self)
    @cython.locals(now=double)
    cpdef check_peer(self)
    cpdef bint has_unsent(self)
    cpdef bint has_work(self)
