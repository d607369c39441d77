from commlib cimport primitives

cdef object _NONE_TYPE, _LOWEST, _HIGHEST, _decode

cpdef bint is_plain(kind) noexcept
cpdef portable(value)
cpdef bint is_scalar(value)
cdef bint _are_scalars(list values)
cpdef list decode_scalars(data, Py_ssize_t count)
