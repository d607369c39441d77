from commlib.wire.frames cimport Envelope


cdef class Group:
    cdef readonly object id
    cdef readonly tuple members
    cdef readonly Py_ssize_t size, rank
    cdef public long long collectives_started, collectives_finished
    cdef dict _places

    cpdef rank_of(self, member)


cdef class Flow:
    cdef readonly object id, backlog
    cdef readonly long long window
    cdef public long long credit, owed, held, advance
    cdef public object asked_for


cdef class Peer:
    cdef readonly object rank, pulled
    cdef readonly str state
    cdef public object goodbye, roll_call, connection
    cdef readonly Flow flow
    cdef readonly dict channel_flows, sending, posted, unexpected, offered, receiving
    cdef public long long channels_opened, serial, next_lane
    cdef public list free_lanes, finished_lanes

    cpdef move(self, str state)
    cpdef Flow flow_of(self, tag)


cdef class Message


cdef class Request:
    cdef readonly Group group
    cdef readonly tuple key
    cdef public Peer peer
    cdef readonly str state
    cdef public bint finished, observed, snapshot
    cdef public object error, slot
    cdef public long long cost, host_bytes, serial, stamp, lane, parts, order
    cdef public Message message

    cpdef set_up(self, Group group, tag)
    cpdef move(self, str state)


cdef class Message:
    cdef readonly Peer peer
    cdef readonly Envelope envelope
    cdef readonly Flow flow
    cdef public long long cost, parts, order
    cdef public object room
    cdef public Request receive
    cdef public bint credited, admitted, may_park
    cdef public double arrived

    cpdef long long size(self)
