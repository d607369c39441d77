from commlib.core.state cimport Peer, Request


cdef class Actions:
    cdef readonly list pending
    cdef readonly long long finished

    cpdef add(self, kind, Peer peer, subject)
    cpdef tell(self, Peer peer, control)
    cpdef finish(self, Request request, str state, error)
