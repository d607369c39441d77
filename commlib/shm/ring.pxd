cimport cython

from commlib.shm.native cimport Region, word

cdef long long _CAPACITY, _WRITTEN_AT, _READ_AT, _WANTS_ROOM_AT, _HEAD_BYTES, _LINE
cdef long long _RINGS_AT, _SLEEPERS_AT


@cython.final
cdef class Bell:
    cdef Region _region

    cpdef ring(self)
    cpdef word arm(self)
    cpdef sleep(self, word ticket, double seconds)


cdef long long _padded(long long nbytes) noexcept


@cython.final
cdef class Writer:
    cdef Region _region
    cdef Bell _bell
    cdef long long _written, _read
    cdef bint _wants_room

    @cython.locals(end=cython.longlong)
    cpdef bint has_room(self, long long nbytes)
    @cython.locals(at=cython.longlong, first=cython.longlong)
    cpdef write(
        self, long long kind, long long key, long long total, word address, data, long long start,
        long long nbytes,
    )
    cpdef rest(self)


@cython.final
cdef class Reader:
    cdef Region _region
    cdef Bell _bell
    cdef long long _written, _read
    cdef readonly long long kind, key, total, nbytes
    cdef readonly word address

    cpdef bint has_record(self)
    @cython.locals(at=cython.longlong)
    cpdef peek(self)
    @cython.locals(at=cython.longlong, first=cython.longlong)
    cpdef copy(self, target, long long start)
    cpdef drop(self)
