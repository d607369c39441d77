cimport cython

from commlib.runtime.view cimport GroupView


@cython.final
cdef class CallStreams:
    cdef readonly object card, direct
    cdef public object at_call
    cdef object _chosen, _after
    cdef readonly dict _streams, _used

    cpdef refuse_capture(self, call)


cpdef CallStreams ordered_streams(GroupView view, bint direct=*)
