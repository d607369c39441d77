cimport cython

@cython.final
cdef class Outline:
    cdef readonly object tree
    cdef readonly Py_ssize_t array_count, scalar_count
    cdef readonly list classes
    cdef Py_ssize_t _nodes

    cdef _check(self, node, int depth)


cdef dict _cache

@cython.locals(outline=Outline)
cpdef Outline outline_of(bytes encoded)
