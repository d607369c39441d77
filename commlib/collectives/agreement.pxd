cimport cython

from commlib.collectives.task cimport Task

cdef object _decode_round


@cython.final
cdef class Signature:
    cdef readonly bytes text, digest


cpdef decoded(decode, data)


@cython.final
cdef class Agreement:
    cdef Task _task
    cdef Signature _signature
    cdef bytes _label, _digest
    cdef dict _notes
    cdef list _mail
    cdef object _horizon
    cdef Py_ssize_t _distance

    cdef _restart(self, note)
    cdef list _start_round(self)
    cdef _end_round(self, list replies)


cpdef agree(Task task, Signature signature, note=*)
