cimport cython

from commlib.runtime cimport receive as receives
from commlib.runtime cimport send as sends
from commlib.wire cimport packing, tree
from commlib.core.state cimport Peer
from commlib.runtime.operation cimport Call
from commlib.runtime.receive cimport Receive
from commlib.runtime.send cimport Send
from commlib.runtime.view cimport GroupView
from commlib.wire.layout cimport Layout
from commlib.wire.packing cimport PackedMessage
from commlib.wire.tree cimport Flat
from commlib.wire.unpacking cimport Destination


@cython.final
cdef class ChannelEnd:
    cdef GroupView view
    cdef Peer peer
    cdef long long tag
    cdef Layout layout
    cdef Py_ssize_t room
    cdef bint has_host_part, paced

    @cython.locals(view=GroupView, layout=Layout, flat=Flat, packed=PackedMessage, send=Send)
    cpdef send(self, Call call, tuple arguments)
    @cython.locals(view=GroupView, receive=Receive, destination=Destination)
    cpdef receive(self, Call call, tuple arguments)
