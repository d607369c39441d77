cimport cython

cpdef bint is_done(transfer)
cpdef bint reap(transfers)


cdef class PendingTransfers:
    cdef readonly object owner, lane, transfers


cdef class Connection:
    cdef readonly object rank, arrival, sending, incoming
    cdef readonly list outgoing
    cdef public bint greeted, heard, listening, polled
    cdef readonly double busy_until
    cdef object _isend, _irecv, _buffer, _view, _long_frame, _overflow
    cdef bint _wakes

    cpdef isend(self, data, lane)
    cpdef irecv(self, into, lane)
    cpdef listen(self)
    cpdef take_frame(self, limit, ranks)
    cpdef send_frame(self, bytearray frame)
    @cython.locals(pending=PendingTransfers)
    cpdef send_payloads(self, owner, lane, list payloads)
    cpdef seal(self, PendingTransfers pending)
    @cython.locals(pending=PendingTransfers)
    cpdef receive_payloads(self, owner, lane, list buffers)
    cdef expect(self, Py_ssize_t nbytes)
    cpdef bint is_idle(self)


cdef class Hellos:
    cdef object _backend, _buffer
    cdef public object arrival, sending
    cdef public Py_ssize_t unheard
