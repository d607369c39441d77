cimport cython

from commlib.arrays cimport modes
from commlib.wire cimport out_tree, unpacking
from commlib.core.state cimport Message, Peer
from commlib.runtime.engine cimport Engine
from commlib.runtime.operation cimport Call, Operation, Room
from commlib.runtime.view cimport GroupView
from commlib.wire.frames cimport Envelope
from commlib.wire.layout cimport Layout
from commlib.wire.out_tree cimport OutTree
from commlib.wire.unpacking cimport Destination

cdef dict _MODULES
cdef set _WITHOUT_GPU


cdef class Receive(Operation):
    cdef readonly GroupView view
    cdef bint wrote_out
    cdef public object out, framework, device, streams, avoid, modes
    cdef public Destination agreed

    cpdef set_up_receive(self, GroupView view, str name, Peer peer, long long tag, bint blocking)
    cpdef set_options(self, out, framework, device)
    cpdef note_streams(self, name)
    cpdef start(self, Call call)
    cpdef bint advance(self, Call call, bint may_block)
    cdef _check(self, Message message, bint may_block)
    @cython.locals(engine=Engine, envelope=Envelope, destination=Destination, layout=Layout, room=Room)
    cpdef examine(self, Message message, bint may_block)
    @cython.locals(out=OutTree)
    cpdef Destination destination_for(self, Layout layout, bint may_block)
    @cython.locals(message=Message, destination=Destination, room=Room)
    cpdef deliver(self, bint waiter)
    cpdef _unpack(self, Message message, Destination destination, Room room)
    cpdef release(self)


@cython.locals(receive=Receive)
cpdef Receive new_receive(GroupView view, str name, Peer peer, long long tag, bint blocking)
cdef bint _may_use_gpu(framework)
