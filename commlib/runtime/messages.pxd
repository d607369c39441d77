cimport cython

from commlib.runtime cimport receive as receives
from commlib.runtime cimport send as sends
from commlib.wire cimport tree
from commlib.runtime.operation cimport Call, Operation
from commlib.runtime.receive cimport Receive
from commlib.runtime.send cimport Send
from commlib.runtime.view cimport GroupView


@cython.locals(send=Send)
cdef Send _new_send(GroupView view, name, obj, dst, tag, bint blocking)
cdef Receive _new_receive(GroupView view, name, src, tag, bint blocking)
cpdef detach(GroupView view, Operation operation)

@cython.locals(view=GroupView)
cpdef send(Call call, tuple arguments)
@cython.locals(view=GroupView)
cpdef isend(Call call, tuple arguments)
@cython.locals(view=GroupView)
cpdef recv(Call call, tuple arguments)
@cython.locals(view=GroupView)
cpdef irecv(Call call, tuple arguments)


cdef class _Exchange(Operation):
    cdef readonly Send send
    cdef readonly Receive receive

    cpdef bint advance(self, Call call, bint may_block)
