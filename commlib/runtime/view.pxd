cimport cython

from commlib.core.state cimport Group, Peer
from commlib.runtime.engine cimport Engine
from commlib.runtime.operation cimport Call, Counts, Operation


cdef class Condition(Operation):
    cdef object test

    cpdef bint advance(self, Call call, bint may_block)


@cython.final
cdef class GroupView:
    cdef readonly GroupView whole
    cdef readonly Engine engine
    cdef readonly Group group
    cdef readonly tuple members
    cdef readonly Py_ssize_t rank, size
    cdef public object trace, gpu_link
    cdef public Counts counts
    cdef public bint closed, has_chosen
    cdef readonly object choice, tasks
    cdef dict _peers

    cpdef check(self)
    cpdef checked_tag(self, tag)
    cpdef double seconds(self, timeout) except? -1
    cpdef Peer peer(self, rank, name)
    cpdef contact_all(self)
    cpdef finish(self, Call call, Operation operation, double seconds)
    cpdef complete(self, Call call, Operation operation, double seconds)
    cpdef check_outcome(self, Operation operation)
