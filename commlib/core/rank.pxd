cimport cython

from commlib.core.actions cimport Actions
from commlib.core.budget cimport Budget
from commlib.core.departures cimport Departures
from commlib.core.receiver cimport Receiver
from commlib.core.sender cimport Sender
from commlib.core.state cimport Group, Message, Peer, Request


@cython.final
cdef class Rank:
    cdef readonly object rank, size, gpu_order, isolation, votes
    cdef readonly bint isolates
    cdef readonly Peer own
    cdef readonly dict peers, groups, unanswered
    cdef readonly Group whole
    cdef public object failure
    cdef readonly Py_ssize_t lost
    cdef readonly Actions actions
    cdef readonly Departures departures
    cdef readonly Budget budget
    cdef readonly Sender sender
    cdef readonly Receiver receiver

    cpdef bint withdraw(self, Request request, error)
