"""The twin of `primitives.py`, which documents each step."""

cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_Check, PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cpython.object cimport Py_SIZE, PyObject
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.time cimport monotonic
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdlib cimport qsort
from libc.string cimport memmove

cdef extern from "Python.h":
    ctypedef struct Py_tss_t:
        pass
    bint PyUnicode_IS_ASCII(object text)
    Py_tss_t* PyThread_tss_alloc()
    int PyThread_tss_create(Py_tss_t* key)
    void* PyThread_tss_get(Py_tss_t* key)
    int PyThread_tss_set(Py_tss_t* key, void* value)

cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int dims, cnp.npy_intp* lengths, cnp.dtype dtype, int fortran)

cnp.import_array()

cdef enum:
    MAX_DIMS = 64


cdef inline Py_ssize_t _nbytes(array) noexcept:
    cdef Py_ssize_t nbytes = cnp.PyArray_ITEMSIZE(<cnp.ndarray>array)
    cdef int dim
    for dim in range(cnp.PyArray_NDIM(<cnp.ndarray>array)):
        nbytes *= cnp.PyArray_DIM(<cnp.ndarray>array, dim)
    return nbytes


cdef char* part(buffer, Py_ssize_t start, Py_ssize_t nbytes, bint writable) except NULL:
    cdef char* data
    cdef Py_ssize_t size
    cdef Py_buffer* view
    cdef bint usable
    if type(buffer) is bytearray:
        data, size, usable = PyByteArray_AS_STRING(buffer), Py_SIZE(buffer), True
    elif type(buffer) is bytes:
        data, size, usable = PyBytes_AS_STRING(buffer), Py_SIZE(buffer), not writable
    elif PyMemoryView_Check(buffer):
        view = PyMemoryView_GET_BUFFER(buffer)
        data, size = <char*>view.buf, view.len
        usable = view.ndim == 1 and view.strides[0] == view.itemsize and not (writable and view.readonly)
    else:
        data, size = <char*>cnp.PyArray_DATA(<cnp.ndarray?>buffer), _nbytes(buffer)
        usable = cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>buffer)
        usable = usable and (cnp.PyArray_ISWRITEABLE(<cnp.ndarray>buffer) or not writable)
    if not usable:
        raise TypeError("a buffer is strided or read-only")
    if start < 0 or nbytes < 0 or nbytes > size or start > size - nbytes:
        raise ValueError("a buffer is too short")
    return data + start if nbytes else <char*>b""


cdef void move(char* into, char* start, Py_ssize_t nbytes) noexcept:
    # On AMD's processors, memmove's way with long runs is ten times slower if the target is a few
    # bytes further into its page than the source. malloc puts an array just so after its frame.
    cdef bint is_slow = not 0 < into - start < nbytes and (into - start) & 4095 < 64
    while is_slow and nbytes > 2048:
        memmove(into, start, 2048)
        into, start, nbytes = into + 2048, start + 2048, nbytes - 2048
    memmove(into, start, nbytes)


cpdef unsigned long long read_word(buffer, Py_ssize_t start):
    cdef unsigned char* data = <unsigned char*>part(buffer, start, 8, False)
    cdef unsigned long long value = 0
    cdef int place
    for place in range(8):
        value |= <unsigned long long>data[place] << 8 * place
    return value


cpdef int write_word(buffer, Py_ssize_t start, unsigned long long value) except -1:
    cdef unsigned char* data = <unsigned char*>part(buffer, start, 8, True)
    cdef int place
    for place in range(8):
        data[place] = <unsigned char>(value >> 8 * place)
    return 0


cpdef bytes read_bytes(buffer, Py_ssize_t start, Py_ssize_t nbytes):
    return PyBytes_FromStringAndSize(part(buffer, start, nbytes, False), nbytes)


cpdef bytearray new_buffer(Py_ssize_t nbytes):
    return PyByteArray_FromStringAndSize(NULL, nbytes)


cpdef int copy(
    target, Py_ssize_t target_start, source, Py_ssize_t source_start, Py_ssize_t nbytes
) except -1:
    cdef char* into = part(target, target_start, nbytes, True)
    move(into, part(source, source_start, nbytes, False), nbytes)
    return 0


cpdef new_array(tuple shape, dtype):
    cdef cnp.npy_intp lengths[MAX_DIMS]
    cdef int dim
    if len(shape) > MAX_DIMS:
        raise ValueError("an array has too many dimensions")
    for dim in range(len(shape)):
        lengths[dim] = shape[dim]
    Py_INCREF(<cnp.dtype?>dtype)  # the call takes this reference
    return PyArray_Empty(len(shape), lengths, <cnp.dtype>dtype, 0)


