cimport cython

from commlib.core.state cimport Peer, Request, State


@cython.final
cdef class Actions:
    cdef readonly list pending
    cdef readonly long long finished

    cpdef add(self, kind, Peer peer, subject)
    cpdef tell(self, Peer peer, control)
    cpdef finish(self, Request request, State state, error)
