cimport cython

from commlib.wire cimport scalars as scalar_codec
from commlib cimport primitives
from commlib.wire cimport layout as layouts
from commlib.wire cimport tree
from commlib.wire.frames cimport Envelope
from commlib.wire.layout cimport Layout, Leaf
from commlib.wire.out_tree cimport OutTree, Target


@cython.locals(layout=Layout, fits=bint)
cpdef Layout read_layout(Envelope envelope, Layout agreed=*, bint may_import=*)
cdef bint _same_sizes(these, those)
cpdef list read_scalars(Envelope envelope, Layout layout)
cpdef bint needs_gpu(Layout layout, OutTree out, framework, device)


cdef class Destination:
    cdef readonly Layout layout
    cdef readonly OutTree out
    cdef readonly object framework

    @cython.locals(index=Py_ssize_t, leaf=Leaf)
    cpdef set_up(self, Layout layout, OutTree out, framework, bint may_import)
    cdef _check_new_array(self, Py_ssize_t index, Leaf leaf, bint may_import)
    cpdef adapter_of(self, Leaf leaf)
    @cython.locals(index=Py_ssize_t, leaf=Leaf)
    cpdef list host_buffers(self, avoid=*)
    @cython.locals(leaf=Leaf, target=Target)
    cpdef host_buffer(self, Py_ssize_t index, avoid=*)
    cpdef list gpu_buffers(self, bint may_allocate, bint own=*)
    @cython.locals(index=Py_ssize_t, leaf=Leaf, offset=cython.longlong, position=Py_ssize_t)
    cpdef deliver(self, Envelope envelope, list scalars, host, spans)
    @cython.locals(index=Py_ssize_t, leaf=Leaf, offset=cython.longlong)
    cpdef from_packed(self, list arrays, list indices, packed)
    @cython.locals(target=Target)
    cdef _from_bytes(self, Py_ssize_t index, Leaf leaf, source, Py_ssize_t offset)
    @cython.locals(leaf=Leaf, target=Target)
    cpdef from_buffer(self, Py_ssize_t index, buffer)
    @cython.locals(leaf=Leaf, target=Target)
    cpdef from_host(self, Py_ssize_t index, values, bint in_place=*)
    @cython.locals(out=OutTree)
    cpdef assemble(self, list arrays, list scalars, make)


@cython.locals(destination=Destination)
cpdef Destination new_destination(Layout layout, OutTree out, framework, bint may_import)
