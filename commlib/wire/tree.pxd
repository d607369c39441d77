cimport cython

from commlib.wire cimport scalars as scalar_codec
from commlib cimport primitives
from commlib.wire cimport layout as layouts
from commlib.wire.layout cimport Format, Layout, Leaf

cdef Py_ssize_t _SMALL, _MAX_DIMS, _MAX_DEPTH, _MAX_NODES
cdef object _NUMPY
cdef dict _NUMPY_FORMATS, _BY_CLASS, _ADAPTERS


@cython.final
cdef class Flat:
    cdef readonly list arrays, leaves, scalars
    cdef readonly bint on_gpu
    cdef readonly object tree, unregistered
    cdef dict _seen
    cdef list _makers
    cdef Py_ssize_t _nodes
    cdef int _purpose

    cdef Flat set_up(self, obj, root, int purpose)
    cpdef Layout layout(self, bint direct)
    cdef _visit(self, value, int depth)
    cdef _other(self, value, int depth)
    cdef _mapping(self, value, int depth)
    cdef _object(self, value, recipe, int depth)
    cdef _own_object(self, value, recipe, int depth)
    cdef list _items(self, container, values, int depth, fields)
    cdef _scalar(self, value)
    cdef _array(self, value, adapter, int depth)


@cython.locals(flat=Flat)
cpdef Flat flatten(obj, root=*, int purpose=*)
cdef Leaf _leaf_of(array, adapter)

@cython.locals(index=Py_ssize_t, children=list, keys=list)
cpdef build(node, list arrays, scalars, make)
