# cython: language_level=3, binding=False, auto_pickle=False, cdivision=True, infer_types=True
"""The message kernel. It is one extension, so that the C compiler can inline across its parts.

docs/contributing.md follows one message through them, and native.pyi lists what Python may call.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytearray cimport (
    PyByteArray_AS_STRING,
    PyByteArray_FromStringAndSize,
    PyByteArray_Resize,
)
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.dict cimport PyDict_Next
from cpython.exc cimport PyErr_CheckSignals, PyErr_Clear, PyErr_SetFromErrno
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.time cimport monotonic
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_DecodeUTF8, PyUnicode_GET_LENGTH
from cpython.weakref cimport PyWeakref_NewRef
from libc.errno cimport EFAULT, ESRCH, errno
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc, qsort
from libc.string cimport memcmp, memcpy, memmove, memset
from posix.mman cimport (
    MAP_ANON,
    MAP_FAILED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    mmap,
    mprotect,
    munmap,
)
from posix.uio cimport iovec
from posix.unistd cimport F_TEST, lockf

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)
    void Py_SET_SIZE(object sequence, Py_ssize_t size)
    Py_ssize_t Py_REFCNT(PyObject* thing)
    bint Py_IsInitialized() nogil
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size)
    bint PyUnicode_IS_ASCII(object text)
    int PyIter_Send(object generator, object value, PyObject** result) except -1

cdef extern from *:
    """
    #if CYTHON_HEX_VERSION >= 0x03030000
    /* Cython 3.3 drops an item twice if a comprehension has no memory to append it. */
    static inline int append_or_keep(PyObject* list, PyObject* item) {
        int status = PyList_Append(list, item);
        if (status) Py_INCREF(item);
        return status;
    }
    #define PyList_Append append_or_keep
    #endif

    static _Thread_local void* this_threads_call;
    #define raise_pending() (-1)
    #define new_instance(kind, arguments) (kind)->tp_new(kind, arguments, NULL)
    """
    void* this_threads_call
    object new_instance(PyTypeObject* kind, tuple arguments)  # `kind.__new__` with no lookup
    int raise_pending() except -1  # has Cython notice the error of a call that it did not check

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int ndim, cnp.npy_intp* shape, void* strides, void* data,
        int flags, void* template)

cdef extern from "system.h" nogil:
    long this_thread()
    uint64_t load_word(uint64_t* word)
    void store_word(uint64_t* word, uint64_t value)
    void add_word(uint64_t* word, uint64_t change)
    bint swap_word(uint64_t* word, uint64_t old, uint64_t value)
    void fence()
    void relax()
    void prefetch_to_read(char* start, char* end)
    void prefetch_to_write(char* start, char* end)
    bint has_slow_far_caches()
    void copy_past_caches(char* into, char* start, size_t nbytes)
    void page_in(char* start, size_t nbytes)
    void sleep_on(uint64_t* word, uint32_t value, double seconds)
    void wake_all(uint64_t* word)
    int open_nameless(const char* name)
    Py_ssize_t copy_between(bint write, int pid, iovec* own, iovec* theirs, long count)
    int sched_yield()
    int leading_zeros "__builtin_clzll"(uint64_t number)
    bint overflows "__builtin_mul_overflow"(Py_ssize_t a, int64_t b, Py_ssize_t* product)

cdef object OrderedDict, Ext, NUMERIC, BY_NAME, NAMES, BYTE, allocate
cdef object CommError, PeerError, ProtocolError, UsageError, TransportError, is_interrupt
cdef object ListNode, TupleNode, DictNode, ClassNode, extension, restore, format_for

from collections import OrderedDict
from operator import methodcaller
from sys import modules

from msgspec.msgpack import Ext

from commlib.arrays import LOADED, WITHOUT_GPU
from commlib.arrays.dtypes import BY_NAME, BYTE, NAMES, NUMERIC
from commlib.arrays.memory import RECYCLED_FROM, allocate
from commlib.errors import CommError, PeerError, ProtocolError, UsageError
from commlib.faults import TransportError
from commlib.interrupts import is_interrupt
from commlib.objects.classes import BY_CLASS
from commlib.wire.formats import format_for
from commlib.wire.outline import ClassNode, DictNode, ListNode, TupleNode
from commlib.wire.values import extension, restore

cdef dict IMPORTED = modules, ADAPTERS = LOADED, REGISTERED = BY_CLASS
cdef set HOST_ONLY = WITHOUT_GPU
cdef Py_ssize_t POOLED = RECYCLED_FROM

cnp.import_array()

include "arrays.pxi"
include "modes.pxi"
include "codec.pxi"
include "match.pxi"
include "payloads.pxi"
include "routes.pxi"
include "copying.pxi"
include "engine.pxi"
include "calls.pxi"
include "tasks.pxi"
include "reduce.pxi"
