cimport cython

from commlib cimport primitives

ctypedef unsigned long long word

cdef Py_ssize_t _KIND_AT, _LENGTH_AT, _GROUP_AT, _TAG_AT, _HEADER_AT, _SCALARS_AT, _PREFIX_BYTES
cdef word _TAG_BITS, _EAGER, _RENDEZVOUS, _CONTROL, _PACED
cdef long long _PULL_LANE, _LANES, _VAST_BITS
cdef object _NONE

cpdef key_of(group, tag)


@cython.final
cdef class Envelope:
    cdef readonly object frame, key, host_sizes, gpu_sizes
    cdef readonly word tag
    cdef readonly bint paced
    cdef readonly long long length, header_start, scalars_start, inline_start
    cdef readonly long long serial, stamp, lane, payload_bytes

    cdef set_up(self, frame, long long length)
    cpdef bytes header(self)
    @cython.locals(nbytes=cython.longlong)
    cdef _find_parts(self, long long header_bytes, long long scalar_bytes, long long limit, ranks)
    cdef _read_payloads(self)
    cdef long long _next_word(self)
    cdef list _next_sizes(self, long long count)


@cython.locals(scalars_start=Py_ssize_t)
cpdef bytearray new_frame(
    word group, word tag, bytes payloads, Py_ssize_t header_bytes, bytes scalars,
    Py_ssize_t inline_bytes,
)
@cython.locals(place=Py_ssize_t)
cpdef bytes payload_section(host_sizes, gpu_sizes)
cpdef set_route(bytearray frame, word serial, word stamp, word lane)
cpdef word length_of(frame)
@cython.locals(envelope=Envelope, kind=word, length=word, header_bytes=word, scalar_bytes=word)
cpdef read_frame(frame, long long limit, ranks=*)
