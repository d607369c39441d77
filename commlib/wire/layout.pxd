cimport cython

from commlib.wire.outline cimport Outline

cdef dict _BY_PARTS, _BY_CODE


cdef class Format:
    cdef readonly str framework, name
    cdef readonly bint on_gpu
    cdef readonly object dtype
    cdef readonly long long itemsize
    cdef readonly bytes code
    cdef public object wrap


cdef class Leaf:
    cdef readonly Format format
    cdef readonly tuple shape
    cdef readonly long long nbytes
    cdef public object adapter, data


cdef class Layout:
    cdef readonly list leaves
    cdef readonly bytes encoded_tree
    cdef readonly bint direct, on_gpu, bundled
    cdef readonly long long nbytes, packed_bytes, inline_bytes
    cdef readonly object host_sizes, gpu_sizes, gpu_groups
    cdef Outline _outline

    @cython.locals(leaf=Leaf)
    cdef _measure(self)
    cpdef bint on_link(self, Leaf leaf)
    cpdef bint is_packed(self, Leaf leaf)
    @cython.locals(leaf=Leaf)
    cdef _list_payloads(self)
    @cython.locals(index=Py_ssize_t, leaf=Leaf, twin=Leaf)
    cpdef bint equals(self, Layout other)
    cpdef Outline outline(self)
    @cython.locals(leaf=Leaf, byte=cython.uchar)
    cpdef bytearray header(self)


cdef _write_number(bytearray header, long long number)


cdef class _Reader:
    cdef bytes header
    cdef Py_ssize_t position

    cdef int byte(self) except -1
    @cython.locals(number=cython.longlong, byte=cython.longlong, shift=int)
    cdef long long number(self) except -1
    @cython.locals(place=int, code=int, length=int)
    cdef Format format(self, bint may_import)
    @cython.locals(format=Format, dims=int, nbytes=cython.longlong, length=cython.longlong, empty=bint)
    cdef Leaf leaf(self, bint may_import)
