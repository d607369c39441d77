cimport cython

from commlib.wire.layout cimport Format, Layout, Leaf

cdef dict _NUMPY_FORMATS


cdef class Flat:
    cdef readonly list arrays, leaves, scalars
    cdef readonly bint on_gpu
    cdef readonly object tree
    cdef dict _seen
    cdef Py_ssize_t _nodes

    cpdef Layout layout(self, bint direct)
    cdef _visit(self, value, int depth)
    cdef list _items(self, container, values, int depth)
    cdef _scalar(self, value)
    cdef _array(self, value, adapter, int depth)


cdef Leaf _leaf_of(array, adapter)

@cython.locals(position=Py_ssize_t)
cpdef build(node, list arrays, list scalars)
