cimport cython

from commlib cimport primitives
from commlib.wire cimport outline as outlines
from commlib.wire.outline cimport Outline

cdef long long _SMALL, _INLINE, _MAX_DIMS, _VAST
cdef dict _BY_PARTS, _BY_CODE


@cython.final
cdef class Format:
    cdef readonly str framework, name
    cdef readonly bint on_gpu, is_numpy
    cdef readonly object dtype
    cdef readonly long long itemsize
    cdef readonly bytes code
    cdef public object wrap


@cython.final
cdef class Leaf:
    cdef readonly Format format
    cdef readonly tuple shape
    cdef readonly long long nbytes
    cdef public object adapter, data

    cdef Leaf set_up(self, Format format, tuple shape, long long nbytes)


@cython.final
cdef class Layout:
    cdef readonly list leaves
    cdef readonly bytes encoded_tree
    cdef readonly bint direct, on_gpu, bundled
    cdef readonly long long nbytes, packed_bytes, inline_bytes, header_bytes, host_bytes
    cdef readonly object host_sizes, gpu_sizes, gpu_groups
    cdef Outline _outline

    @cython.locals(leaf=Leaf)
    cdef Layout set_up(self, list leaves, bytes encoded_tree, bint direct)
    cpdef bint on_link(self, Leaf leaf)
    cpdef bint is_packed(self, Leaf leaf)
    @cython.locals(leaf=Leaf)
    cdef _list_payloads(self)
    @cython.locals(index=Py_ssize_t, leaf=Leaf, twin=Leaf)
    cpdef bint equals(self, Layout other)
    cpdef Outline outline(self)
    cpdef bytes header(self)
    @cython.locals(leaf=Leaf, byte=cython.uchar)
    cpdef write_header(self, bytearray frame, Py_ssize_t at)


cpdef Format format_of(str framework, str name, bint on_gpu)
@cython.locals(leaf=Leaf)
cpdef Leaf new_leaf(Format format, tuple shape, long long nbytes)
@cython.locals(layout=Layout)
cpdef Layout new_layout(list leaves, bytes encoded_tree, bint direct)
cdef Py_ssize_t _number_bytes(long long number) noexcept
cdef Py_ssize_t _write_number(bytearray frame, Py_ssize_t at, long long number) except -1


@cython.final
cdef class _Reader:
    cdef bytes header
    cdef Py_ssize_t position

    @cython.locals(first=cython.longlong)
    cdef Layout layout(self, bytes header, bint may_import)
    cdef int byte(self) except -1
    @cython.locals(number=cython.longlong, byte=cython.longlong, shift=int)
    cdef long long number(self)
    @cython.locals(place=int, code=int, length=cython.longlong)
    cdef Format format(self, bint may_import)
    @cython.locals(format=Format, dims=int, nbytes=cython.longlong, length=cython.longlong, empty=bint)
    cdef Leaf leaf(self, bint may_import)


@cython.locals(reader=_Reader, layout=Layout)
cpdef Layout read_header(bytes header, bint may_import=*)
