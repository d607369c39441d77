cimport cython


cdef class Envelope:
    cdef readonly object frame, host_sizes, gpu_sizes
    cdef readonly tuple key
    cdef readonly long long length, header_start, scalars_start, inline_start
    cdef readonly long long serial, stamp, lane, payload_bytes

    cpdef bytes header(self)
    cdef _read_payloads(self)
    cdef _find_parts(self, long long header_bytes, long long scalar_bytes, long long limit, ranks)


@cython.locals(envelope=Envelope)
cpdef read_frame(frame, limit, ranks=*)
