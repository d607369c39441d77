cimport cython


@cython.final
cdef class Neighbours:
    cdef readonly object segment, nudge, links
    cdef object _actions, _attached, _obstacles, _why_none
