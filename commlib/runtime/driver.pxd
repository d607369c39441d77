cimport cython

from commlib cimport primitives
from commlib.runtime cimport transport
from commlib.wire cimport frames
from commlib.core.rank cimport Rank
from commlib.core.state cimport Message, Peer
from commlib.runtime.operation cimport Operation, Room
from commlib.runtime.connection cimport Connection, Hellos, PendingTransfers
from commlib.runtime.routes cimport Route
from commlib.wire.frames cimport Envelope

cdef int _FRAMES_PER_POLL, _POLLS_PER_SPIN


@cython.final
cdef class Driver:
    cdef public object gpu
    cdef public long long limit
    cdef readonly object backend, neighbours, segment, idle
    cdef readonly Rank core
    cdef public bint changing
    cdef readonly bint wakes, torn
    cdef readonly long long progress
    cdef readonly dict deferred, awaited
    cdef readonly list active, natives
    cdef double natives_until
    cdef Hellos hellos
    cdef list _pending
    cdef dict _unreadable
    cdef object _native_fault, _nudge

    @cython.locals(connection=Connection)
    cpdef Connection connection(self, Peer peer)
    @cython.locals(pending=list, position=Py_ssize_t, peer=Peer)
    cpdef commit(self)
    cpdef commit_quietly(self)
    @cython.locals(operation=Operation)
    cdef _notice(self, kind, subject)
    @cython.locals(core=Rank, connection=Connection, send=Operation, message=Message, room=Room)
    cdef _perform(self, kind, Peer peer, subject)
    cdef _send_message(self, Peer peer, Connection connection, Operation send)
    cdef _start_listening(self, Peer peer, Connection connection)
    @cython.locals(connection=Connection)
    cdef _activate(self, Peer peer)
    @cython.locals(envelope=Envelope)
    cdef _read(self, Peer peer, data)
    @cython.locals(connection=Connection, unmatched=bint, polls=int, alone=bint)
    cpdef poll_peer(self, Peer peer, Operation awaited, bint spin)
    @cython.locals(route=Route)
    cdef bint _poll_frame(self, Peer peer, Connection connection, int polls)
    @cython.locals(pending=PendingTransfers, place=Py_ssize_t)
    cdef _poll_outgoing(self, Connection connection, int polls)
    @cython.locals(pending=PendingTransfers, message=Message)
    cdef _poll_incoming(self, Connection connection, int polls)
    @cython.locals(peer=Peer, connection=Connection, parted=bint)
    cpdef poll_all(self, Operation awaited, bint hurried, bint spin=*)
    @cython.locals(peer=Peer, connection=Connection)
    cpdef bint sleeps(self, Operation awaited)
    @cython.locals(pending=PendingTransfers, ended=bint)
    cdef _poll_natives(self)
    @cython.locals(hellos=Hellos)
    cdef _poll_hellos(self)
    @cython.locals(peer=Peer, connection=Connection, until=double)
    cpdef double busy_until(self)
