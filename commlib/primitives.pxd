cimport cython
from cpython.pythread cimport PyThread_type_lock

cdef char* part(buffer, Py_ssize_t start, Py_ssize_t nbytes, bint writable) except NULL
cdef void move(char* into, char* start, Py_ssize_t nbytes) noexcept
cpdef unsigned long long read_word(buffer, Py_ssize_t start)
cpdef int write_word(buffer, Py_ssize_t start, unsigned long long value) except -1
cpdef bytes read_bytes(buffer, Py_ssize_t start, Py_ssize_t nbytes)
cpdef bytearray new_buffer(Py_ssize_t nbytes)
cpdef int copy(
    target, Py_ssize_t target_start, source, Py_ssize_t source_start, Py_ssize_t nbytes
) except -1
cpdef new_array(tuple shape, dtype)
cpdef memory_of(buffer)
cpdef dtype_of(array)
cpdef tuple shape_of(array)
cpdef Py_ssize_t nbytes_of(array) except -1
cpdef bint is_flat(array, dtype, bint writable) except -1
cpdef bint are_apart(list buffers) except -1
cpdef bint is_ascii(str text) noexcept
cpdef double clock() noexcept
cpdef thread_value()
cpdef int set_thread_value(value) except -1


@cython.final
cdef class Lock:
    cdef PyThread_type_lock _bell
    cdef bint _reserved
    cdef long _owner
    cdef Py_ssize_t _depth, _waiters

    cpdef void acquire(self) noexcept
    cpdef int release(self) except -1
    cpdef bint _is_owned(self) noexcept
