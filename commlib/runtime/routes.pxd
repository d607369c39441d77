cimport cython

from commlib cimport primitives
from commlib.runtime cimport transport
from commlib.shm.link cimport Link
from commlib.wire cimport frames

cdef Py_ssize_t _FRAME_BYTES, _TINY, _UNASKED_SENDS
cdef object _FRAME_LANE


cdef class Route:
    cdef readonly bint is_shared, is_deaf

    cpdef send_frame(self, bytearray frame)
    cpdef bint is_sending(self)
    cpdef reap(self)
    cpdef listen(self)
    cpdef bint has_frame(self, int polls)
    cpdef take_frame(self, long long limit, ranks)
    cpdef isend(self, data, lane)
    cpdef irecv(self, into, lane)
    cpdef seal(self, lane)
    cpdef await_seal(self, lane, list transfers)


cdef class BackendRoute(Route):
    cdef object _rank, _isend, _irecv, _arrival, _arrived, _view, _long_frame, _overflow, _sending
    cdef bint _wakes

    cpdef send_frame(self, bytearray frame)
    cpdef bint is_sending(self)
    cpdef reap(self)
    cpdef listen(self)
    cdef _await(self, transfer)
    cpdef bint has_frame(self, int polls)
    @cython.locals(length=cython.ulonglong)
    cpdef take_frame(self, long long limit, ranks)
    cpdef isend(self, data, lane)
    cpdef irecv(self, into, lane)
    cpdef seal(self, lane)
    cpdef await_seal(self, lane, list transfers)


cdef class SharedRoute(Route):
    cdef Link _link

    cpdef send_frame(self, bytearray frame)
    cpdef bint is_sending(self)
    cpdef reap(self)
    cpdef bint has_frame(self, int polls)
    cpdef take_frame(self, long long limit, ranks)
    cpdef isend(self, data, lane)
    cpdef irecv(self, into, lane)
