cimport cython

from commlib cimport primitives
from commlib.wire cimport frames
from commlib.wire.layout cimport Layout, Leaf
from commlib.wire.tree cimport Flat

cdef long long _FREE_HEADER_BYTES, _PREFIX_BYTES
cdef object _NONE


cdef class PackedMessage:
    cdef readonly Layout layout
    cdef readonly list arrays
    cdef readonly long long header_bytes
    cdef readonly object gpu_sizes
    cdef readonly bytes scalars
    cdef public object spans, staging

    @cython.locals(index=Py_ssize_t, leaf=Leaf, nbytes=cython.longlong)
    cpdef set_up(self, Flat flat, Layout layout, long long limit, bint agreed)
    cpdef bytes_of(self, Leaf leaf, array)
    @cython.locals(layout=Layout, payloads=bytes)
    cpdef bytearray frame(self, group, unsigned long long tag)
    @cython.locals(leaf=Leaf)
    cdef _write_small(self, bytearray buffer, Py_ssize_t at)
    @cython.locals(layout=Layout, leaf=Leaf)
    cpdef list large_arrays(self)
    cpdef list host_payloads(self)


cpdef host_bytes(Leaf leaf, array)
@cython.locals(packed=PackedMessage)
cpdef PackedMessage pack(Flat flat, long long limit, bint agreed=*)
