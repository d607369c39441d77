cimport cython

from commlib cimport primitives
from commlib.wire.layout cimport Layout, Leaf

cdef long long _SMALL
cdef object _NUMPY, _NONE


@cython.final
cdef class Target:
    cdef readonly object adapter, array, data, tied
    cdef readonly bint on_gpu
    cdef public bint staged

    cdef Target set_up(self, adapter, array, bint on_gpu, data)
    cpdef memory(self, Leaf leaf)
    cpdef fill(self, values)


@cython.final
cdef class OutTree:
    cdef readonly object root, sharing, replacements
    cdef readonly list targets
    cdef readonly bint on_gpu
    cdef Layout _layout
    cdef dict _claimed

    @cython.locals(target=Target)
    cdef OutTree set_up(self, Layout layout, out, bint takes_models)
    @cython.locals(target=Target, t=Target)
    cdef bint _are_plainly_apart(self)
    @cython.locals(position=Py_ssize_t)
    cdef _visit(self, node, value)
    @cython.locals(leaf=Leaf, first=Target)
    cdef _array(self, Py_ssize_t index, value)
    cdef bint _is_repeated(self, Py_ssize_t index, Target target)


@cython.locals(tree=OutTree)
cpdef OutTree match(Layout layout, out, bint takes_models=*)
@cython.locals(target=Target, flat=bint)
cdef Target _target_for(Leaf leaf, value)
