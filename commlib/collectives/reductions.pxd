cimport cython

from commlib cimport primitives
from commlib.collectives cimport agreement, plans
from commlib.collectives.agreement cimport Signature
from commlib.collectives.buckets cimport Rider
from commlib.collectives.plans cimport Plan
from commlib.collectives.task cimport Shared
from commlib.gpu cimport streams as call_streams
from commlib.gpu.streams cimport CallStreams
from commlib.runtime.view cimport GroupView
from commlib.wire cimport packing, tree
from commlib.wire.layout cimport Layout, Leaf
from commlib.wire.tree cimport Flat
from commlib.wire.unpacking cimport Destination

cdef long long _FREE_HEADER_BYTES
cdef int _REDUCE
cdef bytes _NO_OVERLAPS


cdef class Reduction:
    cdef readonly GroupView view
    cdef readonly object op
    cdef readonly CallStreams streams
    cdef readonly Flat flat
    cdef readonly Layout layout
    cdef readonly Plan plan

    @cython.locals(direct=bint, nbytes=cython.longlong)
    cpdef set_up(self, Shared shared, obj, call, op)
    @cython.locals(index=Py_ssize_t, leaf=Leaf, downloads=bint)
    cpdef list on_host(self, list indices)
    @cython.locals(place=Py_ssize_t, leaf=Leaf)
    cdef Py_ssize_t join(self, list indices, into, Py_ssize_t start) except -1


cdef class Reduce(Reduction):
    cdef readonly bint on_gpu
    cdef object _root, _call, _note
    cdef bint _agrees, _detached
    cdef Signature _signature
    cdef Destination _destination
    cdef bytes _overlaps
    cdef dict _notes, _in_place
    cdef list _buckets, _events

    cdef bytes _protect_inputs(self)
    @cython.locals(start=Py_ssize_t, riders=Py_ssize_t)
    cdef _fill(self, bytes tail)
    @cython.locals(place=Py_ssize_t, index=Py_ssize_t, leaf=Leaf, members=list)
    cpdef finish(self, bint waiter)
    @cython.locals(rider=Rider)
    cdef list _results(self)
    cdef list _numbers(self)
