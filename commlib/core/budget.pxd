cimport cython

from commlib.core.actions cimport Actions
from commlib.core.state cimport Flow, Message, Peer

cdef long long _SLACK


@cython.final
cdef class Budget:
    cdef Actions _actions
    cdef readonly long long capacity, used
    cdef readonly dict held

    cpdef bint fits(self, long long nbytes)
    cpdef charge(self, Message message)
    cpdef hold(self, Message message)
    cpdef admit(self, Message message)
    cpdef release(self, Message message)
    cpdef lend(self, Peer peer, Flow flow, long long nbytes)
    cdef _credit(self, Message message)
    cdef _settle(self, Peer peer, Flow flow)