cpdef memory_of(buffer):
    if PyMemoryView_Check(buffer):
        return buffer
    array = buffer
    cdef cnp.npy_intp nbytes = _nbytes(<cnp.ndarray?>array)
    cdef char* data = part(array, 0, nbytes, False)
    cdef cnp.ndarray flat = cnp.PyArray_SimpleNewFromData(1, &nbytes, cnp.NPY_UINT8, data)
    cnp.set_array_base(flat, array)
    if not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>array):
        cnp.PyArray_CLEARFLAGS(flat, cnp.NPY_ARRAY_WRITEABLE)
    return PyMemoryView_FromObject(flat)


cpdef dtype_of(array):
    return <object>cnp.PyArray_DESCR(<cnp.ndarray?>array)


cpdef tuple shape_of(array):
    cdef int dim, dims = cnp.PyArray_NDIM(<cnp.ndarray?>array)
    cdef tuple shape = PyTuple_New(dims)
    for dim in range(dims):
        length = <object>cnp.PyArray_DIM(<cnp.ndarray>array, dim)
        Py_INCREF(length)  # the tuple takes this reference
        PyTuple_SET_ITEM(shape, dim, length)
    return shape


cpdef Py_ssize_t nbytes_of(array) except -1:
    return _nbytes(<cnp.ndarray?>array)


cpdef bint is_flat(array, dtype, bint writable) except -1:
    if <PyObject*>cnp.PyArray_DESCR(<cnp.ndarray?>array) != <PyObject*>dtype:
        return False
    return cnp.PyArray_IS_C_CONTIGUOUS(array) and (cnp.PyArray_ISWRITEABLE(array) or not writable)


cdef struct _Span:
    char* start
    Py_ssize_t size


cdef int _by_start(const void* this, const void* that) noexcept nogil:
    return ((<_Span*>this).start > (<_Span*>that).start) - ((<_Span*>this).start < (<_Span*>that).start)


cpdef bint are_apart(list buffers) except -1:
    cdef bytearray room = new_buffer(len(buffers) * sizeof(_Span))
    cdef _Span* spans = <_Span*>PyByteArray_AS_STRING(room)
    cdef Py_ssize_t size, place, count = 0
    for buffer in buffers:
        if PyMemoryView_Check(buffer):
            size = PyMemoryView_GET_BUFFER(buffer).len
        else:
            size = nbytes_of(buffer)
        if size:
            spans[count] = _Span(part(buffer, 0, size, False), size)
            count += 1
    qsort(spans, count, sizeof(_Span), _by_start)
    for place in range(1, count):
        if spans[place - 1].start + spans[place - 1].size > spans[place].start:
            return False
    return True


cpdef bint is_ascii(str text) noexcept:
    return PyUnicode_IS_ASCII(text)


cpdef double clock() noexcept:
    return monotonic()


cdef Py_tss_t* _THREAD = PyThread_tss_alloc()
if _THREAD == NULL or PyThread_tss_create(_THREAD):
    raise MemoryError


cpdef thread_value():
    cdef void* value = PyThread_tss_get(_THREAD)
    return None if value == NULL else <object>value


cpdef int set_thread_value(value) except -1:
    cdef PyObject* old = <PyObject*>PyThread_tss_get(_THREAD)
    if PyThread_tss_set(_THREAD, NULL if value is None else <void*>value):
        raise MemoryError
    if value is not None:
        Py_INCREF(value)
    Py_XDECREF(old)
    return 0


cdef class Lock:
    """The interpreter's lock guards the fields. A thread that must wait is handed this one."""

    def __cinit__(self):
        self._bell = PyThread_allocate_lock()
        if self._bell == NULL:
            raise MemoryError
        PyThread_acquire_lock(self._bell, NOWAIT_LOCK)

    def __dealloc__(self):
        if self._bell != NULL:
            PyThread_free_lock(self._bell)

    cpdef void acquire(self) noexcept:
        if not self._is_owned():
            if self._depth or self._reserved:
                self._waiters += 1
                with nogil:
                    PyThread_acquire_lock(self._bell, WAIT_LOCK)
                self._waiters -= 1
                self._reserved = False
            self._owner = PyThread_get_thread_ident()
        self._depth += 1

    cpdef int release(self) except -1:
        if not self._is_owned():
            raise RuntimeError("cannot release un-acquired lock")
        self._depth -= 1
        if not self._depth and self._waiters:
            self._reserved = True
            PyThread_release_lock(self._bell)
        return 0

    cpdef bint _is_owned(self) noexcept:
        return self._depth > 0 and self._owner == PyThread_get_thread_ident()
