cimport cython

from commlib.wire.layout cimport Layout, Leaf


cdef class Target:
    cdef readonly object adapter, array, data, tied
    cdef readonly bint on_gpu

    cpdef memory(self, Leaf leaf)
    cpdef fill(self, values)


cdef class OutTree:
    cdef readonly object root
    cdef readonly list targets
    cdef readonly bint on_gpu
    cdef Layout _layout
    cdef dict _claimed

    @cython.locals(position=Py_ssize_t)
    cdef _visit(self, node, value)
    @cython.locals(leaf=Leaf, first=Target)
    cdef _array(self, Py_ssize_t index, value)
    cdef bint _is_repeated(self, Py_ssize_t index, Target target)


cdef Target _target_for(Leaf leaf, value)
