cimport cython

from commlib.collectives.agreement cimport Signature
from commlib.collectives.task cimport Shared
from commlib.wire.layout cimport Layout


@cython.final
cdef class Plan:
    cdef readonly list buckets, empty, scalars, lines, riders
    cdef readonly Signature signature
    cdef readonly Py_ssize_t riding_bytes
    cdef readonly bint has_host_buckets


@cython.locals(plan=Plan)
cpdef Plan plan_for(Shared shared, Layout layout, call, op, on_link)
