cimport cython

from commlib.core.actions cimport Actions
from commlib.core.budget cimport Budget
from commlib.core.departures cimport Departures
from commlib.core.state cimport Flow, Message, Peer, Request
from commlib.wire.frames cimport Envelope


cdef class Receiver:
    cdef Peer _own
    cdef Actions _actions
    cdef Budget _budget
    cdef Departures _departures
    cdef object _gpu_order
    cdef long long _count
    cdef readonly dict posted_any, senders, discards, asks

    @cython.locals(key=tuple, peer=Peer, table=dict)
    cpdef post(self, Request receive)
    @cython.locals(message=Message, key=tuple, receive=Request)
    cpdef arrive(self, Peer peer, Envelope envelope, double now)
    cpdef accept(self, Request receive, room, slot)
    @cython.locals(peer=Peer)
    cpdef decline(self, Request receive, str state, error)
    cpdef part_received(self, Message message, bint on_host)
    @cython.locals(budget=Budget, message=Message)
    cpdef list due(self, double now, bint stalled)
    @cython.locals(peer=Peer, envelope=Envelope)
    cdef _take_payloads(self, Message message, room, slot)
    cdef _offer(self, Message message, Request receive)
    cdef _match(self, Peer peer, tuple key)
    @cython.locals(peer=Peer, oldest=Peer, message=Message, lowest=cython.longlong)
    cdef Peer _oldest_sender(self, tuple key)
    @cython.locals(receive=Request, other=Request)
    cdef Request _next_receive(self, Peer peer, tuple key)
    @cython.locals(table=dict)
    cdef _unpost(self, Request receive)
    @cython.locals(peer=Peer, key=tuple)
    cdef _enqueue(self, Message message, bint first)
    cdef Message _dequeue(self, Peer peer, tuple key)
    cdef bint _is_awaited(self, Peer peer, tuple key)
    cdef bint _is_unwanted(self, tuple key)
    cdef bint _is_wanted(self, Peer peer, tuple key)
    cdef _discard(self, Message message)
    cpdef drop_unwanted(self, Peer peer, list keys)
    @cython.locals(departures=Departures, key=tuple, peer=Peer)
    cdef _why_no_message(self, Request receive)
