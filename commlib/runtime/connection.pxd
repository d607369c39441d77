cimport cython

from commlib cimport primitives
from commlib.runtime cimport transport
from commlib.runtime.routes cimport BackendRoute, Route


@cython.final
cdef class PendingTransfers:
    cdef readonly object owner, lane
    cdef readonly Route route
    cdef readonly list transfers, staged
    cdef Py_ssize_t _ended

    cpdef bint poll(self, int polls)


@cython.final
cdef class Connection:
    cdef readonly object rank
    cdef readonly list outgoing, incoming
    cdef public bint greeted, heard, listening, polled
    cdef readonly double busy_until
    cdef readonly Route backend, going, coming
    cdef long long _going_after, _coming_after

    @cython.locals(pending=PendingTransfers, route=Route)
    cpdef send_payloads(self, owner, long long serial, lane, list payloads)
    cpdef seal(self, PendingTransfers pending)
    @cython.locals(pending=PendingTransfers, route=Route)
    cpdef receive_payloads(self, owner, long long serial, lane, list buffers, bint isolates)
    @cython.locals(seconds=double)
    cdef _expect(self, Route route, Py_ssize_t nbytes)
    cpdef bint has_payloads(self)
    cpdef bint is_sending(self)
    @cython.locals(route=Route)
    cpdef reap(self)
    cpdef bint is_idle(self)


@cython.final
cdef class Hellos:
    cdef object _backend, _address
    cdef dict _buffers
    cdef public dict arrivals
    cdef public object sending
    cdef Py_ssize_t _unheard
    cdef double _next_watch

    cpdef list due(self)
