cimport cython

from commlib.core.actions cimport Actions
from commlib.core.departures cimport Departures
from commlib.core.state cimport Flow, Peer, Request

cdef long long _MOST_UNPULLED, _PULL_LANE


@cython.final
cdef class Sender:
    cdef Actions _actions
    cdef Departures _departures
    cdef object _gpu_order, _snapshot_budget
    cdef long long _pull_from
    cdef Py_ssize_t _unpulled
    cdef dict _snapshots
    cdef readonly dict unfinished

    cpdef submit(self, Request send)
    @cython.locals(send=Request)
    cpdef advance(self, Peer peer, Flow flow)
    cdef _unqueue(self, Request send, Flow flow)
    cdef _start(self, Request send, Peer peer, Flow flow)
    cpdef frame_sent(self, Request send)
    cpdef part_sent(self, Request send, bint on_host)


cdef bint _may_start(Request send, Flow flow)
cdef _take_lane(Peer peer)
