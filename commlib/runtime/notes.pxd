cimport cython

from commlib cimport primitives
from commlib.core.state cimport Message, Peer
from commlib.runtime cimport send as sends
from commlib.runtime.operation cimport Operation
from commlib.runtime.receive cimport Receive
from commlib.runtime.view cimport GroupView
from commlib.wire cimport frames
from commlib.wire.layout cimport Layout
from commlib.wire.unpacking cimport Destination

cdef long long _OVERHEAD
cdef Layout _NO_ARRAYS
cdef Destination _NOWHERE


cdef class _NoteReceive(Receive):
    cpdef examine(self, Message message, bint may_block)
    cpdef deliver(self, bint waiter)


cpdef Operation send(GroupView view, str name, Peer peer, long long tag, bytes data)
@cython.locals(request=_NoteReceive)
cpdef Operation receive(GroupView view, str name, Peer peer, long long tag)
