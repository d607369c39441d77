cdef object _empty, _SMALLEST, _LARGEST

cpdef allocate(tuple shape, dtype, bint aligned=*)
