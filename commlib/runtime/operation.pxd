cimport cython

from commlib cimport primitives
from commlib.core.state cimport Group, Request
from commlib.wire.layout cimport Layout
from commlib.wire.packing cimport PackedMessage
from commlib.wire.unpacking cimport Destination



@cython.final
cdef class Counts:
    cdef public long long messages_sent, messages_received, bytes_sent, bytes_received
    cdef public double wait_seconds


@cython.final
cdef class Room:
    cdef public list host
    cdef public object owner, spans, slot


cdef class Call


cdef class Operation(Request):
    cdef readonly Counts counts
    cdef readonly str name
    cdef public object direction, handle, observers, result
    cdef public Layout layout
    cdef public bint slow, fills_out, repeatable, outlasts_failure, on_gpu, collected
    cdef public PackedMessage packed
    cdef public bytearray frame
    cdef public Destination destination
    cdef public list scalars, payloads

    cpdef set_up_operation(self, Group group, Counts counts, str name, long long tag)
    cpdef bint advance(self, Call call, bint may_block)
    cpdef deliver(self, bint waiter)
    cpdef release(self)


cdef class Call:
    cdef public Operation send, receive
    cdef public object critical, in_step, what, afterwards

    cdef _leave(self)
