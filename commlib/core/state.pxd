cimport cython

from commlib.wire cimport frames
from commlib.wire.frames cimport Envelope


cdef long long _OVERHEAD, _FIRST_CHANNEL_TAG, _PULL_LANE


@cython.final
cdef class State:
    cdef readonly str name
    cdef public long bit, moves


@cython.final
cdef class Group:
    cdef readonly object id
    cdef readonly tuple members
    cdef readonly Py_ssize_t size, rank
    cdef public long long collectives_started, collectives_finished, elections
    cdef readonly list unreported
    cdef dict _places

    cpdef rank_of(self, member)


@cython.final
cdef class Flow:
    cdef readonly object id, backlog
    cdef readonly long long window
    cdef public long long credit, owed, held, advance
    cdef public object asked_for


@cython.final
cdef class Peer:
    cdef readonly object rank, pulled
    cdef readonly State state
    cdef public object goodbye, roll_call, connection
    cdef readonly Flow flow
    cdef readonly dict channel_flows, sending, posted, unexpected, offered, receiving
    cdef public long long channels_opened, serial, next_lane
    cdef public list free_lanes, finished_lanes

    cpdef move(self, State state)
    cpdef Flow flow_of(self, long long tag)


cdef class Message


cdef class Request:
    cdef readonly Group group
    cdef readonly object key
    cdef readonly long long tag
    cdef public Peer peer
    cdef readonly State state
    cdef public bint finished, blocking, observed, snapshot, from_any
    cdef public object error, slot
    cdef public long long cost, host_bytes, serial, stamp, lane, parts, order
    cdef public Message message
    cdef public Request earlier, later

    cpdef set_up(self, Group group, long long tag)
    cpdef move(self, State state)


cdef class Message:
    cdef readonly Peer peer
    cdef readonly Envelope envelope
    cdef readonly Flow flow
    cdef public long long cost, parts, order
    cdef public object room, slot
    cdef public Request receive
    cdef public bint credited, admitted, may_park
    cdef public double arrived

    cpdef set_up(self, Peer peer, Envelope envelope)
    cpdef long long size(self)
