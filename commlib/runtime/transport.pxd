cimport cython

from commlib cimport primitives
from commlib.wire cimport frames
cdef Py_ssize_t _FRAME_BYTES, _MAX_TRANSFER, _TINY, _UNASKED_SENDS
cdef object _FRAME_LANE

cpdef bint is_done(transfer)
cdef bint _spin(done, int polls)
cpdef list pieces(data)
cpdef bint reap(transfers)


@cython.final
cdef class PendingTransfers:
    cdef readonly object owner, lane
    cdef readonly list transfers
    cdef Py_ssize_t _ended

    cpdef bint poll(self, int polls)


@cython.final
cdef class Connection:
    cdef readonly object rank, arrival, sending, incoming
    cdef readonly list outgoing
    cdef public bint greeted, heard, listening, polled
    cdef readonly double busy_until
    cdef object _isend, _irecv, _arrived, _view, _long_frame, _overflow
    cdef bint _wakes

    cpdef isend(self, data, lane)
    cpdef irecv(self, into, lane)
    cpdef listen(self)
    cdef _await(self, transfer)
    cpdef bint has_arrived(self, int polls)
    @cython.locals(length=cython.ulonglong)
    cpdef take_frame(self, long long limit, ranks)
    cpdef send_frame(self, bytearray frame)
    @cython.locals(pending=PendingTransfers)
    cpdef send_payloads(self, owner, lane, list payloads)
    cpdef seal(self, PendingTransfers pending)
    @cython.locals(pending=PendingTransfers)
    cpdef receive_payloads(self, owner, lane, list buffers)
    cdef expect(self, Py_ssize_t nbytes)
    cpdef bint is_idle(self)


@cython.final
cdef class Hellos:
    cdef object _backend, _buffer
    cdef public object arrival, sending
    cdef public Py_ssize_t unheard
