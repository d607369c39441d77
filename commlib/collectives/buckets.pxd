cimport cython

from commlib cimport primitives


@cython.final
cdef class Rider:
    cdef readonly Py_ssize_t start, nbytes
    cdef readonly object count
    cdef object _dtype, _work, _ufunc
    cdef bint _is_mean

    @cython.locals(start=Py_ssize_t, rank=Py_ssize_t)
    cpdef result(self, dict notes, Py_ssize_t first, count)
    cdef _values(self, note, Py_ssize_t start, count)
