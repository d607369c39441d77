cimport cython

from commlib.wire.layout cimport Layout, Leaf
from commlib.wire.tree cimport Flat


cdef class PackedMessage:
    cdef readonly Layout layout
    cdef readonly list arrays, small, large
    cdef readonly object header, gpu_sizes
    cdef readonly bytes scalars
    cdef public object spans, staging

    @cython.locals(index=Py_ssize_t, leaf=Leaf, nbytes=cython.longlong)
    cdef _read(self, Flat flat, Layout layout, long long limit, bint agreed)
    cpdef small_bytes(self, Leaf leaf, array)
    cpdef large_bytes(self, Leaf leaf, array)
    @cython.locals(layout=Layout, length=cython.longlong)
    cpdef bytearray frame(self, tuple key)
    cpdef list host_payloads(self)
