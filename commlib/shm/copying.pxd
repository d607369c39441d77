cimport cython

from commlib cimport primitives
from commlib.shm cimport native
from commlib.shm.native cimport Region, word
from commlib.shm.ring cimport Bell

cdef long long _CLAIMS_AT, _OFFER_AT, _TARGET_AT, _GATE_AT, _WRITES_AT, _GIVEN_UP_AT
cdef long long _SMALLEST_CHUNK, _LARGEST_CHUNK
cdef word _ONE_FRONT, _ONE_ARRAY, _MISSED
cdef double _WRITE_SECONDS

cdef long long _chunk_bytes(long long nbytes) noexcept
cdef long long _front(word claims) noexcept
cdef long long _back(word claims) noexcept


@cython.final
cdef class Process:
    cdef readonly int pid, refusal
    cdef readonly object file
    cdef word _proof_at, _proof

    cpdef int read(self, word address, target, long long start, long long nbytes) except -1
    cpdef int prove(self) except -1
    cpdef bint is_gone(self)


@cython.final
cdef class Taker:
    cdef Region _region, _gate
    cdef Process _sender
    cdef Bell _bell
    cdef word _arrays, _source
    cdef long long _chunks
    cdef bint _refused

    cpdef begin(self, long long offer, word source, target)
    @cython.locals(claims=word, nbytes=cython.longlong, start=cython.longlong, spoilt=bint)
    cpdef advance(self, target)
    @cython.locals(claims=word, writes=cython.longlong)
    cpdef bint is_waiting(self)
    @cython.locals(claims=word, end=double)
    cpdef give_up(self)


@cython.final
cdef class Giver:
    cdef Region _region
    cdef Process _receiver
    cdef Bell _bell
    cdef word _claims
    cdef bint _may_write

    @cython.locals(left=bint)
    cpdef long long wanted(self)
    @cython.locals(claims=word, gate=word, target=word, nbytes=cython.longlong, start=cython.longlong)
    cpdef write(self, source)
    cpdef give_up(self)
