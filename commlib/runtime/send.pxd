cimport cython

from commlib.wire cimport packing
from commlib.core.state cimport Peer
from commlib.runtime.operation cimport Call, Operation
from commlib.runtime.view cimport GroupView
from commlib.wire.packing cimport PackedMessage
from commlib.wire.tree cimport Flat

cdef long long _OVERHEAD


cdef class Send(Operation):
    cdef readonly GroupView view

    cdef set_up_send(self, GroupView view, str name, Peer peer, long long tag, bint blocking)
    @cython.locals(packed=PackedMessage)
    cpdef pack(self, Flat flat)
    cpdef load(self, PackedMessage packed)
    cpdef start(self, Call call)
    cpdef bint advance(self, Call call, bint may_block)
    cpdef deliver(self, bint waiter)
    cpdef release(self)


@cython.locals(send=Send)
cpdef Send new_send(GroupView view, str name, Peer peer, long long tag, bint blocking)
