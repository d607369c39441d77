cdef Py_ssize_t _MAX_TRANSFER

cpdef bint is_done(transfer)
cpdef bint spin(done, int polls)
cpdef list pieces(data)
