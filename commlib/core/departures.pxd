cimport cython

from commlib.core.state cimport Group, Peer


@cython.final
cdef class Departures:
    cdef object _own
    cdef readonly dict gone, notices, closing, broken
    cdef readonly set lost, given_up
    cdef public object gpu_failure
    cdef set _closed

    cpdef bint is_closing(self, group)
    cpdef reason(self, Group group, Peer peer)
