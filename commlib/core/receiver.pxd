cimport cython

from commlib.core.actions cimport Actions
from commlib.core.budget cimport Budget
from commlib.core.departures cimport Departures
from commlib.core.state cimport Flow, Message, Peer, Request, State
from commlib.wire.frames cimport Envelope


@cython.final
cdef class Receiver:
    cdef dict _peers
    cdef Peer _own
    cdef Actions _actions
    cdef Budget _budget
    cdef Departures _departures
    cdef object _gpu_order
    cdef long long _count
    cdef readonly dict posted_any, senders, discards, asks

    @cython.locals(peer=Peer, table=dict, first=Request, last=Request)
    cpdef post(self, Request receive)
    @cython.locals(message=Message, receive=Request)
    cpdef arrive(self, Peer peer, Envelope envelope, double now)
    cpdef accept(self, Request receive, room, slot)
    @cython.locals(peer=Peer)
    cpdef decline(self, Request receive, State state, error)
    cpdef part_received(self, Message message, bint on_host)
    @cython.locals(budget=Budget, message=Message)
    cpdef list due(self, double now, bint stalled)
    @cython.locals(peer=Peer, envelope=Envelope)
    cdef _take_payloads(self, Message message, room, slot)
    cdef _offer(self, Message message, Request receive)
    cdef _match(self, Peer peer, key)
    @cython.locals(peer=Peer, oldest=Peer, message=Message, lowest=cython.longlong)
    cdef Peer _oldest_sender(self, key)
    @cython.locals(receive=Request, other=Request)
    cdef Request _next_receive(self, Peer peer, key)
    @cython.locals(table=dict, earlier=Request, later=Request)
    cdef _unpost(self, Request receive)
    @cython.locals(peer=Peer)
    cdef _enqueue(self, Message message, bint first)
    cdef Message _dequeue(self, Peer peer, key)
    cdef bint _is_awaited(self, Peer peer, key)
    cdef bint _is_unwanted(self, key)
    cdef bint _is_wanted(self, Peer peer, key)
    cdef _discard(self, Message message)
    cpdef drop_unwanted(self, Peer peer, list keys)
    @cython.locals(departures=Departures, peer=Peer)
    cdef _why_no_message(self, Request receive)
