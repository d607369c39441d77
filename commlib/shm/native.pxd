cimport cython

ctypedef unsigned long long word


@cython.final
cdef class Region:
    cdef char* _data
    cdef Py_ssize_t _size

    cpdef word address(self)
    cpdef int seal(self) except -1
    cdef inline char* _at(self, Py_ssize_t at, Py_ssize_t nbytes) except NULL
    cpdef word load(self, Py_ssize_t at)
    cpdef int store(self, Py_ssize_t at, word value) except -1
    cpdef int publish(self, Py_ssize_t at, word value) except -1
    cpdef int add(self, Py_ssize_t at, long long change) except -1
    cpdef bint swap(self, Py_ssize_t at, word old, word value) except -1
    cpdef int write(self, Py_ssize_t at, source, Py_ssize_t start, Py_ssize_t nbytes) except -1
    cpdef int read(self, Py_ssize_t at, target, Py_ssize_t start, Py_ssize_t nbytes) except -1
    cpdef int sleep(self, Py_ssize_t at, word value, double seconds) except -1
    cpdef int wake(self, Py_ssize_t at) except -1


cpdef word address_of(buffer)
cpdef int read_process(
    int pid, word address, target, Py_ssize_t start, Py_ssize_t nbytes, word proof_at, word proof
) except -1
cpdef bint write_process(
    int pid, word gate, word address, source, Py_ssize_t start, Py_ssize_t nbytes,
    Region tally, Py_ssize_t at, word if_written, word if_not,
) except -1
